"""Code that applies a method such as `.detach()` to the tensors in a value, however they are nested."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from gradsan._repair.edit import Edit, quote, under
from gradsan._repair.edits.context import EditContext
from gradsan._repair.syntax import arguments_of, is_path
from gradsan._repair.trial.record import TENSORS, Answer, Shape
from gradsan._source.syntax import text

DETACH = ".detach()"
NEW_LEAF = ".detach().requires_grad_()"


@dataclass(frozen=True)
class NestEditor:
    """Writes code that appends `suffix` to tensors, for a place near the node `beside`. Changes go into `edit`."""

    edit: Edit
    beside: ast.AST
    suffix: str = DETACH
    wanted: Collection[str] = ("graph",)  # the kinds of tensor that need it

    def needs(self, shapes: Collection[Shape]) -> bool:
        """Whether a value of one of these shapes holds a tensor that needs the suffix."""
        return any(shape.kind in self.wanted or self.needs([part for _, part in shape.parts]) for shape in shapes)

    def expression(self, code: str, shapes: Collection[Shape], repeatable: bool = True, depth: int = 0) -> str | None:
        """The value of `code` with the method applied, or None where that cannot be written plainly.

        `repeatable` says that `code` may be evaluated more than once, and `depth` counts the containers around it.
        """
        if not self.needs(shapes):
            return code
        fitting, others = self._partition(shapes)
        if others:
            inner = self.expression(code, fitting, depth=depth)
            if inner is None or not repeatable:
                return None
            return f"{inner} if {self._test(code, fitting, others)} else {code}"
        kind = self._kind_in_need(fitting)
        if kind in TENSORS:
            return code + self.suffix
        if kind in ("named", "record"):
            return self._fields(code, kind, fitting, depth) if repeatable else None
        parts = [part for shape in fitting for _, part in shape.parts]
        name = _item_name(parts, depth)
        inner = self.expression(name, parts, depth=depth + 1)
        if inner is None:
            return None
        forms = {
            "tuple": f"tuple({inner} for {name} in {code})",
            "list": f"[{inner} for {name} in {code}]",
            "dict": f"{{key: {inner} for key, {name} in {code}.items()}}",
        }
        return forms.get(kind)

    def statement(self, name: str, shapes: Collection[Shape]) -> str | None:
        """An assignment that leaves the name bound to the same values, with the method applied."""
        if not self.needs(shapes):
            return None
        fitting, others = self._partition(shapes)
        value = self.expression(name, fitting)
        if value is None or "unbound" in others:
            return None
        assignment = f"{name} = {value}"
        if others:
            return under(f"if {self._test(name, fitting, others)}:", assignment)
        return assignment

    def statements(self, names: Sequence[str], answers: Sequence[Answer]) -> str | None:
        """An assignment for each name whose value has a graph, or None if none has or one cannot be written."""
        codes = []
        for name, answer in zip(names, answers, strict=True):
            if answer.live:
                code = self.statement(name, answer.shapes)
                if code is None:
                    return None
                codes.append(code)
        return "\n".join(codes) or None

    def inside(self, context: EditContext, node: ast.expr, spare: Collection[str] = ()) -> bool:
        """Edit an expression where it stands, at the smallest parts that will do, and say whether anything changed.

        Parts whose text is in `spare` are left alone.
        """
        shapes = context.value(node).shapes
        parts = self._parts(context, node, spare)
        if parts:
            changed = [self.inside(context, part, spare) for part in parts]
            return any(changed)
        if isinstance(node, ast.Starred) or not self.needs(shapes) or text(node) in spare:
            return False
        code = self.expression(quote(node), shapes, repeatable=is_path(node))
        if code is None:
            return False
        self.edit.replace(node, code)
        return True

    def _parts(self, context: EditContext, node: ast.expr, spare: Collection[str]) -> list[ast.expr]:
        """The parts that can be edited in place of the whole expression, if there are any."""
        if isinstance(node, ast.Tuple | ast.List):
            return node.elts
        if isinstance(node, ast.Dict):
            return node.values
        if isinstance(node, ast.ListComp | ast.GeneratorExp):
            return [node.elt]
        if isinstance(node, ast.DictComp):
            return [node.value]
        if isinstance(node, ast.IfExp):
            return [node.body, node.orelse]
        if isinstance(node, ast.Call) and context.value(node).kinds <= {"named", "record", "other"}:
            return arguments_of(node)  # The call probably makes an object that keeps its arguments.
        if isinstance(node, ast.BinOp) and self.suffix == DETACH:
            live = [part for part in _operands(node) if context.value(part).kinds & {"graph", "leaf"}]
            live = [part for part in live if text(part) not in spare]
            if len(live) == 1 and "leaf" not in context.value(live[0]).kinds:
                return live
        return []

    def _kind_in_need(self, shapes: Collection[Shape]) -> str:
        return next(shape.kind for shape in sorted(shapes) if self.needs([shape]))

    def _partition(self, shapes: Collection[Shape]) -> tuple[list[Shape], set[str]]:
        """The shapes that are built like one which needs the method, and the kinds of the rest."""
        kind = self._kind_in_need(shapes)
        alike = {kind}
        if kind in TENSORS:
            alike = set(TENSORS)
        elif kind in ("tuple", "list"):
            alike = {"tuple", "list"}
        fitting = [shape for shape in shapes if shape.kind in alike]
        others = {shape.kind for shape in shapes} - alike
        return fitting, others

    def _test(self, code: str, fitting: list[Shape], others: set[str]) -> str:
        """A condition that is true for the fitting shapes, and false for the other kinds."""
        if others == {"none"}:
            return f"{code} is not None"
        if fitting[0].kind in TENSORS:
            return f"{self.edit.module(self.beside, 'torch')}.is_tensor({code})"
        return f"isinstance({code}, {'dict' if fitting[0].kind == 'dict' else '(tuple, list)'})"

    def _fields(self, code: str, kind: str, shapes: list[Shape], depth: int) -> str | None:
        """A copy of a named tuple or a dataclass, with the method applied to the fields that need it."""
        fields: dict[str, list[Shape]] = {}
        for shape in sorted(shapes):
            for name, part in shape.parts:
                fields.setdefault(name, []).append(part)
        values = {
            name: self.expression(f"{code}.{name}", parts, depth=depth + 1)
            for name, parts in fields.items()
            if self.needs(parts)
        }
        if None in values.values():
            return None
        given = ", ".join(f"{name}={value}" for name, value in values.items())
        if kind == "named":
            return f"{code}._replace({given})"
        return f"{self.edit.module(self.beside, 'dataclasses')}.replace({code}, {given})"


def detach_each(context: EditContext, edit: Edit, beside: ast.AST, parts: Iterable[ast.expr]) -> list[bool]:
    """Detach each of the expressions where it stands, and say for each whether anything changed."""
    return [NestEditor(edit, beside).inside(context, part) for part in parts]


def _item_name(parts: Collection[Shape], depth: int) -> str:
    """The variable of a comprehension over these parts, which differs from those of the comprehensions around it."""
    are_tensors = all(part.kind in TENSORS for part in parts)
    if depth > 1:
        return f"t{depth}" if are_tensors else f"part{depth}"
    if are_tensors:
        return "t"
    return "item" if depth == 1 else "part"


def _operands(node: ast.expr) -> list[ast.expr]:
    return [*_operands(node.left), *_operands(node.right)] if isinstance(node, ast.BinOp) else [node]
