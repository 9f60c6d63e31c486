"""A gradient is computed in each iteration for a tensor that nothing updates or reads."""

from __future__ import annotations

from dataclasses import dataclass

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._engine.suspicions import Checkpoint, Streaks, Suspicion
from gradsan._kinds.unused_grad import NeverStepped, UnusedGradient
from gradsan._model import parameters
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import BackwardSite, Leaf, OptimizerRecord
from gradsan._model.inspector import TensorFacts
from gradsan._model.paths import paths_of
from gradsan._model.timeline import Timeline

# Iterations in a row in which a gradient must go unused. One that is made afresh in each never gets there.
_ITERATIONS = 5
# A shorter run may have ended before its first step was due.
_LONGEST_ACCUMULATION = 20


@dataclass(eq=False)
class _Unused(Suspicion):
    waits_for = Checkpoint.END_OF_WINDOW

    timeline: Timeline
    leaves: list[Leaf]

    def is_refuted(self, checkpoint: Checkpoint) -> bool:
        if self.timeline.is_split:
            return True  # another thread may be reading them
        if checkpoint >= self.waits_for and not self.timeline.update_count:
            return True  # nothing is trained yet
        return any(map(parameters.gradient_has_a_use, self.leaves))


class UnusedGrads(Rule):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._unused: dict[BackwardSite, Streaks[Leaf]] = {}

    def pass_ended(self, view: BackwardView) -> None:
        run = view.run
        if not run.fills_grad or not run.is_the_programs:
            return
        unheld = [(node, leaf) for node, leaf in view.reached.items() if not leaf.optimizers]
        idle = {leaf: node for node, leaf in unheld if not parameters.gradient_has_a_use(leaf)}
        if not idle:
            self._unused.pop(run.call, None)
            return
        streaks = self._unused.setdefault(run.call, self.streaks(_ITERATIONS))
        streaks.end_all(but=idle)
        confirmed = [node for leaf, node in idle.items() if streaks.add(leaf, follow=leaf.parameter)]
        if confirmed:
            self._suspect(view, confirmed)

    def _suspect(self, view: BackwardView, nodes: list[int]) -> None:
        """A leaf that has no name is nobody's to change, and a hook may be what uses a gradient."""
        if not all(view.leaves[node].sightings for node in nodes):
            self.inspector.search(quick=True)
        found: dict[int, TensorFacts] = {}
        for node in sorted(nodes, key=lambda node: view.leaves[node].order):
            tensor = self.inspector.tensor_of(view.leaves[node])
            if tensor is not None and self.names.leaf(view.leaves[node]) and view.leaves[node].sightings:
                facts = self.inspector.describe(tensor)
                if not facts.has_hooks:
                    found[node] = facts
        if found:
            leaves = [view.leaves[node] for node in found]
            self.suspect(_Unused(Diagnosis(self._facts(view, found), leaves, "advice"), self.timeline, leaves))

    def _facts(self, view: BackwardView, found: dict[int, TensorFacts]) -> UnusedGradient:
        node = next(iter(found))
        first = view.leaves[node]
        in_lists = all(path.has("index") and path.has("attribute") for path in paths_of(first.sightings))
        use = next(filter(None, map(view.site_of, view.graph.parents[node])), None)
        return UnusedGradient(
            names=self.names.leaves(view.leaves_among(found)),
            tensors=len(found),
            nbytes=sum(facts.nbytes for facts in found.values()),
            are_parameters=first.parameter,
            in_plain_list=first.parameter and in_lists,
            made=self.names.place(first.made.site) if first.made and not first.parameter else None,
            used=self.names.place(use),
            needed=self.names.place(view.site),
            iteration=view.run.iteration,
        )

    def concluded(self, failed: bool) -> None:
        timeline = self.timeline
        if not failed and not timeline.has_compiled and timeline.iteration >= _LONGEST_ACCUMULATION:
            for optimizer in list(timeline.optimizers.values()):
                self._check_stepped(optimizer)

    def _check_stepped(self, optimizer: OptimizerRecord) -> None:
        """An optimizer whose parameters got gradients, which nothing has ever applied or read."""
        twins = self.inspector.leaves_on_other_threads(optimizer.leaves)
        if any(map(parameters.has_been_stepped, [*optimizer.leaves, *twins])):
            return
        if any(map(parameters.gradient_is_read, twins)):
            return
        unread = [leaf for leaf in optimizer.leaves if leaf.reached >= 0 and not parameters.gradient_is_read(leaf)]
        if names := self.names.leaves(unread):
            facts = NeverStepped(names=names, made=self.names.place(optimizer.made), iterations=self.timeline.iteration)
            self.engine.report(Diagnosis(facts, severity="advice"))
