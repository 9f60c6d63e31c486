"""Show how far a trial has come: one live line on a terminal, and elsewhere a line now and then."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

from gradsan._report import terminal

_LOG_SECONDS = 10.0


@contextlib.contextmanager
def display(title: str, turns: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the iteration reached. It starts no thread, which a later fork would copy."""

    def reached(turn: int) -> str:
        return f"iteration {min(turn, turns or turn):,}" + (f" of {turns:,}" if turns else "") if turn else "starting"

    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        due = time.monotonic() + _LOG_SECONDS

        def log(turn: int) -> None:
            nonlocal due
            if time.monotonic() > due:
                due += _LOG_SECONDS
                terminal.show([[(f"gradsan: {title}: {reached(turn)}", "")]], sys.stderr)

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
        task = bar.add_task(terminal.visible(title)[:70], total=turns, reached=reached(0))
        yield lambda turn: bar.update(task, completed=turn, reached=reached(turn), refresh=True)
