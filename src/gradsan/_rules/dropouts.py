"""An optimizer's parameter has dropped out of training: it is frozen, or only an old result of it is used."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._engine.suspicions import PATIENCE, Checkpoint, Suspicion
from gradsan._kinds.cut_graph import CachedWithoutGraph, FrozenAfterFirstStep
from gradsan._model.events import Leaf, Op, OptimizerRecord, Update
from gradsan._model.operations.values import VALUE_KEEPING, VIEWS
from gradsan._model.timeline import Timeline
from gradsan._rules import cuts

# The step after which an optimizer's leaves are looked through, once. A warm-up of a step or two is over by then.
_STEP = 6


@dataclass(eq=False)
class _DroppedOut(Suspicion):
    """A later phase may take it up again."""

    timeline: Timeline
    leaves: list[Leaf]
    moment: int

    def is_due(self) -> bool:
        return self.timeline.moment > self.moment + PATIENCE

    def is_refuted(self, checkpoint: Checkpoint) -> bool:
        return any(leaf.reached > self.moment or leaf.written > self.moment for leaf in self.leaves)


@dataclass
class _Start:
    first: Update
    leaves: list[Leaf]
    moments: list[int] = field(default_factory=list)  # of its steps


class Dropouts(Rule):
    needs_whole_iteration = True

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._starts: dict[OptimizerRecord, _Start] = {}

    def window_closed(self) -> None:
        self._starts.clear()

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        optimizer = update.optimizer
        if optimizer is None or optimizer.steps > _STEP:
            return
        if optimizer.steps == 1:
            self._starts[optimizer] = _Start(update, list(leaves))
        if (start := self._starts.get(optimizer)) is None:
            return
        start.moments.append(update.moment)
        if len(start.moments) < _STEP:
            self.engine.watch_on()
            return
        del self._starts[optimizer]
        out = [leaf for leaf in start.leaves if leaf.reached < start.first.moment and leaf.written < start.first.moment]
        out = [leaf for leaf in out if leaf.update in (None, start.first) and not leaf.target]
        if out:
            self._check_frozen([leaf for leaf in out if leaf.update and leaf.freezing])
            self._check_cached({leaf for leaf in out if 0 <= leaf.computed_with < start.moments[1]}, start.moments[-2])

    def _check_frozen(self, leaves: list[Leaf]) -> None:
        tensors = {leaf: tensor for leaf in leaves if (tensor := self.inspector.tensor_of(leaf))}
        frozen = [leaf for leaf, tensor in tensors.items() if not self.inspector.describe(tensor).requires_grad]
        if frozen and frozen[0].freezing:
            facts = FrozenAfterFirstStep(
                names=self.names.leaves(frozen),
                needed=None,
                frozen=self.names.place(frozen[0].freezing.site),
                values=sum(leaf.values for leaf in frozen),
            )
            self.suspect(_DroppedOut(Diagnosis(facts, frozen), self.timeline, frozen, self.timeline.moment))

    def _check_cached(self, leaves: set[Leaf], since: int) -> None:
        """Look for an operation of this iteration whose constants are computed from an old cut's result."""
        if not leaves:
            return
        old_cuts = {op for op in cuts.downstream(self.timeline, leaves) if op.cut in ("detach", "no-grad")}
        recent = takewhile(lambda op: op.moment >= since, reversed(self.timeline.ops))
        seen: set[Op] = set()
        for user in (op for op in recent if op.live and op.site in self.timeline.crossed):
            constants = [op for op in user.inputs if not op.live]
            while constants:
                op = constants.pop()
                if op.moment >= since and not op.cut and op not in seen:
                    seen.add(op)
                    constants += op.inputs
                elif (cut := _as_it_was(op)) in old_cuts:
                    self._suspect_cache(cut, user, leaves)
                    return

    def _suspect_cache(self, cut: Op, user: Op, leaves: set[Leaf]) -> None:
        victims = [leaf for leaf in cuts.upstream_leaves(self.timeline, cut) if leaf in leaves]
        facts = CachedWithoutGraph(
            names=self.names.leaves(victims),
            needed=None,
            cut=cuts.facts(self.evidence, cut),
            used=self.names.place(user.site),
            values=sum(leaf.values for leaf in victims),
            trained_once=all(leaf.update for leaf in victims),
        )
        # Features that are computed beforehand are meant to be fixed. A forward pass that fills its own cache is not.
        forwards = {spot.code for spot in user.site.spots[:1] if spot.is_forward}
        is_own_cache = any(spot.code in forwards for spot in cut.site.spots)
        diagnosis = Diagnosis(facts, victims, "warning" if facts.trained_once or is_own_cache else "advice")
        self.suspect(_DroppedOut(diagnosis, self.timeline, victims, self.timeline.moment))


def _as_it_was(op: Op) -> Op:
    """The operation that made these values, before they were copied, viewed or detached once more."""
    while len(op.inputs) == 1 and not (op.live or op.cut) and (op.name in VALUE_KEEPING or op.name in VIEWS):
        op = op.inputs[0]
    return op
