"""Leave a saved value alone: work out of place, or on a copy. The reference tells which edit changes nothing else."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._repair.edit import quote
from gradsan._repair.edits.nests import TENSORS
from gradsan._repair.edits.scene import Candidate, Scene
from gradsan._repair.project import brief, in_order, is_path, keyword, last_word, text, writes

OPERATORS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "**",
    ast.MatMult: "@",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.BitOr: "|",
    ast.BitAnd: "&",
    ast.BitXor: "^",
}
_NO_TWIN = ("copy_", "zero_", "fill_", "requires_grad_", "detach_", "normal_", "uniform_")


def out_of_place(scene: Scene) -> Iterator[Candidate]:
    yield from _rewrite_write(scene)
    yield from _without_flag(scene)
    yield from _copy_saved(scene)
    yield from _copy_written(scene)


def _is_in_place(node: ast.AST) -> bool:
    name = last_word(node.func) if isinstance(node, ast.Call) else ""
    return name.endswith("_") and not name.endswith("__") and name not in _NO_TWIN


def _rewrite_write(scene: Scene) -> Iterator[Candidate]:
    statement, edit = scene.statement, scene.edit()
    if statement is None:
        return
    title = f"make {scene.line(statement)} out of place"
    if isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name | ast.Attribute):
        name, operator = text(statement.target), OPERATORS.get(type(statement.op))
        if operator:
            yield Candidate(title, edit.replace(statement, f"{name} = {name} {operator} {quote(statement.value)}"))
        return
    calls = [
        call for call in ast.walk(scene.location or statement) if isinstance(call, ast.Call) and _is_in_place(call)
    ]
    if isinstance(statement, ast.Expr) and _is_in_place(statement.value):
        calls = [call for call in ast.walk(statement) if isinstance(call, ast.Call) and _is_in_place(call)]
    for function in (call.func for call in calls if isinstance(call.func, ast.Attribute)):
        edit.replace(function, f"{quote(function.value)}.{function.attr[:-1]}")
    if calls and isinstance(statement, ast.Expr):
        target = getattr(calls[-1].func, "value", None)
        target = calls[-1].args[0] if calls[-1].args and text(target or statement) in ("torch", "F") else target
        if target is None or not isinstance(target, ast.Name | ast.Attribute):
            return
        edit.replace(statement, f"{text(target)} = {quote(statement.value)}")
    if calls:
        yield Candidate(title, edit)


def _without_flag(scene: Scene) -> Iterator[Candidate]:
    """`inplace=True` in the statement, or where the module that it calls was made."""
    project, node = scene.project, scene.location
    if not isinstance(node, ast.Call):
        return

    def flagged(within: ast.AST) -> list[ast.Call]:
        calls = [call for call in ast.walk(within) if isinstance(call, ast.Call)]
        positional = [
            call for call in calls if "ReLU" in last_word(call.func) and call.args and text(call.args[-1]) == "True"
        ]
        return in_order([*positional, *(call for call in calls if keyword(call, "inplace"))])

    made = [one for one in project.everything(ast.Assign) if last_word(one.targets[0]) == last_word(node.func)]
    owner = project.around(node, ast.ClassDef)
    made.sort(key=lambda one: project.around(one, ast.ClassDef) is not owner)
    near = flagged(node) or [call for one in made for call in flagged(one)] or flagged(owner or project.home(node).tree)
    for calls in [*([call] for call in near[:4]), *[near] * (len(near) > 1)]:
        edit = scene.edit()
        for call in calls:
            edit.keyword(call, "inplace", None) if keyword(call, "inplace") else edit.replace(call.args[-1], "False")
        yield Candidate(f"remove `inplace=True` in {' and '.join(dict.fromkeys(map(scene.line, calls)))}", edit)


def _copy_saved(scene: Scene) -> Iterator[Candidate]:
    """Give the operation that saves the value a copy of its own."""
    built, project = scene.event("built"), scene.project
    statement = project.statement(built)
    if built is None or statement is None:
        return
    operands = [
        part
        for part in in_order(ast.walk(built))
        if isinstance(part, ast.expr) and (is_path(part) or isinstance(part, ast.Subscript))
    ]
    operands = [part for part in operands if (kinds := scene.value(part).kinds) and kinds <= TENSORS]
    operands = [part for part in operands if project.parent(part) not in operands]
    named = [part for part in operands if last_word(part) in scene.words]
    # A name for a part of the tensor, such as `row = table[i]`, is copied where it is given.
    for one in reversed(project.statements(project.scope(statement))):
        if isinstance(one, ast.Assign) and one.lineno < statement.lineno and writes(one) & set(map(text, operands)):
            view = scene.mentions(one.value) and isinstance(one.value, ast.Subscript | ast.Attribute | ast.Name)
            if view and scene.value(one.value).kinds <= TENSORS:
                yield _cloned(scene, [one.value])
    if named:
        yield _cloned(scene, named)
    for part in [part for part in operands if part not in named][:3]:
        yield _cloned(scene, [part])
    if isinstance(built, ast.expr) and (kinds := scene.value(built).kinds) and kinds <= TENSORS:
        yield _cloned(scene, [built])  # some operations save their own result


def _cloned(scene: Scene, parts: list[ast.expr]) -> Candidate:
    edit = scene.edit()
    for part in parts:
        edit.replace(part, f"{quote(part)}.clone()")
    return Candidate(f"use a copy of `{brief(parts[0])}` in {scene.line(parts[0])}", edit)


def _copy_written(scene: Scene) -> Iterator[Candidate]:
    statement = scene.statement
    for holder in (store.holder() for store in scene.stores[:1] if store.is_in_place()):
        if statement is not None and holder is not None and is_path(holder):
            name = text(holder)
            edit = scene.edit().before(statement, f"{name} = {name}.clone()")
            yield Candidate(f"copy `{name}` before {scene.line(statement)} writes into it", edit)
    if isinstance(scene.location, ast.Call):
        for given in [part for part in scene.location.args if (kinds := scene.value(part).kinds) and kinds <= TENSORS][
            :2
        ]:
            yield _cloned(scene, [given])
