"""Each rule, alone, on the recorded events of a small program: the facts that it establishes."""

import pytest
from rules.replay import PROGRAMS, Replay, diagnoses, facts

from gradsan._kinds.double_softmax import DoubleSoftmax
from gradsan._kinds.remade_optimizer import RemadeOptimizers
from gradsan._kinds.scaled_grad import ScaledGrads
from gradsan._kinds.uncleared_grad import UnclearedGrad
from gradsan._model.operations.nodes import Flatness
from gradsan._rules.aliased_snapshot import AliasedSnapshots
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
from gradsan._rules.stray_grad import StrayGrads
from gradsan._rules.unmarked_writes import UnmarkedWrites
from gradsan._rules.unused_grad import UnusedGrads
from gradsan._rules.zero_gradient import ZeroGradients

BACKWARD = "loss.backward(**options)"
# For each program: the rule that finds its fault, the kind, and some of the facts.
EXPECTED = {
    "stale": (
        Failures,
        "stale-graph",
        dict(names=["features"], built="features = (x @ w).tanh()", crossed_in=1, needed_in=2, starved=["w"]),
    ),
    "carried": (
        Failures,
        "carried-state",
        dict(names=["state"], symptom="freed", built_in=1, crossed=BACKWARD, needed_in=2, starves=False),
    ),
    "carried-silently": (HiddenReuse, "carried-state", dict(names=["total"], symptom="silent", outdated=["v"])),
    "rebound": (NonLeafGrads, "rebound-leaf", dict(names=["point"], iteration=2)),
    "shared": (
        Failures,
        "shared-forward",
        dict(names=["hidden"], first="hidden.sum().backward()", behind=["w"], updated_between=False),
    ),
    "stepped": (Failures, "stepped-weights", dict(weights=["v"], optimizer="optimizer", raises=True)),
    "overwritten": (Failures, "inplace-overwrite", dict(name="hidden", written="hidden *= 2", saved_by="sigmoid")),
    "overwritten-through-data": (UnmarkedWrites, "stepped-weights", dict(name="v", location="v.data.mul_(2)")),
    "leak": (GraphLeaks, "graph-leak", dict(names=["log"], location="log.append(loss)", walked=True)),
    "retained": (NeedlessRetains, "needless-retain", dict(location=BACKWARD, severity="warning")),
    "non-leaf": (NonLeafGrads, "non-leaf-grad", dict(name="hidden", needed="print(hidden.grad)")),
    "cut": (CutGraph, "cut-graph", dict(names=["w"], values=4, severity="warning")),
    "constant-term": (ConstantTerms, "cut-graph", dict(severity="warning")),
    "cleared-too-soon": (DiscardedGrads, "discarded-grad", dict(names=["w", "v"], cleared="optimizer.zero_grad()")),
    "replaced": (IdleOptimizers, "cut-graph", dict(names=["w"], optimizer="optimizer")),
    "masked": (MaskedGradients, "zero-gradient", dict(tensors=2, location="tensor.grad.mul_(0)")),
    "cancelled": (ZeroGradients, "zero-gradient", dict(operation="sub", flatness=Flatness.CANCELS)),
    "read-late": (LateReads, "non-leaf-grad", dict(expression="w", cleared="optimizer.zero_grad()")),
    "frozen-for-good": (Dropouts, "cut-graph", dict(names=["w"], frozen="w.requires_grad_(False)")),
    "no-backward": (IdleTraining, "untrained-parameter", dict(names=["w", "v"], step="optimizer.step()")),
    "rate-zero": (LostUpdates, "lost-update", dict(names=["w", "v"], rate=0, initial_rate=None)),
    "stray": (StrayGrads, "stray-grad", dict(names=["v"], served="for_w", comes_first=False)),
    "scaled": (ScaledGrads, "scaled-grad", dict(names=["w", "v"], scale=1024)),
    "remade": (RemadeOptimizers, "remade-optimizer", dict(class_name="Adam")),
    "made-in-forward": (LayersMadeInForward, "untrained-parameter", dict(name="torch.nn.Linear(2, 1)", values=3)),
    "softmax-twice": (DoubleSoftmax, "double-softmax", dict(classes=2, function="log_softmax")),
    "zero": (ZeroGradients, "zero-gradient", dict(starved=["w"], operation="round", flatness=Flatness.STEPS)),
    "faint": (FaintGradients, "zero-gradient", dict(names=["w"], severity="advice")),
    "nan": (NanGradients, "nan-gradient", dict(iteration=1, severity="warning")),
    "alias": (AliasedSnapshots, "aliased-snapshot", dict(name="before", taken="detach", use="compared")),
    "uncleared": (UnclearedGrad, "uncleared-grad", dict(names=["w", "v"], applied_in=2, step_in=3)),
    "unused": (UnusedGrads, "unused-grad", dict(names=["scale"], nbytes=8, severity="advice")),
}
CORRECT = [name for name in PROGRAMS if name not in EXPECTED]


@pytest.mark.parametrize("name", EXPECTED)
def test_the_rule_finds_the_facts(name):
    rule, kind, expected = EXPECTED[name]
    found = facts(name, rule)
    assert found["kind"] == kind
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize("name", EXPECTED)
def test_all_rules_together_find_that_fault_alone(name):
    _, kind, _ = EXPECTED[name]
    assert [one.kind.name for one in diagnoses(name)] == [kind]


@pytest.mark.parametrize("name", CORRECT)
def test_no_rule_finds_a_fault_in_a_correct_program(name):
    assert diagnoses(name) == []


def test_a_cut_is_forgotten_once_the_gradient_arrives():
    replay = Replay("cut-in-warm-up", [CutGraph])
    suspected = []
    replay.engine.suspect = lambda rule, suspicion: suspected.append(suspicion)
    replay.run()
    (suspicion,) = suspected
    assert not suspicion.is_due()
    assert suspicion.is_refuted(None)


def test_a_second_loop_starts_a_new_iteration():
    timeline = Replay("two-loops", []).run().timeline
    assert [run.iteration for run in timeline.passes] == [1, 2, 3, 1, 2, 3, 4]
    assert timeline.iteration == 7


def test_a_rule_that_raises_is_switched_off_and_the_others_go_on():
    class Broken(CutGraph):
        def pass_ended(self, view):
            raise KeyError("mine")

    replay = Replay("leak", [Broken, GraphLeaks]).run()
    assert [(rule, type(fault)) for rule, fault in replay.broken] == [(Broken, KeyError)]
    assert [one.kind.name for one in replay.diagnoses] == ["graph-leak"]
