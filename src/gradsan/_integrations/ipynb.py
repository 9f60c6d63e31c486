"""Run a notebook from top to bottom, in this process. One with magics needs IPython."""

from __future__ import annotations

import ast
import asyncio
import builtins
import importlib.util
import inspect
import os
import sys
import traceback
from types import CodeType, ModuleType
from typing import Any

from gradsan import _notebook, _program, _reading
from gradsan._errors import UsageError
from gradsan._integrations.cells import CellCompiler, remember
from gradsan._session.session import Session

# Bytes in a notebook. `check` reads many and takes less; here the user has named this one, whatever its outputs weigh.
_LARGEST = 1000 * _reading.MB


class Notebook:
    def __init__(self, path: str, session: Session) -> None:
        """Refuses a notebook that cannot run to its end, before any of it has run."""
        self._path, self._session = os.path.abspath(path), session
        try:
            cells = _notebook.read_cells(_reading.read_file(path, _LARGEST, path), path)
        except OSError as error:
            raise UsageError(f"cannot open {path}: {error.strerror}") from None
        except MemoryError:
            raise UsageError(f"{path}: there is not enough memory to read it") from None
        if not cells:
            raise UsageError(f"{path} has no cell of Python code")
        self._has_ipython = importlib.util.find_spec("IPython") is not None
        self._cells = [(cell, *self._compiled(cell, path)) for cell in cells]

    def run(self) -> None:
        """As in Jupyter, the notebook's folder is the working directory, and figures open no window."""
        main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins)
        _program.become_main(main)
        self._session.namespaces.append(vars(main))
        os.chdir(os.path.dirname(self._path))
        os.environ.setdefault("MPLBACKEND", "agg")
        compiler = CellCompiler(_shell(main), self._session, self._path) if self._has_ipython else None
        for cell, code, text in self._cells:
            remember(code.co_filename, text)
            self._session.source.cells[code.co_filename] = self._path, cell.number
            if compiler is not None:
                compiler.enter(code.co_filename, cell.number, cell.source)
            result = eval(code, vars(main))
            if code.co_flags & inspect.CO_COROUTINE:
                asyncio.run(result)

    def _compiled(self, cell: _notebook.Cell, path: str) -> tuple[CodeType, str]:
        text = cell.source
        if self._has_ipython:
            from IPython.core.inputtransformer2 import TransformerManager

            blank = text[: len(text) - len(text.lstrip())].count("\n")  # IPython drops these, and editors count them
            text = "\n" * blank + TransformerManager().transform_cell(text)
        file, flags = f"{self._path}:cell {cell.number}", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        try:
            return compile(text, file, "exec", flags, dont_inherit=True), text
        except (RecursionError, MemoryError):
            raise UsageError(f"{path}: cell {cell.number} is nested too deeply for Python's parser") from None
        except (SyntaxError, ValueError) as error:
            if cell.python() != cell.source and not self._has_ipython:
                raise UsageError(f"{path}: cell {cell.number} has a magic, which needs `pip install ipython`") from None
            if self._has_ipython and (retry := _with_automagics(cell)) != cell:
                return self._compiled(retry, path)
            details = "".join(traceback.format_exception_only(error)).rstrip()
            raise UsageError(f"{path}: cell {cell.number} is not valid Python:\n{details}") from None


def _with_automagics(cell: _notebook.Cell) -> _notebook.Cell:
    """In a cell of one line, IPython reads `cd data` as `%cd data`."""
    text = cell.source.strip()
    if "\n" not in text and text[:1].isalpha() and cell.python().strip() == "pass":
        return _notebook.Cell(cell.number, f"%{text}")
    return cell


def _reraise(*args: object, **kwargs: object) -> None:
    """Some magics show an error and go on."""
    if (error := sys.exception()) is not None:
        raise error


def _shell(main: ModuleType) -> Any:
    """A shell for the magics, `display` and `get_ipython`. It keeps no history, and leaves errors to Python."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    config = Config({"HistoryManager": {"enabled": False}})
    hook, path = sys.excepthook, list(sys.path)
    shell: Any = InteractiveShell.instance(user_module=main, config=config)
    sys.excepthook, sys.path[:] = hook, path
    shell.enable_gui, shell.showtraceback = lambda gui=None: None, _reraise
    shell.register_magic_function(lambda line: None, magic_name="gradsan")
    shell.extension_manager.loaded.add("gradsan")  # the notebook is being watched already
    return shell
