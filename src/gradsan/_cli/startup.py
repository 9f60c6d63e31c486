"""Watch a Python process that `gradsan run` has not started itself. `gradsan.pth` calls this, and only when asked.

Little is imported here, since most processes of a job never train.
"""

from __future__ import annotations

import os
import shlex
import sys
from typing import TYPE_CHECKING

from gradsan._errors import UsageError
from gradsan._integrations.jobs import job as jobs
from gradsan._integrations.jobs.endings import Ending
from gradsan._watch import dormant

if TYPE_CHECKING:
    from gradsan._session.session import Session

SWITCH = "GRADSAN"
OPTIONS = "GRADSAN_OPTIONS"
_OFF = ("", "0", "false", "no", "off")
# A Python whose command line has one of these is a worker, which imports torch whether it trains or not.
_WORKERS = ("multiprocessing", "loky", "compile_worker")

_jobs: list[jobs.Job] = []  # the last is the one that a fork of this process joins
_members: list[_Member] = []  # the last is this process's


def start() -> None:
    if _jobs:  # Python reads the start-up files of a virtual environment twice
        return
    job = jobs.inherited_job()
    if job is not None and job.is_over:
        job = jobs.new_job("variable", job.options)
    elif job is None and os.environ.get(SWITCH, "").lower() not in _OFF:
        job = jobs.new_job("variable", _options())
    if job is None:
        return
    job.leave("started")
    follow_children(job)
    member = _Member(job)
    if any(worker in word for word in sys.orig_argv for worker in _WORKERS):
        dormant.until_training(member.start)
    else:
        dormant.until_torch(member.start)


def _options() -> list[str]:
    text = os.environ.get(OPTIONS, "")
    try:
        return shlex.split(text)
    except ValueError:  # it is refused as one word, if this process turns out to need it
        return [text]


def follow_children(job: jobs.Job) -> None:
    job.announce()
    _jobs.append(job)


def stand_down() -> None:
    """This process is gradsan's own command, which decides for itself what is watched."""
    if _members and _members[-1].withdraw():
        _jobs.clear()
    for name in (SWITCH, jobs.VARIABLE):
        os.environ.pop(name, None)


def _join_after_fork() -> None:
    if not _jobs:
        return
    if (patches := sys.modules.get("gradsan._watch.patches")) is not None:
        patches.leave_child()
    dormant.until_training(_Member(_jobs[-1]).start)


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_join_after_fork)


class _Member:
    def __init__(self, job: jobs.Job) -> None:
        self._job = job
        self._session: Session | None = None
        self._is_strict = False
        self._is_wanted = True
        self._ending = Ending(self._conclude)
        _members.append(self)

    def withdraw(self) -> bool:
        """Returns whether it could, which it cannot once it watches."""
        self._job.leave("ran-gradsan")
        if self._session is None:
            dormant.cancel()
            self._is_wanted = False
        return not self._is_wanted

    def start(self) -> None:
        from gradsan._cli import watching

        self._job.leave("imported-torch")
        try:
            arguments = watching.parse(self._job.options, OPTIONS)
            self._session = watching.session_for(self._job, arguments, watching.folder_of_program(), None)
        except UsageError as error:
            self._is_wanted = False
            if self._job.is_ours:
                print(f"gradsan: warning: {error}; the program goes on unwatched", file=sys.stderr)
            return
        self._is_strict = arguments.strict and self._job.is_ours
        self._ending.follow_exits()
        self._session.namespaces.append(vars(sys.modules["__main__"]))
        self._session.start()

    def _conclude(self, error: BaseException | None) -> None:
        dormant.cancel()
        if self._session is None and self._is_wanted and self._job.is_ours and os.path.isdir(self._job.folder):
            self.start()  # to close the report of its children
        if self._session is None:
            return
        has_failed = error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0))
        self._session.finish(error, at_exit=True)
        report = self._session.verdict(int(has_failed))
        if self._is_strict and report.alarming and not has_failed:
            _exit_with_one()


def _exit_with_one() -> None:
    """An exit handler of Python's cannot change the status. One of C's can, after Python has closed the files."""
    if sys.platform != "win32":
        import ctypes

        system = ctypes.CDLL(None)
        system["__cxa_atexit"](system["_exit"], ctypes.c_void_p(1), None)
