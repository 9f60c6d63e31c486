"""The text and syntax tree of one file, and the way from a syntax node back to a place in that file."""

from __future__ import annotations

import ast
import bisect
import codecs
import io
import os
import re
import tokenize
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from gradsan import _settings
from gradsan._errors import UsageError
from gradsan._findings import Place
from gradsan._notebook import is_notebook, read_cells
from gradsan._reading import MB, check_size, read_file
from gradsan._source import syntax
from gradsan._static.scopes import Scopes, Variable
from gradsan._static.syntax import assignment_targets, dotted_parts, imported_name

# The syntax tree of a file takes a hundred times as much memory as its code.
LARGEST = 10 * MB
# This includes a notebook's outputs, which are read but not parsed as code.
LARGEST_NOTEBOOK = 200 * MB
TOO_DEEP = "its code is nested too deeply to be followed (1,000 levels of operators are fine)"

_MODULE_USE = re.compile(r"\.(?:parameters|named_parameters|train|eval|zero_grad|state_dict)\(\)")
_DOTTED_END = re.compile(r"[\w.]+$")
_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_YIELD = re.compile(r"yield\b")
# Each starts with a literal, which is much faster to search for than an alternation.
_PASSES = (
    re.compile(r"backward\((?:(?<=\.backward\()|(?<=manual_backward\())"),
    re.compile(r"grad\((?<!\wgrad\()(?<!def grad\()(?<!func\.grad\()"),
)
_PASS_ALIASES = (re.compile(r"backward as (?<!\wbackward as )(\w+)"), re.compile(r"grad as (?<!\wgrad as )(\w+)"))
# A line that starts with one of these is a comment, or an example in a docstring.
_NOT_CODE = ("#", ">>>", "...")
# The dotted name of a module is looked for within this many characters before the call of its method.
_LONGEST_DOTTED_NAME = 80
# A line that names the encoding is one of the first two, and so within about this many bytes.
_CODING_LINE_BYTES = 300


class IgnoreComments(NamedTuple):
    """What the `gradsan: ignore` comments of a file silence, and what is wrong with any of them."""

    kinds_by_line: dict[int, frozenset[str]]
    problems: list[str]


