"""Jupyter notebooks, of every format since the first in JSON, as cells of code."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from gradsan._errors import UsageError
from gradsan._source import syntax

# The body of these cell magics is Python, which runs in the notebook's own namespace.
_PYTHON_CELLS = ("time", "timeit", "capture", "prun", "debug", "px")
_CELL_MAGIC = re.compile(r"\s*%%(\w+)")
# This matches `%time f()` and `x = %time f()`.
_TIMED = re.compile(r"(\s*+)([^=%!#'\"]+=\s*)?(%time\s+)(?![\s-])")
# This matches `%magic`, `!command`, and a request for help such as `name?`.
_ESCAPE = re.compile(r"\s*(?:[%!?]|[\w.*\[\]]+\?\??\s*$)")
_ASSIGNED_ESCAPE = re.compile(r"\s*+[\w., \[\]()]+=\s*(?=[%!])")
# IPython lets these common magics be written without their `%`.
_AUTOMAGIC = re.compile(r"\s*(?:pip|conda|cd|ls|cat|mkdir|rm|cp|mv|env|run|load_ext|matplotlib|autoreload)\s+[^\s=(]")
_TOKENS = re.compile(r"""\\.|\"\"\"|'''|["'#()\[\]{}]""")


@dataclass(frozen=True)
class Cell:
    """A cell of code. `number` counts every cell from 1, those of text too. `source` is as its author typed it."""

    number: int
    source: str

    def python(self) -> str:
        """The cell as plain Python, with all code on the line and column where it was.

        Magics and shell escapes become statements that do nothing.
        """
        lines = self.source.split("\n")
        magic = _CELL_MAGIC.match(self.source)
        if magic:
            if magic[1] not in _PYTHON_CELLS:
                return "\n" * (len(lines) - 1)
            lines[magic[0].count("\n")] = ""
        return "\n".join(_without_escapes(lines))


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def read_cells(data: bytes, origin: str) -> list[Cell]:
    """The code cells of a notebook. One for another language has none."""
    try:
        document = json.loads(data)
    except RecursionError:
        raise UsageError(f"{origin}: not a notebook: its JSON is nested too deeply for Python's parser") from None
    except json.JSONDecodeError as error:
        raise UsageError(f"{origin}:{error.lineno}:{error.colno}: not a notebook: invalid JSON: {error.msg}") from None
    except ValueError as error:
        raise UsageError(f"{origin}: not a notebook: it is not JSON in UTF-8 ({error})") from None
    try:
        return _cells(document) if _language(document).lower().startswith(("python", "ipython")) else []
    except (AttributeError, KeyError, TypeError, RecursionError):
        raise UsageError(f"{origin}: not a notebook: it has no list of cells with a type and a source") from None


def _language(document: Any) -> str:
    metadata = document.get("metadata") or {}
    info = metadata.get("language_info") or {}
    kernel = metadata.get("kernelspec") or {}
    return str(info.get("name") or kernel.get("language") or metadata.get("language") or "python")


def _cells(document: Any) -> list[Cell]:
    sheets = document.get("worksheets", [document])  # Formats 2 and 3 have worksheets.
    cells = []
    for number, cell in enumerate((cell for sheet in sheets for cell in sheet["cells"]), start=1):
        if cell["cell_type"] != "code":
            continue
        source = next((cell[key] for key in ("source", "input", "code") if cell.get(key)), "")
        if not isinstance(source, str):
            # It is a list of lines, which in format 2 may lack their ends.
            lacks_ends = document.get("nbformat") == 2 and "\n" not in "".join(source)
            source = "\n".join(source) if lacks_ends else "".join(source)
        cells.append(Cell(number, source.replace("\r\n", "\n").replace("\r", "\n")))
    return cells


def _without_escapes(lines: list[str]) -> list[str]:
    """Replace IPython's own syntax, which can begin only where a statement can."""
    result = []
    depth = 0  # of open brackets
    quote = ""  # that began the open string
    continued = False  # whether the line before ended in a backslash
    in_escape = False
    for line in lines:
        starts_statement = not (depth or quote or continued)
        replacement = _replaced(line) if starts_statement else None
        if in_escape:
            result.append("")
        elif replacement is not None:
            result.append(replacement)
            in_escape = True
        else:
            result.append(line)
            depth, quote = _scan(line, depth, quote)
        continued = line.endswith("\\")
        if not continued:
            in_escape = False
    return result


def _replaced(line: str) -> str | None:
    """Python that can stand in for a line of IPython's syntax, or None if the line is Python already."""
    timed = _TIMED.match(line)
    if timed:
        # The timed statement is Python, and keeps its column. At the start of a line, blanks would be an indent.
        filler = "" if timed[2] else "0;"
        code = line[: timed.start(3)] + filler.ljust(len(timed[3])) + line[timed.end(3) :]
        if _parses(code.strip()):
            return code
    assigned = _ASSIGNED_ESCAPE.match(line)
    if assigned:
        return assigned[0] + "get_ipython()"
    if _ESCAPE.match(line) or _is_automagic(line):
        indent = line[: len(line) - len(line.lstrip())]
        return indent + "pass"
    return None


def _is_automagic(line: str) -> bool:
    if not _AUTOMAGIC.match(line):
        return False
    depth, quote = _scan(line, 0, "")
    return not depth and not quote and not _parses(line.strip())


def _parses(code: str) -> bool:
    try:
        syntax.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def _scan(line: str, depth: int, quote: str) -> tuple[int, str]:
    """How many brackets are open after this line, and which string."""
    for token in _TOKENS.findall(line):
        if quote:
            if token.startswith(quote):
                quote = ""
        elif token == "#":
            break
        elif token[0] in "\"'":
            quote = token
        elif token in "([{":
            depth += 1
        elif token in ")]}":
            depth = max(0, depth - 1)
    string_goes_on = quote in ('"""', "'''") or line.endswith("\\")
    return depth, (quote if string_goes_on else "")
