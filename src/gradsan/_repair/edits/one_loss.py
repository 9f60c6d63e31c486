"""Detach a tensor in one of two losses that share its graph."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._repair.edits import detach
from gradsan._repair.edits.context import Candidate, EditContext
from gradsan._repair.edits.nests import NestEditor, detach_each
from gradsan._repair.syntax import brief, is_path, is_target, nodes_in
from gradsan._source.syntax import last_word, text
from gradsan._source.variables import reads, writes


def shared(context: EditContext) -> Iterator[Candidate]:
    """One of two losses has no use for the shared graph. Detach in that loss, at each of its uses."""
    use = context.project.statement(context.event("used"))
    if use is not None:
        yield from _in_statement(context, use)
        yield from detach.at_use(context)
        yield from _throughout_loss(context, use)
    yield from _between_stages(context)
    yield from _any_argument(context)


def _in_statement(context: EditContext, use: ast.stmt) -> Iterator[Candidate]:
    """Detach all reads of the tensor in the statement that uses it, if there are several."""
    if not context.mentions(use):
        # The tensor goes by another name here, which the later candidates must know too.
        context.words += [last_word(part) for part in detach.live_operands(context, context.event("used") or use)]
    edit = context.edit()
    parts = context.live_mentions(use)
    if len(parts) > 1 and all(detach_each(context, edit, use, parts)):
        yield Candidate(f"detach `{brief(parts[0])}` in {context.line(use)}", edit)


def _throughout_loss(context: EditContext, use: ast.stmt) -> Iterator[Candidate]:
    """Detach the tensor in every statement that goes into the loss of the next backward call."""
    project = context.project
    block = project.block(use)
    marked = (project.statement(context.event("freed", "retained")), context.event("needed"))
    passes = [statement for node in marked if (statement := project.within(block, node))]
    later = [one for one in passes if one.lineno >= use.lineno]
    if not later:
        return
    previous_line = max((one.lineno for one in passes if one.lineno < use.lineno), default=0)
    parts = [part for one in _feeding(block, later[0], previous_line) for part in context.live_mentions(one)]
    edit = context.edit()
    if len(parts) > 1 and all(detach_each(context, edit, use, parts)):
        yield Candidate(f"detach {context.subject} wherever the loss in {context.line(later[0])} uses it", edit)


def _between_stages(context: EditContext) -> Iterator[Candidate]:
    """In a loop such as `for block in blocks: x = block(x)`, each stage may have a loss of its own."""
    statement = context.statement
    if statement is None or not context.project.loops(statement):
        return
    if not any(store.feeds_itself() for store in context.stores):
        return
    edit = context.edit()
    changed = [NestEditor(edit, part).inside(context, part) for part in context.mentions(statement)]
    if any(changed):
        yield Candidate(
            f"detach {context.subject} where {context.line(statement)} takes it from the stage before", edit
        )


def _any_argument(context: EditContext) -> Iterator[Candidate]:
    """Guess at each argument in turn. Where the stray gradient was thrown away, the reference can confirm a guess."""
    passes = [*context.backward, *context.passes_at(context.event("freed", "retained"))]
    for backward in context.project.statements_of(passes):
        feeding = [one for one in _feeding(context.project.block(backward), backward) if one is not context.statement]
        calls = [call for one in feeding for call in nodes_in(one, ast.Call)]
        arguments = [argument for call in calls for argument in call.args if context.mentions(argument)]
        for argument in arguments:
            edit = context.edit()
            if NestEditor(edit, argument).inside(context, argument):
                yield Candidate(f"detach `{brief(argument)}` in {context.line(argument)}", edit, guess=True)


def stepped(context: EditContext) -> Iterator[Candidate]:
    """An optimizer has stepped weights that the loss used, and the loss needs only the value that they computed."""
    built = context.event("built")
    statement = context.project.statement(built)
    if built is None or statement is None:
        return
    names = {text(part) for part in ast.walk(statement) if is_target(part)}
    block = context.project.block(statement)
    backward = context.project.first_within(block, context.backward)
    feeding = _feeding(block, backward, statement.lineno) if backward else []
    for one in reversed(feeding):
        parts = [part for part in nodes_in(one, ast.expr) if is_path(part) and text(part) in names]
        parts = [part for part in parts if isinstance(getattr(part, "ctx", None), ast.Load)]
        edit = context.edit()
        if parts and all(detach_each(context, edit, one, parts)):
            yield Candidate(f"detach `{text(parts[0])}` in {context.line(one)}", edit)
            # This statement may serve the other loss too, so its result is offered for detaching further down.
            names |= {text(target) for target in getattr(one, "targets", ())}
    edit = context.edit()
    if isinstance(built, ast.expr) and NestEditor(edit, built).inside(context, built):
        yield Candidate(f"detach `{brief(built)}` in {context.line(built)}", edit)


def _feeding(block: list[ast.stmt], last: ast.stmt, after_line: int = 0) -> list[ast.stmt]:
    """A statement and, going upwards in its block as far as `after_line`, those whose results it needs."""
    found = [last]
    needed = reads(last)
    for one in reversed(block[: block.index(last)]):
        if one.lineno > after_line and writes(one) & needed:
            found.append(one)
            needed |= reads(one)
    return found
