"""Counting the work of `linearize`, which is shown if it turns out to be long."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from gradsan._progress import Display

if TYPE_CHECKING:
    from rich.progress import ProgressColumn

QUIET_SECONDS = 2.0  # Work that ends sooner prints nothing.
_TITLE = "gradsan.linearize"

_outermost: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar("progress", default=None)


def _show_nothing() -> None:
    pass


class Progress(Display):
    """A count of work done. After each unit it calls `refresh`, or shows itself if that is None."""

    seconds_between_lines = 30.0  # The lines go into the program's own log, so they are kept rare.
    in_background = True  # One unit of work may take long, and the program may print meanwhile.

    def __init__(self, unit: str, total: int | None, refresh: Callable[[], None] | None) -> None:
        super().__init__(total, QUIET_SECONDS)
        self._unit = unit
        self._refresh = refresh

    def advance(self) -> None:
        self.done += 1
        if self._refresh is None:
            self.show()
        else:
            self._refresh()

    def expect(self, more: int) -> None:
        self.total = self.done + more

    def can_redraw(self) -> bool:
        from rich.console import Console

        console = Console(stderr=True)
        return console.is_terminal or console.is_jupyter

    def columns(self) -> list[str | ProgressColumn]:
        from rich.progress import BarColumn, MofNCompleteColumn, TimeRemainingColumn

        return [_TITLE, BarColumn(), MofNCompleteColumn(), self._unit, TimeRemainingColumn()]

    def status(self) -> str:
        total = f" of {self.total:,}" if self.total else ""
        return f"{self.done:,}{total} {self._unit}"

    def log(self, status: str) -> None:
        from rich.console import Console

        Console(stderr=True).out(f"{_TITLE}: {status}", highlight=False)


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
