"""Move updates after the pass that needs the old weights, and keep that pass's gradient out of them."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from dataclasses import replace

from gradsan._repair.edit import quotes
from gradsan._repair.edits.context import Candidate, EditContext, Writer
from gradsan._repair.edits.steps import (
    cleared_by,
    held_by,
    holding_gradients,
    optimizers_stepped,
    stepped_by,
    until_next_pass,
)
from gradsan._repair.edits.stray import takes_inputs
from gradsan._repair.syntax import statement_call
from gradsan._words import quoted


def updates_later(context: EditContext, block: list[ast.stmt], backward: ast.stmt) -> Iterator[Candidate]:
    """`backward` is the statement of the block that runs the pass. A GAN's or a critic's step stands above it."""
    project = context.project
    call = context.event("needed")
    statement = project.statement(call)
    if call is None or statement is None or not takes_inputs(call) or not project.within([backward], call):
        return
    earlier = block[: block.index(backward)]
    changes = [project.statement(change) for change in context.events("overwritten")]
    updates = [one for one in earlier if one in changes]
    moved = optimizers_stepped(context, statement, updates)
    served = optimizers_stepped(context, statement, until_next_pass(context, statement))
    if not updates or len(moved) < len(updates) or not served or set(served) & set(moved):
        return

    # What waits for an update goes with it: the clearing of its gradients, and the step of a scheduler.
    after_first = earlier[earlier.index(updates[0]) :]
    optimizers = optimizers_stepped(context, statement, after_first)
    group: list[ast.stmt] = []
    for previous, one in zip([None, *after_first], after_first, strict=False):
        stepped = stepped_by(statement_call(one))
        is_scheduler = stepped is not None and stepped not in optimizers and previous in group
        if one in updates or is_scheduler or cleared_by(one) in _stepped_in(group):
            group.append(one)

    edit = context.edit().remove(*group).after(backward, quotes(group))
    edit.keyword(call, "inputs", held_by(context, statement, served))
    lines = " and ".join(map(context.line, updates))
    what = "update" if len(updates) == 1 else "updates"
    title = f"move the {what} in {lines} after the backward in {context.line(call)}, and give that `inputs=`"
    yield Candidate(title, edit)


def as_written(write: Writer) -> Writer:
    """The writer's edits. Where the earlier loss also trains the second model, the author is asked about that."""

    def written(context: EditContext) -> Iterator[Candidate]:
        for candidate in write(context):
            yield replace(candidate, doubt=candidate.doubt or _doubt(context))

    return written


def unmixed(write: Writer) -> Writer:
    """The writer's edits, with a clearing of what the earlier loss has left. There are none if it has left nothing."""

    def written(context: EditContext) -> Iterator[Candidate]:
        statement = context.project.statement(context.event("needed"))
        mixed = _mixed(context)
        if statement is None or not mixed:
            return
        for candidate in itertools.islice(write(context), 1):
            candidate.edit.before(statement, "\n".join(f"{name}.zero_grad()" for name in mixed))
            title = f"{candidate.title}; clear {quoted(mixed)} before {context.line(statement)}"
            yield replace(candidate, title=title, doubt=_doubt(context))

    return written


def _mixed(context: EditContext) -> list[str]:
    """The optimizers that wait for the failing pass, and already hold a gradient from the pass of another."""
    statement = context.project.statement(context.event("needed"))
    if statement is None:
        return []
    served = optimizers_stepped(context, statement, until_next_pass(context, statement))
    stepped = set(map(stepped_by, context.events("overwritten")))
    return holding_gradients(context, statement, [name for name in served if name not in stepped])


def _doubt(context: EditContext) -> str:
    mixed = _mixed(context)
    return f"whether {quoted(mixed)} should apply the gradient of the earlier loss too" if mixed else ""


def _stepped_in(statements: list[ast.stmt]) -> list[str]:
    return [name for one in statements if (name := stepped_by(statement_call(one)))]
