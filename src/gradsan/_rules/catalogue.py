"""The rules, in the order in which they hear of an event: causes before what may follow from them."""

from __future__ import annotations

from gradsan._engine.rule import Rule
from gradsan._kinds.registry import OWN_RULES
from gradsan._rules.aliased_snapshot import AliasedSnapshots
from gradsan._rules.compiled_cuts import CompiledCuts
from gradsan._rules.constant_terms import ConstantTerms
from gradsan._rules.cut_graph import CutGraph
from gradsan._rules.discarded_grad import DiscardedGrads
from gradsan._rules.dropouts import Dropouts
from gradsan._rules.failures import Failures
from gradsan._rules.faint_gradient import FaintGradients
from gradsan._rules.graph_leak import GraphLeaks
from gradsan._rules.hidden_reuse import HiddenReuse
from gradsan._rules.idle_optimizer import IdleOptimizers
from gradsan._rules.idle_training import IdleTraining
from gradsan._rules.late_reads import LateReads
from gradsan._rules.lost_update import LostUpdates
from gradsan._rules.made_in_forward import LayersMadeInForward
from gradsan._rules.masked_gradient import MaskedGradients
from gradsan._rules.nan_gradient import NanGradients
from gradsan._rules.needless_retain import NeedlessRetains
from gradsan._rules.non_leaf_grad import NonLeafGrads
from gradsan._rules.none_grads import NoneGrads
from gradsan._rules.stray_grad import StrayGrads
from gradsan._rules.unmarked_writes import UnmarkedWrites
from gradsan._rules.unused_grad import UnusedGrads
from gradsan._rules.zero_gradient import ZeroGradients

RULES: tuple[type[Rule], ...] = (
    Failures,
    HiddenReuse,
    UnmarkedWrites,
    NanGradients,
    NonLeafGrads,
    NoneGrads,
    LateReads,
    CutGraph,
    CompiledCuts,
    Dropouts,
    ConstantTerms,
    IdleOptimizers,
    DiscardedGrads,
    StrayGrads,
    ZeroGradients,
    MaskedGradients,
    FaintGradients,
    AliasedSnapshots,
    GraphLeaks,
    NeedlessRetains,
    LostUpdates,
    IdleTraining,
    LayersMadeInForward,
    UnusedGrads,
    *OWN_RULES,
)
