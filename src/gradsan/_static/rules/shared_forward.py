"""Two backward passes go through one forward pass, and the first frees it."""

from __future__ import annotations

import ast

from gradsan._engine.diagnosis import Diagnosis
from gradsan._kinds.inferences import Premise
from gradsan._kinds.shared_forward import SharedForward, Stray
from gradsan._static.graph import BackwardCall, Binding, Node, Weight, reachable, reachable_weights
from gradsan._static.moments import Moment
from gradsan._static.record import ExecutionRecord, Fault
from gradsan._static.rules import naming, old_graph, places
from gradsan._static.rules.old_graph import OldGraph


def explain(record: ExecutionRecord, fault: Fault) -> Diagnosis:
    first, second = fault.earlier, fault.needed
    assert first

    def pick(node: Node) -> Binding | None:
        return next(iter(old_graph.lasting_bindings(node, second, lambda binding: binding.time < first.time)), None)

    old = OldGraph(record, fault, lambda node: first in node.passes, pick)
    repeated = first.at is second.at and first.frame is second.frame
    loss_uses_derivative = not first.accumulates and any(
        node.cause is first for node in reachable(second.roots, cuts=True)
    )
    updates_between = [update for update in record.updates if first.time < update.time < second.time]
    wasted = _wasted_pass(fault, old, updates_between)
    stray: Stray | None = None
    if wasted:
        stray = "first" if wasted is first else "second"
    same_loss = first.roots == second.roots and all(map(_takes_all_gradients, (first, second)))
    facts = SharedForward(
        names=old.names,
        location=old.location,
        built=old.built(old.location),
        first=places.apart(first, second),
        first_in=places.when(first, second) if repeated else None,
        retained=fault.symptom != "freed",
        second=places.apart(second, first),
        second_in=places.when(second, first) if repeated else None,
        repeated=repeated,
        same_loss=same_loss,
        # The record does not say whether `.grad` is cleared between the passes, so neither call is singled out.
        surplus="either" if same_loss and not updates_between and _optimizers_of(set(old.weights)) else None,
        derivative_feeds_loss=loss_uses_derivative,
        stray=stray,
        behind=naming.weight_names(record, old.weights),
        updated_between=bool(updates_between),
        update=places.place(updates_between[0]) if updates_between else None,
        only_added_up=first.accumulates and second.accumulates and first.roots != second.roots,
    )
    return old.diagnosis(facts, Premise.LOOP_REPEATS if repeated else Premise.BOTH_PASSES_RUN)


def _takes_all_gradients(backward: BackwardCall) -> bool:
    """Whether it is a plain `loss.backward()`, which no argument weighs or restricts."""
    call = backward.at
    if not backward.accumulates or not isinstance(call, ast.Call):
        return False
    return not call.args and all(keyword.arg == "retain_graph" for keyword in call.keywords)


def _wasted_pass(fault: Fault, old: OldGraph, updates_between: list[Moment]) -> BackwardCall | None:
    """The pass whose gradient for the shared weights is not wanted, since it is there for another optimizer."""
    first, second = fault.earlier, fault.needed
    assert first
    if not (first.accumulates and second.accumulates):
        return None
    shared = set(old.weights)
    shared_optimizers = _optimizers_of(shared)
    own = {backward: set(reachable_weights(backward.roots)) - shared for backward in (first, second)}
    if updates_between:
        # If the shared weights are updated between the passes, then it is the first that trains them.
        updated = any(write in updates_between for weight in shared for write in weight.storage.writes)
        wasted = second if updated else first
        return wasted if own[wasted] and shared_optimizers.isdisjoint(_optimizers_of(own[wasted])) else None
    for backward, other in ((first, second), (second, first)):
        serves_another_optimizer = not _optimizers_of(own[backward]) <= shared_optimizers
        if shared_optimizers and serves_another_optimizer and not own[other]:
            return backward
    return None


def _optimizers_of(weights: set[Weight]) -> set[object]:
    return {optimizer for weight in weights for optimizer in weight.optimizers}
