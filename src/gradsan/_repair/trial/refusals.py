"""Whether the error that ends a trial may come from its containment, and not from the program."""

from __future__ import annotations

import errno
import os
import re
import subprocess
import traceback
from collections.abc import Iterator

from gradsan._repair.trial import landlock
from gradsan._repair.trial.overlay import Overlay

# These are the messages of the errors that containment raises itself.
WRITE_REFUSED = "gradsan cannot redirect this write to scratch space"
READ_REFUSED = "gradsan cannot redirect this read to scratch space"
EXEC_REFUSED = "gradsan cannot follow a trial into another program"

# The kernel tells nobody what it has refused. This is how the C library, Rust and SQLite then word their failure.
_DENIED = re.compile(r"permission denied|os error 13\b|unable to open database|readonly database", re.IGNORECASE)
_MISSING = re.compile(r"no such file|not found|not exist|nonexistent|(cannot|can't|could not|to) open", re.IGNORECASE)
_WORD = re.compile(r"""[^\s'"`:,;()\[\]\0]+""")
_KERNEL = "the kernel refuses what compiled code or a child process writes outside scratch space"


def denial_in(text: str) -> str:
    """Why a trial may have written this text about a failure, or nothing."""
    return _KERNEL if _DENIED.search(text) and landlock.version() else ""


def qualified(error: str, cause: str) -> str:
    return f"{error} (perhaps only in a trial, as {cause})"


def is_refusal(error: BaseException | None) -> bool:
    """Whether containment has raised the error, which then says so itself."""
    return isinstance(error, OSError) and error.strerror in (WRITE_REFUSED, READ_REFUSED, EXEC_REFUSED)


def suspected_cause(error: BaseException, output: str, overlay: Overlay) -> str:
    """How containment may have led to the error, or nothing. `output` is the end of the program's standard error."""
    texts = [output]
    for link in _chain(error):
        if isinstance(link, OSError) and link.errno in (errno.ENOSPC, errno.EDQUOT) and overlay.touched:
            return "its files go to the folder for temporary files, which TMPDIR names"
        if isinstance(link, subprocess.CalledProcessError):
            if link.stderr is None and not output:  # What the child had to say is lost.
                return "child processes do not see its files, and may be refused their own writes"
            texts += [os.fsdecode(said) for said in (link.stdout, link.stderr) if said]
        if not _came_through_overlay(link):
            texts.append(str(link))
    text = "\n".join(texts)
    for line in filter(_MISSING.search, text.splitlines()):
        for word in _WORD.findall(line):
            if overlay.is_only_here(os.path.abspath(word)):
                return f"compiled code and child processes do not see {word}, which is in scratch space"
    return denial_in(text)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _came_through_overlay(error: BaseException) -> bool:
    """A function that is redirected fails only where the real one would."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(code.co_qualname == "Containment._patch.<locals>.contained" for code in codes)
