"""The graph of a pass, as a grid of lines and iterations."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import chain, pairwise
from typing import Any

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Evidence
from gradsan._findings import Finding
from gradsan._folding import runs
from gradsan._kinds.groups import OLD_GRAPH
from gradsan._model.backward_view import BackwardView
from gradsan._model.sites import Site
from gradsan._rules.dating import Dating
from gradsan._rules.pictures.parts import Line, Picture, line_at, picture, place_data, shortened, site_line

When = int | str  # an iteration, or words for a time outside those counted
Spot = tuple[Line, When]

# Limits that keep a picture on one screen.
_MOST_ROWS = 14
_MOST_COLUMNS = 4
_MOST_KINDS = 8
_MOST_LEAVES = 4
_MOST_SHAPES = 3
_MOST_CROSSING_LINES = 4
# Limits on what is slow for each node or site.
_MOST_INFERRED = 6000
_MOST_WEIGHED = 1200
_FEWEST_WEIGHED = 10
_MOST_DATED = 300
_EXAMPLES_AT_EACH_END = 100
_SHAPE_EXAMPLES = 6


def draw(evidence: Evidence, view: BackwardView, diagnosis: Diagnosis) -> Picture | None:
    if not view.graph.inner or diagnosis.kind.name == "cut-graph":  # what is cut off is not in this graph
        return None
    return picture("graph", _Grid(evidence, view, diagnosis.worded()).data())


class _Grid:
    """A pass's nodes, grouped by line and iteration, and folded to a size that can be read."""

    def __init__(self, evidence: Evidence, view: BackwardView, finding: Finding) -> None:
        self.finding = finding
        self.view = view
        self.graph = view.graph
        self.names = evidence.names
        self.inspector = evidence.inspector
        self.dating = Dating(evidence, view)
        self.sites: dict[Line, Site] = {}
        self.site_of: list[Site | None] = [None] * len(self.graph)
        self._horizon = 0  # the oldest iteration in the ledger, if there are nodes that it cannot date
        self._choices: dict[object, int | None] = {}
        self._lines: dict[Site | None, Line] = {}
        closing = [run.seq for run in view.timeline.freeing_passes(view.run)]
        told_freed = any(event.role == "freed" for event in finding.events)
        self._freed_below = closing[-1] if closing and told_freed and not view.is_watched else 0

    def data(self) -> dict[str, Any]:
        spots = self._spots()
        columns, column_of = self._columns({when for _, when in spots})
        lines = self._ordered(spots, column_of)
        pieces: dict[tuple[Line, int], list[int]] = defaultdict(list)
        for (line, when), nodes in spots.items():
            pieces[line, column_of[when]] += nodes
        keys, piece_of = list(pieces), [-1] * len(self.graph)
        for number, nodes in enumerate(pieces.values()):
            for node in nodes:
                piece_of[node] = number
        children = self.graph.children
        pairs = {(piece_of[child], piece_of[node]) for node in self.graph.inner for child in children[node]}
        links = [(keys[start], keys[end]) for start, end in sorted(pairs) if start >= 0]
        crossing = [key[0] for link in reversed(links) if link[0][1] != link[1][1] for key in link]
        pointed = [line_at(self.names, event.place) for event in self.finding.events]
        position = {line: index for index, line in enumerate(lines)}
        kept = [
            position[line] for line in dict.fromkeys((*pointed, *crossing[:_MOST_CROSSING_LINES])) if line in position
        ]
        rows = runs(len(lines), [*kept, len(lines) - 1, 0], _MOST_ROWS)
        row_of = {lines[index]: row for row, run in enumerate(rows) for index in run}
        cells: dict[tuple[int, int], list[int]] = defaultdict(list)
        for (line, column), nodes in pieces.items():
            cells[row_of[line], column] += nodes
        number_of = {key: number for number, key in enumerate(cells)}
        edges = {(number_of[row_of[a[0]], a[1]], number_of[row_of[b[0]], b[1]]) for a, b in links}
        return {
            "columns": columns,
            "rows": [
                {"lines": len(run), "place": self._place(lines[run[0]]) if len(run) == 1 else None} for run in rows
            ],
            "cells": [
                {"row": row, "column": column, **self._cell(nodes, len(rows[row]) == 1, _MOST_WEIGHED // len(cells))}
                for (row, column), nodes in cells.items()
            ],
            "edges": [[start, end] for start, end in sorted(edges) if start != end],
        }

    def _place(self, line: Line) -> dict[str, Any] | None:
        return place_data(self.names.place(self.sites.get(line)))

    def _spots(self) -> dict[Spot, list[int]]:
        """The nodes of each line in each iteration, the oldest first."""
        view, seq, site_of = self.view, self.graph.seq, self.site_of
        nodes, first = sorted(self.graph.inner, key=seq.__getitem__), view.run.call.first
        ends = sorted([run.end for run in view.run.call.history] + ([max(first.end, first.seq)] if first else []))
        for node in chain(nodes[: _MOST_INFERRED // 4], nodes[-_MOST_INFERRED:]):
            site_of[node] = op.site if (op := view.origin(node)) else None
        middle = nodes[_MOST_INFERRED // 4 : -_MOST_INFERRED]
        if middle and view.timeline.origins.since(seq[middle[0]]):
            for node in middle:
                site_of[node] = op.site if (op := view.seen_origin(node)) else None
        spots: dict[Spot, list[int]] = defaultdict(list)
        numbers = [seq[node] for node in nodes]
        cuts = [0, *(bisect_right(numbers, end - 1) for end in ends), len(nodes)]
        for start, stop in pairwise(cuts):  # between two passes
            by_site: dict[Site | None, list[int]] = defaultdict(list)
            for node in nodes[start:stop]:
                by_site[site_of[node]].append(node)
            passes = view.interval(numbers[start]) if by_site else (None, None)
            iterations = [run.iteration if run else None for run in passes]
            for site, members in by_site.items():
                line = self._line(site)
                spots[line, self._when(members[0], site, line, iterations)] += members
        return spots

    def _line(self, site: Site | None) -> Line:
        if site not in self._lines:
            self._lines[site] = site_line(self.names, site)
        if site is not None:
            self.sites[self._lines[site]] = site
        return self._lines[site]

    def _when(self, node: int, site: Site | None, line: Line, iterations: list[int | None]) -> When:
        """Dating is slow, but a site always belongs to the pass before it, to the pass after it, or to neither."""
        key = site if len(self._choices) < _MOST_DATED else line, iterations[0] is None, iterations[1] is None
        if key not in self._choices:
            iteration = self.dating.iteration_of(node)
            self._choices[key] = iterations.index(iteration) if iteration and iteration in iterations else None
        choice = self._choices[key]
        if choice is not None and (iteration := iterations[choice]) is not None:
            return iteration
        if iterations == [None, None] and self.dating.follows_first(node):
            self._horizon = self.view.run.call.history[0].iteration
            return self._horizon
        if site is None or iterations == [None, None]:
            return "earlier"
        return "before the loop" if iterations[0] is None else "outside the loop"

    def _columns(self, times: set[When]) -> tuple[list[dict[str, Any]], dict[When, int]]:
        words = sorted(when for when in times if isinstance(when, str))
        numbers = sorted(when for when in times if isinstance(when, int))
        told = [numbers.index(event.iteration) for event in self.finding.events if event.iteration in numbers]
        columns: list[dict[str, Any]] = [{"title": title, "first": None, "last": None} for title in words]
        column_of: dict[When, int] = {title: index for index, title in enumerate(words)}
        stretches = runs(len(numbers), [len(numbers) - 1, *told, 0], _MOST_COLUMNS) if numbers else []
        for run in stretches:
            first, last = numbers[run[0]], numbers[run[-1]]
            column_of.update((numbers[index], len(columns)) for index in run)
            title = f"iteration {first:,}" if first == last else f"iterations {first:,} to {last:,}"
            if first == self._horizon:
                first, title = 2, f"up to iteration {last:,}"
            columns.append({"title": title, "first": first, "last": last})
        return columns, column_of

    def _ordered(self, spots: dict[Spot, list[int]], column_of: dict[When, int]) -> list[Line]:
        """As they end in the last column. A line that only ran earlier follows the one that it followed then."""
        ranks: dict[Line, tuple[float, ...]] = {}
        anchor: tuple[float, ...] = ()
        column, loop = -1, self.view.run.call.site
        ran = sorted(spots, key=lambda spot: (-column_of[spot[1]], self.graph.seq[spots[spot][-1]]))
        for number, (line, when) in enumerate(ran):
            if column_of[when] != column:
                column, anchor = column_of[when], (-float(number),)
            if line in ranks:
                anchor = ranks[line]
            elif isinstance(when, int) and line in self.sites and self.sites[line].comes_after(loop):
                ranks[line] = (1.0, number)
            else:
                ranks[line] = (*anchor, number)
        return sorted(ranks, key=ranks.__getitem__)

    def _cell(self, nodes: list[int], one_line: bool, budget: int) -> dict[str, Any]:
        graph = self.graph
        kinds = Counter(graph.kinds[node] for node in nodes)
        examples: dict[type, list[int]] = defaultdict(list)
        chosen = nodes
        if len(nodes) > 2 * _EXAMPLES_AT_EACH_END:
            chosen = [*nodes[:_EXAMPLES_AT_EACH_END], *nodes[-_EXAMPLES_AT_EACH_END:]]
        for node in chosen:
            examples[graph.kinds[node]].append(node)
        common = sorted(examples, key=kinds.__getitem__, reverse=True)[:_MOST_KINDS]
        probes = [node for members in examples.values() for node in {members[0], members[-1]}]
        state = self._state(nodes, probes)
        weighed = [] if state in ("freed", "spent") else nodes[-max(budget, _FEWEST_WEIGHED) :]
        leaves = list(dict.fromkeys(child for node in nodes for child in graph.children[node] if child in graph.leaves))
        newest = max(nodes, key=graph.seq.__getitem__)
        name, is_built = self._name(self.site_of[newest]) if one_line else (None, False)
        return {
            "name": shortened(name),
            "built": is_built,
            "count": len(nodes),
            "state": state,
            "operations": [
                {
                    "name": shortened(graph.operation(examples[kind][0])),
                    "count": kinds[kind],
                    "shapes": self._shapes(examples[kind]),
                }
                for kind in examples
                if kind in common
            ],
            "saved_bytes": self.inspector.saved_bytes(graph, weighed, []),
            "all_measured": len(weighed) in (0, len(nodes)),
            "released": state in ("live", "retained") and any(map(graph.is_freed, probes)),
            "leaves": [shortened(name) for name in self.names.leaves(self.view.leaves_among(leaves[:_MOST_LEAVES]))],
            "leaf_count": len(leaves),
            "root": not set(graph.roots).isdisjoint(nodes),
            "inferred": newest in self.view.inferred,
        }

    def _name(self, site: Site | None) -> tuple[str | None, bool]:
        """Also whether this is the line at which the finding says that the graph was built."""
        finding, named = self.finding, self.names.assigned(site, exact=True)
        built = next((line_at(self.names, event.place) for event in finding.events if event.role == "built"), None)
        is_built = built is not None and built in (self._line(site), named.store and line_at(self.names, named.place))
        if is_built and finding.kind in OLD_GRAPH and built == line_at(self.names, finding.location):
            alone = finding.name if len(finding.names) <= 1 else None  # the line may assign other names too
            return alone or named.name or finding.name, True
        return named.name, is_built

    def _shapes(self, nodes: list[int]) -> list[str]:
        shapes = (str(list(shape)) for node in nodes[:_SHAPE_EXAMPLES] for shape in self.graph.shapes(node)[:2])
        return list(dict.fromkeys(shapes))[:_MOST_SHAPES]

    def _state(self, nodes: list[int], probes: list[int]) -> str:
        """As it was before this pass, which has freed nodes of its own by now."""
        graph, unstamped = self.graph, self.view.freed_before
        stamps = set(map(graph.stamps.get, nodes))
        spent = [stamp is not None and stamp.freed_by is not None for stamp in stamps]
        if any(spent):
            savers = [node for node in probes if graph.saves(node)]
            freed = [node for node in savers if graph.is_spent(node)]
            if freed:
                return "freed" if all(spent) else "partly freed"
            return "spent" if all(spent) else "live"
        if any(node in unstamped or (graph.seq[node] < self._freed_below and graph.is_freed(node)) for node in probes):
            return "freed"
        return "live" if None in stamps else "retained"
