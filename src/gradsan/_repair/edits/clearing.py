"""Move or remove a `zero_grad` that throws away gradients which no update has applied."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._repair.edit import quote
from gradsan._repair.edits.context import Candidate, EditContext
from gradsan._repair.edits.steps import cleared_by
from gradsan._repair.syntax import calls_in, nodes_in, statement_call
from gradsan._source.syntax import last_word
from gradsan._source.variables import reads, writes

# These calls belong to an update, as a step does.
_UPDATING = ("step", "update", "unscale_", "clip_grad_norm_", "clip_grad_value_", "zero_grad")


def once_for_each_update(context: EditContext) -> Iterator[Candidate]:
    project = context.project
    clearing, applied, needed = context.statement, context.event("applied"), context.event("needed")
    if clearing is None or applied is None or needed is None or cleared_by(clearing) is None:
        return
    steps = project.statements_of(project.in_scope_of(clearing, project.with_callers(applied)))
    passes = project.statements_of(project.in_scope_of(clearing, [needed, *context.passes_at(needed)]))
    if not steps or not passes:
        return
    block = project.block(clearing)
    if steps[0] in block:
        yield from _before_the_passes(context, clearing, passes[0], steps[0])
    else:
        yield from _after_the_step(context, clearing, passes[0], steps[0])


def _before_the_passes(
    context: EditContext, clearing: ast.stmt, backward: ast.stmt, step: ast.stmt
) -> Iterator[Candidate]:
    """The clearing stands between a pass and its update."""
    block = context.project.block(clearing)
    discarded = context.project.within(block, backward)
    if discarded is None:
        # The pass runs more often than this block, which must then start the next sum.
        if clearing.lineno < step.lineno:
            yield _moved_after(context, clearing, step)
        return
    if not discarded.lineno < clearing.lineno < step.lineno:
        return
    others = [one for one in block if cleared_by(one) == cleared_by(clearing) and one is not clearing]
    if any(not discarded.lineno < one.lineno < step.lineno for one in others):
        yield Candidate(f"remove the `zero_grad()` in {context.line(clearing)}", context.edit().delete(clearing))
        return
    first = discarded
    for one in reversed(block[: block.index(discarded)]):
        if context.steps_in([one]):
            break
        if calls_in(one, "backward"):
            first = one
    title = f"move the `zero_grad()` in {context.line(clearing)} before {context.line(first)}"
    yield Candidate(title, context.edit().remove(clearing).before(first, quote(clearing)))


def _after_the_step(
    context: EditContext, clearing: ast.stmt, backward: ast.stmt, step: ast.stmt
) -> Iterator[Candidate]:
    """The clearing runs for every pass, and the update less often."""
    doubt = ""
    if not _is_divided(context, backward) and not _is_guarded_update(context, step):
        doubt = "whether the passes should add up, or each should have a step of its own"
    if any(cleared_by(one) == cleared_by(clearing) for one in context.project.following(step)):
        title = f"remove the `zero_grad()` in {context.line(clearing)}"
        yield Candidate(title, context.edit().delete(clearing), doubt=doubt)
    else:
        yield _moved_after(context, clearing, step, doubt)


def _moved_after(context: EditContext, clearing: ast.stmt, step: ast.stmt, doubt: str = "") -> Candidate:
    title = f"move the `zero_grad()` in {context.line(clearing)} after the step in {context.line(step)}"
    return Candidate(title, context.edit().remove(clearing).after(step, quote(clearing)), doubt=doubt)


def _is_divided(context: EditContext, backward: ast.stmt) -> bool:
    """Whether the loss is divided by something that also decides when to step, or how often the pass runs."""
    block = context.project.block(backward)
    sources = [one for one in block[: block.index(backward)] if writes(one) & reads(backward)]
    divisors: set[str] = set()
    for one in [*sources, backward]:
        divisors.update(*(reads(part.right) for part in nodes_in(one, ast.BinOp) if isinstance(part.op, ast.Div)))
        if isinstance(one, ast.AugAssign) and isinstance(one.op, ast.Div):
            divisors |= reads(one.value)
    tests = [one.test for one in block if isinstance(one, ast.If) and calls_in(one, "step")]
    ranges = [loop.iter for loop in context.project.loops(backward)[:1] if isinstance(loop, ast.For)]
    return any(reads(header) & (divisors - {"self"}) for header in [*tests, *ranges])


def _is_guarded_update(context: EditContext, step: ast.stmt) -> bool:
    """Whether the step is under an `if` that is there for it alone, and not one for logging that it slipped into."""
    guard = context.project.parent(step)
    if not isinstance(guard, ast.If):
        return False
    return all(call and last_word(call.func) in _UPDATING for call in map(statement_call, guard.body))
