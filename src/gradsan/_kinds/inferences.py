"""What a finding says of the part of it that was not observed."""

from __future__ import annotations

from dataclasses import dataclass

from gradsan._engine.diagnosis import Inference
from gradsan._engine.vocabulary import Vocabulary


@dataclass(frozen=True)
class UnwatchedBuilding(Inference):
    iteration: int | None  # in which the graph was built, if that is known
    from_watched_iteration: bool  # whether its lines are those of the same nodes in a watched iteration
    rerun: range | None

    def steps(self) -> range | None:
        return self.rerun

    def note(self, words: Vocabulary) -> str:
        subject = f"iteration {self.iteration:,}" if self.iteration else "the building of this graph"
        basis = "an iteration that was" if self.from_watched_iteration else "the live tensors and the source"
        note = f"{subject} was not watched closely, so its lines come from {basis}; "
        note += f"{words.closer_look(self.rerun)} watches it"
        if words.closer is not None and not self.iteration:  # such a watch may have begun after the building
            note += ", if the watch begins early enough"
        return note


@dataclass(frozen=True)
class UnwatchedIteration(Inference):
    rerun: range
    is_current: bool = True

    def steps(self) -> range | None:
        return self.rerun

    def note(self, words: Vocabulary) -> str:
        which = "this" if self.is_current else "that"
        return f"{which} iteration was not watched closely; {words.closer_look(self.rerun)} may tell more"


@dataclass(frozen=True)
class UnseenWrite(Inference):
    found_in_source: bool
    rerun: range | None  # None if the iteration was watched

    def steps(self) -> range | None:
        return self.rerun

    def note(self, words: Vocabulary) -> str:
        how = "this line comes from the source" if self.found_in_source else "the writer is unknown"
        if self.rerun is None:
            return f"the write did not come from a torch function of this thread, so {how}"
        return f"the write was not watched, so {how}; {words.closer_look(self.rerun)} watches it"


class BeforeTheWatch(Inference):
    def note(self, words: Vocabulary) -> str:
        return "this graph was built and freed before the watch began, so its line comes from the source"


class Postmortem(Inference):
    def note(self, words: Vocabulary) -> str:
        return (
            "this error was not watched, so the report rests on the live tensors and the source; "
            "the cells are watched from now on, and running them again from the top tells more"
        )
