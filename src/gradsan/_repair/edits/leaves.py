"""Leaves and their gradients: make a leaf, update one in place, retain a gradient, copy a snapshot."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._repair.edit import Edit, quote
from gradsan._repair.edits import detach
from gradsan._repair.edits.inplace import OPERATORS
from gradsan._repair.edits.nests import NEW_LEAF, TENSORS, Nests
from gradsan._repair.edits.scene import Candidate, Scene
from gradsan._repair.project import brief, calls_in, is_path, keyword, last_word, method, reads, text
from gradsan._words import quoted

_WITH_TWIN = ("clamp", "clip", "clamp_min", "clamp_max", "add", "sub", "mul", "div", "abs", "relu", "lerp", "renorm")


def make_leaf(scene: Scene) -> Iterator[Candidate]:
    statement = scene.statement
    value = statement.value if isinstance(statement, ast.Assign | ast.AnnAssign) else None
    if statement is not None and value is not None and len(scene.stores) == 1:
        title = f"make {scene.subject} a leaf in {scene.line(statement)}"
        made = calls_in(value, "Parameter")
        asking = [call for call in ast.walk(value) if keyword(call, "requires_grad") or method(call, "requires_grad_")]
        if len(made) == 1 and made[0] is not value and made[0].args:
            edit = scene.edit().replace(made[0], quote(made[0].args[0]))
            yield Candidate(title, edit.replace(value, f"{text(made[0].func)}({quote(value)})"))
        elif len(asking) == 1 and asking[0] is not value:
            edit, tensor = scene.edit(), method(asking[0], "requires_grad_")
            edit.replace(asking[0], quote(tensor)) if tensor else edit.keyword(asking[0], "requires_grad", None)
            yield Candidate(title, edit.replace(value, f"{quote(value)}.requires_grad_()"))
    yield from detach.at_store(scene, NEW_LEAF)


def _updates(scene: Scene) -> list[tuple[ast.Assign, ast.expr]]:
    """The finding's statement, and those next to it that update a tensor by its own gradient as well."""
    statement = scene.statement
    if not isinstance(statement, ast.Assign) or len(statement.targets) > 1 or not is_path(statement.targets[0]):
        return []

    def is_like(one: ast.stmt) -> bool:
        name = text(one.targets[0]) if isinstance(one, ast.Assign) else None
        return name in scene.names or (f"{name}.grad" in reads(one) and name in reads(one))

    block = scene.project.block(statement)
    start = end = block.index(statement)
    while start and is_like(block[start - 1]):
        start -= 1
    while end + 1 < len(block) and is_like(block[end + 1]):
        end += 1
    return [(one, one.targets[0]) for one in block[start : end + 1] if isinstance(one, ast.Assign)]


def _as_new_leaves(scene: Scene) -> Edit:
    edit = scene.edit()
    for statement, _ in _updates(scene):
        if scene.value(statement.value).kinds <= TENSORS:
            edit.replace(statement.value, quote(statement.value) + NEW_LEAF)
    return edit


def new_leaves(scene: Scene) -> Iterator[Candidate]:
    if (edit := _as_new_leaves(scene)).nodes:
        names = quoted(list(dict.fromkeys(text(target) for _, target in _updates(scene))))
        yield Candidate(f"make a new leaf of each new value of {names}", edit)
    else:
        yield from detach.at_store(scene, NEW_LEAF)


def update_in_place(scene: Scene) -> Iterator[Candidate]:
    updates = _updates(scene)
    if not updates:
        return
    statements = [statement for statement, _ in updates]
    names = list(dict.fromkeys(text(target) for _, target in updates))
    code = "\n".join(_in_place(statement.value, text(target)) for statement, target in updates)
    title = f"update {quoted(names)} in place, under `no_grad`"
    # Without an optimizer, each new value starts with no gradient and leaves the old value alone. So must this edit.
    held = any(track.held and track.name in scene.names for track in scene.run.tracks.values())
    same_as = (
        _as_new_leaves(scene)
        if any(fix.kind == "make-leaf" for fix in scene.finding.alternatives) and not held
        else None
    )
    yield Candidate(title, scene.edit().without_gradients(statements, code), same_as)
    if same_as is not None:
        clear = " = ".join(f"{name}.grad" for name in names) + " = None"
        edit = scene.edit().without_gradients(statements, code).after(statements[0], clear)
        yield Candidate(f"{title}, and clear {'its' if len(names) == 1 else 'their'} `.grad`", edit, same_as)


