"""What the trainers' callbacks share: a watch that lasts for one call of `fit` or `train`."""

from __future__ import annotations

import atexit
import sys
from dataclasses import replace
from pathlib import Path

from gradsan import _settings
from gradsan._findings import Finding, Report
from gradsan._session.session import Session, innermost


class TrainingWatch:
    def __init__(self, every_step: bool = False, *, quiet: bool = False) -> None:
        """The arguments are those of `gradsan.watch`. Where a watch is running already, the callback leaves it be."""
        self._every_step, self._quiet = every_step, quiet
        self._session: Session | None = None
        self._report = Report()

    @property
    def findings(self) -> list[Finding]:
        """What has been found in the latest training run, the gravest first."""
        return list(self._latest().findings)

    @property
    def notes(self) -> list[str]:
        """What was watched, and what could not be seen."""
        return list(self._latest().notes)

    def __getstate__(self) -> dict[str, object]:
        """Trainers copy their callbacks, and send them to other processes."""
        return {**vars(self), "_session": None, "_report": self._latest()}

    def _latest(self) -> Report:
        return self._report if self._session is None else self._session.report()

    def _begin(self) -> None:
        _end_leftover()
        self._session = innermost()
        if self._session is None:
            settings = _settings.load(Path.cwd())
            settings = replace(settings, every_step=self._every_step or settings.every_step)
            self._session = Session(settings, None, quiet=self._quiet, closer="GradsanCallback(every_step=True)")
            self._session.start()
            _owners.append(self)

    def _end(self, error: BaseException | None = None) -> None:
        if self in _owners and self._session is not None:
            _owners.remove(self)
            self._session.close(error, self._session.sites.frames(sys._getframe()))
        self._report, self._session = self._latest(), None


_owners: list[TrainingWatch] = []  # the callback whose own watch is running


@atexit.register
def _end_leftover() -> None:
    """The Transformers Trainer tells no callback when an error ends it."""
    for owner in list(_owners):
        owner._end(getattr(sys, "last_value", None))
