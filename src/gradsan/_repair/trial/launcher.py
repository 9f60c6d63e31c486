"""Fork trials from this process, which has imported torch and run none of the user's code."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import select
import sys
import tempfile
import time
import warnings
from pathlib import Path

from gradsan._program import Program
from gradsan._repair.trial import progress, refusals
from gradsan._repair.trial.process import GRACE_SECONDS, RESULT, Result, Route, TrialProcess, last_output
from gradsan._repair.trial.record import Plan, Run
from gradsan._repair.trial.supervisor import STATUS, Supervisor
from gradsan._settings import Settings
from gradsan._torch import private

# These are slow to import, so that is done once here and not in every trial.
_SHARED = (private.COMPILER_PACKAGE, "gradsan._rules.catalogue", "gradsan._watch.patches")
# Once its time is up, a trial gets this long to write its result before it is killed.
_REPORTING_SECONDS = 10.0
# A launcher may start a few scripts, as to prepare its data, before the one that trains.
_MOST_COMMANDS = 5
# The progress bar is redrawn this often.
_POLL_SECONDS = 0.1


class Launcher:
    def __init__(self, program: Program, settings: Settings, process: type[TrialProcess] = TrialProcess) -> None:
        for module in _SHARED:
            importlib.import_module(module)
        self._program = program
        self._settings = settings
        self._process = process
        self.count = 0
        self.side_effects: set[str] = set()
        self.refusals: set[str] = set()  # the errors of runs that containment may have caused
        self._route: Route | None = None  # The first run finds it.
        self.followed = ""  # the script that the trials run in place of the launcher's child process
        self.child_script = ""  # a script of the user's that ran in a child process, unwatched

    def run(self, plan: Plan, title: str) -> Run:
        self.count += 1
        if self._route is not None:
            return self._run(plan, self._route, title).run
        self._route, result = self._find_route(plan, title)
        if self._route.follows:
            self.followed = result.script
        else:
            self.child_script = result.script
        return result.run

    def _find_route(self, plan: Plan, title: str) -> tuple[Route, Result]:
        """Run the program itself or, if it is a launcher, the first of its scripts that trains."""
        failures = []
        for passed in range(_MOST_COMMANDS):
            result = self._run(plan, Route(passed), title)
            if not result.at_command:
                break
            route = Route(passed, follows=True)
            result = self._run(plan, route, title)
            if _has_trained(result.run) or result.run.ending == "timed out":
                return route, result
            if result.run.ending == "raised":
                failures.append((route, result))
        else:
            result = self._run(plan, Route(None), title)
        if failures and not _has_trained(result.run):
            return failures[0]  # The script's own error says more than its launcher's.
        return Route(None), result

    def _run(self, plan: Plan, route: Route, title: str) -> Result:
        with tempfile.TemporaryDirectory(prefix="gradsan-", ignore_cleanup_errors=True) as folder:
            scratch = os.path.realpath(folder)
            self._fork(plan, route, title, scratch)
            result = _result(scratch)
            result.run.output = last_output(scratch)
        self.side_effects |= result.run.side_effects
        if result.refused:
            self.refusals.add(result.run.error)
        return result

    def _fork(self, plan: Plan, route: Route, title: str, scratch: str) -> None:
        """Run a trial under its supervisor, until both have gone."""
        counter = progress.SharedCounter()
        trial = self._process(self._program, self._settings, plan, route, scratch, counter)
        sys.stdout.flush()
        sys.stderr.flush()
        orders_in, orders_out = os.pipe()
        # Nothing is written to this pipe: it becomes readable as soon as the supervisor has gone.
        gone, present = os.pipe()
        # Python warns about forking with threads, but torch's are idle.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            supervisor = os.fork()
            if supervisor == 0:
                os.close(orders_out)
                Supervisor(scratch, orders_in, present).fork_trial()
        if supervisor == 0:
            trial.main()
        deadline = time.monotonic() + plan.seconds + GRACE_SECONDS + _REPORTING_SECONDS
        try:
            os.close(present)
            with progress.display(title, plan.iterations) as show:
                while time.monotonic() < deadline and not select.select([gone], [], [], _POLL_SECONDS)[0]:
                    show(counter.get())
        finally:
            os.write(orders_out, b"!")  # This process still holds the other end, so the write cannot fail.
            for end in (orders_in, orders_out, gone):
                os.close(end)
            os.waitpid(supervisor, 0)


def _has_trained(run: Run) -> bool:
    return bool(run.passes or run.alarms)


def _result(scratch: str) -> Result:
    """What the trial wrote to its scratch folder or, failing that, what its exit status tells."""
    with contextlib.suppress(FileNotFoundError):
        result: Result = pickle.loads(Path(scratch, RESULT).read_bytes())
        return result
    try:
        ending = Path(scratch, STATUS).read_text()
    except FileNotFoundError:
        return Result(Run("died", "its process was killed, or could not be started"))
    if not ending:
        return Result(Run("timed out"))
    status = int(ending)
    error = f"its process ended with {'signal' if status < 0 else 'status'} {abs(status)}"
    cause = refusals.denial_in(last_output(scratch))
    return Result(Run("died", refusals.qualified(error, cause) if cause else error), refused=bool(cause))
