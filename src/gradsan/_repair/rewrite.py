"""Carry out an edit with LibCST, so that the rest of each file stays byte for byte."""

from __future__ import annotations

import ast
import functools
import importlib.util
import io
import itertools
import tokenize
from collections.abc import Collection, Sequence
from typing import Any

import libcst as cst

from gradsan._repair.edit import QUOTE, Edit, quote
from gradsan._repair.layout import CannotRewrite, Layout, own_line
from gradsan._repair.punctuation import BRACKETED, LOOSE, code_of, in_brackets, needs_brackets, with_keyword
from gradsan._repair.trial.record import span_of
from gradsan._source.syntax import quietly

# Inside these expressions, new code that binds loosely needs parentheses.
_TIGHT = (ast.Attribute, ast.Subscript, ast.BinOp, ast.UnaryOp, ast.Compare, ast.BoolOp, ast.Starred, ast.IfExp)


# These are the fields in which a template can put quoted code next to an operator.
_OPERAND_FIELDS: dict[type, list[str]] = {
    cst.Attribute: ["value"],
    cst.Subscript: ["value"],
    cst.BinaryOperation: ["left", "right"],
}

# LibCST parses slowly, and the candidates for one fault edit the same few files.
_layout = functools.lru_cache(maxsize=8)(Layout)


def rewritten(edit: Edit) -> dict[str, bytes]:
    """The new contents of each file that the edit changes."""
    changed = {}
    for file in dict.fromkeys(map(edit.project.file_of, edit.nodes)):
        try:
            layout = _layout(file)
            data = layout.module.visit(_Rewriter(edit, layout)).bytes
            quietly(functools.partial(compile, data, file.path, "exec", dont_inherit=True))
        except (cst.ParserSyntaxError, cst.CSTValidationError, SyntaxError, UnicodeError) as error:
            raise CannotRewrite(str(error).split("\n")[0]) from error
        deleted = [span_of(one) for one in edit.deleted if edit.project.file_of(one) is file]
        lines = {line for first, _, last, _ in deleted for line in range(first, last + 1)}
        if _comments_in(file.data, lines) - _comments_in(data):
            raise CannotRewrite("a comment would be lost")
        if data != file.data:
            changed[file.path] = data
    return changed


def _comments_in(data: bytes, except_lines: Collection[int] = ()) -> set[str]:
    tokens = tokenize.generate_tokens(io.StringIO(importlib.util.decode_source(data)).readline)
    return {token.string for token in tokens if token.type == tokenize.COMMENT and token.start[0] not in except_lines}


