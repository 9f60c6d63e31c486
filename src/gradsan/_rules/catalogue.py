"""The rules, in the order in which they hear of an event: causes before what may follow from them."""

from __future__ import annotations

from gradsan._rules.aliased_snapshot import AliasedSnapshot
from gradsan._rules.cut_graph import CutGraph
from gradsan._rules.failures import Failures
from gradsan._rules.faint_gradient import FaintGradient
from gradsan._rules.graph_leak import GraphLeak
from gradsan._rules.hidden_reuse import HiddenReuse
from gradsan._rules.idle_optimizer import IdleOptimizer
from gradsan._rules.nan_gradient import NanGradient
from gradsan._rules.needless_retain import NeedlessRetain
from gradsan._rules.non_leaf_grad import NonLeafGrad
from gradsan._rules.rule import Rule
from gradsan._rules.uncleared_grad import UnclearedGrad
from gradsan._rules.unmarked_writes import UnmarkedWrites
from gradsan._rules.unused_grad import UnusedGrad
from gradsan._rules.zero_gradient import ZeroGradient

RULES: tuple[type[Rule], ...] = (
    Failures,
    HiddenReuse,
    UnmarkedWrites,
    NanGradient,
    NonLeafGrad,
    CutGraph,
    IdleOptimizer,
    ZeroGradient,
    FaintGradient,
    AliasedSnapshot,
    UnclearedGrad,
    GraphLeak,
    NeedlessRetain,
    UnusedGrad,
)
