"""Progress on standard error, for work that turns out to be long."""

from __future__ import annotations

import contextlib
import contextvars
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.progress

QUIET_SECONDS = 2.0  # Work that ends sooner prints nothing.
_SECONDS_BETWEEN_LINES = 30.0  # In a log a bar cannot be redrawn, so a line is printed now and then.

_outermost: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar("progress", default=None)


def _show_nothing() -> None:
    pass


class Progress:
    """A count of work done. After each unit it calls `refresh`, or shows itself if that is None."""

    def __init__(self, unit: str, total: int | None, refresh: Callable[[], None] | None) -> None:
        self.total = total
        self._unit = unit
        self._done = 0
        self._refresh = refresh
        self._due = time.monotonic() + QUIET_SECONDS
        self._bar: rich.progress.Progress | None = None

    def advance(self) -> None:
        self._done += 1
        if self._refresh is None:
            self.show()
        else:
            self._refresh()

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
    outer = _outermost.get()
    progress = Progress(unit, total, outer if shown else _show_nothing)
    own = progress.show if shown else _show_nothing
    token = _outermost.set(own if outer is None else outer)
    try:
        yield progress
    finally:
        _outermost.reset(token)
        progress.close()
