"""Code that applies a method such as `.detach()` to the tensors in a value, however they are nested."""

from __future__ import annotations

import ast
from collections.abc import Collection
from dataclasses import dataclass

from gradsan._repair.edit import Edit, quote, under
from gradsan._repair.edits.scene import Scene
from gradsan._repair.project import is_path, text
from gradsan._repair.trial.record import Shape

TENSORS = frozenset({"graph", "leaf", "tensor"})
DETACH, NEW_LEAF = ".detach()", ".detach().requires_grad_()"


@dataclass(frozen=True)
class Nests:
    """Writes into `edit`, for code that will stand in the file of the node `beside`."""

    edit: Edit
    beside: ast.AST
    suffix: str = DETACH
    wanted: Collection[str] = ("graph",)  # the kinds of tensor that need it

    def needs(self, shapes: Collection[Shape]) -> bool:
        return any(shape.kind in self.wanted or self.needs([part for _, part in shape.parts]) for shape in shapes)

    def expression(self, code: str, shapes: Collection[Shape], repeatable: bool = True, depth: int = 0) -> str | None:
        """The value of `code` with the method applied, or None where that cannot be written plainly."""
        if not self.needs(shapes):
            return code
        fitting, others = self._sorted(shapes)
        if others:
            inner = self.expression(code, fitting, True, depth)
            return f"{inner} if {self._test(code, fitting, others)} else {code}" if inner and repeatable else None
        kind = next(shape.kind for shape in sorted(fitting) if self.needs([shape]))
        if kind in TENSORS:
            return code + self.suffix
        parts = [part for shape in fitting for _, part in shape.parts]
        if kind in ("named", "record"):
            return self._fields(code, kind, fitting, depth) if repeatable else None
        name = ("t" if all(part.kind in TENSORS for part in parts) else "part") + (str(depth) if depth > 1 else "")
        name = "item" if name == "part" and depth else name
        inner = self.expression(name, parts, True, depth + 1)
        forms = {
            "tuple": f"tuple({inner} for {name} in {code})",
            "list": f"[{inner} for {name} in {code}]",
            "dict": f"{{key: {inner} for key, {name} in {code}.items()}}",
        }
        return forms.get(kind) if inner else None

    def statement(self, name: str, shapes: Collection[Shape]) -> str | None:
        """An assignment that leaves the name bound to the same values, with the method applied."""
        if not self.needs(shapes):
            return None
        fitting, others = self._sorted(shapes)
        value = self.expression(name, fitting)
        if value is None or "unbound" in others:
            return None
        return under(f"if {self._test(name, fitting, others)}:", f"{name} = {value}") if others else f"{name} = {value}"

    def inside(self, scene: Scene, node: ast.expr, spare: Collection[str] = ()) -> bool:
        """Edit an expression where it stands, at the smallest parts that will do. Those in `spare` are left alone."""
        shapes = scene.value(node).shapes
        parts: list[ast.expr] = []
        if isinstance(node, ast.Tuple | ast.List | ast.Dict):
            parts = node.values if isinstance(node, ast.Dict) else node.elts
        elif isinstance(node, ast.ListComp | ast.GeneratorExp | ast.DictComp):
            return self.inside(scene, node.value if isinstance(node, ast.DictComp) else node.elt, spare)
        elif isinstance(node, ast.IfExp):
            parts = [node.body, node.orelse]
        elif isinstance(node, ast.Call) and {shape.kind for shape in shapes} <= {"named", "record", "other"}:
            parts = [*node.args, *(given.value for given in node.keywords)]
        elif isinstance(node, ast.BinOp) and self.suffix == DETACH:
            live = [part for part in _operands(node) if scene.value(part).kinds & {"graph", "leaf"}]
            live = [part for part in live if text(part) not in spare]
            parts = live if len(live) == 1 and "leaf" not in scene.value(live[0]).kinds else []
        if parts:
            return any([self.inside(scene, part, spare) for part in parts])
        if isinstance(node, ast.Starred) or not self.needs(shapes) or text(node) in spare:
            return False
        code = self.expression(quote(node), shapes, is_path(node))
        return code is not None and bool(self.edit.replace(node, code))

    def _sorted(self, shapes: Collection[Shape]) -> tuple[list[Shape], set[str]]:
        """The shapes that are built like one which needs the method, and the kinds of the rest."""
        kind = next(shape.kind for shape in sorted(shapes) if self.needs([shape]))
        alike = next((kinds for kinds in (TENSORS, {"tuple", "list"}) if kind in kinds), {kind})
        return [shape for shape in shapes if shape.kind in alike], {shape.kind for shape in shapes} - set(alike)

    def _test(self, code: str, fitting: list[Shape], others: set[str]) -> str:
        if others == {"none"}:
            return f"{code} is not None"
        if fitting[0].kind in TENSORS:
            return f"{self.edit.module(self.beside, 'torch')}.is_tensor({code})"
        return f"isinstance({code}, {'dict' if fitting[0].kind == 'dict' else '(tuple, list)'})"

    def _fields(self, code: str, kind: str, shapes: list[Shape], depth: int) -> str | None:
        fields: dict[str, list[Shape]] = {}
        for name, part in (pair for shape in sorted(shapes) for pair in shape.parts):
            fields.setdefault(name, []).append(part)
        values = {
            name: self.expression(f"{code}.{name}", parts, True, depth + 1)
            for name, parts in fields.items()
            if self.needs(parts)
        }
        if None in values.values():
            return None
        given = ", ".join(f"{name}={value}" for name, value in values.items())
        if kind == "named":
            return f"{code}._replace({given})"
        return f"{self.edit.module(self.beside, 'dataclasses')}.replace({code}, {given})"


def _operands(node: ast.expr) -> list[ast.expr]:
    return [*_operands(node.left), *_operands(node.right)] if isinstance(node, ast.BinOp) else [node]
