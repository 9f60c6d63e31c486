"""Carry out an edit with LibCST, so that the rest of each file stays byte for byte."""

from __future__ import annotations

import ast
import functools
import importlib.util
import io
import tokenize
import warnings
from collections.abc import Sequence
from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from gradsan._repair.edit import QUOTE, Edit, quote
from gradsan._repair.project import File
from gradsan._repair.trial.record import span_of

_LOOSE = (cst.BinaryOperation, cst.UnaryOperation, cst.BooleanOperation, cst.Comparison, cst.IfExp, cst.Lambda)
_BRACKETED = (cst.Tuple, cst.GeneratorExp, cst.NamedExpr, cst.Yield, cst.Await)
_TIGHT = (ast.Attribute, ast.Subscript, ast.BinOp, ast.UnaryOp, ast.Compare, ast.BoolOp, ast.Starred, ast.IfExp)
_PRODUCTS = (cst.Multiply, cst.Divide, cst.MatrixMultiply, cst.Power)
_EQUALS = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


class CannotRewrite(Exception):
    """The edit cannot be made without harm to the file."""


def rewritten(edit: Edit) -> dict[str, bytes]:
    """The new contents of each file that the edit changes."""
    changed = {}
    for file in dict.fromkeys(map(edit.project.home, edit.nodes)):
        try:
            layout = _layout(file)
            data = layout.module.visit(_Rewriter(edit, layout)).bytes
            with warnings.catch_warnings(action="ignore"):
                compile(data, file.path, "exec", dont_inherit=True)
        except (cst.ParserSyntaxError, cst.CSTValidationError, SyntaxError, UnicodeError) as error:
            raise CannotRewrite(str(error).split("\n")[0]) from error
        if _comments_in(file.data) - _comments_in(data):
            raise CannotRewrite("a comment would be lost")
        if data != file.data:
            changed[file.path] = data
    return changed


def _comments_in(data: bytes) -> set[str]:
    tokens = tokenize.generate_tokens(io.StringIO(importlib.util.decode_source(data)).readline)
    return {token.string for token in tokens if token.type == tokenize.COMMENT}


class _Layout:
    """A file as LibCST has it, with the way from each node of `ast` to its twin."""

    def __init__(self, file: File) -> None:
        self.file, self.module = file, cst.parse_module(file.data)
        if self.module.bytes != file.data:
            raise CannotRewrite("LibCST would change other bytes of the file")
        ranges = MetadataWrapper(self.module, unsafe_skip_copy=True).resolve(PositionProvider)
        self._spans = {
            node: ((at.start.line, at.start.column), (at.end.line, at.end.column)) for node, at in ranges.items()
        }
        self.quoted = {quote(node): node for node in ast.walk(file.tree)}

    def twin(self, node: ast.AST) -> Any:
        line, column, end_line, end_column = span_of(node)
        start, end = self._position(line, column), self._position(end_line, end_column)
        for other, (begins, ends) in self._spans.items():
            if isinstance(node, ast.stmt):
                fits = begins == start and isinstance(other, cst.BaseSmallStatement | cst.BaseCompoundStatement)
            elif isinstance(node, ast.alias):
                fits = begins == start and isinstance(other, cst.ImportAlias)
            else:
                fits = (begins, ends) == (start, end) and isinstance(other, cst.BaseExpression)
            if fits:
                return other
        if isinstance(node, ast.Tuple | ast.GeneratorExp):  # only `ast` counts their parentheses
            inside = [other for other, (begins, ends) in self._spans.items() if start <= begins and ends <= end]
            bracketed = [other for other in inside if isinstance(other, cst.Tuple | cst.GeneratorExp)]
            if bracketed:
                return min(bracketed, key=lambda other: self._spans[other][0])
        raise CannotRewrite(f"LibCST does not find the code in line {line}")

    def _position(self, line: int, offset: int) -> tuple[int, int]:
        return line, len(self.file.lines[line - 1].encode()[:offset].decode(errors="ignore"))


_layout = functools.lru_cache(maxsize=8)(_Layout)


