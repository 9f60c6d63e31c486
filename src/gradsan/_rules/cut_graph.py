"""A leaf that is meant to train is used, and backward never reaches it, though nothing raises."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._engine.suspicions import PATIENCE, Checkpoint, Suspicion
from gradsan._kinds.cut_graph import StarvedLeaves
from gradsan._model import parameters
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import BackwardPass, Leaf, Op, OptimizerRecord, Update
from gradsan._model.inspector import TensorId
from gradsan._model.timeline import Timeline, ancestors
from gradsan._rules import cuts

# Updates in a row without a gradient, before the cut is looked for. Fewer happen in a warm-up.
_UPDATES = 3
# The losses of an update lie among so many of the latest, and those of one iteration among the fewer.
_LOSSES_KEPT = 16
_LOSSES_OF_AN_ITERATION = 4
# Each of these costs a search of the tape. A block under `no_grad` makes a cut of every operation.
_MOST_ESCAPES = 20
_MOST_SIBLINGS = 200
# How often one line's read of a missing gradient is followed up before it is routine.
_FREE_READS = 8


@dataclass(eq=False)
class _Starved(Suspicion):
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
        starved = [leaf for leaf in unreached if self._is_starved(leaf, since)]
        self._starving.end(set(leaves).difference(starved))
        confirmed = [leaf for leaf in starved if self._starving.add(leaf, follow=False)]
        is_open = not all(map(self._starving.is_confirmed, starved))
        if is_open and self._flowing_cuts(starved, since):
            self.engine.watch_on()
        if confirmed:
            used = [leaf for leaf in leaves if leaf.used >= since]
            self._look_for_cuts(confirmed, since, all_starved=len(unreached) == len(used), is_sure=True)

    def _is_starved(self, leaf: Leaf, since: int) -> bool:
        """The program may train it in a way of its own: by writing into it, or by filling its `.grad`."""
        if leaf in self._suspected or leaf.written >= max(since, 1) or parameters.own_edits(leaf):
            return False
        tensor = self.inspector.tensor_of(leaf)
        if tensor is None or not self.inspector.describe(tensor).requires_grad:
            return False
        return self.inspector.gradient_size(leaf) == 0

    def grad_missing(self, op: Op, tensor: TensorId) -> None:
        """A hand-written update finds no gradient."""
        leaf = self.inspector.known_leaf(tensor)
        if leaf is None or not self._losses or leaf.optimizers or leaf in self._suspected:
            return
        last, _ = self._losses[-1]
        follows_backward = last.moment == op.moment and last.fills_grad
        never_reached = leaf.used >= 0 > leaf.reached
        if follows_backward and never_reached and self.engine.affords((op.site, CutGraph), _FREE_READS):
            self._look_for_cuts([leaf], 0, all_starved=True, is_sure=False)

    def _flowing_cuts(self, leaves: list[Leaf], since: int) -> list[Op]:
        """The cuts downstream of the leaves whose values go on into a loss; else those that leave torch."""
        found = cuts.downstream(self.timeline, set(leaves), since=since)
        if not found:
            return []
        in_loss = ancestors(op for run, ops in self._losses if run.moment >= since for op in ops)
        flowing = [op for op in found if op in in_loss]
        if flowing:
            return [op for op in flowing if op.cut != "discrete"] or flowing
        return [op for op in found[-_MOST_ESCAPES:] if op.cut != "discrete" and cuts.leaves_torch(self.evidence, op)]

    def _look_for_cuts(self, leaves: list[Leaf], since: int, all_starved: bool, is_sure: bool) -> None:
        while leaves and self._losses:
            flowing = self._flowing_cuts(leaves, since)
            cut = cuts.gravest(flowing)
            if cut is None:
                return
            upstream = cuts.upstream_leaves(self.timeline, cut)
            siblings = [op for op in flowing if (op.switch or op.site) is (cut.switch or cut.site)]
            upstream += [leaf for op in siblings[:_MOST_SIBLINGS] if not op.cuts_history for leaf in op.leaves]
            victims = [leaf for leaf in dict.fromkeys(upstream) if leaf in leaves]
            if not victims:
                return
            leaves = [leaf for leaf in leaves if leaf not in victims]
            self._suspect(cut, victims, all_starved, is_sure)

    def _suspect(self, cut: Op, victims: list[Leaf], all_starved: bool, is_sure: bool) -> None:
        if any(not leaf.sightings for leaf in victims):
            self.inspector.search(quick=True)
        run, _ = self._losses[-1]
        cut_facts = cuts.facts(self.evidence, cut)
        is_chosen = cuts.is_optional(self.evidence, cut) and not cut_facts.through_numpy
        is_frozen_part = cut.cut == "no-grad" and not (cut.cuts_history or all_starved or cut_facts.is_cached)
        facts = StarvedLeaves(
            names=self.names.leaves(victims),
            needed=self.names.place(run.call.site),
            iteration=run.iteration,
            cut=cut_facts,
            tensors=len(victims),
            values=cuts.value_count(self.evidence, victims),
            may_be_meant=is_chosen or is_frozen_part,
        )
        # A leaf that is assigned the values of the cut graph takes the gradient that the victims lack.
        diagnosis = Diagnosis(facts, [*victims, *cut.leaves], "advice" if facts.may_be_meant else "warning")
        latest = list(self._losses)[-_LOSSES_OF_AN_ITERATION:]
        flows = cut in ancestors(op for _, ops in latest for op in ops)
        is_sure = is_sure and not is_chosen and (flows or all_starved)
        self._suspected.update(victims)
        self.suspect(_Starved(diagnosis, self.timeline, victims, self.timeline.moment, is_sure))
