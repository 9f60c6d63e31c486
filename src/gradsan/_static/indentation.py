"""The ways in which code could have been indented before pasting flattened it."""

from __future__ import annotations

import ast
import io
import re
import tokenize
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from gradsan._source import syntax

_INDENT = "    "
# Each reading is checked, which takes some milliseconds.
_MOST_READINGS = 2000
_MOST_STATEMENTS = 200
_METHOD = re.compile(r"def \w+\(\s*(self|cls)\b")
_DEFINITION = re.compile(r"(def|class|import|from) ")
_LEAVES_BLOCK = re.compile(r"(return|raise|break|continue|pass)\b")
# A loop that calls only these does nothing for the next round, or for what follows it.
_IDLE_CALLS = ("zero_grad", "train", "eval")


class _Statement(NamedTuple):
    line: int  # its first, from 0
    text: str  # of that line
    opens_block: bool


def is_flat(text: str) -> bool:
    """Whether it has a block, and no statement is indented."""
    statements = _statements(text)
    has_block = any(statement.opens_block for statement in statements[:-1])
    return has_block and not any(statement.text[:1].isspace() for statement in statements)


def readings(text: str) -> list[str] | None:
    """Those that are valid and make sense, the most deeply indented first. None if there are too many to try."""
    statements = _statements(text)
    if len(statements) > _MOST_STATEMENTS:
        return None
    layouts = list(islice(_layouts(statements, (), ()), _MOST_READINGS + 1))
    if len(layouts) > _MOST_READINGS:
        return None
    return list(filter(_makes_sense, (_indented(text, statements, layout) for layout in layouts)))


def _statements(text: str) -> list[_Statement]:
    found = []
    first = last = None
    try:
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type == tokenize.NEWLINE and first is not None and last is not None:
                found.append(_Statement(first.start[0] - 1, first.line, last.string == ":"))
                first = None
            elif token.string.strip() and token.type != tokenize.COMMENT:
                first = first or token
                last = token
    except (tokenize.TokenError, SyntaxError):
        return []
    return found


def _layouts(
    statements: list[_Statement], depths: tuple[int, ...], headers: tuple[_Statement, ...]
) -> Iterator[tuple[int, ...]]:
    """`depths` are those of the statements so far, and `headers` are those of the blocks that are still open."""
    if len(depths) == len(statements):
        yield depths
        return
    statement = statements[len(depths)]
    previous = statements[len(depths) - 1] if depths else None
    for depth in _possible_depths(statement, previous, headers):
        opened = (statement,) if statement.opens_block else ()
        yield from _layouts(statements, (*depths, depth), (*headers[:depth], *opened))


def _possible_depths(statement: _Statement, previous: _Statement | None, headers: tuple[_Statement, ...]) -> list[int]:
    if previous is None or previous.opens_block:
        return [len(headers)]
    classes = [depth for depth, header in enumerate(headers) if header.text.startswith("class ")]
    if _METHOD.match(statement.text) and classes:
        return [classes[-1] + 1]
    if _DEFINITION.match(statement.text) and not previous.text.startswith("@"):
        return [0]
    deepest = len(headers) - 1 if _LEAVES_BLOCK.match(previous.text) else len(headers)
    depths = range(max(deepest, 0), -1, -1)
    # Apart from a decorator, nothing follows a method in the body of its class.
    return [depth for depth in depths if depth - 1 not in classes or statement.text.startswith("@")]


def _indented(text: str, statements: list[_Statement], depths: tuple[int, ...]) -> str:
    lines = text.split("\n")
    for statement, depth in zip(statements, depths, strict=True):
        lines[statement.line] = _INDENT * depth + lines[statement.line]
    return "\n".join(lines)


def _makes_sense(reading: str) -> bool:
    try:
        tree = syntax.parse(reading)
        syntax.quietly(lambda: compile(tree, "<fragment>", "exec", dont_inherit=True))  # refuses a stray `return`
    except (SyntaxError, ValueError, RecursionError):
        return False
    has_class = any(isinstance(node, ast.ClassDef) for node in tree.body)
    if has_class and "self" in _names(list(syntax.own_nodes(tree)), ast.Load):
        return False
    return not any(_is_pointless(node) for node in ast.walk(tree) if isinstance(node, ast.For))


def _is_pointless(loop: ast.For) -> bool:
    """Whether each round only overwrites what the last has computed."""
    read_first: set[str] = set()
    assigned: set[str] = set()
    for statement in loop.body:
        nodes = list(ast.walk(statement))
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
            if syntax.last_word(statement.value.func) not in _IDLE_CALLS:
                return False
        elif not isinstance(statement, ast.Assign) or any(map(_stores_into_object, nodes)):
            return False
        read_first |= _names(nodes, ast.Load) - assigned
        assigned |= _names(nodes, ast.Store)
    return read_first.isdisjoint(assigned)


def _stores_into_object(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)


def _names(nodes: list[ast.AST], use: type[ast.expr_context]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, use)}
