"""Gradients that are zero, are not cleared, or are not used."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._engine.diagnosis import Diagnosis
from gradsan._kinds.inferences import Premise
from gradsan._kinds.uncleared_grad import Uncleared as UnclearedFacts
from gradsan._kinds.unused_grad import UnusedGradient
from gradsan._kinds.zero_gradient import ZeroGradient
from gradsan._model.operations.nodes import Flatness
from gradsan._model.operations.values import FLAT
from gradsan._static.flow.values import Optimizer
from gradsan._static.graph import BackwardCall, Node, Weight, reachable_weights
from gradsan._static.moments import Moment
from gradsan._static.record import ExecutionRecord, Uncleared
from gradsan._static.rules import assumptions, naming, places


def zeros(record: ExecutionRecord) -> Iterator[Diagnosis]:
    """Every way back to weights that an optimizer steps leads through an operation such as `round`."""
    first_pass = {
        node: backward for backward in reversed(record.passes) for node in backward.walk.edges if node.op in FLAT
    }
    if not (first_pass and record.whole_program and record.complete):
        return
    roots = [root for backward in record.passes for root in backward.roots]
    reached_otherwise = set(reachable_weights(roots + record.escaped, seen=set(first_pass)))
    for node in sorted(first_pass, key=lambda node: node.time):
        stepped = [weight for weight in reachable_weights([node]) if weight.optimizers and weight.storage.writes]
        lost = [
            weight for weight in stepped if not (weight in reached_otherwise or weight.grad_accessed or weight.unseen)
        ]
        if lost:
            yield _zero(record, node, first_pass[node], lost)


def _zero(record: ExecutionRecord, node: Node, backward: BackwardCall, weights: list[Weight]) -> Diagnosis:
    names = naming.weight_names(record, weights)
    facts = ZeroGradient(
        starved=names,
        operation=node.op,
        flatness=Flatness.STEPS,
        result=naming.result_name(record, node),
        result_is_telling=True,
        lists_starved=False,
        location=places.place(node),
        needed=places.place(backward),
        iterations=None,
    )
    return Diagnosis(facts, weights, inference=assumptions.assumed(Premise.SHOULD_LEARN, weights=names))


def uncleared(record: ExecutionRecord) -> Iterator[Diagnosis]:
    if not record.complete:
        return
    events = [event for event in record.uncleared if not _across_calls(event.first, event.second)]
    first_by_update = {event.second.at: event for event in reversed(events)}
    weights_by_update: dict[ast.AST, list[Weight]] = {}
    for event in events:
        weights_by_update.setdefault(event.second.at, []).append(event.weight)
    for update, event in first_by_update.items():
        yield _uncleared(record, event, weights_by_update[update])


def _uncleared(record: ExecutionRecord, event: Uncleared, weights: list[Weight]) -> Diagnosis:
    _, first, added, second = event
    facts = UnclearedFacts(
        names=naming.weight_names(record, weights),
        by_hand=second.how != "step",
        optimizer=None,
        applied=places.place(first),
        applied_in=places.when(first, second),
        added=places.apart(added, first),
        added_in=places.when(added, first),
        step=places.place(second),
        step_in=places.when(second, first),
    )
    assumed = assumptions.assumed(Premise.NOT_CLEARED_ELSEWHERE, moments=[second])
    return Diagnosis(facts, weights, inference=assumed, symptom_of=("rebound-leaf",))


def _across_calls(first: Moment, second: Moment) -> bool:
    """Whether the moments lie in two calls by an unseen caller, who may clear the gradient in between."""
    return bool(first.iterations) and first.iterations[0].loop.implied and first.iterations[0] not in second.iterations


def unused(record: ExecutionRecord) -> Iterator[Diagnosis]:
    if record.unseen_update or not (record.whole_program and record.complete and record.updates):
        return
    judged: set[Weight] = set()
    for backward in record.passes:
        if not (backward.accumulates and _is_in_second_iteration(backward)):
            continue
        weights = [node.weight for node in backward.walk.edges if node.weight and not node.iterations]
        idle = [weight for weight in weights if weight not in judged and _is_idle(record, weight)]
        judged.update(weights)
        names = naming.weight_names(record, idle) if idle else []
        if names:
            facts = UnusedGradient(names=names, made=places.place(idle[0].node), needed=places.place(backward))
            yield Diagnosis(facts, idle, "advice", assumptions.assumed(Premise.NOT_USED_ELSEWHERE))


def _is_in_second_iteration(moment: Moment) -> bool:
    return bool(moment.iterations) and moment.iterations[-1].number == 2


def _is_idle(record: ExecutionRecord, weight: Weight) -> bool:
    """Whether the weight holds a gradient that certainly serves nothing."""
    is_used = weight.grad_accessed or weight.optimizers or weight.storage.writes
    may_be_used_unseen = weight.unseen or weight.escaped or any(_may_hold(one, weight) for one in record.optimizers)
    return weight.pending is not None and not (is_used or may_be_used_unseen or weight.origin)


def _may_hold(optimizer: Optimizer, weight: Weight) -> bool:
    """Whether the optimizer has weights that are not known, and is still in use once this one exists."""
    last_use = optimizer.steps[-1] if optimizer.steps else optimizer.made
    return not optimizer.complete and last_use.time > weight.node.time
