"""A trained tensor gets no gradient, and compiled code hides why."""

from __future__ import annotations

from collections.abc import Sequence

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._kinds.cut_in_compiled import CutInCompiledCode
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import BackwardPass, Leaf, Update
from gradsan._model.sites import Site
from gradsan._rules.cut_graph import Starved

# Updates in a row without a gradient. Fewer happen in a warm-up.
_UPDATES = 3


class CompiledCuts(Rule):
    needs_whole_iteration = True

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._last: BackwardPass | None = None
        self._withheld: dict[Leaf, Site | None] = {}  # with the call of compiled code that uses each
        self._starving = self.streaks(_UPDATES)

    def pass_ended(self, view: BackwardView) -> None:
        if self.timeline.has_compiled and view.run.is_the_programs and view.run.fills_grad:
            self._last = view.run
            for node, leaf in view.withheld.items():
                self._withheld[leaf] = view.site_of(view.graph.parents[node][0])

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        if self._last is None or update.optimizer is None:
            return
        starved = [leaf for leaf in leaves if self._is_starved(leaf) and self._starving.add(leaf, follow=False)]
        self._suspect([leaf for leaf in starved if leaf in self._withheld], self._last)
        self._suspect([leaf for leaf in starved if leaf not in self._withheld], self._last)

    def _is_starved(self, leaf: Leaf) -> bool:
        """One that was seen in use outside compiled code is left to the rule that can name the cut."""
        if leaf.reached >= 0 or leaf.target or (leaf.computed_with >= 0 and leaf not in self._withheld):
            return False
        return leaf.written < 1 and not self.inspector.has_grad(leaf)

    def _suspect(self, leaves: list[Leaf], run: BackwardPass) -> None:
        if not leaves:
            return
        self.inspector.search(quick=True)
        is_used = leaves[0] in self._withheld
        facts = CutInCompiledCode(
            names=self.names.leaves(leaves),
            tensors=len(leaves),
            is_used=is_used,
            called=self.names.place(self._withheld.get(leaves[0])),
            needed=self.names.place(run.call.site),
            iteration=run.iteration,
        )
        diagnosis = Diagnosis(facts, leaves, "warning" if is_used else "advice")
        self.suspect(Starved(diagnosis, self.timeline, leaves, self.timeline.moment, is_sure=False))
