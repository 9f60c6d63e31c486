"""Tell a Python file from another program, by the word with which the user names it."""

from __future__ import annotations

import os
import shutil

_PYTHON_SUFFIXES = (".py", ".pyw", ".pyz", ".zip", ".ipynb")
_LONGEST_FIRST_LINE = 512


def is_script(word: str) -> bool:
    """Whether it can only be meant as something for Python to run."""
    if word.lower().endswith(_PYTHON_SUFFIXES):
        return os.path.exists(word) or shutil.which(word) is None
    if os.path.isdir(word):
        return os.path.exists(os.path.join(word, "__main__.py"))
    return os.path.isfile(word) and shutil.which(word) is None and not is_other_program(word)


def is_other_program(word: str) -> bool:
    """Whether it is a command on the path, a shell script or a binary."""
    if not os.path.isfile(word):
        return shutil.which(word) is not None
    first = _first_line(word)
    is_binary = b"\0" in first and os.access(word, os.X_OK)
    return word.endswith(".sh") or is_binary or (first.startswith(b"#!") and not _is_python(word))


def console_script(word: str) -> str | None:
    """The file of a command on the path that is written in Python."""
    path = None if os.path.exists(word) else shutil.which(word)
    return path if path is not None and _is_python(path) else None


def _is_python(path: str) -> bool:
    """Where the path of Python is too long for a first line, pip starts the file with two lines for the shell."""
    start = _start(path)
    first, _, rest = start.partition(b"\n")
    return first.startswith(b"#!") and (b"python" in first or rest.startswith(b"'''exec' "))


def _first_line(path: str) -> bytes:
    return _start(path).partition(b"\n")[0]


def _start(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_LONGEST_FIRST_LINE)
    except OSError:
        return b""