class SourceFile:
    """One parsed file. The text of a notebook is its code cells one after the other, with a spare line before each."""

    def __init__(self, path: str, text: str, tree: ast.Module) -> None:
        self.path = path
        self.text = text
        self.tree = tree
        self.cells: list[tuple[int, int]] = []  # For each cell, this has the line before it, and its number.
        self.shown = text  # Unlike `text`, this has a notebook's magics as they were typed.
        self.problems: list[str] = []
        self.scopes = Scopes(tree)
        self.star_imports: list[ast.ImportFrom] = []
        self._definitions: dict[str, ast.stmt | None] | None = None
        self._generators: dict[ast.AST, bool] = {}
        self._module_holders: dict[tuple[str, ...], set[Variable]] = {}

    @cached_property
    def lines(self) -> list[str]:
        return self.shown.split("\n")

    def lines_matching(self, pattern: re.Pattern[str]) -> Iterator[tuple[int, re.Match[str]]]:
        line = 1
        position = 0
        for match in pattern.finditer(self.text):
            line += self.text.count("\n", position, match.start())
            position = match.start()
            yield line, match

    def line_before(self, match: re.Match[str]) -> str:
        """The text from the start of the match's line up to the match."""
        return self.text[self.text.rfind("\n", 0, match.start()) + 1 : match.start()]

    def is_code(self, match: re.Match[str]) -> bool:
        """Whether the match seems to be code, and not part of a comment, an example or a quotation in prose."""
        before = self.line_before(match)
        return not before.lstrip().startswith(_NOT_CODE) and "`" not in before

    def place(self, node: ast.AST) -> Place:
        line = getattr(node, "lineno", 1)
        end_line = getattr(node, "end_lineno", 1)
        column = syntax.column(self.lines[line - 1], getattr(node, "col_offset", 0))
        end_column = syntax.column(self.lines[end_line - 1], getattr(node, "end_col_offset", 0))
        before, cell = self.cell_of(line)
        shown = self.lines[line - 1]
        return Place(display(self.path), line - before, column, end_line - before, end_column, cell, shown)

    def cell_of(self, line: int) -> tuple[int, int | None]:
        """The line before the cell that has this line, and that cell's number. A plain file has no cell."""
        return self.cells[bisect.bisect_left(self.cells, (line, 0)) - 1] if self.cells else (0, None)

    @cached_property
    def ignore_comments(self) -> IgnoreComments:
        comments = IgnoreComments({}, [])
        if "gradsan:" not in self.text:
            return comments
        lines = self.text.split("\n")
        cells = self.cells or [(0, 0)]  # A plain file is read as one cell that has no number.
        ends = [before - 1 for before, _ in cells[1:]] + [len(lines)]
        for (before, cell), end in zip(cells, ends, strict=True):
            shown = f"{display(self.path)}:cell {cell}" if cell else display(self.path)
            kinds_by_line, problems = _settings.ignore_comments("\n".join(lines[before:end]), shown)
            comments.kinds_by_line.update({line + before: kinds for line, kinds in kinds_by_line.items()})
            comments.problems.extend(problems)
        return comments

    @cached_property
    def _module_uses(self) -> dict[tuple[str, ...], list[tuple[str, int]]]:
        """For `a.b.c.parameters()` and its likes, the name `a` and the line, under the attributes `b` and `c`."""
        uses: dict[tuple[str, ...], list[tuple[str, int]]] = {}
        for line, use in self.lines_matching(_MODULE_USE):
            dotted = _DOTTED_END.search(self.text[max(0, use.start() - _LONGEST_DOTTED_NAME) : use.start()])
            if dotted:
                name, *attributes = dotted[0].split(".")
                uses.setdefault(tuple(attributes), []).append((name, line))
        return uses

    def _holders_of_module(self, attributes: tuple[str, ...]) -> set[Variable]:
        """The variables from which these attributes lead to something that is used as a module."""
        if attributes not in self._module_holders:
            uses = self._module_uses[attributes]
            self._module_holders[attributes] = {self.scopes.variable(name, line) for name, line in uses}
        return self._module_holders[attributes]

    def used_as_module(self, node: ast.expr) -> bool:
        """Whether the file anywhere treats this variable or attribute as a module, as in `model.parameters()`."""
        parts = dotted_parts(node)
        attributes = tuple(parts[1:])
        if not parts or attributes not in self._module_uses:
            return False
        return self.scopes.variable(parts[0], node.lineno) in self._holders_of_module(attributes)

    @cached_property
    def pass_lines(self) -> list[int]:
        """The lines that seem to call backward or autograd.grad."""
        found = []
        for pattern in _pass_patterns(self.text):
            found += [line for line, match in self.lines_matching(pattern) if self.is_code(match)]
        return sorted(found)

    def has_pass(self, function: ast.stmt | ast.expr) -> bool:
        return _spans_any(function, self.pass_lines)

    @cached_property
    def _yields(self) -> list[int]:
        return [line for line, _ in self.lines_matching(_YIELD)]

    def is_generator(self, function: syntax.NamedFunction) -> bool:
        if function not in self._generators:
            # The word is looked for first, since that is much cheaper than a walk of the function's tree.
            self._generators[function] = _spans_any(function, self._yields) and _has_yield(function)
        return self._generators[function]

    def definitions(self) -> dict[str, ast.stmt | None]:
        """The statement that binds each of the module's names; None for a name that several assign."""
        if self._definitions is None:
            found: dict[str, ast.stmt | None] = {}
            self._definitions = found
            for statement in top_level(self.tree.body):
                for name in _bound_by(statement):
                    if name == "*" and isinstance(statement, ast.ImportFrom):
                        self.star_imports.append(statement)
                    elif name not in found:
                        found[name] = statement
                    elif not isinstance(found[name], ast.Import | ast.ImportFrom):
                        is_def_or_class = isinstance(statement, syntax.NamedFunction | ast.ClassDef)
                        found[name] = statement if is_def_or_class else None
        return self._definitions


def _spans_any(node: ast.stmt | ast.expr, sorted_lines: list[int]) -> bool:
    first = bisect.bisect_left(sorted_lines, node.lineno)
    return first < len(sorted_lines) and sorted_lines[first] <= (node.end_lineno or 0)


def _pass_patterns(text: str) -> list[re.Pattern[str]]:
    """What a call of backward or autograd.grad looks like in this text, which may import them under other names."""
    if "autograd import" not in text:
        return list(_PASSES)
    aliases = {alias for pattern in _PASS_ALIASES for alias in pattern.findall(text)}
    return [*_PASSES, *(re.compile(rf"\b{alias}\(") for alias in sorted(aliases))]


def mentions_pass(text: str) -> bool:
    return any(pattern.search(text) for pattern in _pass_patterns(text))


