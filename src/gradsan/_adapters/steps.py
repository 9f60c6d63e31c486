"""The vocabulary of Lightning, the Transformers Trainer and Accelerate: their step numbers and their hooks."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from gradsan._engine.engine import Evidence
from gradsan._engine.vocabulary import Counters, Trainer, Vocabulary
from gradsan._findings import Place
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import BackwardSite, Failure
from gradsan._model.observer import Observer
from gradsan._ownership import blame
from gradsan._ownership.code import is_ours
from gradsan._watch import heap_search

_MOST_ITERATIONS = 2000  # whose numbers are remembered, for one call of backward


@dataclass(frozen=True)
class _Framework:
    """Its trainer is the `self` of the method `method` in a file that ends in one of `files`."""

    files: tuple[str, ...]
    method: str
    numbers: Callable[[Any], Counters]
    legend: str
    hook: str | None  # where the user's share of an iteration is written

    def runs(self, code: CodeType) -> bool:
        return code.co_name == self.method and code.co_filename.replace(os.sep, "/").endswith(self.files)


def _lightning(trainer: Any) -> Counters:
    batch = trainer.fit_loop.epoch_loop.batch_idx
    return {"epoch": trainer.current_epoch, "batch_idx": batch, "global_step": trainer.global_step}


def _accelerate(accelerator: Any) -> Counters:
    """It counts only inside `accumulate()`, and only until the data loader ends."""
    return {"accelerator.step": accelerator.step} if accelerator.gradient_accumulation_steps > 1 else {}


_FRAMEWORKS = (
    _Framework(
        ("/lightning/pytorch/trainer/trainer.py", "/pytorch_lightning/trainer/trainer.py"),
        "_run_stage",
        _lightning,
        "iterations count calls of backward from 1; the numbers in brackets are Lightning's, and count from 0",
        "`training_step`",
    ),
    _Framework(
        ("/transformers/trainer.py",),
        "train",
        lambda trainer: {"global_step": trainer.state.global_step},
        "iterations count calls of backward from 1; `global_step` is the Trainer's count of finished updates",
        "`forward` or `compute_loss`",
    ),
    _Framework(
        ("/accelerate/accelerator.py",),
        "backward",
        _accelerate,
        "iterations count calls of backward from 1; `accelerator.step` starts afresh with each epoch",
        None,
    ),
)


class TrainerSteps(Observer):
    """Reads the trainer's counters at watched passes and at a failing one, so other steps cost nothing."""

    def __init__(self, evidence: Evidence) -> None:
        self._timeline = evidence.timeline
        self._names = evidence.names
        self._frameworks: dict[BackwardSite, _Framework | None] = {}
        self._numbers: dict[BackwardSite, dict[int, Counters]] = {}

    def pass_starts(self, view: BackwardView) -> None:
        call = view.run.call
        if call not in self._frameworks:
            running = (one for one in _FRAMEWORKS if any(one.runs(spot.code) for spot in call.site.spots))
            self._frameworks[call] = next(running, None)
        if (framework := self._frameworks[call]) is None or (numbers := _read(framework)) is None:
            return
        known = self._numbers.setdefault(call, {})
        known[view.run.iteration] = numbers
        if len(known) > _MOST_ITERATIONS:
            del known[list(known)[_MOST_ITERATIONS // 2]]

    def pass_failed(self, view: BackwardView, failure: Failure) -> None:
        self.pass_starts(view)

    def vocabulary(self, words: Vocabulary) -> Vocabulary:
        """The words with those of the trainer that ran the last pass, if one did."""
        passes = self._timeline.passes
        framework = self._frameworks.get(passes[-1].call) if passes else None
        if framework is None or not self._numbers:
            return words
        trainer = Trainer(self._counters_at, _read(framework) or {}, framework.legend)
        return replace(words, trainer=trainer, loop_body=framework.hook or words.loop_body)

    def _counters_at(self, place: Place, iteration: int | None) -> Counters:
        """With several calls of backward to a batch, only the numbers on which all agree are sure."""
        running = [call for call in self._numbers if call.run_iteration >= self._timeline.iteration - 1]
        calls = [call for call in running if self._names.place(call.site) == place] or running
        if iteration is None or not calls:
            return {}
        first, *others = [self._numbers[call].get(iteration, {}) for call in calls]
        return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}


def _read(framework: _Framework) -> Counters | None:
    frame = sys._getframe()
    while not framework.runs(frame.f_code) or is_ours(frame.f_code):  # our relay bears its caller's name and file
        if frame.f_back is None:
            return None
        frame = frame.f_back
    try:
        numbers = framework.numbers(heap_search.variables(frame).get("self"))
    except AttributeError as error:  # a release that keeps its counters elsewhere
        if blame.is_the_programs(error):
            raise
        return None
    return {name: value for name, value in numbers.items() if type(value) is int}
