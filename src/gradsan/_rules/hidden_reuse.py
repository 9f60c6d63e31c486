"""The lifetime faults when nothing raises: a graph of additions, retain_graph=True, a fused optimizer."""

from __future__ import annotations

from collections import Counter

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._kinds.rebound_leaf import ReboundLeaf
from gradsan._kinds.stale_graph import StaleGraph
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import BackwardSite
from gradsan._rules import stepped_weights, subjects
from gradsan._rules.lifetimes import Lifetimes
from gradsan._rules.pictures import graph_picture

# A diagnosis searches the heap, so one call and one way into the old graph get no more than this many.
_MOST_DIAGNOSES = 3
# A way into the old graph is told from another by the sites of so many of its entries.
_MOST_ENTRIES = 8


class HiddenReuse(Rule):
    needs_whole_iteration = True

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._stepped: list[stepped_weights.Stepped] | None = None
        self._diagnosed: Counter[object] = Counter()
        self._faulty_calls: set[BackwardSite] = set()

    def pass_starts(self, view: BackwardView) -> None:
        self._stepped = None
        if self._is_of_interest(view):
            self._stepped = stepped_weights.silently_stepped(self.evidence, view)

    def _is_of_interest(self, view: BackwardView) -> bool:
        return view.run.is_the_programs and view.run.call not in self._faulty_calls

    def pass_ended(self, view: BackwardView) -> None:
        graph, previous = view.graph, view.previous
        if (graph.oldest >= view.previous_end and self._stepped is None) or not self._is_of_interest(view):
            return
        old = [node for node in graph.older_than(view.previous_end) if node in view.ran and not graph.is_reusable(node)]
        reused = {node for node in old if node in graph.stamps and not graph.stamps[node].first.call.internal}
        if old and not reused and previous is not None and previous.leaves is None:
            self.engine.watch_on()  # the pass before left no stamps
            return
        found = self._across_iterations(view, reused) if reused else []
        if not found and self._stepped is not None:
            found = [stepped_weights.diagnosis(self.evidence, view, self._stepped, raises=False)]
        for diagnosis in found:
            diagnosis.subjects = subjects.of_pass(view)
            diagnosis.picture = graph_picture.draw(self.evidence, view, diagnosis)
            self.engine.report(diagnosis)
            if diagnosis.severity != "advice":
                self._faulty_calls.add(view.run.call)

    def _across_iterations(self, view: BackwardView, reused: set[int]) -> list[Diagnosis]:
        """Walking a graph again is harmless in itself. It takes an update between, or a leaf that is replaced."""
        graph = view.graph
        updated = any(graph.stamps[node].first.updates < view.run.updates for node in reused)
        lifetimes = Lifetimes(self.evidence, view, reused, "silent")
        sites = frozenset(map(view.site_of, lifetimes.boundary[:_MOST_ENTRIES]))
        may_rebind = any(site is not None and site.comes_after(view.site) for site in sites)
        way = view.run.call, sites
        if not (updated or may_rebind) or self._diagnosed[way] >= _MOST_DIAGNOSES:
            return []
        self._diagnosed[way] += 1
        retained = any(not graph.is_spent(node) and graph.saves(node) for node in reused)

        def does_harm(diagnosis: Diagnosis) -> bool:
            facts = diagnosis.facts
            if isinstance(facts, StaleGraph):
                return updated and (retained or facts.changed is not None)
            return updated or isinstance(facts, ReboundLeaf)

        return list(filter(does_harm, lifetimes.diagnoses()))
