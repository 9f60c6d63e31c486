"""How far a trial has come."""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from gradsan._progress import Display
from gradsan._report import terminal

if TYPE_CHECKING:
    from rich.progress import ProgressColumn

_LONGEST_TITLE = 70  # A longer one would leave no room for the bar.
_BAR_WIDTH = 20  # This leaves room for the title and the count.


class SharedCounter:
    """The iteration that a trial has reached, in memory that the parent and the child of a fork both see."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, struct.calcsize("q"))

    def set(self, iteration: int) -> None:
        self._memory[:] = struct.pack("q", iteration)

    def get(self) -> int:
        return int(struct.unpack("q", self._memory[:])[0])


class _TrialDisplay(Display):
    seconds_between_lines = 10.0  # Lines this far apart show that a trial is alive, without flooding a log.
    in_background = False  # A later fork would copy the thread.

    def __init__(self, title: str, iterations: int | None) -> None:
        super().__init__(iterations, quiet_seconds=0 if self.can_redraw() else self.seconds_between_lines)
        self._title = title

    def reach(self, iteration: int) -> None:
        self.done = iteration
        self.show()

    def can_redraw(self) -> bool:
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"

    def columns(self) -> list[str | ProgressColumn]:
        from rich.progress import BarColumn, TextColumn, TimeElapsedColumn

        title = terminal.visible(self._title)[:_LONGEST_TITLE]
        # The title quotes the program's code, and a column takes its text for a format string.
        literal = title.replace("{", "{{").replace("}", "}}")
        status = TextColumn("{task.fields[status]}")
        return [TextColumn(literal, markup=False), BarColumn(_BAR_WIDTH), status, TimeElapsedColumn()]

    def status(self) -> str:
        if not self.done:
            return "starting"
        if not self.total:
            return f"iteration {self.done:,}"
        return f"iteration {min(self.done, self.total):,} of {self.total:,}"

    def log(self, status: str) -> None:
        terminal.show([[(f"gradsan: {self._title}: {status}", "")]], sys.stderr)


@contextlib.contextmanager
def display(title: str, iterations: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the iteration reached."""
    with contextlib.closing(_TrialDisplay(title, iterations)) as shown:
        shown.reach(0)
        yield shown.reach
