"""A job is a process that was asked to watch, its **owner**, and every process that descends from it.

The owner describes the job in a variable of the environment, which is all that the others get from it.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import tempfile
from typing import Literal, NamedTuple

VARIABLE = "GRADSAN_JOB"
# How the watch was asked for: by `gradsan run SCRIPT`, by `gradsan run -- COMMAND`, or by `GRADSAN=1`.
Request = Literal["script", "command", "variable"]
# What some process of a command has been seen to do. Each is an empty file in the job's folder.
Trace = Literal["started", "imported-torch", "ran-gradsan"]


class Job(NamedTuple):
    request: Request
    options: list[str]  # as on the command line
    home: str  # the owner's working folder, from which the paths in options and reports start
    folder: str  # where the processes keep their reports; it is made when it is first needed
    host: str
    owner: int
    terminal: str  # which file the owner's standard error is

    @property
    def is_ours(self) -> bool:
        return (self.host, self.owner) == (socket.gethostname(), os.getpid())

    @property
    def is_over(self) -> bool:
        """Whether the owner has ended, or is on a machine with which this one shares no folder."""
        if self.host != socket.gethostname():
            return not os.path.isdir(self.folder)
        return not is_running(self.owner)

    @property
    def shares_terminal(self) -> bool:
        """Otherwise the program may be reading what this process writes there."""
        return self.terminal == _terminal()

    def announce(self) -> None:
        os.environ[VARIABLE] = json.dumps(self)

    def leave(self, trace: Trace) -> None:
        if self.request == "command":
            with contextlib.suppress(OSError), open(os.path.join(self.folder, trace), "ab"):
                pass

    def has(self, trace: Trace) -> bool:
        return os.path.exists(os.path.join(self.folder, trace))


def new_job(request: Request, options: list[str]) -> Job:
    """Slurm starts a command's processes on other machines, which share the working folder, and not the temporary."""
    is_spread = request == "command" and "SLURM_JOB_ID" in os.environ
    parent = os.getcwd() if is_spread else _temporary_folder()
    folder = os.path.join(parent, f".gradsan-{os.urandom(8).hex()}")
    return Job(request, options, os.getcwd(), folder, socket.gethostname(), os.getpid(), _terminal())


def _temporary_folder() -> str:
    """Python would remember the answer, though the program may still set `TMPDIR`."""
    chosen = tempfile.tempdir
    try:
        return tempfile.gettempdir()
    finally:
        tempfile.tempdir = chosen


def inherited_job() -> Job | None:
    try:
        return Job(*json.loads(os.environ[VARIABLE]))
    except (KeyError, TypeError, ValueError):  # there is none, or it is another release's
        return None


def is_running(process: int) -> bool:
    if sys.platform == "win32":  # where this question would interrupt the process
        return True
    try:
        os.kill(process, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def _terminal() -> str:
    try:
        status = os.fstat(2)
    except OSError:
        return ""
    return f"{status.st_dev}:{status.st_ino}"
