"""Gradients that are zero, are not cleared, or are not used."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._findings import Finding, Fix
from gradsan._static.graph import Node, Pass, Weight, weights_behind
from gradsan._static.moments import Moment
from gradsan._static.pytorch import operations as ops
from gradsan._static.rules import wording as say
from gradsan._static.tape import Tape, Uncleared
from gradsan._words import quoted


def zeros(tape: Tape) -> Iterator[Finding]:
    """Every way back to weights that an optimizer steps leads through an operation such as `round`."""
    first_pass = {node: done for done in reversed(tape.passes) for node in done.walk.edges if node.op in ops.FLAT}
    if not (first_pass and tape.whole and tape.complete):
        return
    roots = [root for done in tape.passes for root in done.roots]
    reached_otherwise = set(weights_behind(roots + tape.escaped, seen=set(first_pass)))
    for node in sorted(first_pass, key=lambda node: node.time):
        stepped = [weight for weight in weights_behind([node]) if weight.optimizers and weight.storage.writes]
        lost = [weight for weight in stepped if not (weight in reached_otherwise or weight.wanted or weight.unseen)]
        if lost:
            yield _zero_finding(tape, node, first_pass[node], lost)
            return


def _zero_finding(tape: Tape, node: Node, done: Pass, weights: list[Weight]) -> Finding:
    who = say.weights_text(tape, weights)
    name = say.result_name(tape, node)
    return Finding(
        "zero-gradient",
        "warning",
        f"the only way back to {who} leads through `{node.op}`, whose gradient is zero everywhere",
        name,
        say.place(node),
        "the gradient becomes zero here",
        (name,) if name else (),
        (say.pass_event("needed", "gradient needed", done, done),),
        (say.assumption(f"{who} should learn from this loss"),),
        Fix(
            "manual",
            "that keeps the forward values, and treats the step as the identity in backward",
            f"to let a gradient through, write `x + (x.{node.op}() - x).detach()`, or use a smooth function",
        ),
    )


def uncleared(tape: Tape) -> Iterator[Finding]:
    if not tape.complete:
        return
    events = [event for event in tape.uncleared if not _across_calls(event.first, event.second)]
    first_by_update = {event.second.at: event for event in reversed(events)}
    weights_by_update: dict[ast.AST, list[Weight]] = {}
    for event in events:
        weights_by_update.setdefault(event.second.at, []).append(event.weight)
    for update, event in first_by_update.items():
        yield _uncleared_finding(tape, event, weights_by_update[update])


def _uncleared_finding(tape: Tape, event: Uncleared, weights: list[Weight]) -> Finding:
    names = say.weight_names(tape, weights)
    if event.second.how == "step":
        how = "call the optimizer's `zero_grad()` once per step"
    else:
        how = "set its `.grad` to None after each update"
    return Finding(
        "uncleared-grad",
        "warning",
        f"the gradient of {say.weights_text(tape, weights)} is not cleared between updates",
        names[0] if names else None,
        say.place(event.second),
        "applies the earlier gradients again",
        tuple(names),
        (say.pass_event("accumulated", "adds to the old gradient", event.added, event.first),),
        (
            "backward adds to `.grad`, and an update does not clear it",
            say.assumption("no code that was not seen clears it", moments=[event.second]),
        ),
        Fix("reset", "each update then applies only its own gradient", f"to start from zero, {how}"),
    )


def _across_calls(first: Moment, second: Moment) -> bool:
    """Whether the moments lie in two calls by an unseen caller, who may clear the gradient in between."""
    return bool(first.turns) and first.turns[0].loop.implied and first.turns[0] not in second.turns


def unused(tape: Tape) -> Iterator[Finding]:
    updates_are_known = all(optimizer.complete for optimizer in tape.optimizers) and not tape.unseen_update
    if not (tape.whole and tape.complete and updates_are_known and tape.updates) or tape.faults or tape.non_leaves:
        return
    done = next((done for done in tape.passes if done.accumulates and _is_in_second_iteration(done)), None)
    if done is None:
        return
    idle = [node.weight for node in done.walk.edges if node.weight and not node.turns and _is_idle(node.weight)]
    names = say.weight_names(tape, idle) if idle else []
    if names:
        yield _unused_finding(done, idle[0], names)


def _is_in_second_iteration(moment: Moment) -> bool:
    return bool(moment.turns) and moment.turns[-1].number == 2


def _is_idle(weight: Weight) -> bool:
    """Whether the weight holds a gradient that certainly serves nothing."""
    is_used = weight.wanted or weight.optimizers or weight.storage.writes
    may_be_used_unseen = weight.unseen or weight.handed_over
    return weight.pending is not None and not (is_used or may_be_used_unseen or weight.origin)


def _unused_finding(done: Pass, first: Weight, names: list[str]) -> Finding:
    return Finding(
        "unused-grad",
        "advice",
        f"each iteration computes a gradient for {quoted(names)}, which nothing updates or reads",
        names[0],
        say.place(first.node),
        "requires grad",
        tuple(names),
        (say.pass_event("accumulated", "its gradient is computed", done, done),),
        (say.assumption("no code that was not seen uses the gradient"),),
        Fix(
            "detach",
            "training stays the same, in less time and memory",
            "to skip that work, call `requires_grad_(False)` on it, or use it under `torch.no_grad()`",
        ),
        (Fix("manual", "choose this if it should learn", "to train it, give it to an optimizer"),),
    )
