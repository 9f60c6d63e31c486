"""A checkpoint computes something else the second time."""

from __future__ import annotations

from dataclasses import dataclass

from gradsan._engine.diagnosis import Kind
from gradsan._engine.vocabulary import Vocabulary, event
from gradsan._findings import Finding, Fix, Place
from gradsan._kinds.refusals import ONCE_UNEXPLAINED, Refusal

KIND = Kind("recompute-mismatch", "a checkpoint computes something else when backward runs it again", rank=280)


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
        why = "it runs again during backward, and sees each variable, attribute and cache as it is then"
        action = "let the function depend on its arguments alone: compute what varies outside, and pass it in"
        return self.told(
            "a checkpointed function computes something else when backward runs it again",
            "runs it again",
            [Fix("manual", why, action), Fix("manual", "", "if memory allows, call it without the checkpoint")],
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
