"""The whole gradient of a pass is cleared before anything applies or reads it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Facts, Kind
from gradsan._engine.vocabulary import Vocabulary, event, line_of, named
from gradsan._findings import Finding, Fix, Place
from gradsan._kinds.groups import SPENT_GRAPH
from gradsan._words import counted, quoted

KIND = Kind(
    "discarded-grad",
    "the whole gradient of a pass is cleared before anything applies or reads it",
    rank=112,
    follows_from=SPENT_GRAPH,
)


@dataclass(frozen=True, kw_only=True)
class Discarded(Facts):
    kind = KIND

    loss: str | None
    names: Sequence[str]  # of the leaves
    needed: Place | None
    cleared: Place | None
    step: Place | None
    discarded: int  # passes of this call since the update before
    passes: int  # all of its passes since then

    def worded(self, words: Vocabulary) -> Finding:
        subject = f"the gradient of {named(self.loss, 'this loss')}"
        if self.discarded < self.passes:
            message = f"{subject} is thrown away in {self.discarded} of every {self.passes} backward passes"
            note = "the update sees only what was added after the last clearing, so the other batches teach nothing"
            action = "to add the passes up, clear the gradients once for each update, right after the step"
        else:
            message = f"{subject} is cleared before any update applies it"
            note = f"so that loss has no effect on {quoted(self.names, 2) or 'the weights'}"
            action = "to train on it, clear the gradients once for each update, before the first backward"
        return self.told(message, [self.loss, *self.names], note, Fix("reorder", self.why, action))

    @property
    def why(self) -> str:
        return f"nothing applies or reads `.grad` between {line_of(self.needed, self.cleared)} and the clearing"

    def told(self, message: str, names: Sequence[str | None], note: str, fix: Fix) -> Finding:
        return self.finding(
            message,
            names,
            self.cleared or self.needed,
            label="cleared here" if self.cleared else "",
            events=[
                event("needed", self.needed, None, "computes the gradient"),
                event("applied", self.step, None, "steps without it"),
            ],
            notes=[note],
            fixes=[fix],
            measures={"discarded_share": self.discarded / self.passes},
        )


@dataclass(frozen=True, kw_only=True)
class SteppedRarely(Discarded):
    """Many passes in a row are cleared, and the optimizer steps only now and then."""

    def worded(self, words: Vocabulary) -> Finding:
        action = "to train on every batch, step after each backward; to add batches up, clear only after the step"
        return self.told(
            f"the gradient of {named(self.loss, 'this loss')} is thrown away pass after pass, with no update between",
            [self.loss, *self.names],
            f"at least {self.discarded} passes in a row taught nothing, and the optimizer steps only now and then",
            Fix("reorder", self.why, action),
        )


@dataclass(frozen=True, kw_only=True)
class ClearedTooSoon(Discarded):
    """The update is left with no gradient at all."""

    former_kind = "cut-graph"

    tensors: int

    def worded(self, words: Vocabulary) -> Finding:
        return self.told(
            f"the gradient of {quoted(self.names, 2) or 'the parameters'} is cleared before the update can use it",
            self.names,
            f"the update finds no gradient for any of its {counted(self.tensors, 'tensor')}",
            Fix("reorder", self.why, "to train, move `zero_grad()` before backward"),
        )
