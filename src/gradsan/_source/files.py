"""Turn spots into places and syntax. Where the source does not match, the answer is the bare line or nothing."""

from __future__ import annotations

import ast
import linecache
import os
from itertools import pairwise

from gradsan._findings import Place
from gradsan._model.sites import Site, Spot
from gradsan._ownership import blame
from gradsan._source import syntax
from gradsan._source.syntax import FUNCTIONS, LOOPS, Located, Position


class Source:
    def __init__(self, lines: dict[str, list[str]], home: str | None = None) -> None:
        """Paths are shown from `home`, or else from the working folder."""
        self._lines = lines
        self._trees: dict[str, ast.Module | None] = {}
        self._chains: dict[Spot, list[ast.AST]] = {}
        self._home = os.path.join(home or os.getcwd(), "")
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

    def nodes(self, file: str) -> list[ast.AST]:
        """All the syntax of a file."""
        tree = self.tree(file)
        return list(ast.walk(tree)) if tree else []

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
        return syntax.text(node)

    def chain(self, spot: Spot) -> list[ast.AST]:
        """The syntax around the spot, from the module inwards."""
        if spot not in self._chains:
            tree = self.tree(spot.code.co_filename)
            self._chains[spot] = _chain(tree, spot) if tree else []
        return self._chains[spot]

    def node(self, spot: Spot) -> Located | None:
        """The expression or statement that the spot executes."""
        located = [node for node in self.chain(spot) if isinstance(node, Located)]
        if not located or spot.column is None:
            return None
        return located[-1] if (located[-1].end_lineno, located[-1].end_col_offset) >= _end(spot) else None

    def local_chain(self, spot: Spot) -> list[ast.AST]:
        """The chain from the spot's own function inwards."""
        chain = self.chain(spot)
        starts = [index for index, node in enumerate(chain[:-1]) if isinstance(node, FUNCTIONS)]
        return chain[starts[-1] if starts else 0 :]

    def statement(self, spot: Spot) -> ast.stmt | None:
        return syntax.nearest(reversed(self.local_chain(spot)), ast.stmt)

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

    def callback(self, site: Site) -> str | None:
        """The name of the function around the site that other code was given to call, if no loop lies within."""
        for spot, caller in pairwise(site.spots):
            if spot.library:
                continue
            if self.loops(Site((spot,))):
                return None
            call = self.node(caller)
            given = [*call.args, *(keyword.value for keyword in call.keywords)] if isinstance(call, ast.Call) else []
            if caller.library or spot.code.co_name in map(syntax.last_word, given):
                return spot.code.co_qualname.rpartition("<locals>.")[2]
        return None

    def in_separate_loops(self, first: Site, second: Site) -> bool:
        """Whether each site is in a loop, and no loop runs around both."""
        return bool(self.loops(first)) and bool(self.loops(second)) and not self.shared_loops(first, second)

    def _place(self, file: str, line: int, start: int | None, end_line: int | None, end: int | None) -> Place:
        lines = self.lines(file)

        def text(number: int) -> str | None:
            return lines[number - 1].rstrip("\r\n") if 0 < number <= len(lines) else None

        def column(number: int | None, offset: int | None) -> int | None:
            if number is None or offset is None or (content := text(number)) is None:
                return None
            return syntax.column(content, offset)

        shown, cell = self.cells.get(file) or (file, None)
        shown = os.path.normpath(shown).removeprefix(self._home) if os.path.isabs(shown) else shown
        self.files[shown, cell] = file
        return Place(shown, line, column(line, start), end_line, column(end_line, end), cell, text(line))


def _parse(text: str) -> ast.Module | None:
    try:
        return syntax.parse(text) if text else None
    except (SyntaxError, ValueError, RecursionError) as error:
        if blame.is_the_programs(error):
            raise
        return None


def _end(spot: Spot) -> Position:
    return spot.end_line or spot.line, spot.end_column or 0


def _chain(tree: ast.Module, spot: Spot) -> list[ast.AST]:
    if spot.column is None:
        return syntax.chain_around_line(tree, spot.line)
    return max(syntax.chains_around(tree, (spot.line, spot.column), _end(spot)), key=len)
