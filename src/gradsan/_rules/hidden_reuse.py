"""The lifetime faults when nothing raises: a graph of additions, retain_graph=True, a fused optimizer."""

from __future__ import annotations

from gradsan._findings import Finding
from gradsan._rules import pictures, stepped_weights, subjects
from gradsan._rules.docket import Docket
from gradsan._rules.lifetimes import Lifetimes
from gradsan._rules.rule import Rule
from gradsan._watch.evidence import Leaf, Loop, Update
from gradsan._watch.look import Look
from gradsan._watch.recorder import Recorder

_MOST_TRIES = 3  # for one call and one way into the old graph


class HiddenReuse(Rule):
    needs_whole_iteration = True

    def __init__(self, recorder: Recorder, docket: Docket) -> None:
        super().__init__(recorder, docket)
        self._stepped: tuple[int, list[Leaf], Update] | None = None
        self._tries: dict[tuple[Loop, object], int] = {}
        self._reported: set[Loop] = set()

    def pass_starts(self, look: Look) -> None:
        self._stepped = None
        if not (look.run.internal or look.run.nested or look.run.loop in self._reported):
            self._stepped = stepped_weights.silently_stepped(look)

    def pass_ended(self, look: Look) -> None:
        run, graph, previous = look.run, look.graph, look.previous
        if run.internal or run.nested or run.loop in self._reported:
            return
        start = previous.end if previous else 0
        if graph.oldest >= start and self._stepped is None:
            return
        old = [n for n in graph.inner if graph.seq[n] < start and n in look.ran and not graph.is_reusable(n)]
        reused = {node for node in old if node in graph.stamps and not graph.stamps[node].first.internal}
        if old and not reused and previous is not None and previous.leaves is None:
            self.recorder.watch_on()  # the pass before left no stamps
            return
        found = self._across_iterations(look, reused) if reused else []
        if not found and self._stepped is not None:
            found = [stepped_weights.finding(look, *self._stepped, raised=False)]
        for finding in found:
            self.docket.add(pictures.with_graph(finding, look), subjects.of_pass(look))
        if any(finding.severity != "advice" for finding in found):
            self._reported.add(run.loop)

    def _across_iterations(self, look: Look, reused: set[int]) -> list[Finding]:
        graph = look.graph
        updated = any(graph.stamps[node].first.updates < look.run.updates for node in reused)
        lifetimes = Lifetimes(look, reused, "silent")
        origins = frozenset(op and op.site for op in map(look.origin, lifetimes.boundary[:8]))
        rebinding = any(site and site.comes_after(look.run.loop.site) for site in origins)
        key = look.run.loop, origins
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
