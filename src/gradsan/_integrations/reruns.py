"""A notebook's own form of the error: running a cell again, whose graph an earlier run or cell built."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace

from gradsan._adapters.adapter import Adapter
from gradsan._findings import Event, Finding, Fix
from gradsan._integrations.cells import CellCompiler, CellRun
from gradsan._integrations.history import History
from gradsan._model.events import BackwardPass
from gradsan._rules import pictures
from gradsan._rules.dating import Dating
from gradsan._rules.finding_store import FindingStore
from gradsan._rules.lifetimes import Lifetimes
from gradsan._rules.reuse import Symptom
from gradsan._torch import private
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.recorder import Recorder
from gradsan._words import listed, quoted

SERVES_ONCE = "backward releases the values that a graph saved, so the graph serves once"
NOT_RETAIN = (
    "retain_graph=True lets the cell run again only until a weight is updated, and each run adds to `.grad` once more"
)


def stale_message(names: Sequence[str], built: str, walker: int | None) -> str:
    verb, its = ("are", "their") if len(names) > 1 else ("is", "its")
    return (
        f"{quoted(names) or 'a tensor'} {verb} built in {built}, but {its} graph is walked each time cell {walker} runs"
    )


def rebuild_action(names: Sequence[str], built: str | None, walker: int | None) -> str:
    """`built` are the cells that may be run again for it."""
    action = f"to build a new graph for each run, compute {quoted(names) or 'it'} inside cell {walker}"
    return f"{action}, or run {built} again first" if built else action


class Reruns(Adapter):
    def __init__(
        self, recorder: Recorder, finding_store: FindingStore, runs: Sequence[CellRun], compiler: CellCompiler
    ) -> None:
        super().__init__(recorder, finding_store)
        self._runs = runs if threading.current_thread() is threading.main_thread() else ()
        self._compiler = compiler
        self._freed: set[int] = set()
        self._found: list[Finding] = []

    def pass_starts(self, view: BackwardView) -> None:
        """Afterwards, what this pass has freed could not be told from what was freed before."""
        self._freed = set(filter(view.graph.is_freed, self._older(view)))

    def pass_failed(self, view: BackwardView, error: RuntimeError) -> None:
        graph, self._found = view.graph, []
        if "a second time" in str(error) and view.freed_before is not None:
            self._explain(view, self._freed, "freed")
        elif "modified by an inplace operation" in str(error):
            changed = {node for node in self._older(view) if any(private.overwritten(graph.raw[node]))}
            self._explain(view, changed & graph.stamps.keys(), "overwritten")

    def reword(self, findings: list[Finding], raised: bool) -> list[Finding]:
        found, self._found = self._found, []
        return found if raised and found else findings

    def _older(self, view: BackwardView) -> list[int]:
        """The nodes from before this run of the cell. From a loop's second iteration on, the rules know better."""
        if not self._runs or view.previous is not None or view.run.nested:
            return []
        return [node for node in view.graph.inner if view.graph.seq[node] < self._runs[-1].seq and node in view.ran]

    def _explain(self, view: BackwardView, faulty: set[int], symptom: Symptom) -> None:
        if not faulty:
            return
        earlier = Dating(view).earlier_pass(faulty)
        if earlier is not None and not self._is_rerun(earlier, view):
            return
        now, graph = self._runs[-1], view.graph
        now.file = self._compiler.file
        lifetimes = Lifetimes(view, faulty, symptom)
        lifetimes.start, lifetimes.old = now.seq, faulty
        for entry in lifetimes.entries:
            builder = self._builder(graph.seq[entry.node])
            entry.kind = "carried-state" if builder is not None and builder.key == now.key else "stale-graph"
        builders = {
            self._number(self._builder(graph.seq[node]))
            for node in graph.below(lifetimes.boundary) - graph.leaves.keys()
        }
        looped = bool(self.recorder.source.loops(view.run.call.site))
        made = (
            self.names.source.place(leaf.made.site.spots[-1])
            for leaf in view.leaves.values()
            if leaf.made and leaf.made.site.spots
        )
        makers = {place.cell for place in made} - {None}
        idle = graph.leaves.keys().isdisjoint(graph.below(graph.roots, stop=set(lifetimes.boundary)))
        for finding in lifetimes.findings():
            finding = self._dated(finding, earlier, looped)
            if not looped and finding.kind == "stale-graph":
                finding = self._stale(finding, builders, idle, restarts=not makers.isdisjoint(builders))
            elif not looped:
                finding = self._carried(finding)
            self._found.append(pictures.with_graph(finding, view))

    def _is_rerun(self, earlier: BackwardPass, view: BackwardView) -> bool:
        """An edited cell is known by its id, or where the front end sends none, by its call of backward."""
        run = next((run for run in reversed(self._runs) if run.moment < earlier.moment), None)
        if run is None or run is self._runs[-1]:
            return False
        if run.key.startswith("id ") or run.key == self._runs[-1].key:
            return run.key == self._runs[-1].key
        before, now = (self.names.place(one.call.site) for one in (earlier, view.run))
        return before is not None and now is not None and before.source == now.source

    def _builder(self, seq: int) -> CellRun | None:
        return next((run for run in reversed(self._runs) if run.seq <= seq), None)

    def _number(self, run: CellRun | None) -> int | None:
        cell = self.recorder.source.cells.get(run.file) if run else None
        return cell[1] if cell else None

    def _dated(self, finding: Finding, earlier: BackwardPass | None, looped: bool) -> Finding:
        """Each run of a cell counts its iterations from 1, so say which run is meant."""
        labels = {
            "freed": "freed by an earlier run of this cell",
            "retained": "kept by retain_graph=True in an earlier run of this cell",
            "built": "graph built " + ("once" if finding.kind == "stale-graph" else "by an earlier run of this cell"),
            **({} if looped else {"used": "used by this run", "needed": "needed again by this run"}),
        }
        told = [replace(event, label=labels.get(event.role, event.label)) for event in finding.events]
        if earlier is not None or any(event.role == "built" for event in told):
            return replace(finding, events=tuple(told))
        store = History(self.recorder.source).last_store(finding.name or "")
        built = [Event("built", store, None, labels["built"])] if store else []
        notes = [note for note in finding.notes if "not watched closely" not in note]
        notes.append("this graph was built and freed before the watch began, so its line comes from the source")
        return replace(
            finding, location=store or finding.location, label="", events=(*built, *told), notes=tuple(notes)
        )

    def _stale(self, finding: Finding, builders: set[int | None], idle: bool, restarts: bool) -> Finding:
        """Word a stale graph in terms of cells. `builders` are the numbers of the cells that built it.

        If `idle`, the pass reaches no leaf but through the old graph, so detaching is not offered. If `restarts`, those
        cells also make the weights, so running them again would lose the training and is not offered either.
        """
        walker = self._number(self._runs[-1])
        numbers = builders - {None} or {finding.location.cell if finding.location else None} - {None, walker}
        built = _cells(sorted(filter(None, numbers)))
        rebuild = rebuild_action(finding.names, None if restarts else built, walker)
        fixes = [
            replace(fix, action=rebuild if fix.kind == "recompute" else _by_runs(fix.action), why=_by_runs(fix.why))
            for fix in (finding.fix, *finding.alternatives)
            if fix is not None and not (idle and fix.kind == "detach")
        ]
        if not any(fix.kind == "recompute" for fix in fixes):
            why = "detached, it would leave backward nothing to reach" if idle else ""
            fixes.append(Fix("recompute", why, rebuild))
        notes = [note for note in finding.notes if not note.startswith("retain_graph=True is no repair")]
        if SERVES_ONCE in notes:
            notes.append(NOT_RETAIN)
        return replace(
            finding,
            message=stale_message(finding.names, built, walker),
            notes=tuple(map(_by_runs, notes)),
            fix=fixes[0],
            alternatives=tuple(fixes[1:]),
        )

    def _carried(self, finding: Finding) -> Finding:
        verb, cell = "carry" if len(finding.names) > 1 else "carries", self._number(self._runs[-1])
        fixes = [
            Fix(fix.kind, _by_runs(fix.why), _by_runs(fix.action))
            for fix in (finding.fix, *finding.alternatives)
            if fix is not None
        ]
        return replace(
            finding,
            message=f"{quoted(finding.names) or 'a tensor'} {verb} the graph of one run of cell {cell} into the next",
            notes=tuple(map(_by_runs, finding.notes)),
            fix=fixes[0],
            alternatives=tuple(fixes[1:]),
        )


def _cells(numbers: list[int]) -> str:
    if not numbers:
        return "an earlier cell"
    noun = "cells" if len(numbers) > 1 else "cell"
    return f"{noun} {listed([str(number) for number in numbers])}"


def _by_runs(text: str) -> str:
    """Where the cell has no loop, what repeats is its run. Names, in backticks, stay as they are."""
    parts = text.split("`")
    parts[::2] = [
        part.replace("iteration", "run")
        .replace("this loop", "this cell")
        .replace("before the loop", "where it is built")
        for part in parts[::2]
    ]
    return "`".join(parts)
