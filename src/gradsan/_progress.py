"""Progress on standard error: one live bar where it can be redrawn, and in a log a line now and then."""

from __future__ import annotations

import abc
import time
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:  # Importing rich takes time, so it waits until there is something to show.
    from rich.progress import Progress, ProgressColumn


class Display(abc.ABC):
    """Decides when to show something, and keeps the bar. A subclass says what is shown."""

    seconds_between_lines: ClassVar[float]
    # Whether a thread redraws the bar, and whatever else is written to standard error goes above it.
    in_background: ClassVar[bool]

    def __init__(self, total: int | None, quiet_seconds: float) -> None:
        """Work that ends within `quiet_seconds` prints nothing."""
        self.total = total
        self.done = 0
        self._due = time.monotonic() + quiet_seconds
        self._bar: Progress | None = None

    @abc.abstractmethod
    def can_redraw(self) -> bool:
        """Whether standard error can show a bar."""

    @abc.abstractmethod
    def columns(self) -> list[str | ProgressColumn]:
        """The parts of the bar. In them, `{task.fields[status]}` stands for the status."""

    @abc.abstractmethod
    def status(self) -> str:
        """How far the work has come, in words."""

    @abc.abstractmethod
    def log(self, status: str) -> None:
        """Write one line, where there can be no bar."""

    def show(self) -> None:
        if time.monotonic() < self._due:
            return
        if self._bar is not None:
            (task,) = self._bar.task_ids
            refresh = not self.in_background
            self._bar.update(task, total=self.total, completed=self.done, status=self.status(), refresh=refresh)
        elif self.can_redraw():
            self._start_bar()
        else:
            self.log(self.status())
            self._due = time.monotonic() + self.seconds_between_lines

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def _start_bar(self) -> None:
        from rich.console import Console
        from rich.progress import Progress

        self._bar = Progress(
            *self.columns(),
            console=Console(stderr=True),
            transient=True,
            auto_refresh=self.in_background,
            redirect_stdout=False,
            redirect_stderr=self.in_background,
        )
        self._bar.add_task("", total=self.total, completed=self.done, status=self.status())
        self._bar.start()
