"""A leaf that is meant to train is used, and backward never reaches it, though nothing raises."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._engine.suspicions import PATIENCE, Checkpoint, Suspicion
from gradsan._model import parameters
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import BackwardPass, Leaf, Op, OptimizerRecord, Update
from gradsan._model.inspector import TensorId
from gradsan._model.timeline import Timeline
from gradsan._rules.starvation import Starvation
from gradsan._rules.value_flow import ValueFlow, sources

# Updates in a row without a gradient, before the cut is looked for. Fewer happen in a warm-up.
_UPDATES = 3
# The losses of an update lie among so many of the latest.
_LOSSES_KEPT = 16
# How often one line's read of a missing gradient is followed up before it is routine.
_FREE_READS = 8


@dataclass(eq=False)
class Starved(Suspicion):
    timeline: Timeline
    leaves: list[Leaf]
    moment: int
    is_sure: bool

    def is_due(self) -> bool:
        return self.is_sure or self.timeline.moment > self.moment + PATIENCE

    def is_refuted(self, checkpoint: Checkpoint) -> bool:
        return all(leaf.reached > self.moment for leaf in self.leaves)


class CutGraph(Rule):
    needs_whole_iteration = True

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._last_update: dict[OptimizerRecord, int] = {}
        self._starving = self.streaks(_UPDATES)
        self._losses: deque[tuple[BackwardPass, list[Op]]] = deque(maxlen=_LOSSES_KEPT)
        self._suspected: set[Leaf] = set()  # each is suspected once, or a phase that recurs would be blamed at last

    def pass_ended(self, view: BackwardView) -> None:
        if view.run.is_the_programs:
            self._losses.append((view.run, view.loss_ops))

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        if update.optimizer is None:
            return
        since = self._last_update.get(update.optimizer, 0)
        if not since:
            self._last_update = {other: moment for other, moment in self._last_update.items() if other.alive}
        self._last_update[update.optimizer] = update.moment
        unreached = [leaf for leaf in leaves if leaf.used >= since > leaf.reached]
        if not unreached and not self._starving:
            return
        sizes = self.inspector.gradient_sizes([leaf for leaf in unreached if self._needs_gradient(leaf, since)])
        starved = [leaf for leaf, size in sizes.items() if size == 0]
        self._starving.end(set(leaves).difference(starved))
        confirmed = [leaf for leaf in starved if self._starving.add(leaf, follow=False)]
        is_open = not all(map(self._starving.is_confirmed, starved))
        if is_open and self._losses and any(self._starvation(since).causes(starved)):
            self.engine.watch_on()
        if confirmed and self._losses:
            used = [leaf for leaf in leaves if leaf.used >= since]
            self._look_for_causes(confirmed, since, all_starved=len(unreached) == len(used), is_sure=True)

    def _needs_gradient(self, leaf: Leaf, since: int) -> bool:
        """The program may train it in a way of its own: by writing into it, or by filling its `.grad`."""
        if leaf in self._suspected or leaf.written >= max(since, 1) or parameters.own_edits(leaf):
            return False
        tensor = self.inspector.tensor_of(leaf)
        return tensor is not None and self.inspector.describe(tensor).requires_grad

    def grad_missing(self, op: Op, tensor: TensorId) -> None:
        """A hand-written update finds no gradient."""
        leaf = self.inspector.known_leaf(tensor)
        if leaf is None or not self._losses or leaf.optimizers or leaf in self._suspected:
            return
        if not self.inspector.describe(tensor).requires_grad:
            return
        last, _ = self._losses[-1]
        follows_backward = last.moment == op.moment and last.fills_grad
        never_reached = leaf.used >= 0 > leaf.reached
        if follows_backward and never_reached and self.engine.affords((op.site, CutGraph), _FREE_READS):
            self._look_for_causes([leaf], 0, all_starved=True, is_sure=False)

    def _starvation(self, since: int) -> Starvation:
        last, _ = self._losses[-1]
        recent = {run: ops for run, ops in self._losses if run.moment >= since}
        # A derivative that goes into a later loss is a step of its forward pass, and may be the cut.
        derivatives = {op.source for op in sources(op for ops in recent.values() for op in ops)}
        losses = [op for run, ops in recent.items() if run.fills_grad or run not in derivatives for op in ops]
        return Starvation(self.evidence, ValueFlow(self.evidence, losses, last.call.site, since), since)

    def _look_for_causes(self, leaves: list[Leaf], since: int, all_starved: bool, is_sure: bool) -> None:
        last, _ = self._losses[-1]
        starvation = self._starvation(since)
        for cause in starvation.causes(leaves):
            if cause.cut is None and not is_sure:
                continue  # a program that merely looks at a gradient may not mean to train that tensor
            diagnosis = starvation.diagnosis(cause, last, all_starved)
            # A later phase of training may add a term, or take the other branch.
            is_lasting = cause.cut is not None and not starvation.is_chosen(cause.cut)
            self._suspected.update(cause.victims)
            self.suspect(Starved(diagnosis, self.timeline, cause.victims, self.timeline.moment, is_sure and is_lasting))
