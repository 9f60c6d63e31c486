"""The lifetime faults when nothing raises: a graph of additions, retain_graph=True, a fused optimizer."""

from __future__ import annotations

from gradsan._findings import Finding
from gradsan._model.events import BackwardSite, Leaf, Update
from gradsan._rules import pictures, stepped_weights, subjects
from gradsan._rules.finding_store import FindingStore
from gradsan._rules.lifetimes import Lifetimes
from gradsan._rules.rule import Rule
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.recorder import Recorder

_MOST_TRIES = 3  # for one call and one way into the old graph


class HiddenReuse(Rule):
    needs_whole_iteration = True

    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        super().__init__(recorder, finding_store)
        self._stepped: tuple[int, list[Leaf], Update] | None = None
        self._tries: dict[tuple[BackwardSite, object], int] = {}
        self._reported: set[BackwardSite] = set()

    def pass_starts(self, view: BackwardView) -> None:
        self._stepped = None
        if not (view.run.internal or view.run.nested or view.run.call in self._reported):
            self._stepped = stepped_weights.silently_stepped(view)

    def pass_ended(self, view: BackwardView) -> None:
        run, graph, previous = view.run, view.graph, view.previous
        if run.internal or run.nested or run.call in self._reported:
            return
        start = previous.end if previous else 0
        if graph.oldest >= start and self._stepped is None:
            return
        old = [n for n in graph.inner if graph.seq[n] < start and n in view.ran and not graph.is_reusable(n)]
        reused = {node for node in old if node in graph.stamps and not graph.stamps[node].first.internal}
        if old and not reused and previous is not None and previous.leaves is None:
            self.recorder.watch_on()  # the pass before left no stamps
            return
        found = self._across_iterations(view, reused) if reused else []
        if not found and self._stepped is not None:
            found = [stepped_weights.finding(view, *self._stepped, raised=False)]
        for finding in found:
            self.finding_store.add(pictures.with_graph(finding, view), subjects.of_pass(view))
        if any(finding.severity != "advice" for finding in found):
            self._reported.add(run.call)

    def _across_iterations(self, view: BackwardView, reused: set[int]) -> list[Finding]:
        graph = view.graph
        updated = any(graph.stamps[node].first.updates < view.run.updates for node in reused)
        lifetimes = Lifetimes(view, reused, "silent")
        origins = frozenset(op and op.site for op in map(view.origin, lifetimes.boundary[:8]))
        rebinding = any(site and site.comes_after(view.run.call.site) for site in origins)
        key = view.run.call, origins
        if not (updated or rebinding) or self._tries.get(key, 0) >= _MOST_TRIES:
            return []
        self._tries[key] = self._tries.get(key, 0) + 1
        kept = any(graph.stamps[node].freed_by is None and graph.saves(node) for node in reused)
        return [
            finding
            for finding in lifetimes.findings()
            if finding.kind == "rebound-leaf"
            or (updated and (kept or finding.kind == "carried-state" or _outdated(finding)))
        ]


def _outdated(finding: Finding) -> bool:
    return any(event.role == "overwritten" for event in finding.events)
