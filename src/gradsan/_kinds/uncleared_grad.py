"""An update applies a gradient that still holds what an earlier update applied."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradsan._engine.diagnosis import Diagnosis, Facts, Kind
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._engine.vocabulary import Vocabulary, When
from gradsan._findings import Finding, Fix, Place
from gradsan._model import parameters
from gradsan._model.events import Leaf, Update
from gradsan._model.timeline import ancestors
from gradsan._words import counted, quoted

KIND = Kind(
    "uncleared-grad",
    "an update applies a gradient that still holds what an earlier update applied",
    rank=120,
)
# Once may be a warm-up pass.
_REPEATS = 2


@dataclass(frozen=True, kw_only=True)
class Uncleared(Facts):
    kind = KIND

    names: Sequence[str]
    tensors: int | None = None
    others_are_cleared: bool = False
    by_hand: bool
    optimizer: str | None  # a name that the user could type
    applied: Place | None
    applied_in: When
    added: Place | None
    added_in: When
    step: Place | None
    step_in: When

    def worded(self, words: Vocabulary) -> Finding:
        subject = quoted(self.names, 2) or "a trained tensor"
        notes = ["backward adds to `.grad`, and an update does not clear it"]
        if self.others_are_cleared and self.tensors is not None:
            notes.append(f"the optimizer's other gradients are cleared; {counted(self.tensors, 'tensor')} are left out")
        if self.by_hand:
            clear = "set `.grad` to None"
        elif self.optimizer:
            clear = f"call `{self.optimizer}.zero_grad()`"
        else:
            clear = "call `zero_grad()` on that optimizer"
        why = "each update then applies the gradients since the last one only"
        action = f"to start each gradient from nothing, {clear} before the first backward of each update"
        finding = self.finding(
            f"the gradient of {subject} is not cleared, so an update repeats the ones before",
            self.names,
            self.step,
            events=[
                words.dated("applied", self.applied, self.applied_in, "applied"),
                words.dated("added", self.added, self.added_in, "added to"),
                words.dated("needed", self.step, self.step_in, "applied again"),
            ],
            notes=notes,
            fixes=[Fix("reset", why, action)],
            measures=None if self.tensors is None else {"tensors": self.tensors},
        )
        return replace(finding, name=finding.name or self.optimizer)


class UnclearedGrad(Rule):
    needs_whole_iteration = True

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._repeats = self.streaks(_REPEATS)

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        stale = [leaf for leaf in leaves if leaf.applied and parameters.is_applied_again(leaf, update)]
        stale = [leaf for leaf in stale if self.inspector.has_grad(leaf)]
        if not stale or (update.optimizer is None and self._is_replaced(stale[0])):
            return
        if self._repeats.add((update.site, update.optimizer or stale[0])):
            self.engine.report(Diagnosis(self._facts(update, stale, leaves), stale))

    def _is_replaced(self, leaf: Leaf) -> bool:
        """Whether a hand-written update computes the new value from `.grad` alone, as dual averaging does."""
        tensor = self.inspector.tensor_of(leaf)
        write = None if tensor is None else self.inspector.maker(tensor)
        if write is None or write.name != "copy_":
            return False
        sources = ancestors(op for op in write.inputs if op.moment == write.moment)
        return not any(leaf in op.leaves for op in sources if op.moment == write.moment)

    def _facts(self, update: Update, stale: list[Leaf], leaves: Sequence[Leaf]) -> Uncleared:
        run, earlier = stale[0].pending[-1], stale[0].applied
        with_gradient = [leaf for leaf in leaves if leaf.pending]
        return Uncleared(
            names=self.names.leaves(stale),
            tensors=len(stale),
            others_are_cleared=update.optimizer is not None and len(stale) < len(with_gradient),
            by_hand=update.optimizer is None,
            optimizer=self.names.optimizer(update.optimizer),
            applied=self.names.place(earlier.site if earlier else None),
            applied_in=earlier.iteration if earlier else None,
            added=self.names.place(run.call.site),
            added_in=run.iteration,
            step=self.names.place(update.site),
            step_in=update.iteration,
        )


RULE = UnclearedGrad
