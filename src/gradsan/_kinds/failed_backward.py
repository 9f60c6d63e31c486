"""What is known when the `backward` of a custom Function raises, which two kinds share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.vocabulary import Vocabulary, event
from gradsan._findings import Event, Place

# Characters of the message that are repeated; the traceback has the rest.
_LONGEST_QUOTE = 300


@dataclass(frozen=True, kw_only=True)
class FailedBackward:
    function: str
    error_class: str
    text: str
    location: Place | None  # the line of `backward` that was running
    raised: Place | None  # the user's innermost line beneath that
    applied: Sequence[Place]  # for a second derivative, where the Function that applies this one is
    derivatives: Sequence[Place | None]  # the passes that have applied it, for a second derivative
    is_second: bool
    is_recorded: bool  # whether the pass that has failed was given `create_graph=True`
    needed: Place | None
    iteration: int

    def events(self, words: Vocabulary) -> list[Event | None]:
        applied = f"`{self.function}` applied here"
        if self.is_second:
            applied = f"the backward of this call applies `{self.function}`"
        return [
            *(event("built", place, None, applied) for place in self.applied),
            *(event("built", place, None, "first derivative taken") for place in self.derivatives),
            event("raised", None if self.raised == self.location else self.raised, None, "raised here"),
            words.dated("needed", self.needed, self.iteration, "runs it"),
        ]

    def notes(self) -> list[str]:
        headline = self.text.partition("\n")[0][:_LONGEST_QUOTE]
        notes = [f"it raised {self.error_class}: {headline}" if headline else f"it raised {self.error_class}"]
        if self.is_second:
            notes.append(
                f"it ran for a second derivative: `{self.function}` was applied while a first was taken "
                "with `create_graph=True`"
            )
        elif self.is_recorded:
            notes.append("it ran with `create_graph=True`, so its own operations were recorded")
        return notes
