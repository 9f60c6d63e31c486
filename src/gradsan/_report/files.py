"""Report files: checked before the work starts, and replaced whole so that a kill leaves a readable one."""

from __future__ import annotations

import contextlib
import importlib
import os
import stat
import time
from collections.abc import Iterable, Mapping

from gradsan._errors import UsageError
from gradsan._findings import Report

# The flag of each format, and the module whose `render(report)` gives its text.
FORMATS = {"json": "json_format", "sarif": "sarif", "html": "html.page"}
# Windows cannot replace a file that another process has open, and says "access denied" or "sharing violation".
_IN_USE_ON_WINDOWS = (5, 32)
# Another rank, an editor or a virus scanner has the file open for much less than this half second in all.
_RETRIES = 10
_RETRY_PAUSE_S = 0.05


class ReportFiles:
    def __init__(self, paths: Mapping[str, str], inputs: Iterable[str] = (), home: str | None = None) -> None:
        """`paths` maps formats to files. None of them may be one of `inputs`, the user's own files."""
        # The program may change its folder, and the paths in its findings still start from this one.
        self._folder = home or os.getcwd()
        self.paths = {form: os.path.abspath(path) for form, path in paths.items()}
        taken = {_identity(path): "it is an input" for path in inputs}
        for form, path in paths.items():
            problem = taken.get(_identity(path)) or _obstacle(path)
            if problem:
                raise UsageError(f"cannot write the report {path}: {problem}")
            taken[_identity(path)] = f"--{form} names it too"

    def write(self, report: Report, *, final: bool = True) -> None:
        """Write every format. A pipe or a device cannot be rewritten, so it gets the final report only."""
        for form, path in self.paths.items():
            if final or not is_stream(path):
                self.write_format(form, report)

    def write_format(self, form: str, report: Report) -> None:
        path = self.paths[form]
        data = self._render(form, report).encode("utf-8", "backslashreplace")
        try:
            if is_stream(path):
                with open(path, "ab") as stream:
                    stream.write(data)
            else:
                replace_file(path, data)
        except OSError as error:
            raise UsageError(f"cannot write the report {path}: {error.strerror}") from None

    def _render(self, form: str, report: Report) -> str:
        module = importlib.import_module(f"gradsan._report.{FORMATS[form]}")
        text: str = module.render(report, self._folder) if form == "sarif" else module.render(report)
        return text


def replace_file(path: str, data: bytes) -> None:
    """Put `data` in place of the file in one step, keeping its mode and any link to it."""
    path = os.path.realpath(path)
    scratch = f"{path}.{os.getpid()}.tmp"
    try:
        with open(scratch, "wb") as file:
            file.write(data)
        with contextlib.suppress(FileNotFoundError):
            os.chmod(scratch, stat.S_IMODE(os.stat(path).st_mode))
        _replace_when_free(scratch, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(scratch)


def _replace_when_free(scratch: str, path: str) -> None:
    for _ in range(_RETRIES):
        try:
            os.replace(scratch, path)
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE_ON_WINDOWS:
                raise
        time.sleep(_RETRY_PAUSE_S)
    os.replace(scratch, path)


def _identity(path: str) -> object:
    """Equal for two names of one file, such as `a.json` and `A.json` on macOS and Windows."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and status.st_ino:  # Some network drives give every file the number 0.
            return status.st_dev, status.st_ino
    return os.path.normcase(os.path.realpath(path))


def is_stream(path: str) -> bool:
    return path.startswith(("/dev/std", "/dev/fd/")) or (os.path.exists(path) and not os.path.isfile(path))


def _obstacle(path: str) -> str | None:
    """Why no report can be written there, if there is a reason."""
    if os.path.isdir(path or "."):
        return "it is a folder"
    if path.lower().endswith((".py", ".ipynb")):
        return "that is the name of a program; give the report a name of its own"
    if is_stream(path):
        return None
    if not os.path.isdir(os.path.dirname(os.path.realpath(path))):
        return "its folder does not exist"
    probe = f"{os.path.realpath(path)}.{os.getpid()}.tmp"
    try:
        open(probe, "wb").close()  # Windows cannot delete a file while it is open.
        os.unlink(probe)
    except OSError as error:
        return error.strerror
    return None
