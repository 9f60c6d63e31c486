"""Remove the second call of backward on one loss."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._repair.edit import quotes
from gradsan._repair.edits.context import Candidate, EditContext
from gradsan._repair.edits.steps import cleared_by, optimizers_stepped, until_next_pass
from gradsan._repair.syntax import statement_call
from gradsan._source.syntax import last_word


def remove(context: EditContext) -> Iterator[Candidate]:
    project = context.project
    surplus = project.statement(context.event("surplus"))
    call = statement_call(surplus)
    if surplus is None or call is None or "backward" not in last_word(call.func):
        return
    if context.steps_in([surplus]):
        return  # This helper makes an update too, which must stay.
    edit = context.edit().delete(surplus)
    title = f"remove the call of backward in {context.line(surplus)}"
    first = project.within(project.block(surplus), context.event("freed", "retained"))
    if first is not None and (clearings := _late_clearings(context, first, surplus)):
        edit.remove(*clearings).before(first, quotes(clearings))
        title += f", and clear the gradients before {context.line(first)}"
    yield Candidate(title, edit)


def _late_clearings(context: EditContext, first: ast.stmt, second: ast.stmt) -> list[ast.stmt]:
    """The statements between two passes that would leave the updates after the second without a gradient."""
    between = [one for one in context.project.following(first) if one.lineno < second.lineno]
    clearings = [one for one in between if cleared_by(one)]
    if not clearings:
        return []
    waiting = optimizers_stepped(context, first, until_next_pass(context, second))
    return [one for one in clearings if cleared_by(one) in waiting]