class _Rewriter(cst.CSTTransformer):
    """Makes the changes of an edit that lie in one file."""

    def __init__(self, edit: Edit, layout: Layout) -> None:
        self._edit = edit
        self._layout = layout
        self._nodes = {
            layout.counterpart(node): node for node in edit.nodes if edit.project.file_of(node) is layout.file
        }
        # A replacement may quote the node that it replaces. While it is being built, that node must stay as it is.
        self._being_replaced: set[ast.AST] = set()
        codes = list(edit.replaced.values())
        for inserted in (*edit.preceded.values(), *edit.followed.values()):
            codes += inserted
        self._new_code = " ".join(codes)

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if isinstance(original_node, cst.Module | cst.IndentedBlock):
            return self._block(original_node.body, updated_node.body, updated_node)
        if isinstance(original_node, cst.SimpleStatementSuite) and self._edits_any(original_node.body):
            # A body on the line of its header, as in `if x: f()`, becomes an indented block.
            old = cst.SimpleStatementLine(original_node.body, (), original_node.trailing_whitespace)
            new = cst.SimpleStatementLine(updated_node.body, (), updated_node.trailing_whitespace)
            return self._block([old], [new], cst.IndentedBlock(()))
        if isinstance(original_node, cst.Decorator) and self._nodes.get(original_node.decorator) in self._edit.removed:
            return cst.RemoveFromParent()
        if isinstance(original_node, cst.Import | cst.ImportFrom) and isinstance(original_node.names, Sequence):
            kept = [name for name in original_node.names if name not in self._nodes]
            if len(kept) < len(original_node.names):
                kept[-1] = kept[-1].with_changes(comma=original_node.names[-1].comma)
                return updated_node.with_changes(names=kept)
        node = self._nodes.get(original_node)
        if isinstance(node, ast.expr):
            return self._expression(node, updated_node)
        return updated_node

    def quoted_code(self, name: str) -> Any:
        """The code that a quote stands for, with the edits inside it made."""
        if name not in self._layout.quoted:
            raise CannotRewrite("code would move from one file to another")
        counterpart = self._layout.counterpart(self._layout.quoted[name])
        if isinstance(counterpart, cst.BaseSmallStatement):
            counterpart = self._layout.line_of(counterpart)
        return counterpart.visit(self)

    def _edits_any(self, statements: Sequence[cst.CSTNode]) -> bool:
        return any(statement in self._nodes for statement in statements)

    def _expression(self, node: ast.expr, updated: Any) -> Any:
        edit = self._edit
        for name, value in edit.keywords.get(node, {}).items():
            updated = with_keyword(updated, name, value)
        if node not in edit.replaced or node in self._being_replaced:
            return updated
        self._being_replaced.add(node)
        new = self._filled(cst.parse_expression(edit.replaced[node]))
        self._being_replaced.remove(node)
        if isinstance(edit.project.parent(node), _TIGHT) and isinstance(new, LOOSE):
            return in_brackets(new)
        return new

    def _filled(self, template: Any) -> Any:
        return template.visit(_Filler(self))

    def _statements(self, codes: Sequence[str]) -> list[Any]:
        """The lines of inserted code. A moved statement brings its comments along, but not the blank lines above."""
        found = []
        for code in codes:
            template = cst.parse_module(f"{code}\n")
            first, *rest = map(self._filled, template.body)
            blank = [cst.EmptyLine(indent=False)] * len(template.header)
            found += [_with_lines_above(first, [*blank, *_comments(first.leading_lines)]), *rest]
        return found

    def _block(self, originals: Sequence[Any], updates: Sequence[Any], block: Any) -> Any:
        """Edit the statements of a block, and see that the comments and blank lines between them find a place."""
        statements = []
        for original, updated in zip(originals, updates, strict=False):
            statements += self._split(original, updated)
        body: list[Any] = []
        orphans: list[cst.EmptyLine] = []  # the lines that stood above statements which have gone
        for counterpart, line in statements:
            node = self._nodes.get(counterpart)
            if node in self._edit.absorbed:
                continue
            above, lines = self._statement(node, line)
            if isinstance(block, cst.Module) and not body and orphans and not _comments(orphans):
                # The first statement of the file has gone, and the next must not bring its blank lines to the top.
                above = _comments(above)
            if _comments(orphans) or not _blank_lines(line.leading_lines):
                above = [*orphans, *above]
            if lines:
                body += [_with_lines_above(lines[0], [*above, *lines[0].leading_lines]), *lines[1:]]
                orphans = []
            else:
                orphans = above
        footer = [*orphans, *block.footer] if _comments(orphans) else list(block.footer)
        return block.with_changes(body=body, footer=footer)

    def _statement(self, node: ast.AST | None, line: Any) -> tuple[list[cst.EmptyLine], list[Any]]:
        """What one statement becomes: the blank lines and comments that go above, and the statements in its place."""
        edit = self._edit
        above = list(line.leading_lines)
        own = [line]
        if node in edit.removed:
            own = []
            if quote(node) in self._new_code:
                above = _blank_lines(above)  # It moves elsewhere, and takes its comments with it.
        elif node in edit.replaced:
            own = self._replacement(node, line)
        before: list[Any] = []
        after: list[Any] = []
        if isinstance(node, ast.stmt):
            before = self._statements(edit.preceded.get(node, ()))
            after = self._statements(edit.followed.get(node, ()))
        if before and own:
            # Blank lines stay above the new code, and comments with their statement. Several new statements
            # are a paragraph of their own, so the blank lines are repeated below them.
            own[0] = _with_lines_above(own[0], above if len(before) > 1 else _comments(above))
            above = _blank_lines(above)
        elif own:
            own[0] = _with_lines_above(own[0], ())
        return above, [*before, *own, *after]

    def _replacement(self, node: ast.AST, line: Any) -> list[Any]:
        code = self._edit.replaced[node]
        lines = [self._filled(one) for one in cst.parse_module(f"{code}\n").body]
        lines = [one.visit(_Uncomment(line.leading_lines)) for one in lines]
        has_comment = isinstance(line, cst.SimpleStatementLine) and line.trailing_whitespace.comment is not None
        if has_comment and quote(node) not in code:
            # The comment at the end of the old line goes to the first simple statement of the new code.
            inner = lines[0] if isinstance(lines[0], cst.SimpleStatementLine) else lines[0].body.body[0]
            lines[0] = lines[0].deep_replace(inner, inner.with_changes(trailing_whitespace=line.trailing_whitespace))
        return lines

    def _split(self, original: Any, updated: Any) -> list[tuple[cst.CSTNode, Any]]:
        """Each statement with its line. Those between semicolons get lines of their own if one is to change."""
        if not isinstance(original, cst.SimpleStatementLine):
            return [(original, updated)]
        if len(original.body) == 1 or not self._edits_any(original.body):
            return [(original.body[0], updated)]
        lines = [own_line(one) for one in updated.body]
        lines[0] = _with_lines_above(lines[0], updated.leading_lines)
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
        name = _quoted_line(original_node)
        if name is not None:
            found = self._rewriter.quoted_code(name)
            return found if isinstance(found, cst.BaseStatement) else cst.SimpleStatementLine([cst.Expr(found)])
        if isinstance(original_node, cst.Name) and original_node.value.startswith(QUOTE):
            found = self._rewriter.quoted_code(original_node.value)
            # Its old parentheses go, unless they hold several lines together. The new place may need others.
            if "\n" not in code_of(found) and not isinstance(found, BRACKETED):
                found = found.with_changes(lpar=(), rpar=())
            self._filled.add(found)
            return found
        for field in _OPERAND_FIELDS.get(type(updated_node), ()):
            part = getattr(updated_node, field)
            if part in self._filled and needs_brackets(part, updated_node, field):
                updated_node = updated_node.with_changes(**{field: in_brackets(part)})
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
        return _with_lines_above(updated_node, ())


def _quoted_line(node: cst.CSTNode) -> str | None:
    """The quote that is all there is on this line of a template, if there is one."""
    if not isinstance(node, cst.SimpleStatementLine):
        return None
    statement = node.body[0]
    if not isinstance(statement, cst.Expr) or not isinstance(statement.value, cst.Name):
        return None
    name = statement.value.value
    return name if name.startswith(QUOTE) else None


def _with_lines_above(statement: Any, lines: Sequence[cst.EmptyLine]) -> Any:
    return statement.with_changes(leading_lines=lines)


def _blank_lines(lines: Sequence[cst.EmptyLine]) -> list[cst.EmptyLine]:
    """The lines before the first comment."""
    return list(itertools.takewhile(lambda line: line.comment is None, lines))


def _comments(lines: Sequence[cst.EmptyLine]) -> list[cst.EmptyLine]:
    """The lines from the first comment on."""
    return list(itertools.dropwhile(lambda line: line.comment is None, lines))
