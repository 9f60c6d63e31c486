"""The data from which a finding is drawn: plain, bounded, and made in time linear in the graph."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

from gradsan._findings import Finding, Place
from gradsan._folding import VERSION, runs, sample
from gradsan._kinds import OLD_GRAPH
from gradsan._model.sites import Site
from gradsan._rules.dating import Dating
from gradsan._rules.flow import Flow
from gradsan._source.naming import Naming
from gradsan._watch import tensors
from gradsan._watch.backward_view import BackwardView

Line = tuple[str, int] | None  # a file and a line, where they are known
When = int | str  # an iteration, or words for a time outside those counted
Spot = tuple[Line, When]

# Limits that keep a picture on one screen.
_MOST_ROWS = 14
_MOST_COLUMNS = 4
_MOST_STEPS = 16
_MOST_SAMPLES = 8
_MOST_KINDS = 8
_LONGEST_TEXT = 120
# Limits on what is slow for each node or site.
_MOST_INFERRED = 6000
_MOST_WEIGHED = 1200
_MOST_DATED = 300
_EXAMPLES_AT_EACH_END = 100


def with_graph(finding: Finding, view: BackwardView) -> Finding:
    """Add the graph of the pass in which the finding was made."""
    if not view.graph.inner or finding.kind == "cut-graph":  # what is cut off is not in this graph
        return finding
    return _with(finding, "graph", _Grid(finding, view).data())


def with_growth(finding: Finding, samples: Sequence[tuple[int, int, int]]) -> Finding:
    """Add a leak's measurements: the tick, the nodes and the bytes of each."""
    shown = [samples[index] for index in sample(len(samples), None, _MOST_SAMPLES)]
    rows = [[tick - samples[0][0], nodes, nbytes] for tick, nodes, nbytes in shown]
    return _with(finding, "growth", {"samples": rows}) if rows else finding


def with_flow(finding: Finding, view: BackwardView, flow: Flow) -> Finding:
    """Add the sizes of the gradient along a probed pass."""
    steps = _Way(finding, view, flow).steps()
    return _with(finding, "flow", {"iteration": view.run.iteration, "steps": steps}) if len(steps) > 1 else finding


def _with(finding: Finding, kind: str, data: dict[str, Any]) -> Finding:
    return replace(finding, picture={"version": VERSION, "type": kind, **data})


def _place_data(place: Place | None) -> dict[str, Any] | None:
    if place is None:
        return None
    return {"file": place.file, "cell": place.cell, "line": place.line, "source": _cut((place.source or "").strip())}


def _cut(text: str | None) -> str | None:
    return text and text[:_LONGEST_TEXT]


def _line_of(view: BackwardView, place: Place | None) -> Line:
    files = view.recorder.source.files
    return (files.get((place.file, place.cell), place.file), place.line) if place else None


def _site_line(names: Naming, site: Site | None) -> Line:
    return next(((spot.code.co_filename, spot.line) for spot in names.own_spots(site)), None)


