"""Fork trials from this process, which has imported torch and run none of the user's code."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import select
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

from gradsan._program import Program
from gradsan._repair.trial import progress
from gradsan._repair.trial.process import ERRORS, GRACE_SECONDS, RESULT, TrialProcess
from gradsan._repair.trial.record import Plan, Run
from gradsan._settings import Settings
from gradsan._torch import private

# These are slow to import, so that is done once here and not in every trial.
_SHARED = (private.COMPILER_PACKAGE, "gradsan._rules.catalogue", "gradsan._watch.patches")
# Once its time is up, a trial gets this long to write its result before it is killed.
_REPORTING_SECONDS = 10.0
# The progress bar is redrawn this often.
_POLL_SECONDS = 0.1
# A process closes its pipe a moment before it can be waited for, and this pause keeps the loop from spinning meanwhile.
_EXIT_SECONDS = 0.001
# This much of the program's standard error is enough for the end of a traceback.
_OUTPUT_BYTES = 2000


class Launcher:
    def __init__(self, program: Program, settings: Settings) -> None:
        for module in _SHARED:
            importlib.import_module(module)
        self._program = program
        self._settings = settings
        self.count = 0
        self.side_effects: set[str] = set()

    def run(self, plan: Plan, title: str) -> Run:
        self.count += 1
        with tempfile.TemporaryDirectory(prefix="gradsan-", ignore_cleanup_errors=True) as folder:
            scratch = os.path.realpath(folder)
            status = self._fork(plan, title, scratch)
            run = _result(scratch, status)
        self.side_effects |= run.side_effects
        return run

    def _fork(self, plan: Plan, title: str, scratch: str) -> int | None:
        """Run a trial in a child process. Gives its exit status, or None if it had to be killed."""
        counter = progress.SharedCounter()
        trial = TrialProcess(self._program, self._settings, plan, scratch, counter)
        sys.stdout.flush()
        sys.stderr.flush()
        # Nothing is written to this pipe: it becomes readable as soon as the child has gone.
        read_end, write_end = os.pipe()
        # Python warns about forking with threads, but torch's are idle.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child == 0:
            trial.main()
        os.close(write_end)
        deadline = time.monotonic() + plan.seconds + GRACE_SECONDS + _REPORTING_SECONDS
        status = None
        try:
            with progress.display(title, plan.iterations) as show:
                while status is None and time.monotonic() < deadline:
                    status = _poll(child, read_end)
                    show(counter.get())
        finally:
            os.close(read_end)
            if status is None:
                os.kill(child, signal.SIGKILL)
            with contextlib.suppress(OSError):
                os.killpg(child, signal.SIGKILL)  # This ends whatever the program has started.
            if status is None:
                os.waitpid(child, 0)
        return status


def _poll(child: int, pipe: int) -> int | None:
    """Wait briefly for the child. Gives its exit status, or None if it is still running."""
    readable, _, _ = select.select([pipe], [], [], _POLL_SECONDS)
    if readable:
        time.sleep(_EXIT_SECONDS)
    ended, status = os.waitpid(child, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


def _result(scratch: str, status: int | None) -> Run:
    """What the trial wrote to its scratch folder or, failing that, what its exit status tells."""
    result = Path(scratch, RESULT)
    if result.exists():
        run: Run = pickle.loads(result.read_bytes())
    elif status is None:
        run = Run("timed out")
    else:
        run = Run("died", f"its process ended with {'signal' if status < 0 else 'status'} {abs(status)}")
    errors = Path(scratch, ERRORS)
    if errors.exists():
        run.output = errors.read_bytes()[-_OUTPUT_BYTES:].decode(errors="replace")
    return run
