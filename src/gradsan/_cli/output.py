"""What the commands share in writing to standard output and standard error."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Iterator

from gradsan._errors import UsageError
from gradsan._report import terminal


def show_error(error: UsageError) -> None:
    """The message takes one line, whatever the file names in it hold. Only its excerpt keeps its line breaks."""
    message, separator, excerpt = str(error).partition(":\n")
    lines = [f"gradsan: {message}"]
    if separator:
        lines = [f"gradsan: {message}:", *excerpt.split("\n")]
    terminal.show([[(line, "")] for line in lines], sys.stderr)


@contextlib.contextmanager
def closed_pipe_ignored() -> Iterator[None]:
    """The reader of standard output may stop early, as `head` does. Windows reports that as EINVAL."""
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):
            raise
        with contextlib.suppress(OSError):  # Python flushes once more when it ends.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def say(text: str) -> None:
    terminal.show([[("gradsan: ", "bold"), (text, "")]], sys.stderr)
