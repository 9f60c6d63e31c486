"""The text and syntax tree of one file, and the way from a syntax node back to a place in that file."""

from __future__ import annotations

import ast
import bisect
import codecs
import io
import os
import re
import tokenize
import warnings
from collections.abc import Iterator
from functools import cached_property

from gradsan._errors import UsageError
from gradsan._findings import Place
from gradsan._notebook import is_notebook, read_cells
from gradsan._reading import MB, check_size, read_file

LARGEST = 10 * MB  # bytes of code in one file, whose syntax tree takes a hundred times as much memory
LARGEST_NOTEBOOK = 200 * MB  # with its outputs, which are read but not parsed as code
TOO_DEEP = "its code is nested too deeply to be followed (1,000 levels of operators are fine)"

_MODULE_USE = re.compile(r"\.(?:parameters|named_parameters|train|eval|zero_grad|state_dict)\(\)")
_DOTTED_END = re.compile(r"[\w.]+$")
_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_YIELD = re.compile(r"yield\b")
# Each starts with a literal, which is much faster to search for than an alternation.
_PASSES = (
    re.compile(r"backward\((?:(?<=\.backward\()|(?<=manual_backward\())"),
    re.compile(r"grad\((?:(?<=autograd\.grad\()|(?<=[^\w.]grad\()(?<!def grad\())"),
)
_NOT_CODE = ("#", ">>>", "...", "`")


