"""Findings in the terms of Lightning, the Transformers Trainer and Accelerate: their step numbers and their hooks."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from gradsan._adapters.adapter import Adapter, with_actions
from gradsan._findings import Event, Finding
from gradsan._model.events import BackwardSite
from gradsan._ownership import blame
from gradsan._ownership.code import is_ours
from gradsan._rules.finding_store import FindingStore
from gradsan._watch import heap_search
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.recorder import Recorder

Numbers = dict[str, int]
_HIDDEN_OPTIMIZER = re.compile(r"`[^`]*\._[^`]*\.zero_grad\(\)`")
_MOST_ITERATIONS = 2000  # whose numbers are remembered, for one call of backward


@dataclass(frozen=True)
class _Framework:
    """Its trainer is the `self` of the method `method` in a file that ends in one of `files`."""

    files: tuple[str, ...]
    method: str
    numbers: Callable[[Any], Numbers]
    legend: str
    hook: str | None  # where the user's share of an iteration is written

    def runs(self, code: CodeType) -> bool:
        return code.co_name == self.method and code.co_filename.replace(os.sep, "/").endswith(self.files)

    def reworded(self, action: str) -> str:
        action = _HIDDEN_OPTIMIZER.sub("`zero_grad()` on that optimizer", action)
        return action.replace("into the loop", f"into {self.hook}") if self.hook else action


def _lightning(trainer: Any) -> Numbers:
    batch = trainer.fit_loop.epoch_loop.batch_idx
    return {"epoch": trainer.current_epoch, "batch_idx": batch, "global_step": trainer.global_step}


def _accelerate(accelerator: Any) -> Numbers:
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


class TrainerSteps(Adapter):
    """Reads the trainer's counters at watched passes and at a failing one, so other steps cost nothing."""

    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        super().__init__(recorder, finding_store)
        self._frameworks: dict[BackwardSite, _Framework | None] = {}
        self._numbers: dict[BackwardSite, dict[int, Numbers]] = {}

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

    def pass_failed(self, view: BackwardView, error: RuntimeError) -> None:
        self.pass_starts(view)

    def reword(self, findings: list[Finding], raised: bool) -> list[Finding]:
        return [self._reworded(finding) for finding in findings] if self._numbers else findings

    def _reworded(self, finding: Finding) -> Finding:
        places = {call: self.names.place(call.site) for call in self._numbers}
        marked = {event.place for event in finding.events}
        calls = [call for call, place in places.items() if place in marked]
        framework = self._frameworks[(calls or list(places))[-1]]
        running = _read(framework) if framework else None
        if framework is None or not (calls or running):
            return finding
        numbers = [
            self._shared([call for call in calls if places[call] == event.place] or calls, event.iteration)
            for event in finding.events
        ]
        told = tuple(map(_numbered, finding.events, numbers))
        latest = next(filter(None, reversed(numbers)), running or {})
        # The trainer's own frames lead to the user's objects too, by ways that nobody would type.
        notes = [note for note in finding.notes if not (note.startswith("from outside") and "._" in note)]
        if latest:
            notes.append(framework.legend if told != finding.events else f"found at {_spelled(latest)}")
        finding = replace(finding, events=told, notes=tuple(notes), measures={**finding.measures, **latest})
        return with_actions(finding, framework.reworded)

    def _shared(self, calls: list[BackwardSite], iteration: int | None) -> Numbers:
        """With several calls of backward to a batch, only the numbers on which all agree are sure."""
        first, *others = [self._numbers[call].get(iteration or 0, {}) for call in calls] or [{}]
        return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}


def _read(framework: _Framework) -> Numbers | None:
    frame = sys._getframe()
    while frame.f_code.co_name != framework.method or not framework.runs(frame.f_code) or is_ours(frame.f_code):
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


def _numbered(event: Event, numbers: Numbers) -> Event:
    if not numbers or "in iteration" not in event.label:
        return event
    return replace(event, label=f"{event.label} ({_spelled(numbers)})")


def _spelled(numbers: Numbers) -> str:
    return ", ".join(f"{name} {value}" for name, value in numbers.items())
