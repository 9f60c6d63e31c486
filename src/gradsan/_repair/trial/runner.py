"""Fork trials from this process, which has imported torch and run none of the user's code."""

from __future__ import annotations

import contextlib
import importlib
import mmap
import os
import pickle
import select
import signal
import struct
import sys
import tempfile
import time
import warnings
from pathlib import Path

from gradsan._program import Program
from gradsan._repair.trial import child, progress
from gradsan._repair.trial.record import Plan, Run
from gradsan._settings import Settings

_SHARED = ("torch._dynamo", "gradsan._rules.catalogue", "gradsan._watch.patches")  # or each trial would import them
_LAST_WORD_SECONDS = 10.0  # for a child to report, once its time and its grace are up


class Runner:
    def __init__(self, program: Program, settings: Settings) -> None:
        for module in _SHARED:
            importlib.import_module(module)
        self._program, self._settings = program, settings
        self.count = 0
        self.escapes: set[str] = set()

    def run(self, plan: Plan, title: str) -> Run:
        self.count += 1
        with tempfile.TemporaryDirectory(prefix="gradsan-", ignore_cleanup_errors=True) as folder:
            scratch, meter = os.path.realpath(folder), mmap.mmap(-1, 8)
            status = self._fork(child.Child(self._program, self._settings, plan, scratch, meter), plan, title, meter)
            result, errors = Path(scratch, child.RESULT), Path(scratch, child.ERRORS)
            if result.exists():
                run: Run = pickle.loads(result.read_bytes())
            elif status is None:
                run = Run("timed out")
            else:
                run = Run("died", f"its process ended with {'signal' if status < 0 else 'status'} {abs(status)}")
            run.output = errors.read_bytes()[-2000:].decode(errors="replace") if errors.exists() else ""
        self.escapes |= run.escapes
        return run

    def _fork(self, life: child.Child, plan: Plan, title: str, meter: mmap.mmap) -> int | None:
        """The child's exit status, or None if it had to be killed."""
        sys.stdout.flush()
        sys.stderr.flush()
        closed, held = os.pipe()  # readable as soon as the child has gone
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of torch's idle threads
            process = os.fork()
        if process == 0:
            life.live()
        os.close(held)
        deadline, status = time.monotonic() + plan.seconds + child.GRACE_SECONDS + _LAST_WORD_SECONDS, None
        try:
            with progress.display(title, plan.turns) as show:
                while status is None and time.monotonic() < deadline:
                    if select.select([closed], [], [], 0.1)[0]:
                        time.sleep(0.001)
                    if (ended := os.waitpid(process, os.WNOHANG))[0]:
                        status = os.waitstatus_to_exitcode(ended[1])
                    show(struct.unpack("q", meter[:8])[0])
        finally:
            os.close(closed)
            if status is None:
                os.kill(process, signal.SIGKILL)
            with contextlib.suppress(OSError):
                os.killpg(process, signal.SIGKILL)  # whatever it started
            if status is None:
                os.waitpid(process, 0)
        return status