class _Rewriter(cst.CSTTransformer):
    def __init__(self, edit: Edit, layout: _Layout) -> None:
        self._edit, self._layout = edit, layout
        self._nodes = {layout.twin(node): node for node in edit.nodes if edit.project.home(node) is layout.file}
        self._open: set[ast.AST] = set()  # whose replacement is being built, and may quote them
        self._code = " ".join(
            [*edit.replaced.values(), *map(" ".join, [*edit.preceded.values(), *edit.followed.values()])]
        )

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        edit, node = self._edit, self._nodes.get(original_node)
        if isinstance(original_node, cst.Module | cst.IndentedBlock):
            return self._block(original_node.body, updated_node.body, updated_node)
        if isinstance(original_node, cst.SimpleStatementSuite) and any(map(self._nodes.get, original_node.body)):
            old, new = (
                cst.SimpleStatementLine(one.body, (), one.trailing_whitespace) for one in (original_node, updated_node)
            )
            return self._block([old], [new], cst.IndentedBlock(()))
        if isinstance(original_node, cst.Decorator) and self._nodes.get(original_node.decorator) in edit.removed:
            return cst.RemoveFromParent()
        if isinstance(original_node, cst.Import | cst.ImportFrom) and isinstance(original_node.names, Sequence):
            kept = [name for name in original_node.names if name not in self._nodes]
            if len(kept) < len(original_node.names):
                return updated_node.with_changes(
                    names=[*kept[:-1], kept[-1].with_changes(comma=original_node.names[-1].comma)]
                )
        if not isinstance(node, ast.expr):
            return updated_node
        for name, value in edit.keywords.get(node, {}).items():
            updated_node = _with_keyword(updated_node, name, value)
        if node not in edit.replaced or node in self._open:
            return updated_node
        self._open.add(node)
        new = self._filled(cst.parse_expression(edit.replaced[node]))
        self._open.remove(node)
        tight = isinstance(edit.project.parent(node), _TIGHT)
        return _in_brackets(new) if tight and isinstance(new, _LOOSE) else new

    def _filled(self, template: Any) -> Any:
        return template.visit(_Filler(self))

    def recall(self, name: str) -> Any:
        """The quoted code, with the edits inside it made."""
        if name not in self._layout.quoted:
            raise CannotRewrite("code would move from one file to another")
        twin = self._layout.twin(self._layout.quoted[name])
        if isinstance(twin, cst.BaseSmallStatement):
            twin = _line_of(self._layout.module, twin)
        return twin.visit(self)

    def _statements(self, codes: Sequence[str]) -> list[Any]:
        found = []
        for code in codes:
            template = cst.parse_module(f"{code}\n")
            first, *rest = map(self._filled, template.body)
            blank = [cst.EmptyLine(indent=False)] * len(template.header)
            found += [_led(first, [*blank, *_comments(first.leading_lines)]), *rest]
        return found

    def _block(self, originals: Sequence[Any], updates: Sequence[Any], block: Any) -> Any:
        edit, body = self._edit, list[Any]()
        pending: list[cst.EmptyLine] = []  # what stood above statements that have gone
        for twin, line in (pair for pairs in map(self._split, originals, updates) for pair in pairs):
            node = self._nodes.get(twin)
            if node in edit.absorbed:
                continue
            lead = list(line.leading_lines)
            blank = lead[: len(lead) - len(_comments(lead))]
            own = [line]
            if node in edit.removed:
                own, lead = [], blank if quote(node) in self._code else lead
            elif node in edit.replaced:
                own = self._replacement(node, line)
            if not isinstance(node, ast.stmt):
                node = None
            first, last = (
                self._statements(table.get(node, ())) if node else [] for table in (edit.preceded, edit.followed)
            )
            if first and own:  # blank lines stay above the new code, and comments with their statement
                own[0], lead = _led(own[0], lead if len(first) > 1 else _comments(lead)), blank
            elif own:
                own[0] = _led(own[0], ())
            lines = [*first, *own, *last]
            if not body and pending and not any(empty.comment for empty in pending) and isinstance(block, cst.Module):
                lead = _comments(lead)
            lead = [*pending, *lead] if _comments(pending) or not blank else lead
            pending = [] if lines else lead
            body += [_led(lines[0], [*lead, *lines[0].leading_lines]), *lines[1:]] if lines else []
        return block.with_changes(body=body, footer=[*(pending if _comments(pending) else ()), *block.footer])

    def _replacement(self, node: ast.AST, line: Any) -> list[Any]:
        code = self._edit.replaced[node]
        lines = [self._filled(one) for one in cst.parse_module(f"{code}\n").body]
        lines = [one.visit(_Uncomment(line.leading_lines)) for one in lines]
        if quote(node) in code or not isinstance(line, cst.SimpleStatementLine) or not line.trailing_whitespace.comment:
            return lines
        inner = lines[0] if isinstance(lines[0], cst.SimpleStatementLine) else lines[0].body.body[0]
        return [
            lines[0].deep_replace(inner, inner.with_changes(trailing_whitespace=line.trailing_whitespace)),
            *lines[1:],
        ]

    def _split(self, original: Any, updated: Any) -> list[tuple[cst.CSTNode, Any]]:
        """Each statement with its line. Those between semicolons get lines of their own if one is to change."""
        if not isinstance(original, cst.SimpleStatementLine):
            return [(original, updated)]
        if len(original.body) == 1 or not any(map(self._nodes.get, original.body)):
            return [(original.body[0], updated)]
        lines = [
            cst.SimpleStatementLine([one.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)]) for one in updated.body
        ]
        lines[0] = _led(lines[0], updated.leading_lines)
        lines[-1] = lines[-1].with_changes(trailing_whitespace=updated.trailing_whitespace)
        return list(zip(original.body, lines, strict=True))


