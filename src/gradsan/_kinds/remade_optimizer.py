"""An optimizer is made afresh for each step, so it never has a state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Diagnosis, Facts, Kind
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._engine.vocabulary import Vocabulary, event, line_of, named
from gradsan._findings import Finding, Fix, Place
from gradsan._model.events import Leaf, OptimizerRecord, Update
from gradsan._model.sites import Site
from gradsan._words import counted

KIND = Kind("remade-optimizer", "an optimizer is made afresh for each step, so it never has a state", rank=122)
# Optimizers in a row. A search for a learning rate tries a few for one step each.
_OPTIMIZERS = 8


@dataclass(frozen=True, kw_only=True)
class Remade(Facts):
    kind = KIND

    optimizer: str | None
    class_name: str
    made: Place | None
    step: Place | None
    count: int

    def worded(self, words: Vocabulary) -> Finding:
        why = f"{counted(self.count, 'optimizer')} in a row held the same tensors, and each stepped once"
        action = f"to keep the state, move {line_of(self.made, self.made)} {words.before_loop}"
        rate = "if only the learning rate is meant to change, set `lr` in each of the optimizer's `param_groups`"
        return self.finding(
            f"{named(self.optimizer, 'the optimizer')} is made afresh for each step, so it forgets its state",
            [self.optimizer],
            self.made,
            label="made again and again",
            events=[event("applied", self.step, None, "its first and only step")],
            notes=[f"`{self.class_name}` keeps a state for each parameter, and every step starts from an empty one"],
            fixes=[Fix("reorder", why, action), Fix("manual", "", rate)],
        )


class RemadeOptimizers(Rule):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._last: dict[Site, OptimizerRecord] = {}  # that each site has made, and that has stepped
        self._remade = self.streaks(_OPTIMIZERS)
        self._starts_empty = False  # whether the running step is a successor's first, and finds no state

    def update_starts(self, optimizer: OptimizerRecord) -> None:
        is_successor = not optimizer.steps and optimizer.made in self._last
        self._starts_empty = is_successor and not self.inspector.describe_optimizer(optimizer).has_state

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        optimizer = update.optimizer
        if optimizer is None or optimizer.made is None or optimizer.steps > 1:
            return
        site = optimizer.made
        earlier = self._last.get(site)
        self._last[site] = optimizer
        starts_empty, self._starts_empty = self._starts_empty, False
        if not starts_empty or earlier is None or not _continues(earlier, optimizer):
            self._remade.end([site])
        elif self.inspector.describe_optimizer(optimizer).has_state and self._remade.add(site):
            self.inspector.search(quick=True)
            remade = Remade(
                optimizer=self.names.optimizer(optimizer),
                class_name=optimizer.class_name,
                made=self.names.place(site),
                step=self.names.place(update.site),
                count=_OPTIMIZERS,
            )
            self.engine.report(Diagnosis(remade, [site]))


def _continues(earlier: OptimizerRecord, later: OptimizerRecord) -> bool:
    """Whether the later goes on from the earlier one's only step. An inner loop puts the weights back between them."""
    if earlier.steps != 1 or earlier.last is None or earlier.leaves != later.leaves:
        return False
    last = earlier.last
    return all(leaf.written < last.moment and leaf.update in (None, last) for leaf in later.leaves)


RULE = RemadeOptimizers
