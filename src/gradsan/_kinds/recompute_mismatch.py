"""A checkpoint computes something else the second time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradsan._engine.diagnosis import Facts, Kind
from gradsan._engine.vocabulary import Vocabulary, event
from gradsan._findings import Finding, Fix, Place
from gradsan._kinds.refusals import ONCE_UNEXPLAINED, Refusal
from gradsan._words import listed, percent

KIND = Kind("recompute-mismatch", "a checkpoint computes something else when backward runs it again", rank=280)
_WHY = "it runs again during backward, and sees each variable, attribute and cache as it is then"
_ACTION = "let the function depend on its arguments alone: compute what varies outside, and pass it in"


@dataclass(frozen=True)
class Difference:
    what: str  # "count", or the property of a saved tensor that differs
    first: str
    second: str


@dataclass(frozen=True, kw_only=True)
class RecomputedOtherwise(Refusal):
    kind = KIND
    former_kind = ONCE_UNEXPLAINED

    checkpoint: Place | None
    difference: Difference | None

    @property
    def is_traced(self) -> bool:
        return self.checkpoint is not None

    def worded(self, words: Vocabulary) -> Finding:
        return self.told(
            "a checkpointed function computes something else when backward runs it again",
            "runs it again",
            [Fix("manual", _WHY, _ACTION), Fix("manual", "", "if memory allows, call it without the checkpoint")],
            location=self.checkpoint,
            events=[event("built", self.checkpoint, None, "checkpointed here")],
            notes=self._notes(),
        )

    def _notes(self) -> list[str]:
        difference = self.difference
        if difference is None:
            return []
        if difference.what == "count":
            return [f"the number of tensors that it saves was {difference.first}, and is now {difference.second}"]
        return [
            f"the {difference.what} of a tensor that it saves was {difference.first}, and is now {difference.second}"
        ]


class Generator(NamedTuple):
    """A source of random numbers. One that the program has made has the `path` by which it was reached."""

    owner: Literal["torch", "device", "python", "numpy", "own"]
    path: str = ""

    def worded(self) -> str:
        if self.owner == "own":
            return f"the generator `{self.path}`" if self.path else "a generator of the program's"
        return _GENERATORS[self.owner]


_GENERATORS = {
    "torch": "torch's random generator",
    "device": "the device's random generator",
    "python": "Python's `random`",
    "numpy": "NumPy's random generator",
}


class Change(NamedTuple):
    """A variable, attribute or container that is not what it was. Plain values are spelled out."""

    path: str
    before: str | None = None
    after: str | None = None


def changed(changes: Sequence[Change]) -> str:
    parts = []
    for change in changes:
        values = "" if change.before is None else f" (from `{change.before}` to `{change.after}`)"
        parts.append(f"`{change.path}`{values}")
    return f"{listed(parts)} {'have' if len(parts) > 1 else 'has'} changed"


@dataclass(frozen=True, kw_only=True)
class OtherValues(Facts):
    """The two runs have been compared."""

    kind = KIND

    function: str | None
    checkpoint: Place | None
    difference: float | None  # as a share of the values' size; None where torch has raised
    iteration: int | None = None
    operation: str | None = None  # the first that differs
    place: Place | None = None  # of that operation
    generators: tuple[Generator, ...] = ()  # those that it draws from, and that were not put back
    keeps_random_state: bool = True
    changes: tuple[Change, ...] = ()
    is_traced: bool = True  # whether its operations and variables were followed

    def worded(self, words: Vocabulary) -> Finding:
        subject = f"the checkpointed `{self.function}`" if self.function else "a checkpointed function"
        does = "draws other random numbers" if self.generators else "computes other values"
        differs = f"`{self.operation}` is the first to differ" if self.is_traced else "saves a value that differs"
        location, label = self.checkpoint, "runs twice, with other values"
        events = [event("built", self.place, self.iteration, differs)]
        if self.place is not None and self.checkpoint in (None, self.place):
            location, label, events = self.place, differs, []
        return self.finding(
            f"{subject} {does} when backward runs it again",
            [self.function, *(change.path for change in self.changes)],
            location,
            label=label,
            events=events,
            notes=self._notes(words),
            fixes=[self._fix(), Fix("manual", "", "if memory allows, call it without the checkpoint")],
            measures=None if self.difference is None else {"relative_difference": self.difference},
        )

    def _notes(self, words: Vocabulary) -> list[str]:
        when = words.in_iteration(self.iteration)
        if self.difference is None:
            notes = [f"torch raises{when}, since the second run saves other tensors than the first"]
        else:
            notes = [f"backward{when} used values that are about {percent(self.difference)} off those behind the loss"]
        if self.generators:
            sources = listed([generator.worded() for generator in self.generators])
            notes.append(f"it draws from {sources}, which the checkpoint does not put back")
        if self.changes:
            notes.append(f"between the two runs, {changed(self.changes)}")
        if not self.is_traced:
            notes.append("`gradsan verify` looks for the first operation that differs, and for the cause")
        return notes

    def _fix(self) -> Fix:
        owners = {generator.owner for generator in self.generators}
        if not self.keeps_random_state and owners and owners <= {"torch", "device"}:
            return Fix("manual", "", "to have the same numbers drawn again, remove `preserve_rng_state=False`")
        if not self.keeps_random_state and not self.is_traced:
            return Fix("manual", "", "if it has dropout or other noise, remove `preserve_rng_state=False`")
        if owners:
            return Fix("manual", "", "draw the random numbers outside the checkpoint, and pass them in as arguments")
        return Fix("manual", _WHY, _ACTION)
