"""A log, list or average keeps each iteration's graph alive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from gradsan._findings import Finding, Fix
from gradsan._kinds import SPENT_GRAPH
from gradsan._model.events import Leaf, Op
from gradsan._model.paths import Path
from gradsan._model.sites import Site
from gradsan._rules import pictures, rebound_leaf, subjects
from gradsan._rules.finding_store import FindingStore
from gradsan._rules.late_leaks import late_leaks, leak_finding
from gradsan._rules.rule import Rule
from gradsan._source.naming import Named
from gradsan._watch.graph import Graph, Tripwire
from gradsan._watch.heap_search import HeapSearch
from gradsan._watch.recorder import Recorder

_SPAN = 3  # ticks that a graph must cover before it is measured
_SAMPLES = 4  # measurements in a row that must each find it larger
_PATIENCE = 40  # turns for which a growing graph may still be waiting for its backward
_URGENT = 1 << 30  # bytes


@dataclass
class _Growth:
    """The live tensors that one site has made, measured from tick to tick."""

    samples: list[tuple[int, int, int]] = field(default_factory=list)  # tick, nodes, bytes
    newest: Op | None = None
    idle: bool = False
    setbacks: int = 0


@dataclass
class _Suspect:
    """A graph that grows, and that a backward may yet be meant for."""

    finding: Finding
    subjects: set[object]
    wire: Tripwire
    turn: int
    leaves: Sequence[Leaf] = ()  # its weights; none where the finding has been reported already
    seq: int = 0  # of its oldest result
    sites: Sequence[Site] = ()  # a backward through any other graph of theirs acquits it
    keyed: bool = False  # held in slots that may be written again, which would end the growth

    def is_overdue(self, turn: int) -> bool:
        """Once its weights have been updated, a backward through it would no longer be right."""
        if not self.wire.alive:
            return turn > self.turn + 2
        outdated = any(update.seq > self.seq for leaf in self.leaves for update in leaf.updates())
        return outdated and turn > self.turn + _PATIENCE


class GraphLeak(Rule):
    needs_whole_iteration = True

    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        super().__init__(recorder, finding_store)
        self._growing: dict[Site, _Growth] = {}
        self._spans: dict[Site, int] = {}  # the most ticks that a site's live tensors have covered in this window
        self._settled: set[Site] = set()
        self._suspects: list[_Suspect] = []

    def ticked(self, idle: bool) -> None:
        if self._suspects:
            self._settle(final=False)
        tick = self.recorder.tick
        if not self.tape.has_graph_from_before(tick):
            return
        groups: dict[Site, list[tuple[Tensor, Op]]] = {}
        for tensor, op in self.recorder.live_results():
            if op.site not in self._settled:
                groups.setdefault(op.site, []).append((tensor, op))
        ripe: dict[Site, list[tuple[Tensor, Op]]] = {}
        for site, group in groups.items():
            newest = max((op for _, op in group), key=lambda op: op.seq)
            span = max(len({op.tick for _, op in group}), newest.tick - newest.since + 1)
            if not idle and newest.tick >= tick - 1 and site not in self._growing and span > self._spans.get(site, 1):
                self._spans[site] = span  # its tensors hold on to what came before, and to more than they did
                self.recorder.watch_on()
            if span >= _SPAN and newest.tick >= tick - 1 and self._grows(site, group, newest, idle):
                ripe[site] = group
        if ripe:
            self._judge(ripe, idle)

    def window_closed(self) -> None:
        self._settle(final=False)
        self._growing.clear()
        self._spans.clear()
        # What is gathered only now and then grows too slowly for one window, and may be gone when the program ends.
        ticks: dict[Site, set[int]] = {}
        for _, op in self.recorder.live_results():
            if op.site not in self._settled and op.tick < self.recorder.tick - _SPAN:
                ticks.setdefault(op.site, set()).add(op.tick)
        if any(len(kept) >= _SPAN for kept in ticks.values()) and self.recorder.schedule.is_rare("late leaks", 4):
            self._report_late_leaks(final=False)

    def window_passed(self) -> None:
        """One watched turn cannot show growth. If its graph is still held, a second can."""
        start = self.tape.seen_from
        if any(op.seq >= start and op.site not in self._settled for _, op in self.recorder.live_results()):
            self.recorder.watch_again("graph held")

    def concluded(self, error: BaseException | None) -> None:
        self._settle(final=True)
        self._report_late_leaks(final=True)

    def _report_late_leaks(self, final: bool) -> None:
        for finding, graph in late_leaks(self.recorder, final):
            about = self._subjects(finding, graph)
            self.finding_store.add(finding, about)
            if not final:  # to be withdrawn if a backward comes after all
                self._suspects.append(_Suspect(finding, about, graph.tripwire(graph.roots), self.recorder.turn))

    def _subjects(self, finding: Finding, graph: Graph) -> set[object]:
        stores = [finding.location, *(event.place for event in finding.events if event.role == "stored")]
        return {*filter(None, stores), *subjects.of_graph(self.tape, graph)}

    def _grows(self, site: Site, group: list[tuple[Tensor, Op]], newest: Op, idle: bool) -> bool:
        growth = self._growing.setdefault(site, _Growth())
        if growth.newest is newest or growth.setbacks > 4 or (idle and site in self.tape.crossed):
            return False
        graph = Graph(self.tape.node_of(tensor) for tensor, _ in group)
        if growth.samples and (growth.idle != idle or min(op.since for _, op in group) > growth.samples[0][0]):
            growth.samples = []  # it has let go of what it held then
        elif growth.samples and len(graph.inner) <= growth.samples[-1][1]:
            growth.samples, growth.setbacks = [], growth.setbacks + 1
        if any(
            stamp.first.iteration < stamp.last.iteration and stamp.last.fills_grad for stamp in graph.stamps.values()
        ):
            growth.samples, growth.setbacks = [], growth.setbacks + 1  # backward keeps using it: that is no mere leak
        nbytes = graph.saved_bytes(graph.inner, also=[tensor for tensor, _ in group])
        growth.samples.append((newest.tick, len(graph.inner), nbytes))
        growth.newest, growth.idle = newest, idle
        if not idle:
            self.recorder.watch_on()
        return len(growth.samples) >= _SAMPLES

    def _judge(self, ripe: dict[Site, list[tuple[Tensor, Op]]], idle: bool) -> None:
        heap = self.recorder.search()
        self._settled.update(ripe)
        held = {site: self._holder(heap, site, group) for site, group in ripe.items()}
        # A tensor that the graph itself has saved has no name; whatever holds that graph is the leak.
        sites = [site for site, (_, paths) in held.items() if paths]
        if not sites:
            reachable = Graph(map(self.tape.node_of, heap.tensors)).index
            sites = [site for site in held if self.tape.node_of(ripe[site][0][0]) not in reachable][-1:]
        sites = [site for site in sites if not (idle and self._is_model_code(site, held[site][1]))]
        graph = Graph(self.tape.node_of(tensor) for site in sites for tensor, _ in ripe[site])
        if not sites:
            return
        # A lone tensor that is merely computed from another holder's graph grows with it, and is no cause.
        tops = {site: [graph.index[self.tape.node_of(tensor)] for tensor, _ in ripe[site]] for site in sites}
        derived = [site for site in sites if len(tops[site]) == 1 and _contains_another(graph, tops, site)]
        sites = [site for site in sites if site not in derived] or sites
        graph = self.tape.dates.graph(graph.raw[node] for site in sites for node in tops[site])
        named = [held[site][0] for site in sites]
        finding = self._finding(sites[0], named, held[sites[0]][1], graph, idle)
        finding = pictures.with_growth(finding, self._growing[sites[0]].samples)
        upstream = [self.tape.leaf(tensor) for tensor in graph.leaves.values()]
        if not idle and (leaf := rebound_leaf.replaced_leaf(held[sites[0]][1], upstream)):
            finding = _as_rebound(finding, leaf)
        oldest = min(graph.roots, key=graph.seq.__getitem__)
        history = graph.below([oldest])
        store = named[0].store
        keyed = not idle and store is not None and store.is_keyed() and not store.feeds_itself()
        freed = any(stamp.freed_by for node, stamp in graph.stamps.items() if node in history and graph.saves(node))
        about = self._subjects(finding, graph)
        if finding.kind == "rebound-leaf":
            if self.finding_store.findings_about(about, SPENT_GRAPH):
                return
            about.update(upstream)
        if freed and not keyed and not idle:
            self.finding_store.add(finding, about)  # no backward can ever use it
            return
        unwalked = [node for node in graph.inner if node not in graph.stamps][:2000] if idle else [oldest]
        suspect = _Suspect(finding, about, graph.tripwire(unwalked), self.recorder.turn, upstream, graph.seq[oldest])
        self._suspects.append(suspect)
        if freed and keyed:
            suspect.keyed = True
        else:
            suspect.sites = sites
            if finding.measures["bytes_per_iteration"] * 8 > _URGENT:
                self.finding_store.add(finding, about)

    def _holder(self, heap: HeapSearch, site: Site, group: list[tuple[Tensor, Op]]) -> tuple[Named, list[Path]]:
        oldest_first = (tensor for tensor, _ in sorted(group, key=lambda pair: pair[1].seq))
        paths = next(filter(None, (heap.holders.paths(id(tensor)) for tensor in oldest_first)), [])
        return (self.names.stored(paths, site) if paths else self.names.assigned(site)), paths

    def _is_model_code(self, site: Site, paths: list[Path]) -> bool:
        """Whether the holder is local to a function that is unrolling one forward pass, as it does in training."""
        scopes = {path.steps[0].scope for path in paths if path.steps[0].text != "self"}
        if len(scopes) < len({path.steps[0].scope for path in paths}) or None in scopes:
            return False
        depth = next((index for index, spot in reversed(list(enumerate(site.spots))) if spot.code in scopes), None)
        if depth is None:
            return not paths
        inside = site.spots[: depth + 1]
        in_forward = any(spot.code.co_name == "forward" for spot in site.spots[depth:])
        return in_forward or any(other.spots[: depth + 1] == inside for other in self.tape.crossed)

    def _settle(self, final: bool) -> None:
        for suspect in list(self._suspects):
            replaced = suspect.keyed and not suspect.wire.alive and not final
            if suspect.wire.tripped or replaced or self.finding_store.findings_about(suspect.subjects, SPENT_GRAPH):
                self._suspects.remove(suspect)
                if suspect.finding.kind == "graph-leak":
                    self.finding_store.withdraw(suspect.finding)
            elif final or suspect.is_overdue(self.recorder.turn):
                if not any(site in self.tape.crossed for site in suspect.sites):
                    self.finding_store.add(suspect.finding, suspect.subjects)
                if not suspect.wire.alive:
                    self._suspects.remove(suspect)

    def _finding(self, site: Site, named: list[Named], paths: list[Path], graph: Graph, idle: bool) -> Finding:
        (first_tick, first_nodes, first_bytes), *_, (tick, nodes, nbytes) = self._growing[site].samples
        turns = max(1, tick - first_tick)
        gain = (nodes - first_nodes) / turns, max(0, nbytes - first_bytes) / turns
        finding = leak_finding(named, gain, walked=bool(graph.stamps), idle=idle)
        if not paths:
            note = (
                "no variable leads to these tensors: they are held by a hook, "
                "a custom Function or another cycle through their own graph"
            )
            action = (
                "to let the graph go, keep only `.detach()` of the tensor in hooks and on `ctx`, "
                "or use `ctx.save_for_backward`"
            )
            return replace(
                finding,
                notes=(*finding.notes, note),
                fix=Fix("detach", "Python cannot collect a cycle that runs through a graph", action),
            )
        if all(path.has("ring") for path in paths):
            return replace(finding, severity="advice", notes=(*finding.notes, "the growth ends when the deque is full"))
        return finding


def _contains_another(graph: Graph, tops: dict[Site, list[int]], site: Site) -> bool:
    history = graph.below(tops[site])
    return any(other is not site and not history.isdisjoint(nodes) for other, nodes in tops.items())


def _as_rebound(leak: Finding, leaf: Leaf) -> Finding:
    """The holder is the trained tensor's own name, so the leak is only the symptom."""
    fixes = rebound_leaf.fixes(leak.name or "tensor", leaf)
    return replace(
        leak,
        kind="rebound-leaf",
        message=rebound_leaf.message(list(leak.names)),
        label="rebound to a tensor with a graph",
        notes=(rebound_leaf.NO_LEAF, *leak.notes),
        fix=fixes[0],
        alternatives=tuple(fixes[1:]),
    )
