"""Gradients that do not arrive, are not cleared, or are not used."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._findings import Finding, Fix
from gradsan._static.graph import Weight, weights_behind
from gradsan._static.moments import Moment
from gradsan._static.pytorch import operations as ops
from gradsan._static.rules import wording as say
from gradsan._static.tape import Tape


def zeros(tape: Tape) -> Iterator[Finding]:
    """Every way back to weights that an optimizer steps leads through an operation such as `round`."""
    flat = {node: done for done in reversed(tape.passes) for node in done.walk.edges if node.op in ops.FLAT}
    if not (flat and tape.whole and tape.complete):
        return
    roots = [root for done in tape.passes for root in done.roots]
    reached = set(weights_behind(roots + tape.escaped, set(flat)))
    for node in sorted(flat, key=lambda node: node.time):
        stepped = [w for w in weights_behind([node]) if w.optimizers and w.storage.writes and not w.wanted]
        if lost := [weight for weight in stepped if weight not in reached and not weight.unseen]:
            who, name, location = say.weights_text(tape, lost), say.result_name(tape, node), say.place(node)
            yield Finding(
                "zero-gradient",
                "warning",
                f"the only way back to {who} leads through `{node.op}`, whose gradient is zero everywhere",
                name,
                location,
                "the gradient becomes zero here",
                (name,) if name else (),
                (say.pass_event("needed", "gradient needed", flat[node], flat[node]),),
                (say.assumption(f"{who} should learn from this loss")[0],),
                Fix(
                    "manual",
                    "that keeps the forward values, and treats the step as the identity in backward",
                    f"to let a gradient through, write `x + (x.{node.op}() - x).detach()`, or use a smooth function",
                ),
            )
            return


def uncleared(tape: Tape) -> Iterator[Finding]:
    by_step: dict[ast.AST, list[Weight]] = {}
    events = [event for event in tape.uncleared if not _across_calls(event.first, event.second)] * tape.complete
    for event in events:
        by_step.setdefault(event.second.at, []).append(event.weight)
    for event in {event.second.at: event for event in reversed(events)}.values():
        weights = by_step[event.second.at]
        names, location = say.weight_names(tape, weights), say.place(event.second)
        by_hand = event.second.how != "step"
        how = (
            "set its `.grad` to None after each update"
            if by_hand
            else "call the optimizer's `zero_grad()` once per step"
        )
        yield Finding(
            "uncleared-grad",
            "warning",
            f"the gradient of {say.weights_text(tape, weights)} is not cleared between updates",
            next(iter(names), None),
            location,
            "applies the earlier gradients again",
            tuple(names),
            (say.pass_event("accumulated", "adds to the old gradient", event.added, event.first),),
            (
                "backward adds to `.grad`, and an update does not clear it",
                say.assumption("no code that was not seen clears it", moments=[event.second])[0],
            ),
            Fix("reset", "each update then applies only its own gradient", f"to start from zero, {how}"),
        )


def _across_calls(first: Moment, second: Moment) -> bool:
    return bool(first.turns) and first.turns[0].loop.implied and first.turns[0] not in second.turns


def unused(tape: Tape) -> Iterator[Finding]:
    known = all(optimizer.complete for optimizer in tape.optimizers) and not tape.unseen_update
    repeated = [done for done in tape.passes if done.accumulates and done.turns and done.turns[-1].number == 2]
    if not (tape.whole and tape.complete and known and tape.updates and repeated) or tape.faults or tape.non_leaves:
        return
    done = repeated[0]
    idle = [
        weight
        for node in done.walk.edges
        if (weight := node.weight) and not (node.turns or weight.unseen or weight.wanted or weight.optimizers)
        if not weight.storage.writes and weight.pending and not (weight.origin or weight.handed_over)
    ]
    if idle and (names := say.weight_names(tape, idle)):
        yield Finding(
            "unused-grad",
            "advice",
            f"each iteration computes a gradient for {say.weights_text(tape, idle)}, which nothing updates or reads",
            names[0],
            say.place(idle[0].node),
            "requires grad",
            tuple(names),
            (say.pass_event("accumulated", "its gradient is computed", done, done),),
            (say.assumption("no code that was not seen uses the gradient")[0],),
            Fix(
                "detach",
                "training stays the same, in less time and memory",
                "to skip that work, call `requires_grad_(False)` on it, or use it under `torch.no_grad()`",
            ),
            (Fix("manual", "choose this if it should learn", "to train it, give it to an optimizer"),),
        )