class _Filler(cst.CSTTransformer):
    """Puts the quoted code into a template."""

    def __init__(self, rewriter: _Rewriter) -> None:
        self._rewriter = rewriter
        self._filled: set[cst.CSTNode] = set()

    def on_visit(self, node: cst.CSTNode) -> bool:
        return _quoted_line(node) is None

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if (name := _quoted_line(original_node)) is not None:
            found = self._rewriter.recall(name)
            return found if isinstance(found, cst.BaseStatement) else cst.SimpleStatementLine([cst.Expr(found)])
        if isinstance(original_node, cst.Name) and original_node.value.startswith(QUOTE):
            found = self._rewriter.recall(original_node.value)
            if "\n" not in cst.Module(()).code_for_node(found) and not isinstance(found, _BRACKETED):
                found = found.with_changes(lpar=(), rpar=())
            self._filled.add(found)
            return found
        fields: dict[type, list[str]] = {
            cst.Attribute: ["value"],
            cst.Subscript: ["value"],
            cst.BinaryOperation: ["left", "right"],
        }
        for field in fields.get(type(updated_node), ()):
            part = getattr(updated_node, field)
            if part in self._filled and isinstance(part, _LOOSE + _BRACKETED) and not _binds(part, updated_node, field):
                updated_node = updated_node.with_changes(**{field: _in_brackets(part)})
        return updated_node


class _Uncomment(cst.CSTTransformer):
    """Takes from a wrapped statement the lines above it, which stay above the whole."""

    def __init__(self, lines: Sequence[cst.EmptyLine]) -> None:
        self._text = [line.comment and line.comment.value for line in lines]
        self._done = not lines

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        lines = getattr(updated_node, "leading_lines", ())
        if self._done or [line.comment and line.comment.value for line in lines] != self._text:
            return updated_node
        self._done = True
        return _led(updated_node, ())


def _quoted_line(node: cst.CSTNode) -> str | None:
    value = getattr(node.body[0], "value", None) if isinstance(node, cst.SimpleStatementLine) else None
    alone = isinstance(value, cst.Name) and isinstance(node.body[0], cst.Expr)  # type: ignore[attr-defined]
    return value.value if alone and value.value.startswith(QUOTE) else None  # type: ignore[union-attr]


def _line_of(module: cst.Module, small: cst.BaseSmallStatement) -> cst.SimpleStatementLine:
    stack: list[cst.CSTNode] = [module]
    while stack:
        node = stack.pop()
        if isinstance(node, cst.SimpleStatementLine) and list(node.body) == [small]:
            return node
        stack += () if isinstance(node, cst.BaseExpression) else node.children
    return cst.SimpleStatementLine([small.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)])


def _binds(part: Any, whole: Any, field: str) -> bool:
    """Whether an operand needs no parentheses."""
    if not isinstance(whole, cst.BinaryOperation) or not isinstance(whole.operator, cst.Add | cst.Subtract):
        return False
    inner = part.operator if isinstance(part, cst.BinaryOperation) else None
    return isinstance(inner, _PRODUCTS) or (field == "left" and isinstance(inner, cst.Add | cst.Subtract))


def _in_brackets(node: Any) -> Any:
    return node if node.lpar else node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def _led(statement: Any, lines: Sequence[cst.EmptyLine]) -> Any:
    return statement.with_changes(leading_lines=lines)


def _comments(lines: Sequence[cst.EmptyLine]) -> list[cst.EmptyLine]:
    """The lines from the first comment on."""
    return list(lines[next((index for index, line in enumerate(lines) if line.comment), len(lines)) :])


def _with_keyword(call: cst.Call, name: str, value: str | None) -> cst.Call:
    given = list(call.args)
    index = next((index for index, one in enumerate(given) if one.keyword and one.keyword.value == name), None)
    if value is not None and index is not None:
        given[index] = given[index].with_changes(value=cst.parse_expression(value))
    elif value is not None:
        new = cst.Arg(cst.parse_expression(value), cst.Name(name), _EQUALS)
        if given and isinstance(given[0].value, cst.GeneratorExp):
            given[0] = given[0].with_changes(value=_in_brackets(given[0].value))
        if given:
            new = new.with_changes(comma=given[-1].comma, whitespace_after_arg=given[-1].whitespace_after_arg)
            comma = given[-2].comma if len(given) > 1 else cst.MaybeSentinel.DEFAULT
            if "#" not in cst.Module(()).code_for_node(cst.Call(cst.Name("f"), given)):
                given[-1] = given[-1].with_changes(comma=comma, whitespace_after_arg=cst.SimpleWhitespace(""))
            else:  # a comment stays on its line, so the new argument goes in front of it
                given[-1] = given[-1].with_changes(
                    comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=cst.SimpleWhitespace("")
                )
        given.append(new)
    elif index is not None:
        gone = given.pop(index)
        if given and index == len(given) and "#" not in cst.Module(()).code_for_node(given[-1]):
            given[-1] = given[-1].with_changes(comma=gone.comma, whitespace_after_arg=gone.whitespace_after_arg)
    return call.with_changes(args=given, **{} if given else {"whitespace_before_args": cst.SimpleWhitespace("")})