def top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements of a block, with those under its `if`, `try` and `with`."""
    stack = body[::-1]
    while stack:
        statement = stack.pop()
        if isinstance(statement, ast.If | ast.Try):
            stack += (statement.body + statement.orelse)[::-1]
        elif isinstance(statement, ast.With):
            stack += statement.body[::-1]
        else:
            yield statement


def _bound_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, syntax.NamedFunction | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [imported_name(alias) for alias in statement.names]
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return [target.id for target in assignment_targets(statement) if isinstance(target, ast.Name)]
    return []


def _has_yield(function: ast.AST) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in syntax.own_nodes(function))


def display(path: str) -> str:
    """A path as reports give it: relative to the working folder, if it lies within that."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def read(path: str) -> bytes:
    limit = LARGEST_NOTEBOOK if is_notebook(path) else LARGEST
    try:
        return read_file(path, limit, display(path))
    except OSError as error:
        raise UsageError(f"{display(path)}: cannot be read: {error.strerror}") from None


def parse(path: str, data: bytes, *, fragment: bool = False) -> SourceFile:
    """Raises UsageError, with the file's name and the cause, if it cannot be read as Python.

    A fragment may be indented as a whole, and may be a notebook whatever its name.
    """
    if is_notebook(path) or (fragment and data.lstrip()[:1] == b"{" and b'"nbformat"' in data):
        return _notebook(path, data)
    check_size(len(data), LARGEST, display(path))
    text = fragment_text(path, data) if fragment else _decoded(path, data)
    if fragment and _is_indented(text):
        return SourceFile(path, text, ast.increment_lineno(_tree("if 1:\n" + text, path, "", 1), -1))
    return SourceFile(path, text, _tree(text, path, "", 0))


def fragment_text(path: str, data: bytes) -> str:
    """It may have been copied from a web page, with fences and no-break spaces."""
    return _FENCE.sub("", _decoded(path, data).replace("\xa0", " "))


def _decoded(path: str, data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UsageError(f"{display(path)}: it is saved as UTF-16, which Python does not read; save it as UTF-8")
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    encoding = "utf-8"
    try:
        if not data.isascii() or b"coding" in data[:_CODING_LINE_BYTES]:
            encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        remedy = "save it as UTF-8, or name its encoding in a coding line"
        raise UsageError(f"{display(path)}:{line}: it is not valid {encoding.upper()}; {remedy}") from None
    except (SyntaxError, LookupError, UnicodeError) as error:
        raise UsageError(f"{display(path)}: cannot be decoded: {error}") from None


def _is_indented(text: str) -> bool:
    first = next((line for line in text.split("\n") if line.strip() and not line.lstrip().startswith("#")), "")
    return first[:1] in (" ", "\t")


def _tree(text: str, path: str, cell: str, before: int) -> ast.Module:
    """Parse the text. For a message, `cell` follows the file's name, and the lines `before` it are not counted."""
    try:
        return syntax.parse(text)
    except SyntaxError as error:
        at = f":{max(1, error.lineno - before)}:{error.offset or 1}" if error.lineno else ""
        cause = re.sub(r"(?<=line )\d+", lambda line: str(int(line[0]) - before), error.msg)
        raise UsageError(f"{display(path)}{cell}{at}: does not parse: {cause}") from None
    except ValueError as error:
        raise UsageError(f"{display(path)}{cell}: does not parse: {error}") from None
    except (RecursionError, MemoryError):
        raise UsageError(f"{display(path)}{cell}: {TOO_DEEP}") from None


def _notebook(path: str, data: bytes) -> SourceFile:
    cells = read_cells(data, display(path))
    check_size(sum(len(cell.source) for cell in cells), LARGEST, display(path))
    source = SourceFile(path, "", ast.Module([], []))
    texts = []
    before = 1
    for cell in cells:
        text = cell.python()
        # Empty lines give the cell its line numbers within the whole. IPython allows a cell to be indented.
        spare_line = "if 1:\n" if _is_indented(text) else "\n"
        lead = "\n" * (before - 1) + spare_line
        try:
            source.tree.body += _tree(lead + text, path, f":cell {cell.number}", before).body
        except UsageError as error:
            source.problems.append(str(error))
            text = "\n" * text.count("\n")
        source.cells.append((before, cell.number))
        texts.append(text)
        before += text.count("\n") + 2
    source.text = "".join(f"\n{text}\n" for text in texts)
    source.shown = "".join(f"\n{cell.source}\n" for cell in cells)
    return source
