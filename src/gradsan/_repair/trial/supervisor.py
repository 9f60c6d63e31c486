"""The process between `fix` and a trial. It outlives a killed `fix`, and so can always end what the trial started."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

# This file in the scratch folder holds the trial's exit status, or nothing if the trial had to be stopped.
STATUS = "status"
_SIGNAL_WHEN_ORPHANED = 1  # PR_SET_PDEATHSIG
_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER


class Supervisor:
    def __init__(self, scratch: str, orders: int, present: int) -> None:
        """Both numbers are ends of pipes to `fix`, which sees by `present` being closed that all is over.

        A byte on `orders` says to stop the trial, and the end of that pipe says that `fix` is dead.
        """
        self._present = present
        self._scratch = scratch
        self._orders = orders
        self._stopped = False
        self._abandoned = False

    def fork_trial(self) -> None:
        """This returns only in the trial's process."""
        child = -1
        try:
            os.setsid()  # A signal to the whole job, as from `kill %1` or `timeout`, must pass this process by.
            _set_on_linux(_ADOPT_ORPHANS, 1)
            child = os.fork()
            if child:
                self._supervise(child)
        finally:
            if child:
                os._exit(0)
        _set_on_linux(_SIGNAL_WHEN_ORPHANED, signal.SIGKILL)  # The supervisor may be killed too.
        os.close(self._orders)
        os.close(self._present)

    def _supervise(self, child: int) -> None:
        try:
            threading.Thread(target=self._await_order, args=(child,), daemon=True).start()
            status = _wait_for(child)
        finally:
            with contextlib.suppress(OSError):
                os.killpg(child, signal.SIGKILL)
            _end_orphans()
        if self._abandoned:
            shutil.rmtree(self._scratch, ignore_errors=True)
        else:
            Path(self._scratch, STATUS).write_text("" if self._stopped else str(status))

    def _await_order(self, child: int) -> None:
        self._abandoned = not os.read(self._orders, 1)
        self._stopped = True
        with contextlib.suppress(OSError):
            os.kill(child, signal.SIGKILL)


def _set_on_linux(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _wait_for(child: int) -> int:
    """The child's exit status. Adopted processes that end meanwhile are cleared away."""
    while True:
        ended, status = os.wait()
        if ended == child:
            return os.waitstatus_to_exitcode(status)


def _end_orphans() -> None:
    """On Linux, a process that has left the trial's group becomes a child of this one when its parent ends."""
    with contextlib.suppress(OSError):
        while True:
            os.waitpid(-1, os.WNOHANG)  # This raises when no child is left.
            orphans = _children()
            if not orphans:
                return
            for orphan in orphans:
                os.kill(orphan, signal.SIGKILL)
                os.waitpid(orphan, 0)


def _children() -> list[int]:
    """Not every kernel has /proc/PID/task/TID/children, so each process is asked for its parent."""
    found = []
    for entry in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            _state, parent, *_ = entry.read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                found.append(int(entry.parent.name))
    return found
