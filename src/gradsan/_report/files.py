"""Report files: checked before the work starts, and replaced whole so that a kill leaves a readable one."""

from __future__ import annotations

import contextlib
import importlib
import os
import stat
from collections.abc import Iterable, Mapping

from gradsan._errors import UsageError
from gradsan._findings import Report

# The flag of each format, and the module whose `render(report)` gives its text.
FORMATS = {"json": "json_format", "sarif": "sarif", "html": "html.page"}


class ReportFiles:
    def __init__(self, paths: Mapping[str, str], inputs: Iterable[str] = ()) -> None:
        """`paths` maps formats to files. None of them may be one of `inputs`, the user's own files."""
        self.paths = {form: os.path.abspath(path) for form, path in paths.items()}  # the program may chdir
        taken = {os.path.realpath(path): "it is an input" for path in inputs}
        for form, path in paths.items():
            if problem := taken.get(os.path.realpath(path)) or _obstacle(path):
                raise UsageError(f"cannot write the report {path}: {problem}")
            taken[os.path.realpath(path)] = f"--{form} names it too"

    def write(self, report: Report, *, final: bool = True) -> None:
        """Write every format. A pipe or a device cannot be rewritten, so it gets the final report only."""
        for form, path in self.paths.items():
            text = importlib.import_module(f"gradsan._report.{FORMATS[form]}").render(report)
            data = text.encode("utf-8", "backslashreplace")
            try:
                if not is_stream(path):
                    replace_file(path, data)
                elif final:
                    with open(path, "ab") as stream:
                        stream.write(data)
            except OSError as error:
                raise UsageError(f"cannot write the report {path}: {error.strerror}") from None


def replace_file(path: str, data: bytes) -> None:
    """Put `data` in place of the file in one step, keeping its mode and any link to it."""
    path = os.path.realpath(path)
    scratch = f"{path}.{os.getpid()}.tmp"
    try:
        with open(scratch, "wb") as file:
            file.write(data)
        with contextlib.suppress(FileNotFoundError):
            os.chmod(scratch, stat.S_IMODE(os.stat(path).st_mode))
        os.replace(scratch, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(scratch)


def is_stream(path: str) -> bool:
    return path.startswith(("/dev/std", "/dev/fd/")) or (os.path.exists(path) and not os.path.isfile(path))


def _obstacle(path: str) -> str | None:
    if os.path.isdir(path or "."):
        return "it is a folder"
    if path.endswith((".py", ".ipynb")):
        return "that is the name of a program; give the report a name of its own"
    if is_stream(path):
        return None
    if not os.path.isdir(os.path.dirname(os.path.realpath(path))):
        return "its folder does not exist"
    probe = f"{os.path.realpath(path)}.{os.getpid()}.tmp"
    try:
        with open(probe, "wb"):
            os.unlink(probe)
    except OSError as error:
        return error.strerror
    return None
