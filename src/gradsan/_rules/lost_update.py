"""Update after update is given a gradient, and the values stay as they were."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._engine.suspicions import PATIENCE, Checkpoint, Suspicion
from gradsan._kinds.lost_update import LostUpdate
from gradsan._model import parameters
from gradsan._model.events import Leaf, OptimizerRecord, Update
from gradsan._model.inspector import Group
from gradsan._model.magnitudes import HALF_TYPES, spacing

# Steps in all, since momentum and a short warm-up need a few to build up.
_STEPS = 10
# So many of them must be seen to have had a gradient. Under accumulation a window holds no more.
_WATCHED = 2


@dataclass(eq=False)
class _Still(Suspicion):
    leaves: list[Leaf]

    def is_refuted(self, checkpoint: Checkpoint) -> bool:
        return any(map(parameters.has_moved, self.leaves))


@dataclass
class _Stepping:
    """What is known of an optimizer that has left some of its leaves unmoved."""

    since: int  # a moment
    last: Update
    steps: int = 0  # when its rates were last read
    is_torchs: bool = False
    peers: Sequence[Leaf] = ()  # all that the same pass reaches
    counts: Counter[Leaf] = field(default_factory=Counter)
    groups: dict[Leaf, Group] = field(default_factory=dict)  # as they were last read
    had_rate: set[Leaf] = field(default_factory=set)  # whose learning rate has been other than 0
    warming_up: set[Leaf] = field(default_factory=set)
    standing: _Still | None = None


class LostUpdates(Rule):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._stepping: dict[OptimizerRecord, _Stepping] = {}

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        optimizer = update.optimizer
        unmoved = [leaf for leaf in leaves if leaf.motion and not leaf.motion.has_moved]
        if not unmoved:
            return
        unmoved = [leaf for leaf in unmoved if (leaf.pending or leaf.edits) and parameters.is_usable(leaf.applied_size)]
        if optimizer is None or not unmoved:
            return
        stepping = self._stepping.setdefault(optimizer, _Stepping(update.moment, update))
        stepping.last = update
        stepping.peers = next((run.leaves or () for run in unmoved[0].pending), leaves)
        stepping.counts.update(unmoved)
        self._read_rates(optimizer, stepping)

    def _read_rates(self, optimizer: OptimizerRecord, stepping: _Stepping) -> None:
        facts = self.inspector.describe_optimizer(optimizer)
        stepping.is_torchs = facts.is_torchs
        stepping.steps = optimizer.steps
        for group in facts.groups:
            for leaf in filter(stepping.counts.__contains__, group.leaves):
                self._note_rate(stepping, leaf, group)

    def _note_rate(self, stepping: _Stepping, leaf: Leaf, group: Group) -> None:
        earlier = stepping.groups.get(leaf)
        stepping.groups[leaf] = group
        if group.rate != 0:
            stepping.had_rate.add(leaf)
        if earlier is not None and (group.rate or 0) > (earlier.rate or 0):
            stepping.warming_up.add(leaf)
        else:
            stepping.warming_up.discard(leaf)

    def window_closed(self) -> None:
        """A schedule that is stepped once an epoch may keep the rate at 0 for a while."""
        for optimizer, stepping in list(self._stepping.items()):
            if not optimizer.alive or self.timeline.moment > stepping.since + PATIENCE:
                self.optimizer_ended(optimizer)

    def concluded(self, failed: bool) -> None:
        for optimizer in list(self._stepping):
            self.optimizer_ended(optimizer)

    def optimizer_ended(self, optimizer: OptimizerRecord) -> None:
        stepping = self._stepping.get(optimizer) if optimizer.alive else self._stepping.pop(optimizer, None)
        if stepping is None or (stepping.standing and not stepping.standing.is_refuted(Checkpoint.AT_ONCE)):
            return
        if optimizer.steps < _STEPS:
            return
        if optimizer.alive and optimizer.steps > stepping.steps:
            self._read_rates(optimizer, stepping)
        nothing_moves = not any(map(parameters.has_moved, optimizer.leaves))
        stuck = [leaf for leaf, count in stepping.counts.items() if count >= _WATCHED and parameters.is_still(leaf)]
        stuck = [leaf for leaf in stuck if _is_lost(stepping, leaf, nothing_moves)]
        if any(map(parameters.has_moved, stepping.peers)):
            stuck = [leaf for leaf in stuck if not _is_frozen_by_rate(stepping.groups[leaf])]
        if stuck:
            # Another optimizer may gather small steps in a buffer of its own, and add them later.
            is_sure = stepping.is_torchs or nothing_moves
            diagnosis = Diagnosis(self._facts(optimizer, stepping, stuck), stuck, "warning" if is_sure else "advice")
            stepping.standing = _Still(diagnosis, stuck)
            self.suspect(stepping.standing)

    def _facts(self, optimizer: OptimizerRecord, stepping: _Stepping, stuck: list[Leaf]) -> LostUpdate:
        first = min(stuck, key=lambda leaf: leaf.order)
        group = stepping.groups[first]
        typical = first.motion.typical_value if first.motion else math.nan
        return LostUpdate(
            names=self.names.leaves(stuck),
            tensors=len(stuck),
            values=sum(leaf.values for leaf in stuck),
            optimizer=self.names.optimizer(optimizer),
            made=self.names.place(optimizer.made),
            step=self.names.place(stepping.last.site),
            updates=optimizer.steps,
            rate=group.rate,
            initial_rate=group.initial_rate,
            dtype=first.dtype,
            is_rounded=first.dtype in HALF_TYPES,
            typical_value=typical,
            spacing=spacing(typical, first.dtype),
        )


def _is_frozen_by_rate(group: Group) -> bool:
    """While the rest of the model trains, a rate of 0 that no scheduler has set is a way to freeze a part."""
    return group.rate == 0 and not group.initial_rate


def _is_lost(stepping: _Stepping, leaf: Leaf, nothing_moves: bool) -> bool:
    group = stepping.groups.get(leaf)
    if group is None or leaf in stepping.warming_up:
        return False
    if leaf.written > stepping.since and not leaf.is_shard:
        return False  # what the program writes itself, such as a clamp, may be holding it
    if group.rate == 0:
        # A schedule may keep one group waiting, and may well end at 0.
        return nothing_moves and leaf not in stepping.had_rate
    return nothing_moves or leaf.dtype in HALF_TYPES
