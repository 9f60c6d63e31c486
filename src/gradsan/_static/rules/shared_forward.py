"""Two backward passes go through one forward pass, and the first frees it."""

from __future__ import annotations

from gradsan._findings import Finding, Fix
from gradsan._static.graph import BackwardCall, Binding, Node, Weight, reachable, reachable_weights
from gradsan._static.moments import Moment
from gradsan._static.record import ExecutionRecord, Fault
from gradsan._static.rules import lifetime_wording, old_graph, wording
from gradsan._static.rules.old_graph import OldGraph


def explain(record: ExecutionRecord, fault: Fault) -> Finding:
    first, second = fault.earlier, fault.needed
    assert first

    def pick(node: Node) -> Binding | None:
        return next(iter(old_graph.lasting_bindings(node, second, lambda binding: binding.time < first.time)), None)

    old = OldGraph(fault, lambda node: first in node.passes, pick)
    repeated = first.at is second.at and first.frame is second.frame
    loss_uses_derivative = not first.accumulates and any(
        node.cause is first for node in reachable(second.roots, cuts=True)
    )
    updates_between = [update for update in record.updates if first.time < update.time < second.time]
    wasted = _wasted_pass(fault, old, updates_between)
    can_merge = not repeated and first.accumulates and second.accumulates and first.roots != second.roots

    who = old.subject
    passes = "each iteration runs a backward pass" if repeated else "two backward passes run"
    message = f"{passes} through the graph of {who}, and the first frees it"
    claim = lifetime_wording.LOOP_REPEATS if repeated else "both passes run"
    finding = lifetime_wording.base_finding("shared-forward", message, "graph built once", fault, old, claim)
    first_line, second_line = (wording.line(event.place, old.location) for event in finding.events[-2:])
    if loss_uses_derivative:
        why = f"the loss on {second_line} is computed from that derivative, and without this cannot train through it"
        return lifetime_wording.with_fix(
            finding, Fix("reconnect", why, f"to keep the graph, give `create_graph=True` on {first_line}")
        )
    if wasted:
        where = first_line if wasted is first else second_line
        weights = wording.weights_text(record, old.weights)
        why = f"that pass serves other weights, and {weights} should not learn from it"
        action = f"to stop the pass on {where} short of the shared graph, detach {who} where that loss uses it"
        note = f"`retain_graph=True` is no repair: it would give {weights} a gradient that belongs to another loss"
        if updates_between:
            note += ", or fail on updated weights"
        return lifetime_wording.with_fix(finding, Fix("detach", why, action), note=note)
    if updates_between:
        why = f"an update on {wording.line(wording.place(updates_between[0]), old.location)} comes between the passes"
        return lifetime_wording.with_fix(
            finding, Fix("recompute", why, f"to give the second pass its own graph, compute {who} again")
        )
    retain = Fix(
        "retain",
        "the same graph is meant to be walked again, and no update comes between",
        "to keep the graph for the next pass, give `retain_graph=True` to every pass but the last",
    )
    if not can_merge:
        return lifetime_wording.with_fix(finding, retain)
    merge = Fix(
        "merge-backward",
        "no update comes between, so the gradients are the same",
        "to walk the graph once, add the two losses and call backward on their sum",
    )
    return lifetime_wording.with_fix(finding, merge, retain)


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
