"""A line reads `.grad` to look at it, and always comes after the clearing."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._engine.suspicions import Checkpoint, Suspicion
from gradsan._kinds.non_leaf_grad import ReadAfterClearing
from gradsan._model.events import Leaf, Op
from gradsan._model.inspector import TensorId
from gradsan._model.sites import Spot
from gradsan._model.timeline import Timeline

# Iterations in which the line must find None. A line that logs once in a while reaches that number late, or never.
_ITERATIONS = 3


@dataclass(eq=False)
class _AlwaysNone(Suspicion):
    waits_for = Checkpoint.END_OF_WINDOW

    timeline: Timeline
    spot: Spot

    def is_refuted(self, checkpoint: Checkpoint) -> bool:
        return self.spot in self.timeline.found_gradients


class LateReads(Rule):
    needs_whole_iteration = True

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._missing = self.streaks(_ITERATIONS)
        self._last: dict[Spot, int] = {}  # the iteration in which each line last found None

    def grad_missing(self, op: Op, tensor: TensorId) -> None:
        spot = op.site.spots[0] if op.site.spots else None
        if spot is None or spot.library or self._last.get(spot) == self.timeline.iteration:
            return
        leaf = self.inspector.known_leaf(tensor)
        if leaf is None or leaf.cleared is None or leaf.grad_seen >= leaf.reached:
            return  # if some line does see the gradient, this one is only making sure that it is gone
        self._last[spot] = self.timeline.iteration
        if self._missing.add(spot, follow=False) and self._wants_values(spot):
            self.suspect(_AlwaysNone(self._diagnosis(op, spot, leaf), self.timeline, spot))

    def _wants_values(self, spot: Spot) -> bool:
        """A statement that only asserts None, or clears or fills `.grad`, has no use for what backward gave."""
        statement = self.source.statement(spot)
        if statement is None or isinstance(statement, ast.Assert):
            return False
        for node in ast.walk(statement):
            match node:
                case ast.Attribute(attr="grad", ctx=ast.Store() | ast.Del()) | ast.Attribute(attr="zero_" | "fill_"):
                    return False
        return True

    def _diagnosis(self, op: Op, spot: Spot, leaf: Leaf) -> Diagnosis:
        node = self.source.node(spot)
        facts = ReadAfterClearing(
            expression=self.source.text(node.value) if isinstance(node, ast.Attribute) else None,
            names=self.names.leaves([leaf]),
            read=self.names.place(op.site),
            cleared=self.names.place(leaf.cleared.site) if leaf.cleared else None,
            iterations=_ITERATIONS,
        )
        return Diagnosis(facts, [op.site])
