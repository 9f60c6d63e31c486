"""Mend a cut: keep the tensor where a number, a copy or `no_grad` took its place."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._repair.edit import Edit, quote, quotes, under
from gradsan._repair.edits import order
from gradsan._repair.edits.scene import Candidate, Scene
from gradsan._repair.project import brief, calls_in, keyword, last_word, method, reads, text, writes

_MATH = ("exp", "log", "log1p", "sqrt", "sin", "cos", "tan", "tanh")  # the same in math, NumPy and torch
_WRAPPERS = ("Parameter", "Variable", "tensor", "Tensor", "FloatTensor", "as_tensor", "float")


def cut(scene: Scene) -> Iterator[Candidate]:
    node = scene.location
    if node is None:
        return
    yield from order.create_graph(scene)
    yield from _grad_mode(scene, node)
    yield from _swapped_method(scene, node)
    yield from _unwrapped(scene, node)


def _grad_mode(scene: Scene, node: ast.AST) -> Iterator[Candidate]:
    statement, project = scene.statement, scene.project
    if not isinstance(node, ast.Call) or statement is None:
        return
    word = last_word(node.func)
    if isinstance(statement, ast.With) and len(statement.items) == 1 and word in ("no_grad", "inference_mode"):
        doubt = (
            ""
            if len(statement.body) == 1
            else f"which statements under {scene.line(statement)} should record gradients"
        )
        edit = scene.edit().replace(statement, quotes(statement.body))
        yield Candidate(f"remove `{brief(node)}` in {scene.line(node)}", edit, doubt=doubt)
    elif word == "set_grad_enabled" and isinstance(statement, ast.Expr):
        block = project.block(statement)
        rest = block[block.index(statement) + 1 :]
        if rest and not any(calls_in(one, "backward") for one in rest):
            edit = scene.edit()
            header = f"with {edit.module(node, 'torch')}.no_grad():"
            edit.replace_all([statement, *rest], under(header, quotes(rest)))
            yield Candidate(f"turn gradients off only for the block after {scene.line(node)}", edit)


def _swapped_method(scene: Scene, node: ast.AST) -> Iterator[Candidate]:
    if (owner := method(node, "sample")) is not None and isinstance(node, ast.Call):
        edit = scene.edit().replace(node.func, f"{quote(owner)}.rsample")
        yield Candidate(f"draw with `rsample` in {scene.line(node)}", edit)
    if isinstance(node, ast.Call) and _use_torch(edit := scene.edit(), node, "math"):
        yield Candidate(f"use torch's `{last_word(node.func)}` in {scene.line(node)}", edit)
    if (owner := method(node, "state_dict")) is not None:
        outer = scene.project.parent(scene.project.parent(node) or node)
        kept = "named_parameters" if method(outer, "items") else "parameters" if method(outer, "values") else None
        edit = scene.edit()
        if kept and outer:
            edit.replace(outer, f"{quote(owner)}.{kept}()")
        else:
            edit.replace(node, f"dict({quote(owner)}.named_parameters())")
        yield Candidate(f"use the parameters themselves in {scene.line(node)}, not `state_dict()`", edit)


def _use_torch(edit: Edit, node: ast.AST, *libraries: str) -> bool:
    """If the node calls a function of one of these libraries that torch has too, call torch's."""
    library = method(node, *_MATH)
    if library is None or text(library) not in libraries:
        return False
    edit.replace(library, edit.module(node, "torch"))
    return True


def _kept(node: ast.AST) -> ast.expr | None:
    """The tensor whose graph the node drops."""
    if isinstance(node, ast.Attribute) and node.attr == "data" and isinstance(node.ctx, ast.Load):
        return node.value
    if isinstance(node, ast.Call) and last_word(node.func) in _WRAPPERS and node.args:
        return node.args[0]
    return method(node, "item", "detach")


def _unwrapped(scene: Scene, node: ast.AST) -> Iterator[Candidate]:
    outer = scene.project.parent(node)
    node = outer if outer is not None and _kept(outer) is node and _kept(node) is None else node
    kept, edit, scope = _kept(node), scene.edit(), scene.project.scope(node)
    if kept is None or scene.statement is None:
        return
    title = f"keep `{brief(kept)}` itself in {scene.line(node)}"
    if isinstance(kept, ast.List | ast.Tuple | ast.ListComp) or scene.value(kept).kinds == {"list"}:
        edit.replace(node, _stacked(scene, edit, kept))
        title = f"build the tensor in {scene.line(node)} with `torch.stack`"
    else:
        while (inner := _kept(kept)) is not None:
            kept = inner
        edit.replace(node, quote(kept))
        for outer in scene.project.outwards(node):
            _use_torch(edit, outer, "math", "np", "numpy")
    # What was made from the numbers further on is now made from tensors.
    made = writes(scene.statement)
    for statement in (one for one in scene.project.statements(scope) if one.lineno >= scene.statement.lineno):
        if not isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr | ast.Return):
            continue
        if statement is not scene.statement and not reads(statement) & made:
            continue
        for call in calls_in(statement, "tensor", "Tensor", "FloatTensor"):
            holds = call.args and (reads(call.args[0]) & made or node in ast.walk(call.args[0]))
            if call is not node and holds:
                many = scene.value(call.args[0]).kinds <= {"list", "tuple"}
                edit.replace(call, _stacked(scene, edit, call.args[0]) if many else quote(call.args[0]))
        if isinstance(statement, ast.Expr) and method(statement.value, "requires_grad_"):
            edit.remove(statement)
        made |= writes(statement)
    if not any(keyword(node, name) for name in ("dtype", "device")) or isinstance(kept, ast.List):
        yield Candidate(title, edit)


def _stacked(scene: Scene, edit: Edit, node: ast.expr) -> str:
    torch = edit.module(node, "torch")
    if not isinstance(node, ast.List | ast.Tuple):
        return f"{torch}.stack({quote(node)})"
    rows = [row for row in node.elts if isinstance(row, ast.List | ast.Tuple)]
    cells = [cell for row in rows for cell in row.elts] if rows else node.elts
    model = next((cell for cell in cells if scene.value(cell).live), None)
    codes = [
        f"{torch}.full_like({quote(model)}, {text(cell)})" if model and not reads(cell) else quote(cell)
        for cell in cells
    ]
    return f"{torch}.stack([{', '.join(codes)}])" + (f".view({len(rows)}, {len(rows[0].elts)})" if rows else "")
