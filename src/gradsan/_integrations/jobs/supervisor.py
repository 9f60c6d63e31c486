"""Run a command as if we were not there: it gets our streams and our terminal, and each signal once."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from types import FrameType

from gradsan._errors import UsageError

_NAMES = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
# A scheduler signals the processes of a job one after another, within this time.
_SPREAD_S = 0.05
_FAREWELL = 0


def run(command: Sequence[str]) -> int:
    """Its exit status, or minus the signal that has ended it."""
    if sys.platform == "win32":  # where the console interrupts all of its processes, and nothing else is sent
        child = _start(command)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return child.wait()
    numbers = [getattr(signal, name) for name in _NAMES]
    numbers = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    early: list[int] = []
    for number in numbers:
        signal.signal(number, lambda number, frame: early.append(number))
    child = _start(command)
    with _witness(child.pid, numbers) as witness:

        def pass_on(number: int, frame: FrameType | None) -> None:
            if not witness.has_got(number):
                child.send_signal(number)

        for number in numbers:
            signal.signal(number, pass_on)
        for number in early:
            child.send_signal(number)
        status = child.wait()
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)  # the report is still to be written
    return status


def end_like(status: int) -> int:
    """A shell tells a process that a signal has ended from one that has exited."""
    if status >= 0:
        return status
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the command's core dump
    with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
    return 128 - status


def _start(command: Sequence[str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, close_fds=False)
    except OSError as error:
        raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None


class _Witness:
    """A process beside the command's, in the same group.

    A signal that it gets was sent to the whole group, as by Ctrl-C, so the command has it already. And it outlives
    us if we are killed, and then kills the command, for which that was meant.
    """

    def __init__(self, questions: int, answers: int) -> None:
        self._questions = questions
        self._answers = answers

    def has_got(self, number: int) -> bool:
        try:
            os.write(self._questions, bytes([number]))
            return os.read(self._answers, 1) == bytes([True])
        except OSError:  # someone has killed it
            return False


@contextlib.contextmanager
def _witness(command: int, numbers: list[int]) -> Iterator[_Witness]:
    asked, questions = os.pipe()
    answers, answering = os.pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    if (process := os.fork()) == 0:
        try:
            os.close(questions)
            _bear_witness(command, asked, answering)
        finally:
            os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    os.close(asked)
    os.close(answering)
    try:
        yield _Witness(questions, answers)
    finally:
        with contextlib.suppress(OSError):
            os.write(questions, bytes([_FAREWELL]))
        os.waitpid(process, 0)


def _bear_witness(command: int, asked: int, answering: int) -> None:
    while question := os.read(asked, 1):
        (number,) = question
        if number == _FAREWELL:
            return
        time.sleep(_SPREAD_S)
        has_got = number in signal.sigpending()
        if has_got:
            signal.sigwait([number])
        os.write(answering, bytes([has_got]))
    os.kill(command, signal.SIGKILL)
