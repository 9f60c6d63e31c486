"""Have the program run the trial's sources, whether it imports a file or reads and compiles it, as `runpy` does."""

from __future__ import annotations
import __future__

import ast
import builtins
import importlib.machinery
import importlib.util
import io
import linecache
import os
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

from gradsan._ownership.code import is_library
from gradsan._repair.trial.record import Plan, Run
from gradsan._repair.trial.values import ValueRecorder
from gradsan._source import syntax

# `compile` takes this flag over from the code that calls it. The other features of `__future__` are always on.
_INHERITED = __future__.annotations.compiler_flag


class SourceLoader:
    def __init__(self, plan: Plan, run: Run, is_generated: Callable[[str], bool]) -> None:
        """`is_generated` says whether the trial has written a file itself, which is then not one to edit."""
        self._plan = plan
        self._run = run
        self._is_generated = is_generated
        self._values = ValueRecorder(plan.questions, run.answers) if plan.questions else None
        self._wanted = {*plan.sources, *(question.file for question in plan.questions)}
        self._real_compile: Callable[..., Any] = compile

    def install(self) -> None:
        loader = importlib.machinery.SourceFileLoader
        original = loader.get_code

        def get_code(instance: importlib.machinery.SourceFileLoader, name: str) -> CodeType | None:
            path = os.fspath(instance.path)
            return self.code_of(path) if self._stands_in_for(path) else original(instance, name)

        loader.get_code = get_code  # type: ignore[assignment,method-assign]
        builtins.compile = self._compile

    def code_of(self, path: str, flags: int = 0, optimize: int = -1) -> CodeType:
        """Compile the text that stands in for the file, and have tracebacks and the rules read the same."""
        real = os.path.realpath(path)
        if not os.path.isabs(path):
            path = real  # The program may change its folder.
        data = self._plan.sources.get(real)
        if data is None:
            data = _read(path)
        tree = syntax.quietly(lambda: self._real_compile(data, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True))
        self._run.sources[real] = data
        lines = io.StringIO(importlib.util.decode_source(data)).readlines()
        # Without a modification time, linecache never checks this entry against the real file.
        linecache.cache[path] = (len(data), None, lines, path)
        if self._values is not None and not flags & ast.PyCF_ONLY_AST:
            tree = self._values.instrument(real, tree)
        code: CodeType = self._real_compile(tree, path, "exec", flags, dont_inherit=True, optimize=optimize)
        return code

    def forget_modules(self) -> None:
        """Have the user's modules imported anew, as they would be in a new process."""
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if type(module) is ModuleType else None
            if name != "__main__" and file and not is_library(file) and os.path.realpath(file) in self._run.sources:
                del sys.modules[name]

    def _stands_in_for(self, path: str) -> bool:
        """That holds for the user's files, and for an installed one that is being edited or asked about."""
        real = os.path.realpath(path)
        if is_library(path) and real not in self._wanted:
            return False
        return not self._is_generated(real)

    def _compile(
        self,
        source: Any,
        filename: Any,
        mode: str,
        flags: int = 0,
        dont_inherit: bool = False,
        optimize: int = -1,
        **options: Any,
    ) -> Any:
        if not dont_inherit:
            flags |= sys._getframe(1).f_code.co_flags & _INHERITED
        if mode == "exec" and isinstance(source, str | bytes):
            path = os.fsdecode(filename)
            if os.path.isfile(path) and self._stands_in_for(os.path.abspath(path)) and _is_text_of(path, source):
                return self.code_of(path, flags, optimize)
        return self._real_compile(source, filename, mode, flags, True, optimize, **options)


def _read(path: str) -> bytes:
    with io.open_code(path) as file:
        return file.read()


def _is_text_of(path: str, source: str | bytes) -> bool:
    """A launcher may have translated the line endings or added one. Anything more makes it another program."""
    try:
        text = importlib.util.decode_source(_read(path))
        given = importlib.util.decode_source(source) if isinstance(source, bytes) else source
    except (OSError, SyntaxError, UnicodeError):
        return False
    return io.StringIO(given, newline=None).read().rstrip() == text.rstrip()
