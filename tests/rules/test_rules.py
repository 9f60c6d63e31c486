"""Each rule, alone, on the recorded events of a small program: the facts that it establishes."""

import pytest
from rules.replay import PROGRAMS, Replay, diagnoses, facts

from gradsan._kinds.uncleared_grad import UnclearedGrad
from gradsan._model.operations.nodes import Flatness
from gradsan._rules.aliased_snapshot import AliasedSnapshots
from gradsan._rules.constant_terms import ConstantTerms
from gradsan._rules.cut_graph import CutGraph
from gradsan._rules.failures import Failures
from gradsan._rules.faint_gradient import FaintGradients
from gradsan._rules.graph_leak import GraphLeaks
from gradsan._rules.hidden_reuse import HiddenReuse
from gradsan._rules.idle_optimizer import IdleOptimizers
from gradsan._rules.nan_gradient import NanGradients
from gradsan._rules.needless_retain import NeedlessRetains
from gradsan._rules.non_leaf_grad import NonLeafGrads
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
    "cleared-too-soon": (IdleOptimizers, "cut-graph", dict(names=["w", "v"], step="optimizer.step()")),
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
