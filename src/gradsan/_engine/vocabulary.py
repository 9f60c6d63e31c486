"""The words that depend on where the program runs: a script, a notebook's cell or a trainer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum

from gradsan._findings import Event, Place

Counters = dict[str, int]  # a trainer's own numbers for an iteration, by their names


class Relative(Enum):
    """One of two iterations whose order is known, and whose numbers are not."""

    EARLIER = "one"
    LATER = "a later"


When = int | Relative | None  # an iteration


@dataclass(frozen=True)
class Trainer:
    """A framework that runs the loop, and counts its iterations in its own way."""

    counters_at: Callable[[Place, int | None], Counters]  # for the call of backward there, in that iteration
    counters_now: Counters
    legend: str


@dataclass(frozen=True)
class Vocabulary:
    """It notes which of a trainer's counters it has told, so each diagnosis gets a new one."""

    iteration: str = "iteration"
    loop: str = "loop"
    loop_body: str = "the loop"  # where the user's share of an iteration is written
    before_loop: str = "before the loop"
    closer: str | None = None  # how to have every step watched, where there is no command line
    trainer: Trainer | None = None
    told: list[Counters] = field(default_factory=list)

    def for_cell(self) -> Vocabulary:
        """Where a cell has no loop, what repeats is its run."""
        return replace(self, iteration="run", loop="cell", before_loop="where it is built")

    def closer_look(self, steps: range | None) -> str:
        """How to have these iterations of the run watched; all of them for None."""
        if self.closer is not None:
            return f"`{self.closer}`"
        if steps is None:
            return "`--every-step`"
        return f"`--steps {steps.start}:{max(steps.start, steps.stop - 1)}`"

    def in_iteration(self, when: When) -> str:
        """To be added to a label or a sentence. It is empty where the iteration is not known."""
        if isinstance(when, Relative):
            return f" in {when.value} {self.iteration}"
        return f" in {self.iteration} {when:,}" if when else ""

    def dated(self, role: str, place: Place | None, when: When, label: str) -> Event | None:
        """An event whose label says when it happened."""
        if place is None:
            return None
        label += self.in_iteration(when)
        number = number_of(when)
        if self.trainer is not None and (counters := self.trainer.counters_at(place, number)):
            label += f" ({spelled(counters)})"
            self.told.append(counters)
        return Event(role, place, number, label)


def number_of(when: When) -> int | None:
    return None if isinstance(when, Relative) else when


def event(role: str, place: Place | None, when: When, label: str) -> Event | None:
    """An event, if its place is known."""
    return None if place is None else Event(role, place, number_of(when), label)


def spelled(counters: Counters) -> str:
    return ", ".join(f"{name} {value}" for name, value in counters.items())


def named(name: str | None, otherwise: str = "a tensor") -> str:
    return f"`{name}`" if name else otherwise


def agree(names: Iterable[object], singular: str, plural: str) -> str:
    """The form that goes with so many names. What has no name is one thing."""
    return plural if len(list(names)) > 1 else singular


def line_of(place: Place | None, beside: Place | None) -> str:
    """`line 12`, with the file or cell where it differs from that of the finding."""
    if place is None:
        return "the line that builds it"
    if beside is None or (place.file, place.cell) == (beside.file, beside.cell):
        return f"line {place.line}"
    where = place.file if place.cell is None else f"cell {place.cell}"
    return f"line {place.line} of {where}"
