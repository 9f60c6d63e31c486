"""Find the LibCST node that stands for a node of `ast`. Edits are planned on the one tree and made on the other."""

from __future__ import annotations

import ast
from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from gradsan._repair.edit import quote
from gradsan._repair.project import File
from gradsan._repair.trial.record import span_of
from gradsan._source.syntax import characters_before


class CannotRewrite(Exception):
    """The edit cannot be made without harm to the file."""


class Layout:
    """A file as LibCST has it, with its comments and whitespace."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.module = cst.parse_module(file.data)
        if self.module.bytes != file.data:
            raise CannotRewrite("LibCST would change other bytes of the file")
        ranges = MetadataWrapper(self.module, unsafe_skip_copy=True).resolve(PositionProvider)
        self._spans = {
            node: ((at.start.line, at.start.column), (at.end.line, at.end.column)) for node, at in ranges.items()
        }
        self.quoted = {quote(node): node for node in ast.walk(file.tree)}

    def counterpart(self, node: ast.AST) -> Any:
        line, column, end_line, end_column = span_of(node)
        start = self._position(line, column)
        end = self._position(end_line, end_column)
        for other, (begins, ends) in self._spans.items():
            if isinstance(node, ast.stmt):
                fits = begins == start and isinstance(other, cst.BaseSmallStatement | cst.BaseCompoundStatement)
            elif isinstance(node, ast.alias):
                fits = begins == start and isinstance(other, cst.ImportAlias)
            else:
                fits = (begins, ends) == (start, end) and isinstance(other, cst.BaseExpression)
            if fits:
                return other
        if isinstance(node, ast.Tuple | ast.GeneratorExp):
            # `ast` counts the parentheses as a part of these nodes, and LibCST does not.
            inside = [other for other, (begins, ends) in self._spans.items() if start <= begins and ends <= end]
            bracketed = [other for other in inside if isinstance(other, cst.Tuple | cst.GeneratorExp)]
            if bracketed:
                return min(bracketed, key=lambda other: self._spans[other][0])
        raise CannotRewrite(f"LibCST does not find the code in line {line}")

    def line_of(self, small: cst.BaseSmallStatement) -> cst.SimpleStatementLine:
        """The line of a simple statement, with its comments. One that shares its line gets a new, bare line."""
        stack: list[cst.CSTNode] = [self.module]
        while stack:
            node = stack.pop()
            if isinstance(node, cst.SimpleStatementLine) and list(node.body) == [small]:
                return node
            if not isinstance(node, cst.BaseExpression):
                stack += node.children
        return own_line(small)

    def _position(self, line: int, offset: int) -> tuple[int, int]:
        return line, characters_before(self.file.lines[line - 1], offset)


def own_line(small: cst.BaseSmallStatement) -> cst.SimpleStatementLine:
    return cst.SimpleStatementLine([small.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)])
