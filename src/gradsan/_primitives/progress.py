"""Progress on standard error, for work that turns out to be long."""

from __future__ import annotations

import contextlib
import contextvars
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.progress

QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_LINES = 30.0  # in a log, where a bar cannot be redrawn

_outermost: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar("progress", default=None)


class Progress:
    def __init__(self, unit: str, total: int | None, refresh: Callable[[], None] | None) -> None:
        self.total = total
        self._unit = unit
        self._done = 0
        self._refresh = refresh
        self._due = time.monotonic() + QUIET_SECONDS
        self._bar: rich.progress.Progress | None = None

    def advance(self) -> None:
        self._done += 1
        (self._refresh or self.show)()

    def expect(self, more: int) -> None:
        self.total = self._done + more

    def show(self) -> None:
        if time.monotonic() < self._due:
            return
        if self._bar is None:
            from rich import progress
            from rich.console import Console

            console = Console(stderr=True)
            if not (console.is_terminal or console.is_jupyter):
                total = f" of {self.total:,}" if self.total else ""
                console.out(f"gradsan.linearize: {self._done:,}{total} {self._unit}", highlight=False)
                self._due = time.monotonic() + _SECONDS_BETWEEN_LINES
                return
            columns = "gradsan.linearize", progress.BarColumn(), progress.MofNCompleteColumn(), self._unit
            self._bar = progress.Progress(
                *columns, progress.TimeRemainingColumn(), console=console, transient=True, redirect_stdout=False
            )
            self._bar.add_task("", total=self.total, completed=self._done)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], total=self.total, completed=self._done)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


@contextlib.contextmanager
def tracking(unit: str, total: int | None, shown: bool) -> Iterator[Progress]:
    """Count work. Where one piece of work is inside another, only the outer is shown."""
    progress = Progress(unit, total, _outermost.get() if shown else lambda: None)
    token = _outermost.set(_outermost.get() or (progress.show if shown else lambda: None))
    try:
        yield progress
    finally:
        _outermost.reset(token)
        progress.close()