def _in_place(value: ast.expr, name: str) -> str:
    if isinstance(value, ast.BinOp) and text(value.left) == name and type(value.op) in OPERATORS:
        return f"{name} {OPERATORS[type(value.op)]}= {quote(value.right)}"
    receiver = method(value, *_WITH_TWIN)
    if isinstance(value, ast.Call) and receiver is not None:
        given = [*map(quote, value.args), *(f"{one.arg}={quote(one.value)}" for one in value.keywords)]
        if text(receiver) == name:
            return f"{name}.{last_word(value.func)}_({', '.join(given)})"
        if text(receiver) == "torch" and value.args and text(value.args[0]) == name:
            return f"{name}.{last_word(value.func)}_({', '.join(given[1:])})"
    return f"{name}.copy_({quote(value)})"


def write_without_gradients(scene: Scene) -> Iterator[Candidate]:
    """A leaf is changed in place while gradients are being recorded."""
    statement = scene.statement
    if statement is not None:
        by_gradient = any(name.endswith(".grad") for name in reads(statement))
        doubt = "" if by_gradient else f"whether {scene.line(statement)} is an update, or a part of the forward pass"
        edit = scene.edit().without_gradients([statement])
        yield Candidate(f"run {scene.line(statement)} under `no_grad`", edit, doubt=doubt)


def retain_grad(scene: Scene) -> Iterator[Candidate]:
    statement = scene.statement
    for store in scene.stores[:1]:
        if statement is None or store.target is None or not is_path(store.target):
            return
        name = text(store.target)
        code = f"{name}.retain_grad()"
        (answer,) = scene.beside([(statement, "after", name)])
        if "tensor" in answer.kinds or isinstance(scene.project.scope(statement), ast.FunctionDef):
            code = f"if {name}.requires_grad:\n    {code}"  # the function may also run under no_grad
        yield Candidate(
            f"call `{name}.retain_grad()` after {scene.line(statement)}", scene.edit().after(statement, code)
        )


def copy_snapshot(scene: Scene) -> Iterator[Candidate]:
    node = scene.location
    if isinstance(node, ast.Assign | ast.AnnAssign):
        node = node.value
    if not isinstance(node, ast.expr) or isinstance(getattr(node, "ctx", None), ast.Store):
        node = next((store.value for store in scene.stores), None)
    elif isinstance(scene.project.parent(node), ast.Expr) and isinstance(node, ast.Call) and node.args:
        node = node.args[-1]
    if node is None:
        return
    while (outer := scene.project.parent(scene.project.parent(node) or node)) and method(
        outer, "cpu", "numpy", "copy", "to"
    ):
        node = outer
    assert isinstance(node, ast.expr)
    title, shapes = f"copy `{brief(node)}` in {scene.line(node)}", scene.value(node).shapes
    kinds = scene.value(node).kinds
    if kinds == {"array"}:
        yield Candidate(title, scene.edit().replace(node, f"{quote(node)}.copy()"))
    elif kinds <= {"dict", "module", "other"} and not isinstance(node, ast.DictComp):
        edit, shallow = scene.edit(), method(node, "copy")
        if isinstance(node, ast.Call) and node.args and (shallow or last_word(node.func) in ("copy", "dict")):
            shallow = node.args[0]
        yield Candidate(title, edit.replace(node, f"{edit.module(node, 'copy')}.deepcopy({quote(shallow or node)})"))
    else:
        leaves = Nests(scene.edit(), node, wanted=("leaf", "graph")).needs(shapes)
        suffixes = (".detach().clone()", ".detach().clone().requires_grad_()") if leaves else (".clone()",)
        for suffix in suffixes:
            edit = scene.edit()
            if Nests(edit, node, suffix, TENSORS).inside(scene, node):
                yield Candidate(title + ", as a new leaf" * ("requires" in suffix), edit)
