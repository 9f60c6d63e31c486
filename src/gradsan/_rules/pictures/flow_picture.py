"""The sizes of the gradient along a probed pass."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Evidence
from gradsan._findings import Finding
from gradsan._folding import sample
from gradsan._model.backward_view import BackwardView
from gradsan._model.graph import Flow
from gradsan._model.magnitudes import is_bad
from gradsan._rules.pictures.parts import Picture, line_at, picture, place_data, shortened, site_line

# More would not fit one screen.
_MOST_STEPS = 16
# Finding a node's line is slow, so the one that the finding blames is looked for among so many.
_MOST_CANDIDATES = 200


def draw(evidence: Evidence, view: BackwardView, flow: Flow, diagnosis: Diagnosis) -> Picture | None:
    steps = _Way(evidence, view, flow, diagnosis.worded()).steps()
    return picture("flow", {"iteration": view.run.iteration, "steps": steps}) if len(steps) > 1 else None


class _Way:
    """From the loss, through the node at which the gradient goes wrong, to a tensor that it was meant for."""

    def __init__(self, evidence: Evidence, view: BackwardView, flow: Flow, finding: Finding) -> None:
        self.finding = finding
        self.view = view
        self.graph = view.graph
        self.flow = flow
        self.names = evidence.names
        self.blamed = line_at(self.names, finding.location)
        self._shares: dict[int, dict[int, float]] = {}

    def steps(self) -> list[dict[str, Any]]:
        sizes, faint = self.view.gradient_sizes, self.finding.measures.get("gradient_size")
        if faint is not None:
            ends = [node for node, size in sizes.items() if size == faint]
            way = self._up(ends[0]) if ends else []
            turn = self._steepest(way)
        else:
            ends = [node for node, size in sizes.items() if size is not None and self._is_wrong(size)]
            way, turn = self._through(set(ends))
        measured = [index for index, node in enumerate(way) if node in self.flow.entering or node in sizes]
        at = measured.index(turn) if turn in measured else None
        shown = [measured[index] for index in sample(len(measured), at, _MOST_STEPS)]
        return [
            {**self._step(way, index), "skipped": index - before - 1, "turn": index == turn}
            for before, index in pairwise([-1, *shown])
        ]

    def _is_wrong(self, size: float) -> bool:
        return is_bad(size) if self.finding.kind == "nan-gradient" else size == 0

    def _is_blamed(self, node: int) -> bool:
        origin = self.view.origin(node)
        return origin is not None and site_line(self.names, origin.site) == self.blamed

    def _passed(self, node: int, child: int) -> float | None:
        children, sizes = self.graph.children[node], self.flow.leaving.get(node, ())
        if len(children) == len(sizes) == 1:
            return sizes[0]
        if node not in self._shares:  # a stack of all steps is asked once for each
            pairs = zip(children, sizes, strict=False)
            repeats = len(set(children)) < len(children)
            self._shares[node] = dict(sorted(pairs, key=lambda pair: _weight(pair[1])) if repeats else pairs)
        return self._shares[node].get(child)

    def _through(self, ends: set[int]) -> tuple[list[int], int | None]:
        graph, flow = self.graph, self.flow
        turns = [
            (node, child)
            for node, leaving in flow.leaving.items()
            if (0 in leaving or not math.isfinite(sum(leaving))) and flow.entering[node]
            if not self._is_wrong(flow.entering[node])
            for child, size in zip(graph.children[node], leaving, strict=False)
            if self._is_wrong(size) and self._is_wrong(flow.entering.get(child, size))
        ]
        on_the_way = graph.above(ends) if turns else set()
        turns = [turn for turn in turns if turn[1] in on_the_way]
        if not turns:
            return [], None
        node, child = next((turn for turn in turns[:_MOST_CANDIDATES] if self._is_blamed(turn[0])), turns[0])
        above = self._up(node)
        way = [*above, child]
        while way[-1] not in ends:
            onward = [other for other in graph.children[way[-1]] if other in on_the_way]
            way.append(next((other for other in onward if other in ends), onward[0]))
        return way, len(above) - 1

    def _up(self, node: int) -> list[int]:
        """From a root to the node, by the largest share of the gradient."""
        way = [node]
        while users := self.graph.parents[way[-1]]:
            shares = [_weight(self._passed(user, way[-1]) or 0.0) for user in users]
            way.append(users[shares.index(max(shares))])
        return way[::-1]

    def _steepest(self, way: list[int]) -> int | None:
        entering = [self.flow.entering.get(node) for node in way]
        drops = {index: a / b for index, (a, b) in enumerate(pairwise(entering)) if a and b}
        steepest = sorted(drops, key=drops.__getitem__, reverse=True)[:_MOST_CANDIDATES]
        return next((index for index in steepest if self._is_blamed(way[index])), None)

    def _step(self, way: list[int], index: int) -> dict[str, Any]:
        view, graph, node = self.view, self.graph, way[index]
        size = self.flow.entering.get(node, view.gradient_sizes.get(node))
        origin = None if node in graph.leaves else view.origin(node)
        if node in graph.leaves:
            name = self.names.leaf(view.leaves[node])
        else:
            named = self.names.assigned(origin.site, exact=True) if origin else None
            following = view.timeline.origins.find(graph.seq[node] + 1)  # a module's layers share one site
            last = origin is view.seen_origin(node) and (following and following.site) is not (origin and origin.site)
            name = named.name if named and named.store and last else None
        return {
            "place": place_data(self.names.place(origin.site) if origin else None),
            "operation": "leaf" if node in graph.leaves else shortened(graph.operation(node)),
            "name": shortened(name),
            "shape": " ".join(str(list(shape)) for shape in graph.shapes(node)[:2]),
            "size": _number(size),
            "passed": _number(self._passed(node, way[index + 1])) if index + 1 < len(way) else None,
        }


def _weight(size: float) -> tuple[bool, float]:
    """NaN outweighs all."""
    return math.isnan(size), 0.0 if math.isnan(size) else size


def _number(size: float | None) -> float | str | None:
    """JSON has no NaN and no infinity."""
    return size if size is None or math.isfinite(size) else str(size)
