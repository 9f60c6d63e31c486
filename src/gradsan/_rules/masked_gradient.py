"""Backward delivers gradients, and the program turns every one of them into zeros before the update."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._engine.suspicions import Checkpoint, Suspicion
from gradsan._kinds.zero_gradient import MaskedGradient
from gradsan._model import parameters
from gradsan._model.events import Leaf, Update

# Updates in a row. A program may zero the gradients of a bad batch or two.
_UPDATES = 4


@dataclass(eq=False)
class _Masked(Suspicion):
    """A mask may depend on the data, or hold for a short burn-in."""

    waits_for = Checkpoint.END_OF_WINDOW

    leaves: list[Leaf]

    def is_refuted(self, checkpoint: Checkpoint) -> bool:
        return any(parameters.is_usable(leaf.applied_size) for leaf in self.leaves)


class MaskedGradients(Rule):
    """Masking some of an optimizer's tensors is a way to freeze them, so it takes all of them."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._masked = self.streaks(_UPDATES)

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        if update.optimizer is None or not (self._masked or any(leaf.edits for leaf in leaves)):
            return
        given = [leaf for leaf in leaves if leaf.pending or leaf.edits]
        is_masked = all(leaf.applied_size == 0 and parameters.own_edits(leaf) for leaf in given)
        if not is_masked or not any(parameters.is_usable(leaf.gradient) for leaf in given):
            self._masked.end([update.optimizer])
        elif self._masked.add(update.optimizer):
            edits = parameters.own_edits(given[0])
            first = next((edit for edit in edits if edit.leaves_zeros), edits[0])
            facts = MaskedGradient(
                names=self.names.leaves(given),
                tensors=len(given),
                location=self.names.place(first.op.site),
                step=self.names.place(update.site),
                delivered=max(leaf.gradient or 0.0 for leaf in given),
                updates=_UPDATES,
            )
            self.suspect(_Masked(Diagnosis(facts, given), given))