class Source:
    """A notebook is its code cells one after the other, with a spare line before each."""

    def __init__(self, path: str, text: str, tree: ast.Module) -> None:
        self.path = path
        self.text = text
        self.tree = tree
        self.cells: list[tuple[int, int]] = []  # the line before each cell, and its number
        self.shown = text  # with a notebook's magics as they were typed
        self.problems: list[str] = []
        self.star_imports: list[ast.ImportFrom] = []
        self.comments: tuple[dict[int, frozenset[str]], list[str]] | None = None  # once checker.py has read them
        self._definitions: dict[str, ast.stmt | None] | None = None
        self._generators: dict[ast.AST, bool] = {}

    @cached_property
    def lines(self) -> list[str]:
        return self.shown.split("\n")

    def lines_matching(self, pattern: re.Pattern[str]) -> Iterator[tuple[int, re.Match[str]]]:
        line, position = 1, 0
        for match in pattern.finditer(self.text):
            line += self.text.count("\n", position, match.start())
            position = match.start()
            yield line, match

    def line_before(self, match: re.Match[str]) -> str:
        return self.text[self.text.rfind("\n", 0, match.start()) + 1 : match.start()]

    def place(self, node: ast.AST) -> Place:
        line, end_line = getattr(node, "lineno", 1), getattr(node, "end_lineno", 1)
        column = self._column(line, getattr(node, "col_offset", 0))
        end_column = self._column(end_line, getattr(node, "end_col_offset", 0))
        before, cell = self.cell_of(line)
        shown = self.lines[line - 1]
        return Place(display(self.path), line - before, column, end_line - before, end_column, cell, shown)

    def cell_of(self, line: int) -> tuple[int, int | None]:
        return self.cells[bisect.bisect_left(self.cells, (line, 0)) - 1] if self.cells else (0, None)

    def _column(self, line: int, offset: int) -> int:
        """Python counts bytes of UTF-8 from 0; a report counts characters from 1."""
        return len(self.lines[line - 1].encode("utf-8", "replace")[:offset].decode("utf-8", "replace")) + 1

    @cached_property
    def _modules(self) -> set[str]:
        before = (self.text[max(0, use.start() - 80) : use.start()] for use in _MODULE_USE.finditer(self.text))
        return {name[0] for text in before if (name := _DOTTED_END.search(text))}

    def used_as_module(self, node: ast.expr) -> bool:
        """Whether the file anywhere treats this expression as a module, as in `model.parameters()`."""
        parts = []
        while isinstance(node, ast.Attribute):
            parts.append(node.attr)
            node = node.value
        return isinstance(node, ast.Name) and ".".join([node.id, *reversed(parts)]) in self._modules

    @cached_property
    def pass_lines(self) -> list[int]:
        """The lines that seem to call backward or autograd.grad."""
        found = []
        for line, match in (hit for pattern in _PASSES for hit in self.lines_matching(pattern)):
            before = self.line_before(match)
            if not before.lstrip().startswith(_NOT_CODE) and "`" not in before:
                found.append(line)
        return sorted(found)

    def has_pass(self, function: ast.stmt | ast.expr) -> bool:
        first = bisect.bisect_left(self.pass_lines, function.lineno)
        return first < len(self.pass_lines) and self.pass_lines[first] <= (function.end_lineno or 0)

    @cached_property
    def _yields(self) -> list[int]:
        return [line for line, _ in self.lines_matching(_YIELD)]

    def is_generator(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
        if function not in self._generators:
            first = bisect.bisect_left(self._yields, function.lineno)
            suspected = first < len(self._yields) and self._yields[first] <= (function.end_lineno or 0)
            self._generators[function] = suspected and _has_yield(function)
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
                        found[name] = statement if hasattr(statement, "decorator_list") else None
        return self._definitions


def mentions_pass(text: str) -> bool:
    return any(pattern.search(text) for pattern in _PASSES)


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
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return [target.id for target in targets if isinstance(target, ast.Name)]
    return []


def _has_yield(function: ast.AST) -> bool:
    stack = list(ast.iter_child_nodes(function))
    while stack:
        node = stack.pop()
        if isinstance(node, ast.Yield | ast.YieldFrom):
            return True
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            stack += ast.iter_child_nodes(node)
    return False


def display(path: str) -> str:
    """A path as reports give it: relative to the working folder, if it lies within that."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def read(path: str) -> bytes:
    limit = LARGEST_NOTEBOOK if is_notebook(path) else LARGEST
    try:
        return read_file(path, limit, display(path))
    except OSError as error:
        raise UsageError(f"{display(path)}: cannot be read: {error.strerror}") from None


def parse(path: str, data: bytes, *, fragment: bool = False) -> Source:
    """Raises UsageError, with the file's name and the cause, if it cannot be read as Python.

    A fragment may be indented as a whole, and may be a notebook whatever its name.
    """
    if is_notebook(path) or (fragment and data.lstrip()[:1] == b"{" and b'"nbformat"' in data):
        return _notebook(path, data)
    check_size(len(data), LARGEST, display(path))
    text = _decoded(path, data)
    if fragment:  # as copied from a web page
        text = _FENCE.sub("", text.replace("\xa0", " "))
    if fragment and _is_indented(text):
        return Source(path, text, ast.increment_lineno(_tree("if 1:\n" + text, path, "", 1), -1))
    return Source(path, text, _tree(text, path, "", 0))


def _decoded(path: str, data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UsageError(f"{display(path)}: it is saved as UTF-16, which Python does not read; save it as UTF-8")
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    encoding = "utf-8"
    try:
        if not data.isascii() or b"coding" in data[:300]:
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
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except SyntaxError as error:
        at = f":{max(1, error.lineno - before)}:{error.offset or 1}" if error.lineno else ""
        cause = re.sub(r"(?<=line )\d+", lambda line: str(int(line[0]) - before), error.msg)
        raise UsageError(f"{display(path)}{cell}{at}: does not parse: {cause}") from None
    except ValueError as error:
        raise UsageError(f"{display(path)}{cell}: does not parse: {error}") from None
    except (RecursionError, MemoryError):
        raise UsageError(f"{display(path)}{cell}: {TOO_DEEP}") from None


def _notebook(path: str, data: bytes) -> Source:
    cells = read_cells(data, display(path))
    check_size(sum(len(cell.source) for cell in cells), LARGEST, display(path))
    source = Source(path, "", ast.Module([], []))
    texts, before = [], 1
    for cell in cells:
        text = cell.python()
        lead = "\n" * (before - 1) + ("if 1:\n" if _is_indented(text) else "\n")  # IPython allows the indent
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
