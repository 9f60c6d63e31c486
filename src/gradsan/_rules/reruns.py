"""A notebook's own form of the error: running a cell again, whose graph an earlier run or cell built."""

from __future__ import annotations

from dataclasses import replace

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Evidence
from gradsan._kinds.inferences import BeforeTheWatch
from gradsan._kinds.old_graph import OldGraph, Rerun, Symptom
from gradsan._model.backward_view import BackwardView
from gradsan._model.errors import Error
from gradsan._model.events import BackwardPass, CellRun
from gradsan._model.lifetimes import Lifetime
from gradsan._rules import freed
from gradsan._rules.dating import Dating
from gradsan._rules.lifetimes import Lifetimes
from gradsan._source.history import History


class Reruns:
    def __init__(self, evidence: Evidence, view: BackwardView) -> None:
        self._evidence = evidence
        self._runs = evidence.timeline.cell_runs
        self._view = view

    def explain(self, error: Error | None) -> list[Diagnosis]:
        """From a loop's second iteration on, the rules for loops know better."""
        view, graph = self._view, self._view.graph
        if not self._runs or view.previous is not None or view.run.nested:
            return []
        older = view.ran.intersection(graph.older_than(self._runs[-1].seq))
        if error is Error.FREED and view.is_watched:
            return self._diagnoses(older & freed.known_freed(view), "freed")
        if error is Error.OVERWRITTEN:
            walked = older.intersection(graph.stamps)
            changed = {node for node in walked if self._evidence.inspector.overwritten(graph, node)}
            return self._diagnoses(changed, "overwritten")
        return []

    def _diagnoses(self, faulty: set[int], symptom: Symptom) -> list[Diagnosis]:
        view, now = self._view, self._runs[-1]
        if not faulty:
            return []
        earlier = Dating(self._evidence, view).earlier_pass(faulty)
        if earlier is not None and not self._is_rerun(earlier):
            return []
        lifetimes = Lifetimes(self._evidence, view, faulty, symptom, start=now.seq)
        for entry in lifetimes.entries:
            builder = self._builder(entry.node)
            by_this_cell = builder is not None and builder.key == now.key
            entry.lifetime = Lifetime.RENEWED if by_this_cell else Lifetime.BUILT_ONCE
        rerun = self._rerun(lifetimes.boundary)
        diagnoses = lifetimes.diagnoses()
        for diagnosis in diagnoses:
            facts = diagnosis.facts
            assert isinstance(facts, OldGraph)
            if earlier is None and facts.built is None:
                store = History(self._evidence.source).last_store(facts.names[0]) if facts.names else None
                facts = replace(facts, location=store or facts.location, built=store)
                diagnosis.inference = BeforeTheWatch()
            stored_in = facts.location.cell if facts.location else None
            if not rerun.builders and stored_in is not None and stored_in != now.number:
                diagnosis.facts = replace(facts, rerun=replace(rerun, builders=[stored_in]))
            else:
                diagnosis.facts = replace(facts, rerun=rerun)
        return diagnoses

    def _is_rerun(self, earlier: BackwardPass) -> bool:
        """An edited cell is known by its id, or where the front end sends none, by its call of backward."""
        now = self._runs[-1]
        run = next((run for run in reversed(self._runs) if run.moment < earlier.moment), None)
        if run is None or run is now:
            return False
        if run.has_id or run.key == now.key:
            return run.key == now.key
        names = self._evidence.names
        before, current = names.place(earlier.call.site), names.place(self._view.site)
        return before is not None and current is not None and before.source == current.source

    def _builder(self, node: int) -> CellRun | None:
        date = self._view.graph.seq[node]
        return next((run for run in reversed(self._runs) if run.seq <= date), None)

    def _rerun(self, boundary: list[int]) -> Rerun:
        view, source = self._view, self._evidence.source
        runs = map(self._builder, view.graph.without_leaves(view.graph.below(boundary)))
        builders = {run.number for run in runs if run is not None and run.number is not None}
        made_at = [leaf.made.site for leaf in view.leaves.values() if leaf.made and leaf.made.site.spots]
        makers = {source.place(site.spots[-1]).cell for site in made_at}
        return Rerun(
            cell=self._runs[-1].number,
            has_loop=bool(source.loops(view.site)),
            builders=sorted(builders),
            builders_make_weights=not builders.isdisjoint(makers),
        )
