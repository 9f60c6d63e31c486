"""Run a script or module as `python` would."""

from __future__ import annotations

import atexit
import builtins
import importlib.machinery
import importlib.util
import io
import os
import sys
import threading
import traceback
from dataclasses import dataclass
from types import CodeType, ModuleType

from gradsan._errors import UsageError
from gradsan._watch.relay import without_our_frames


@dataclass(frozen=True)
class Program:
    target: str  # a path, or with `is_module` a module's name
    is_module: bool
    arguments: tuple[str, ...]

    def prepare(self) -> None:
        """Set `sys.argv` and `sys.path[0]`, and refuse a program that cannot start."""
        if not self.is_module and not os.path.exists(self.target):
            raise UsageError(f"cannot open {self.target}: there is no such file")
        if self.is_module:
            home = os.getcwd()
        elif self._is_archive():
            home = os.path.abspath(self.target)
        else:
            home = os.path.dirname(os.path.realpath(self.target))
        if not sys.flags.safe_path:
            sys.path[0] = home
        elif not self.is_module and self._is_archive():
            sys.path.insert(0, home)
        sys.argv = ["-m" if self.is_module else self.target, *self.arguments]

    def load(self) -> tuple[CodeType, ModuleType]:
        """Compile the program, and make it `__main__`. For a module this runs its packages' code."""
        main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __cached__=None)
        if sys.version_info < (3, 14):  # later, annotations are computed on demand, unless the module has this entry
            vars(main).update(__annotations__={})
        try:
            code = self._load_module(main) if self.is_module or self._is_archive() else self._load_script(main)
        except SyntaxError as error:
            if error.__traceback__ and any(
                frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_tb(error.__traceback__)
            ):
                raise  # from a package that was already running
            details = "".join(traceback.format_exception_only(error)).rstrip()
            raise UsageError(f"{self.target} is not valid Python:\n{details}") from None
        become_main(main)
        return code, main

    def _is_archive(self) -> bool:
        return os.path.isdir(self.target) or self.target.endswith((".zip", ".pyz"))

    def _load_script(self, main: ModuleType) -> CodeType:
        path = os.path.join(os.getcwd(), self.target)
        try:
            with io.open_code(path) as file:
                text = file.read()
        except OSError as error:
            raise UsageError(f"cannot open {self.target}: {error.strerror}") from None
        vars(main).update(__file__=path, __loader__=importlib.machinery.SourceFileLoader("__main__", path))
        try:
            return compile(text, path, "exec", dont_inherit=True)
        except (ValueError, RecursionError, MemoryError) as error:  # null bytes, or nested too deeply
            raise UsageError(f"{self.target} is not valid Python: {str(error) or 'it is nested too deeply'}") from None

    def _load_module(self, main: ModuleType) -> CodeType:
        if self.is_module:
            spec = self._find(self.target)
            if spec is not None and spec.submodule_search_locations is not None:
                spec = self._find(f"{self.target}.__main__")
        else:
            spec = importlib.machinery.PathFinder.find_spec("__main__", sys.path[:1])
        code: CodeType | None = spec.loader.get_code(spec.name) if spec and hasattr(spec.loader, "get_code") else None  # type: ignore[union-attr]
        if spec is None or code is None:
            raise UsageError(f"cannot run {self.target}: there is no such module, or it has no __main__.py")
        vars(main).update(
            __file__=spec.origin, __cached__=spec.cached, __loader__=spec.loader, __package__=spec.parent, __spec__=spec
        )
        if self.is_module:
            sys.argv[0] = spec.origin or self.target
        return code

    def _find(self, name: str) -> importlib.machinery.ModuleSpec | None:
        try:
            return importlib.util.find_spec(name) if name and not name.startswith(".") else None
        except ModuleNotFoundError as error:
            if error.name and f"{name}.".startswith(f"{error.name}."):
                return None
            raise


_replaced: list[ModuleType] = []  # our own __main__, whose functions are still running


def become_main(main: ModuleType) -> None:
    _replaced.append(sys.modules["__main__"])
    sys.modules["__main__"] = main


def status_of(error: BaseException | None) -> int:
    """The exit status that Python would end with. Like Python, it prints the message of a `sys.exit("...")`."""
    if not isinstance(error, SystemExit):
        return int(error is not None)
    if error.code is None or isinstance(error.code, int):
        return error.code or 0
    print(error.code, file=sys.stderr)
    return 1


def print_exception(error: BaseException) -> None:
    """As Python does for an uncaught exception, less our frames."""
    entry = error.__traceback__ = without_our_frames(error.__traceback__)
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, entry
    try:
        sys.excepthook(type(error), error, entry)
    except Exception:
        traceback.print_exc()


def wind_down() -> None:
    """Wait for the program's threads and run its exit handlers: both may still train."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
