"""Turn spots into places and syntax. Where the source does not match, the answer is the bare line or nothing."""

from __future__ import annotations

import ast
import linecache
import os
import warnings
from collections.abc import Iterator

from gradsan._findings import Place
from gradsan._model.sites import Site, Spot
from gradsan._ownership import blame

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
LOOPS = (ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
Located = ast.expr | ast.stmt


class Source:
    def __init__(self, lines: dict[str, list[str]]) -> None:
        self._lines = lines
        self._trees: dict[str, ast.Module | None] = {}
        self._chains: dict[Spot, list[ast.AST]] = {}
        self._home = os.path.join(os.getcwd(), "")
        self.files: dict[tuple[str, int | None], str] = {}  # from a place's file and cell back to the code's
        self.cells: dict[str, tuple[str, int]] = {}  # for code that is a notebook's cell: the notebook, and the cell

    def lines(self, file: str) -> list[str]:
        return self._lines.get(file) or linecache.getlines(file)

    def user_files(self) -> list[str]:
        return list(self._lines)

    def tree(self, file: str) -> ast.Module | None:
        if file not in self._trees:
            self._trees[file] = _parse("".join(self.lines(file)))
        return self._trees[file]

    def place(self, spot: Spot) -> Place:
        node = self.node(spot)
        if isinstance(node, ast.For | ast.AsyncFor):
            node = node.iter
        elif isinstance(node, ast.With):
            node = node.items[0].context_expr
        if node is not None:
            return self.place_of(node, spot.code.co_filename)
        return self._place(spot.code.co_filename, spot.line, None, None, None)

    def place_of(self, node: Located, file: str) -> Place:
        return self._place(file, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)

    def text(self, node: ast.AST) -> str:
        """The expression on one line, with strings in double quotes where that needs no escape."""
        text = ast.unparse(node)
        return text if '"' in text or "\\" in text else text.replace("'", '"')

    def chain(self, spot: Spot) -> list[ast.AST]:
        """The syntax around the spot, from the module inwards."""
        if spot not in self._chains:
            tree = self.tree(spot.code.co_filename)
            self._chains[spot] = _descend(tree, spot) if tree else []
        return self._chains[spot]

    def node(self, spot: Spot) -> Located | None:
        """The expression or statement that the spot executes."""
        located = [node for node in self.chain(spot) if isinstance(node, ast.expr | ast.stmt)]
        if not located or spot.column is None:
            return None
        return located[-1] if (located[-1].end_lineno, located[-1].end_col_offset) >= _end(spot) else None

    def local_chain(self, spot: Spot) -> list[ast.AST]:
        """The chain from the spot's own function inwards."""
        chain = self.chain(spot)
        starts = [index for index, node in enumerate(chain[:-1]) if isinstance(node, FUNCTIONS)]
        return chain[starts[-1] if starts else 0 :]

    def statement(self, spot: Spot) -> ast.stmt | None:
        return next((node for node in reversed(self.local_chain(spot)) if isinstance(node, ast.stmt)), None)

    def loops(self, site: Site) -> list[ast.AST]:
        """The loops that are running at the site, the innermost first."""
        found = (node for spot in site.spots for node in reversed(self.local_chain(spot)) if isinstance(node, LOOPS))
        return list(dict.fromkeys(found))

    def shared_loops(self, first: Site, second: Site) -> list[ast.AST]:
        """The loops that run around both sites through the same calls."""
        shared = 0
        for mine, theirs in zip(reversed(first.spots), reversed(second.spots), strict=False):
            if mine.code is not theirs.code:
                break
            shared += 1
            if mine is not theirs:
                break
        around = [self.loops(Site(site.spots[len(site.spots) - shared :])) for site in (first, second)]
        return [loop for loop in around[0] if loop in around[1]]

    def _place(self, file: str, line: int, start: int | None, end_line: int | None, end: int | None) -> Place:
        lines = self.lines(file)

        def text(number: int) -> str | None:
            return lines[number - 1].rstrip("\r\n") if 0 < number <= len(lines) else None

        def column(number: int | None, offset: int | None) -> int | None:
            if number is None or offset is None or (content := text(number)) is None:
                return None
            return len(content.encode("utf-8", "replace")[:offset].decode("utf-8", "ignore")) + 1

        shown, cell = self.cells.get(file) or (file, None)
        shown = os.path.normpath(shown).removeprefix(self._home) if os.path.isabs(shown) else shown
        self.files[shown, cell] = file
        return Place(shown, line, column(line, start), end_line, column(end_line, end), cell, text(line))


def _parse(text: str) -> ast.Module | None:
    # Parsing repeats the file's warnings. `catch_warnings` would make the program repeat its own.
    quiet = ("ignore", None, Warning, None, 0)
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    try:
        filters.insert(0, quiet)
        return ast.parse(text) if text else None
    except (SyntaxError, ValueError, RecursionError) as error:
        if blame.is_the_programs(error):
            raise
        return None
    finally:
        if quiet in filters:
            filters.remove(quiet)


def _end(spot: Spot) -> tuple[int, int]:
    return spot.end_line or spot.line, spot.end_column or 0


def _descend(tree: ast.Module, spot: Spot) -> list[ast.AST]:
    def covers(node: ast.AST) -> bool:
        if not isinstance(node, ast.expr | ast.stmt | ast.ExceptHandler):
            return any(map(covers, ast.iter_child_nodes(node)))
        first = min([node, *getattr(node, "decorator_list", ())], key=lambda part: part.lineno)
        if spot.column is None:
            return isinstance(node, ast.stmt) and first.lineno <= spot.line <= (node.end_lineno or 0)
        end = node.end_lineno or 0, node.end_col_offset or 0
        return (first.lineno, first.col_offset) <= (spot.line, spot.column) and _end(spot) <= end

    chain: list[ast.AST] = [tree]
    while (inner := next(filter(covers, ast.iter_child_nodes(chain[-1])), None)) is not None:
        chain.append(inner)
    return chain


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """The syntax of a function or module, less the functions and classes defined in it."""
    stack = list(ast.iter_child_nodes(scope))
    while stack:
        node = stack.pop()
        yield node
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            stack.extend(ast.iter_child_nodes(node))
