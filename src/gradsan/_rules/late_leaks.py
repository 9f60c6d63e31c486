"""Leaks that show only late: lists and sums that gathered graphs once an epoch, or in unwatched iterations."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Evidence
from gradsan._findings import Place
from gradsan._kinds.graph_leak import Evaluation, Leak
from gradsan._model import parameters
from gradsan._model.events import BackwardPass, Leaf
from gradsan._model.graph import Graph
from gradsan._model.inspector import TensorId
from gradsan._model.paths import Path
from gradsan._rules import evaluation, leaks

# Graphs in one holder. Fewer may be the heads, layers or steps of one forward pass.
_FEWEST = 8
# Each tensor costs a search for its name, and each holder a walk of its graphs.
_MOST_TENSORS = 5000
_MOST_HOLDERS = 32


def late_leaks(evidence: Evidence, final: bool) -> Iterator[tuple[Diagnosis, Graph]]:
    """Unless this is `final`, a graph that no update has outdated may still be waiting for its backward."""
    for path, members in _holders(evidence).items():
        holder = _Holder(evidence, path, members)
        if (leak := holder.leak(final)) is not None:
            yield Diagnosis(leak, leaks.subjects_of(evidence, leak, holder.graph)), holder.graph


def _holders(evidence: Evidence) -> dict[Path, list[TensorId]]:
    """The live tensors with a graph, by the list or the name that holds them, the fullest first."""
    heap = evidence.inspector.search()
    holders = defaultdict(list)
    for tensor in list(filter(evidence.inspector.has_graph, heap.tensors))[:_MOST_TENSORS]:
        paths = heap.paths(tensor)
        if paths and not paths[0].has("ring"):
            holders[paths[0].outermost_list()].append(tensor)
    fullest = sorted(holders, key=lambda path: len(holders[path]), reverse=True)
    return {path: holders[path] for path in fullest[:_MOST_HOLDERS]}


class _Holder:
    def __init__(self, evidence: Evidence, path: Path, members: list[TensorId]) -> None:
        self._evidence = evidence
        self._inspector = evidence.inspector
        self._path = path
        self._members = members
        self.graph = evidence.inspector.graph_of(members)

    def leak(self, final: bool) -> Leak | None:
        graph, members = self.graph, self._members
        is_sum = len(members) == 1
        entries = _summands(graph) if is_sum else graph.roots
        if len(entries) < _FEWEST:
            return None
        is_freed = any(map(graph.is_freed, graph.inner))
        if not self._is_of_no_use(sorted(graph.seq[entry] for entry in entries), is_freed, final):
            return None
        origin = next(filter(None, map(self._inspector.maker, members)), None)
        named = self._evidence.names.stored([self._path], origin.site if origin else None)
        if named.store is None or named.place is None or (named.store.is_keyed() and not final):
            return None
        if not is_freed and self._is_walked_line(named.place):
            return None
        retained = leaks.retained_at(self._evidence, graph)
        is_walked = is_freed or retained is not None
        return Leak(
            names=leaks.holder_names([named]),
            location=named.place,
            built=named.built,
            unit="term" if is_sum else "entry",
            nodes=len(graph.inner) / len(entries),
            nbytes=self._inspector.saved_bytes(graph, graph.inner, members) / len(entries),
            walked=is_walked,
            idle=not is_walked,
            evaluation=None if is_walked else self._evaluation(),
            retained=retained,
        )

    def _evaluation(self) -> Evaluation | None:
        """The code around the latest watched operation on a parameter, which is where a graph begins."""
        graph = self.graph
        users = {parent for leaf in graph.leaves for parent in graph.parents[leaf]}
        origins = (self._evidence.timeline.origins.find(graph.seq[node]) for node in reversed(graph.by_age(users)))
        origin = next(filter(None, origins), None)
        return evaluation.around(self._evidence, origin.site) if origin else None

    def _is_of_no_use(self, dates: list[int], is_freed: bool, final: bool) -> bool:
        leaves = set(self._inspector.leaves_of(self.graph).values())
        passes = self._passes_through(leaves)
        ends = [run.end for run in passes]
        iterations = len({bisect_right(ends, date) for date in dates})
        if is_freed:
            # One backward of another call may have used them all, as at the end of an episode.
            gathered = any(run.call is not passes[-1].call for run in passes if run.seq > dates[0])
            return iterations >= _FEWEST and not gathered
        if any(parameters.update_after(leaf, dates[0]) for leaf in leaves):
            return True
        # An evaluation that was not watched leaves graphs that are independent, with no pass between them.
        was_watched = self._inspector.maker(self._members[-1]) is not None
        if not final or was_watched or iterations > 1:
            return False
        return len(self._members) == 1 or not self.graph.shares_history()

    def _passes_through(self, leaves: set[Leaf]) -> list[BackwardPass]:
        """The recent passes, less those of calls that are known to train other tensors than these."""
        passes = self._evidence.timeline.passes
        calls = {run.call for run in passes}
        others = {call for call in calls if call.first and call.first.leaves and leaves.isdisjoint(call.first.leaves)}
        return [run for run in passes if not run.creates and run.call not in others]

    def _is_walked_line(self, place: Place) -> bool:
        """Whether a backward has been through nodes that this line built."""
        file = self._evidence.source.files.get((place.file, place.cell))
        spots = (site.spots[0] for site in self._evidence.timeline.crossed if site.spots)
        return any(spot.line == place.line and spot.code.co_filename == file for spot in spots)


def _summands(graph: Graph) -> list[int]:
    """The additions of a running sum, the latest first."""
    chain = []
    node = next(iter(graph.roots), None)
    while node is not None and graph.operation(node) == "Add":
        chain.append(node)
        node = next(iter(graph.children[node]), None)
    return chain
