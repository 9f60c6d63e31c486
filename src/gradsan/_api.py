"""`gradsan.watch()` and `gradsan.install()`."""

from __future__ import annotations

import atexit
import sys
from dataclasses import replace
from pathlib import Path
from types import FrameType, TracebackType

from gradsan import _settings
from gradsan._findings import Finding
from gradsan._session.session import Session
from gradsan._watch.relay import without_our_frames


class Watcher:
    """What `watch` and `install` return."""

    def __init__(self, every_step: bool, quiet: bool) -> None:
        settings = _settings.load(Path.cwd())
        self._settings = replace(settings, every_step=every_step or settings.every_step)
        self._quiet = quiet
        self._session: Session | None = None

    @property
    def findings(self) -> list[Finding]:
        """What has been found so far, the gravest first."""
        return list(self._session.report().findings) if self._session else []

    @property
    def notes(self) -> list[str]:
        """What was watched, and what could not be seen."""
        return list(self._session.report().notes) if self._session else []

    def __enter__(self) -> Watcher:
        self._start(sys._getframe(1).f_back)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stop(error, [sys._getframe(1)])
        if error is not None:
            error.__traceback__ = without_our_frames(error.__traceback__)

    def _start(self, floor: FrameType | None) -> None:
        if self._session is not None:
            raise RuntimeError("a watcher serves once; call gradsan.watch() again for another")
        self._session = Session(self._settings, floor, quiet=self._quiet, closer="every_step=True")
        self._session.start()

    def _stop(self, error: BaseException | None, frames: list[FrameType], at_exit: bool = False) -> None:
        if self._session is not None:
            self._session.close(error, frames, at_exit=at_exit)


_installed: list[Watcher] = []


def watch(every_step: bool = False, *, quiet: bool = False) -> Watcher:
    """Watch the code in a `with` block.

    Findings are printed to standard error unless `quiet`, and an autograd error gains its diagnosis as
    a note. With `every_step`, all iterations are watched closely, not just the first and then some.
    """
    return Watcher(every_step, quiet)


def install(every_step: bool = False, *, quiet: bool = False) -> Watcher:
    """Watch from now until the process ends. Further calls return the same watcher."""
    if not _installed:
        watcher = Watcher(every_step, quiet)
        watcher._start(None)
        if watcher._session is not None:
            watcher._session.namespaces.append(vars(sys.modules["__main__"]))
        _installed.append(watcher)
        atexit.register(lambda: watcher._stop(getattr(sys, "last_value", None), [], at_exit=True))
    return _installed[0]
