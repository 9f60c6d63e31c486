"""State that a closure keeps in a `nonlocal` variable, which the training loop cannot reach by any name."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from gradsan._repair.edit import quote, under
from gradsan._repair.edits.context import Candidate, EditContext
from gradsan._repair.edits.graph_statements import can_repeat
from gradsan._repair.edits.nests import NestEditor
from gradsan._repair.syntax import is_path, nodes_in
from gradsan._source.syntax import text
from gradsan._source.variables import writes
from gradsan._words import quoted


class _Closure(NamedTuple):
    function: ast.FunctionDef
    factory: ast.FunctionDef
    variables: list[str]  # those at fault


def detach(context: EditContext) -> Iterator[Candidate]:
    closure = _closure(context)
    if closure is None or context.statement is None:
        return
    answers = context.values_at((context.statement, "after", name) for name in closure.variables)
    edit = context.edit()
    code = NestEditor(edit, closure.function).statements(closure.variables, answers)
    if code is not None:
        for candidate in _with_function(context, closure, "detach_state", code):
            candidate.edit.preceded.update(edit.preceded)  # the imports that the code needs
            yield candidate


def reset(context: EditContext) -> Iterator[Candidate]:
    closure = _closure(context)
    if closure is None:
        return
    starts = [one for one in closure.factory.body if writes(one) & set(closure.variables)]
    are_plain = all(isinstance(one, ast.Assign) and writes(one) <= set(closure.variables) for one in starts)
    if starts and are_plain and all(map(can_repeat, starts)):
        yield from _with_function(context, closure, "reset_state", "\n".join(map(quote, starts)))


def _closure(context: EditContext) -> _Closure | None:
    if context.statement is None:
        return None
    function = context.project.scope(context.statement)
    factory = context.project.scope(function)
    if not isinstance(function, ast.FunctionDef) or not isinstance(factory, ast.FunctionDef):
        return None
    shared = {name for one in nodes_in(function, ast.Nonlocal) for name in one.names}
    variables = [word for word in context.words if word in shared]
    # Where the factory trains too, the variables are its own, and an ordinary edit reaches them.
    if not variables or any(context.project.scope(call) is factory for call in context.backward):
        return None
    return _Closure(function, factory, variables)


def _with_function(context: EditContext, closure: _Closure, name: str, code: str) -> Iterator[Candidate]:
    """Attach a function that runs the code to the closure, and call that between iterations."""
    project = context.project
    function, factory, variables = closure
    if any(node.id == name for node in nodes_in(factory, ast.Name)):
        return
    assignments = [project.parent(call) for call in project.callers(factory)]
    holders = [text(one.targets[0]) for one in assignments if isinstance(one, ast.Assign) and is_path(one.targets[0])]
    if not holders or len(holders) < len(assignments):
        return
    definition = under(f"def {name}():", f"nonlocal {', '.join(variables)}\n{code}")
    for at in context.iteration_ends:
        if not all(context.holds(at, "after", [f"{holder}.__name__ == {function.name!r}" for holder in holders])):
            continue
        edit = context.edit().after(function, f"\n{definition}\n\n{function.name}.{name} = {name}")
        edit.after(at, "\n".join(f"{holder}.{name}()" for holder in dict.fromkeys(holders)))
        action = f"detach {quoted(variables)}" if name == "detach_state" else f"start {quoted(variables)} afresh"
        yield Candidate(f"{action} after {context.line(at)}, through a new function `{name}`", edit)
