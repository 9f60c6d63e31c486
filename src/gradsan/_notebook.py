"""Jupyter notebooks, of every format since the first in JSON, as cells of code."""

from __future__ import annotations

import ast
import json
import re
import warnings
from dataclasses import dataclass
from typing import Any

from gradsan._errors import UsageError

# Cell magics whose body is Python, run in the notebook's own namespace.
_PYTHON_CELLS = ("time", "timeit", "capture", "prun", "debug", "px")
_CELL_MAGIC = re.compile(r"\s*%%(\w+)")
_TIMED = re.compile(r"(\s*+)([^=%!#'\"]+=\s*)?(%time\s+)(?![\s-])")
_ESCAPE = re.compile(r"\s*(?:[%!?]|[\w.*\[\]]+\?\??\s*$)")
_ASSIGNED_ESCAPE = re.compile(r"\s*+[\w., \[\]()]+=\s*(?=[%!])")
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
        if magic := _CELL_MAGIC.match(self.source):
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
    info, kernel = metadata.get("language_info") or {}, metadata.get("kernelspec") or {}
    return str(info.get("name") or kernel.get("language") or metadata.get("language") or "python")


def _cells(document: Any) -> list[Cell]:
    sheets = document.get("worksheets", [document])  # formats 2 and 3 have worksheets
    cells = []
    for number, cell in enumerate((cell for sheet in sheets for cell in sheet["cells"]), start=1):
        if cell["cell_type"] != "code":
            continue
        source = next((cell[key] for key in ("source", "input", "code") if cell.get(key)), "")
        if not isinstance(source, str):  # a list of lines, which in format 2 lack their ends
            source = ("\n" if document.get("nbformat") == 2 and "\n" not in "".join(source) else "").join(source)
        cells.append(Cell(number, source.replace("\r\n", "\n").replace("\r", "\n")))
    return cells


def _without_escapes(lines: list[str]) -> list[str]:
    result = []
    depth, quote, continued, in_escape = 0, "", False, False
    for line in lines:
        if in_escape:
            result.append("")
        elif not (depth or quote or continued) and (replacement := _replaced(line)) is not None:
            result.append(replacement)
            in_escape = True
        else:
            result.append(line)
            depth, quote = _scan(line, depth, quote)
        continued = line.endswith("\\")
        in_escape &= continued
    return result


def _replaced(line: str) -> str | None:
    indent = line[: len(line) - len(line.lstrip())]
    if timed := _TIMED.match(line):  # the timed statement is Python
        blank = ("" if timed[2] else "0;").ljust(len(timed[3]))
        code = line[: timed.start(3)] + blank + line[timed.end(3) :]
        if _parses(code.strip()):
            return code
    if assigned := _ASSIGNED_ESCAPE.match(line):
        return assigned[0] + "get_ipython()"
    if _ESCAPE.match(line) or (_AUTOMAGIC.match(line) and _scan(line, 0, "") == (0, "") and not _parses(line.strip())):
        return indent + "pass"
    return None


def _parses(code: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def _scan(line: str, depth: int, quote: str) -> tuple[int, str]:
    """How many brackets are open after this line, and which string."""
    for token in _TOKENS.findall(line):
        if quote:
            quote = "" if token.startswith(quote) else quote
        elif token == "#":
            break
        elif token[0] in "\"'":
            quote = token
        elif token[0] != "\\":
            depth = max(0, depth + (1 if token in "([{" else -1))
    return depth, quote if len(quote) == 3 or line.endswith("\\") else ""
