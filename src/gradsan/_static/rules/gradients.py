"""Gradients that are zero, are not cleared, or are not used."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._findings import Finding, Fix
from gradsan._static.graph import BackwardCall, Node, Weight, reachable_weights
from gradsan._static.moments import Moment
from gradsan._static.pytorch import operations as ops
from gradsan._static.record import ExecutionRecord, Uncleared
from gradsan._static.rules import wording
from gradsan._words import quoted


def zeros(record: ExecutionRecord) -> Iterator[Finding]:
    """Every way back to weights that an optimizer steps leads through an operation such as `round`."""
    first_pass = {
        node: backward for backward in reversed(record.passes) for node in backward.walk.edges if node.op in ops.FLAT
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
            yield _zero_finding(record, node, first_pass[node], lost)
            return


def _zero_finding(record: ExecutionRecord, node: Node, backward: BackwardCall, weights: list[Weight]) -> Finding:
    who = wording.weights_text(record, weights)
    name = wording.result_name(record, node)
    return Finding(
        "zero-gradient",
        "warning",
        f"the only way back to {who} leads through `{node.op}`, whose gradient is zero everywhere",
        name,
        wording.place(node),
        "the gradient becomes zero here",
        (name,) if name else (),
        (wording.pass_event("needed", "gradient needed", backward, backward),),
        (wording.assumption(f"{who} should learn from this loss"),),
        Fix(
            "manual",
            "that keeps the forward values, and treats the step as the identity in backward",
            f"to let a gradient through, write `x + (x.{node.op}() - x).detach()`, or use a smooth function",
        ),
    )


def uncleared(record: ExecutionRecord) -> Iterator[Finding]:
    if not record.complete:
        return
    events = [event for event in record.uncleared if not _across_calls(event.first, event.second)]
    first_by_update = {event.second.at: event for event in reversed(events)}
    weights_by_update: dict[ast.AST, list[Weight]] = {}
    for event in events:
        weights_by_update.setdefault(event.second.at, []).append(event.weight)
    for update, event in first_by_update.items():
        yield _uncleared_finding(record, event, weights_by_update[update])


def _uncleared_finding(record: ExecutionRecord, event: Uncleared, weights: list[Weight]) -> Finding:
    names = wording.weight_names(record, weights)
    if event.second.how == "step":
        how = "call the optimizer's `zero_grad()` once per step"
    else:
        how = "set its `.grad` to None after each update"
    return Finding(
        "uncleared-grad",
        "warning",
        f"the gradient of {wording.weights_text(record, weights)} is not cleared between updates",
        names[0] if names else None,
        wording.place(event.second),
        "applies the earlier gradients again",
        tuple(names),
        (wording.pass_event("accumulated", "adds to the old gradient", event.added, event.first),),
        (
            "backward adds to `.grad`, and an update does not clear it",
            wording.assumption("no code that was not seen clears it", moments=[event.second]),
        ),
        Fix("reset", "each update then applies only its own gradient", f"to start from zero, {how}"),
    )


def _across_calls(first: Moment, second: Moment) -> bool:
    """Whether the moments lie in two calls by an unseen caller, who may clear the gradient in between."""
    return bool(first.iterations) and first.iterations[0].loop.implied and first.iterations[0] not in second.iterations


def unused(record: ExecutionRecord) -> Iterator[Finding]:
    updates_are_known = all(optimizer.complete for optimizer in record.optimizers) and not record.unseen_update
    if (
        not (record.whole_program and record.complete and updates_are_known and record.updates)
        or record.faults
        or record.non_leaves
    ):
        return
    backward = next(
        (backward for backward in record.passes if backward.accumulates and _is_in_second_iteration(backward)), None
    )
    if backward is None:
        return
    idle = [
        node.weight for node in backward.walk.edges if node.weight and not node.iterations and _is_idle(node.weight)
    ]
    names = wording.weight_names(record, idle) if idle else []
    if names:
        yield _unused_finding(backward, idle[0], names)


def _is_in_second_iteration(moment: Moment) -> bool:
    return bool(moment.iterations) and moment.iterations[-1].number == 2


def _is_idle(weight: Weight) -> bool:
    """Whether the weight holds a gradient that certainly serves nothing."""
    is_used = weight.grad_accessed or weight.optimizers or weight.storage.writes
    may_be_used_unseen = weight.unseen or weight.escaped
    return weight.pending is not None and not (is_used or may_be_used_unseen or weight.origin)


def _unused_finding(backward: BackwardCall, first: Weight, names: list[str]) -> Finding:
    return Finding(
        "unused-grad",
        "advice",
        f"each iteration computes a gradient for {quoted(names)}, which nothing updates or reads",
        names[0],
        wording.place(first.node),
        "requires grad",
        tuple(names),
        (wording.pass_event("accumulated", "its gradient is computed", backward, backward),),
        (wording.assumption("no code that was not seen uses the gradient"),),
        Fix(
            "detach",
            "training stays the same, in less time and memory",
            "to skip that work, call `requires_grad_(False)` on it, or use it under `torch.no_grad()`",
        ),
        (Fix("manual", "choose this if it should learn", "to train it, give it to an optimizer"),),
    )