class _Grid:
    """A pass's nodes, grouped by line and iteration, and folded to a size that can be read."""

    def __init__(self, finding: Finding, view: BackwardView) -> None:
        self.finding, self.view, self.graph = finding, view, view.graph
        self.names, self.dating = Naming(view.recorder), Dating(view)
        self.sites: dict[Line, Site] = {}
        self.site_of: list[Site | None] = [None] * len(self.graph)
        self._horizon = 0  # the oldest iteration in the ledger, if there are nodes that it cannot date
        self._choices: dict[object, int | None] = {}
        self._lines: dict[Site | None, Line] = {}
        closing = [run.seq for run in view.recorder.passes if run is not view.run and not run.retains]
        told_freed = any(event.role == "freed" for event in finding.events)
        self._freed_below = closing[-1] if closing and told_freed and view.freed_before is None else 0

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
        pointed = [_line_of(self.view, event.place) for event in self.finding.events]
        position = {line: index for index, line in enumerate(lines)}
        kept = [position[line] for line in dict.fromkeys((*pointed, *crossing[:4])) if line in position]
        rows = runs(len(lines), [*kept, len(lines) - 1, 0], _MOST_ROWS)
        row_of = {lines[index]: row for row, run in enumerate(rows) for index in run}
        cells: dict[tuple[int, int], list[int]] = defaultdict(list)
        for (line, column), nodes in pieces.items():
            cells[row_of[line], column] += nodes
        number_of = {key: number for number, key in enumerate(cells)}
        edges = {(number_of[row_of[a[0]], a[1]], number_of[row_of[b[0]], b[1]]) for a, b in links}
        self._leaf_memory = {None, *map(tensors.address, self.graph.leaves.values())}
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
        return _place_data(self.names.place(self.sites.get(line)))

    def _spots(self) -> dict[Spot, list[int]]:
        """The nodes of each line in each iteration, the oldest first."""
        view, seq, site_of = self.view, self.graph.seq, self.site_of
        nodes, first = sorted(self.graph.inner, key=seq.__getitem__), view.run.call.first
        ends = sorted([run.end for run in view.run.call.history] + ([max(first.end, first.seq)] if first else []))
        for node in chain(nodes[: _MOST_INFERRED // 4], nodes[-_MOST_INFERRED:]):
            site_of[node] = op.site if (op := view.origin(node)) else None
        middle = nodes[_MOST_INFERRED // 4 : -_MOST_INFERRED]
        if middle and view.recorder.tape.origins.since(seq[middle[0]]):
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
            self._lines[site] = _site_line(self.names, site)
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
        turns = sorted(when for when in times if isinstance(when, int))
        told = [turns.index(event.iteration) for event in self.finding.events if event.iteration in turns]
        columns: list[dict[str, Any]] = [{"title": title, "first": None, "last": None} for title in words]
        column_of: dict[When, int] = {title: index for index, title in enumerate(words)}
        stretches = runs(len(turns), [len(turns) - 1, *told, 0], _MOST_COLUMNS) if turns else []
        for run in stretches:
            first, last = turns[run[0]], turns[run[-1]]
            column_of.update((turns[index], len(columns)) for index in run)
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
        graph, tape = self.graph, self.view.recorder.tape
        kinds = Counter(map(type, map(graph.raw.__getitem__, nodes)))
        examples: dict[type, list[int]] = defaultdict(list)
        sample = nodes
        if len(nodes) > 2 * _EXAMPLES_AT_EACH_END:
            sample = [*nodes[:_EXAMPLES_AT_EACH_END], *nodes[-_EXAMPLES_AT_EACH_END:]]
        for node in sample:
            examples[type(graph.raw[node])].append(node)
        common = sorted(examples, key=kinds.__getitem__, reverse=True)[:_MOST_KINDS]
        probes = [node for members in examples.values() for node in {members[0], members[-1]}]
        state = self._state(nodes, probes)
        weighed = [] if state in ("freed", "spent") else nodes[-max(budget, 10) :]
        memory = {tensors.address(tensor): tensor for node in weighed for tensor in graph.saved(node)}
        leaves = list(dict.fromkeys(child for node in nodes for child in graph.children[node] if child in graph.leaves))
        newest = max(nodes, key=graph.seq.__getitem__)
        name, is_built = self._name(self.site_of[newest]) if one_line else (None, False)
        return {
            "name": _cut(name),
            "built": is_built,
            "count": len(nodes),
            "state": state,
            "operations": [
                {
                    "name": _cut(graph.operation(examples[kind][0])),
                    "count": kinds[kind],
                    "shapes": self._shapes(examples[kind]),
                }
                for kind in examples
                if kind in common
            ],
            "saved_bytes": sum(tensors.stored_bytes(t) for at, t in memory.items() if at not in self._leaf_memory),
            "all_measured": len(weighed) in (0, len(nodes)),
            "released": state in ("live", "retained") and any(map(graph.is_freed, probes)),
            "leaves": [_cut(name) for name in self.names.leaves(tape.leaf(graph.leaves[leaf]) for leaf in leaves[:4])],
            "leaf_count": len(leaves),
            "root": not set(graph.roots).isdisjoint(nodes),
            "inferred": newest in self.view.inferred,
        }

    def _name(self, site: Site | None) -> tuple[str | None, bool]:
        """Also whether this is the line at which the finding says that the graph was built."""
        finding, named = self.finding, self.names.assigned(site, exact=True)
        built = next((_line_of(self.view, event.place) for event in finding.events if event.role == "built"), None)
        is_built = built is not None and built in (self._line(site), named.store and _line_of(self.view, named.place))
        if is_built and finding.kind in OLD_GRAPH and built == _line_of(self.view, finding.location):
            alone = finding.name if len(finding.names) <= 1 else None  # the line may assign other names too
            return alone or named.name or finding.name, True
        return named.name, is_built

    def _shapes(self, nodes: list[int]) -> list[str]:
        shapes = (str(list(shape)) for node in nodes[:6] for shape in self.graph.shapes(node)[:2])
        return list(dict.fromkeys(shapes))[:3]

    def _state(self, nodes: list[int], probes: list[int]) -> str:
        """As it was before this pass, which has freed nodes of its own by now."""
        graph, unstamped = self.graph, self.view.freed_before or ()
        stamps = set(map(graph.stamps.get, nodes))
        spent = [stamp is not None and stamp.freed_by is not None for stamp in stamps]
        if any(spent):
            savers = [node for node in probes if graph.saves(node)]
            freed = [node for node in savers if (stamp := graph.stamps.get(node)) and stamp.freed_by]
            if freed:
                return "freed" if all(spent) else "partly freed"
            return "spent" if all(spent) else "live"
        if any(node in unstamped or (graph.seq[node] < self._freed_below and graph.is_freed(node)) for node in probes):
            return "freed"
        return "live" if None in stamps else "retained"


class _Way:
    """From the loss, through the node at which the gradient goes wrong, to a tensor that it was meant for."""

    def __init__(self, finding: Finding, view: BackwardView, flow: Flow) -> None:
        self.finding, self.view, self.graph, self.flow = finding, view, view.graph, flow
        self.names, self.blamed = Naming(view.recorder), _line_of(view, finding.location)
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
        return tensors.is_bad(size) if self.finding.kind == "nan-gradient" else size == 0

    def _is_blamed(self, node: int) -> bool:
        origin = self.view.origin(node)
        return origin is not None and _site_line(self.names, origin.site) == self.blamed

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
        node, child = next((turn for turn in turns[:200] if self._is_blamed(turn[0])), turns[0])
        above = self._up(node)
        way = [*above, child]
        while way[-1] not in ends:
            onward = [other for other in graph.children[way[-1]] if other in on_the_way]
            way.append(next((other for other in onward if other in ends), onward[0]))
        return way, len(above) - 1

    def _up(self, node: int) -> list[int]:
        """From a root to the node, by the largest share of the gradient."""
        way, parents = [node], self.graph.parents
        while users := parents[node]:
            child, node, most = node, users[0], 0.0
            if len(users) > 1:
                for user in users:
                    share = self._passed(user, child) or 0.0
                    if not share <= most and most == most:  # NaN outweighs all
                        node, most = user, share
            way.append(node)
        return way[::-1]

    def _steepest(self, way: list[int]) -> int | None:
        entering = [self.flow.entering.get(node) for node in way]
        drops = {index: a / b for index, (a, b) in enumerate(pairwise(entering)) if a and b}
        steepest = sorted(drops, key=drops.__getitem__, reverse=True)[:200]
        return next((index for index in steepest if self._is_blamed(way[index])), None)

    def _step(self, way: list[int], index: int) -> dict[str, Any]:
        view, graph, node = self.view, self.graph, way[index]
        size = self.flow.entering.get(node, view.gradient_sizes.get(node))
        origin = None if node in graph.leaves else view.origin(node)
        if node in graph.leaves:
            name = self.names.leaf(view.leaves[node])
        else:
            named = self.names.assigned(origin.site, exact=True) if origin else None
            following = view.recorder.tape.origins.find(graph.seq[node] + 1)  # a module's layers share one site
            last = origin is view.seen_origin(node) and (following and following.site) is not (origin and origin.site)
            name = named.name if named and named.store and last else None
        return {
            "place": _place_data(self.names.place(origin.site) if origin else None),
            "operation": "leaf" if node in graph.leaves else _cut(graph.operation(node)),
            "name": _cut(name),
            "shape": " ".join(str(list(shape)) for shape in graph.shapes(node)[:2]),
            "size": _number(size),
            "passed": _number(self._passed(node, way[index + 1])) if index + 1 < len(way) else None,
        }


def _weight(size: float) -> tuple[bool, float]:
    return math.isnan(size), 0.0 if math.isnan(size) else size


def _number(size: float | None) -> float | str | None:
    """JSON has no NaN and no infinity."""
    return size if size is None or math.isfinite(size) else str(size)
