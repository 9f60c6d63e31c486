"""Which code is which cell, in an IPython shell."""

from __future__ import annotations

import ast
import itertools
import linecache
from types import CodeType
from typing import Any

from gradsan._model.events import CellRun
from gradsan._session.session import Session

_TIMED = ("<timed exec>", "<timed eval>")
_serials = itertools.count(1)


def remember(file: str, text: str) -> None:
    """Let tracebacks, `inspect` and reports read this source."""
    linecache.cache[file] = len(text), None, [f"{line}\n" for line in text.split("\n")], file


def _earlier_cells(shell: Any) -> dict[str, int]:
    """The file name and the latest number of each cell in the history, which drops a cell's last line end."""
    history = shell.history_manager
    names = {
        shell.compile.get_code_name(raw + end, parsed + "\n", number): number
        for number, (raw, parsed) in enumerate(zip(history.input_hist_raw, history.input_hist_parsed, strict=False))
        for end in ("", "\n", "\n\n")
    }
    return {file: number for file, number in names.items() if file in linecache.cache}


class CellCompiler:
    """Stands in for the shell's compiler, to learn each cell's file name and to give `%time`'s code one."""

    def __init__(self, shell: Any, session: Session, notebook: str) -> None:
        self._shell, self._compiler, self._session, self._notebook = shell, shell.compile, session, notebook
        self._number, self._text, self._parsed = 0, "", ""
        self.run: CellRun | None = None  # the one under way, which is told its cell's number
        for file, number in _earlier_cells(shell).items():
            session.source.cells[file] = notebook, number
            session.sites.lines[file] = linecache.getlines(file)
        shell.compile = self

    def remove(self) -> None:
        if self._shell.compile is self:
            self._shell.compile = self._compiler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiler, name)

    def enter(self, file: str, number: int, text: str) -> None:
        """A cell is about to run."""
        self._number = number
        self._text = text
        if self.run is not None:
            self.run.number = number
        self._session.source.cells[file] = self._notebook, number

    def cache(self, transformed_code: str, number: int = 0, raw_code: str | None = None) -> str:
        file: str = self._compiler.cache(transformed_code, number, raw_code=raw_code)
        self.enter(file, number, raw_code or transformed_code)
        self._session.sites.lines[file] = linecache.getlines(file)
        return file

    def ast_parse(self, source: str, *args: Any, **kwargs: Any) -> Any:
        self._parsed = source
        return self._compiler.ast_parse(source, *args, **kwargs)

    def __call__(self, source: Any, filename: str, *args: Any, **kwargs: Any) -> CodeType:
        if filename in _TIMED and isinstance(source, ast.AST):
            # Every `%time` has the same file name and no source. Its lines are numbered as in its cell.
            first = self._parsed.partition("\n")[0].strip()
            above = self._text.count("\n", 0, max(0, self._text.find(first)))
            filename = f"{filename[:-1]} {next(_serials)}>"
            remember(filename, "\n" * above + self._parsed)
            self._session.source.cells[filename] = self._notebook, self._number
            ast.increment_lineno(source, above)
        code: CodeType = self._compiler(source, filename, *args, **kwargs)
        return code
