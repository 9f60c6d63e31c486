"""Show how far a trial has come: one live line on a terminal, and elsewhere a line now and then."""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator

from gradsan._report import terminal

_LOG_SECONDS = 10.0  # Lines this far apart show that a trial is alive, without flooding a log.
_LONGEST_TITLE = 70  # A longer one would leave no room for the bar.


class SharedCounter:
    """The iteration that a trial has reached, in memory that the parent and the child of a fork both see."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, struct.calcsize("q"))

    def set(self, iteration: int) -> None:
        self._memory[:] = struct.pack("q", iteration)

    def get(self) -> int:
        return int(struct.unpack("q", self._memory[:])[0])


@contextlib.contextmanager
def display(title: str, iterations: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the iteration reached. It starts no thread, which a later fork would copy."""

    def reached(iteration: int) -> str:
        if not iteration:
            return "starting"
        if not iterations:
            return f"iteration {iteration:,}"
        return f"iteration {min(iteration, iterations):,} of {iterations:,}"

    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        due = time.monotonic() + _LOG_SECONDS

        def log(iteration: int) -> None:
            nonlocal due
            if time.monotonic() > due:
                due += _LOG_SECONDS
                terminal.show([[(f"gradsan: {title}: {reached(iteration)}", "")]], sys.stderr)

        yield log
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        TextColumn("{task.fields[reached]}"),
        TimeElapsedColumn(),
    )
    console = Console(file=sys.stderr)
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        task = bar.add_task(terminal.visible(title)[:_LONGEST_TITLE], total=iterations, reached=reached(0))
        yield lambda iteration: bar.update(task, completed=iteration, reached=reached(iteration), refresh=True)
