"""A limit on processor time, for input that is slow in a way that no other limit counts."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


class OutOfTime(BaseException):
    """It can be raised at any line, so like KeyboardInterrupt it must get past `except Exception`."""


@contextlib.contextmanager
def limited_to(seconds: float) -> Iterator[None]:
    """Raise OutOfTime in the block once it has computed this long. Waiting, as on a busy machine, does not count.

    There is no limit on Windows, which lacks the timer, nor outside the main thread, which alone gets signals.
    """
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGVTALRM, _expire)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def _expire(number: int, frame: FrameType | None) -> None:
    raise OutOfTime
