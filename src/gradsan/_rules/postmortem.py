"""Explain an error that was not watched, from the live tensors and the cells' source."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from gradsan._engine.diagnosis import Diagnosis, Facts
from gradsan._engine.engine import Evidence
from gradsan._kinds import inferences
from gradsan._kinds.carried_state import CarriedState
from gradsan._kinds.inplace_overwrite import Overwrite
from gradsan._kinds.old_graph import Rerun, Symptom
from gradsan._kinds.stale_graph import StaleGraph
from gradsan._kinds.stepped_weights import ProbablyStepped
from gradsan._kinds.unexplained_error import FreedUnseen, UnexplainedRemains
from gradsan._model.errors import Complaint, Error, complaint_in, error_in
from gradsan._model.inspector import TensorId
from gradsan._model.paths import Path, Step, ranked
from gradsan._model.sites import Site
from gradsan._rules.overwrites import lookalike
from gradsan._source.history import Assignment, History, reads_before_writing

# Each costs a search of the cells' source.
_MOST_HOLDERS = 200


@dataclass(frozen=True)
class _Holder:
    """A live tensor whose graph has the node at fault."""

    node: int
    path: Path
    step: Step
    assignments: list[Assignment]


class Postmortem:
    def __init__(self, evidence: Evidence, site: Site, outputs: list[TensorId], rerun: bool) -> None:
        """The pass at `site` started from `outputs`. `rerun` says that its cell had been run before."""
        self.names = evidence.names
        self.inspector = inspector = evidence.inspector
        self.history = History(evidence.source)
        self.site = site
        self.needed = evidence.names.place(site)
        self.outputs = outputs
        self.rerun = rerun
        self.heap = inspector.search()
        self.graph = graph = inspector.graph_of([*outputs, *self.heap.tensors])
        self.losses = [node for output in outputs if (node := inspector.node_of(graph, output)) is not None]
        self.walked = graph.below(self.losses)
        outermost = site.spots[-1] if site.spots else None
        self.cell = evidence.source.place(outermost).cell if outermost else None
        self.loop = next(iter(evidence.source.loops(site)), None)
        # What repeats: the loop, or else the whole cell.
        self.region = self.loop or (evidence.source.tree(outermost.code.co_filename) if outermost else None)

    def diagnosis(self, text: str) -> Diagnosis:
        facts = self._cause(text) or self._unexplained(text)
        return Diagnosis(facts, severity="error", inference=inferences.Postmortem())

    def _cause(self, text: str) -> Facts | None:
        graph = self.graph
        oldest_first = graph.by_age(graph.without_leaves(self.walked))
        if error_in(text) is Error.FREED:
            # The failing pass has freed nodes too, but it runs the newest first, and stopped before the oldest.
            for node in filter(graph.is_freed, oldest_first):
                holders = self._holders(node)
                return self._lifetime(holders, "freed") or self._freed_unseen(holders)
        if (complaint := complaint_in(text)) is not None:
            for node in oldest_first:
                for tensor, other in self.inspector.overwritten(graph, node):
                    if other == complaint:
                        return self._lifetime(self._holders(node), "overwritten") or self._overwritten(
                            tensor, complaint
                        )
        return None

    def _paths(self, tensor: TensorId | None) -> list[Path]:
        return ranked(path.container() for path in self.heap.paths(tensor) if not path.is_prompt_result)

    def _holders(self, culprit: int) -> list[_Holder]:
        """The newest first."""
        graph, found = self.graph, dict[Path, _Holder]()
        above = graph.above([culprit])
        for tensor in self.heap.tensors:
            node = self.inspector.node_of(graph, tensor)
            if node is None or node not in above:
                continue
            for path in self._paths(tensor):
                if path not in found and len(found) < _MOST_HOLDERS:
                    step = next(step for step in reversed(path.steps) if step.kind in ("root", "attribute", "member"))
                    step = step._replace(kind="attribute") if step.kind == "member" else step
                    found[path] = _Holder(node, path, step, list(self.history.assignments(step)))
        return sorted(found.values(), key=lambda holder: graph.seq[holder.node], reverse=True)

    def _lifetime(self, holders: list[_Holder], symptom: Symptom) -> Facts | None:
        if self.loop is None and not self.rerun:
            return None
        if once := next(filter(self._is_built_once, holders), None):
            return self._stale(once, symptom)
        carriers = [(holder, found) for holder in holders if (found := self._carrying(holder))]
        return self._carried(carriers, symptom) if carriers else None

    def _repeats(self, assignment: Assignment) -> bool:
        if self.region is not None and any(node is assignment.store.node for node in ast.walk(self.region)):
            return True
        return assignment.function not in (None, "__init__") and not any(
            spot.code.co_name == assignment.function and self.names.source.loops(self.site) for spot in self.site.spots
        )

    def _is_built_once(self, holder: _Holder) -> bool:
        return (
            holder.node in self.walked and bool(holder.assignments) and not any(map(self._repeats, holder.assignments))
        )

    def _carrying(self, holder: _Holder) -> Assignment | None:
        """The statement that renews it, if each round reads it first, and for more than a running total."""
        for assignment in filter(self._repeats, holder.assignments):
            called = holder.step.kind != "root" and assignment.function is not None
            region = assignment.scope if called else self.region
            if region is None or not (reads := reads_before_writing(region, holder.step)):
                continue
            calls = [node for node in ast.walk(region) if isinstance(node, ast.Call)]
            passed = {part for call in calls for given in (*call.args, *call.keywords) for part in ast.walk(given)}
            if holder.node in self.walked or not passed.isdisjoint(reads):
                return assignment
        return None

    def _cell_rerun(self, builders: list[int]) -> Rerun | None:
        return Rerun(self.cell, has_loop=False, builders=builders) if self.loop is None else None

    def _stale(self, holder: _Holder, symptom: Symptom) -> StaleGraph:
        graph, assignment = self.graph, holder.assignments[0]
        leaves = self.inspector.leaves_of(graph)
        lost = graph.below([holder.node]).intersection(leaves) - graph.below(self.losses, stop={holder.node})
        paths = [self._paths(self.inspector.tensor_of(leaves[node])) for node in lost]
        cell = assignment.place.cell
        return StaleGraph(
            symptom=symptom,
            names=[str(holder.path)],
            location=assignment.place,
            built=assignment.place,
            needed=self.needed,
            starved=sorted(str(known[0]) for known in paths if known),
            starves=bool(lost),
            in_constructor=assignment.function is not None,
            rerun=self._cell_rerun([] if cell is None else [cell]),
        )

    def _carried(self, carriers: list[tuple[_Holder, Assignment]], symptom: Symptom) -> CarriedState:
        _, first = carriers[0]
        names = [str(holder.path) for holder, assignment in carriers if assignment.place == first.place]
        return CarriedState(
            symptom=symptom,
            names=list(dict.fromkeys(names)),
            location=first.place,
            needed=self.needed,
            rerun=self._cell_rerun([]),
            is_guess=True,
        )

    def _freed_unseen(self, holders: list[_Holder]) -> FreedUnseen:
        oldest_first = [holder for holder in reversed(holders) if holder.node in self.walked]
        return FreedUnseen(
            names=list(dict.fromkeys(str(holder.path) for holder in oldest_first)),
            built=next((holder.assignments[0].place for holder in oldest_first if holder.assignments), None),
            needed=self.needed,
        )

    def _overwritten(self, saved: TensorId | None, complaint: Complaint) -> Facts | None:
        inspector, live = self.inspector, self.heap.tensors
        address = lookalike(inspector, live, complaint) if saved is None else inspector.address(saved)
        sharing = [tensor for tensor in live if address and inspector.address(tensor) == address]
        name = next((str(path) for tensor in sharing for path in self._paths(tensor)), None)
        if name is None:
            return None
        writes = self.names.in_place_writes(name.rpartition(".")[2], None)
        if not writes and any(leaf and leaf.optimizers for leaf in map(inspector.known_leaf, sharing)):
            return ProbablyStepped(name=name, needed=self.needed)
        store, place = max(writes, key=lambda write: (write[1].cell or 0, write[1].line), default=(None, None))
        return Overwrite(name=name, written=place, store=store, needed=self.needed)

    def _unexplained(self, text: str) -> UnexplainedRemains:
        return UnexplainedRemains(
            text=text,
            needed=self.needed,
            loss=next((str(path) for tensor in self.outputs for path in self._paths(tensor)), None),
            operations=len(self.graph.without_leaves(self.walked)) if self.losses else None,
            recording_is_off=not self.inspector.is_grad_enabled(),
        )
