"""Explain an error that was not watched, from its traceback, the live tensors and the cells' source."""

from __future__ import annotations

import ast
import re
import traceback
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any

import torch

from gradsan._adapters import private
from gradsan._findings import Finding, Fix
from gradsan._integrations import reruns
from gradsan._integrations.history import Assignment, History, reads_before_writing
from gradsan._model.paths import Path, Step
from gradsan._ownership.code import is_hidden, is_library
from gradsan._rules.overwrites import lookalike, parse_complaint
from gradsan._source.naming import Naming, events
from gradsan._torch.private import overwritten
from gradsan._watch import tensors
from gradsan._watch.heap_search import HeapSearch
from gradsan._watch.record import FULL_SEARCH
from gradsan._watch.recorder import Recorder
from gradsan._words import counted, quoted

_SHELL_NAMES = re.compile(r"_+\d*|Out|_oh")  # where IPython keeps the cells' results
_MOST_HOLDERS = 200  # each costs a search of the cells' source
_UNWATCHED = (
    "this error was not watched, so the report rests on the live tensors and the source; "
    "the cells are watched from now on, and running them again from the top tells more"
)


@dataclass(frozen=True)
class _Holder:
    """A live tensor whose graph has the node at fault."""

    node: int
    path: Path
    step: Step
    assignments: list[Assignment]


def explain(
    recorder: Recorder, text: str, trace: TracebackType, namespace: dict[str, Any], rerun: bool
) -> Finding | None:
    """None if the error is not of a backward pass. `rerun` says that its cell had been run before."""
    frames = [frame for frame, _ in traceback.walk_tb(trace)]
    outputs = private.backward_outputs(frames)
    if outputs is None:
        return None
    own = [frame for frame in frames if not is_hidden(frame.f_code) and not is_library(frame.f_code.co_filename)]
    finding = _Postmortem(recorder, trace, outputs, HeapSearch(own[::-1], FULL_SEARCH, [namespace]), rerun).finding(
        text
    )
    return replace(finding, notes=(*finding.notes, _UNWATCHED))


class _Postmortem:
    def __init__(
        self, recorder: Recorder, trace: TracebackType, outputs: list[torch.Tensor], heap: HeapSearch, rerun: bool
    ) -> None:
        self.names, self.history, self.heap, self.rerun = Naming(recorder), History(recorder.source), heap, rerun
        self.site = recorder.sites.raised_at(trace)
        self.needed = self.names.place(self.site)
        self.outputs = outputs
        self.graph = graph = recorder.tape.dates.graph(map(tensors.node_of, [*outputs, *heap.tensors]))
        self.losses = [graph.index[raw] for raw in map(tensors.node_of, outputs) if raw is not None]
        self.walked = graph.below(self.losses)
        outermost = self.site.spots[-1] if self.site.spots else None
        self.cell = self.names.source.place(outermost).cell if outermost else None
        self.loop = next(iter(recorder.source.loops(self.site)), None)
        self.region = self.loop or (recorder.source.tree(outermost.code.co_filename) if outermost else None)

    def finding(self, text: str) -> Finding:
        graph = self.graph
        inner = sorted(self.walked - graph.leaves.keys(), key=graph.seq.__getitem__)
        if "a second time" in text:
            # The failing pass has freed nodes too, but it runs the newest first, and stopped before the oldest.
            for node in filter(graph.is_freed, inner):
                holders = self._holders(node)
                return self._lifetime(holders, reruns.SERVES_ONCE) or self._shared(holders)
        if "modified by an inplace operation" in text:
            for node in inner:
                for tensor, complaint in overwritten(graph.raw[node]):
                    if complaint.partition("Hint")[0] == text.partition("Hint")[0]:
                        note = "the old graph needs values that have been changed since it was built"
                        return self._lifetime(self._holders(node), note) or self._overwritten(tensor, text)
        return self._unexplained(text)

    def _paths(self, tensor: torch.Tensor) -> list[Path]:
        paths = [path.container() for path in self.heap.holders.paths(id(tensor))]
        paths = [path for path in paths if not _SHELL_NAMES.fullmatch(path.steps[0].text)]
        return sorted(paths, key=lambda path: (not path.has("member"), len(path.steps)))

    def _holders(self, culprit: int) -> list[_Holder]:
        """The newest first."""
        graph, found = self.graph, dict[Path, _Holder]()
        above = graph.above([culprit])
        for tensor in self.heap.tensors:
            node = graph.index.get(tensors.node_of(tensor))
            if node is None or node not in above:
                continue
            for path in self._paths(tensor):
                if path not in found and len(found) < _MOST_HOLDERS:
                    step = next(step for step in reversed(path.steps) if step.kind in ("root", "attribute", "member"))
                    step = step._replace(kind="attribute") if step.kind == "member" else step
                    found[path] = _Holder(node, path, step, list(self.history.assignments(step)))
        return sorted(found.values(), key=lambda holder: graph.seq[holder.node], reverse=True)

    def _lifetime(self, holders: list[_Holder], note: str) -> Finding | None:
        if self.loop is None and not self.rerun:
            return None
        if once := next(filter(self._is_built_once, holders), None):
            return self._stale(once, note)
        carriers = [(holder, found) for holder in holders if (found := self._carrying(holder))]
        return self._carried(carriers, note) if carriers else None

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
        """The statement that renews it, if each turn reads it first, and for more than a running total."""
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

    def _stale(self, holder: _Holder, note: str) -> Finding:
        name, place, graph = str(holder.path), holder.assignments[0].place, self.graph
        lost = (graph.below([holder.node]) & graph.leaves.keys()) - graph.below(self.losses, stop={holder.node})
        starved = sorted(str(path) for node in lost for path in self._paths(graph.leaves[node])[:1])
        if self.loop is None:
            message = reruns.stale_message([name], f"cell {place.cell}", self.cell)
            action = reruns.rebuild_action([name], f"cell {place.cell}", self.cell)
        else:
            message = f"`{name}` is computed once, but later iterations backpropagate through it"
            action = f"to build a new graph in each iteration, compute `{name}` in the loop"
        if holder.assignments[0].function == "__init__":
            action = f"to build a new graph each time, compute `{name}` where it is used"
        why = f"backward reaches {quoted(starved) or 'some tensors'} only through `{name}`" if lost else ""
        alternatives = []
        if holder.node not in self.losses:
            alternatives.append(Fix("detach", "", f"if nothing behind `{name}` is meant to train, detach it"))
        notes = [note]
        if self.loop is None and note == reruns.SERVES_ONCE:
            notes.append(reruns.NOT_RETAIN)
        return Finding(
            kind="stale-graph",
            severity="error",
            message=message,
            name=name,
            location=place,
            names=(name,),
            events=events(("built", place, None, "graph built once"), ("needed", self.needed, None, "needed again")),
            notes=tuple(notes),
            fix=Fix("recompute", why, action),
            alternatives=tuple(alternatives),
        )

    def _carried(self, carriers: list[tuple[_Holder, Assignment]], note: str) -> Finding:
        place = carriers[0][1].place
        names = list(dict.fromkeys(str(holder.path) for holder, found in carriers if found.place == place))
        turn = "iteration" if self.loop is not None else "run"
        seems = "seems" if len(names) == 1 else "seem"
        why = f"it holds the old graph, and each {turn} reads it before renewing it"
        return Finding(
            kind="carried-state",
            severity="error",
            message=f"{quoted(names)} {seems} to carry one {turn}'s graph into the next",
            name=names[0],
            location=place,
            label="stored here with its graph",
            names=tuple(names),
            events=events(("needed", self.needed, None, "needed again")),
            notes=(note, f"retain_graph=True is no repair: each backward would then walk all earlier {turn}s too"),
            fix=Fix("detach", why, f"to carry the values without their graph, detach {quoted(names)} between {turn}s"),
            alternatives=(Fix("reset", "", f"if {turn}s are meant to be independent, start afresh in each"),),
        )

    def _shared(self, holders: list[_Holder]) -> Finding:
        """Who freed the graph is not known, so only the facts are given."""
        walked = [holder for holder in holders if holder.node in self.walked]
        oldest = walked[::-1]
        names = list(dict.fromkeys(str(holder.path) for holder in oldest))
        place = next((holder.assignments[0].place for holder in oldest if holder.assignments), None)
        graph = f"the graph of {quoted(names)}" if names else "the graph"
        action = "to walk a graph twice, pass `retain_graph=True` to the first backward; else compute it anew"
        return Finding(
            kind="unexplained-error",
            severity="error",
            message=f"an earlier backward pass has freed part of {graph}",
            name=names[0] if names else None,
            location=place or self.needed,
            names=tuple(names),
            events=events(("built", place, None, "graph built"), ("needed", self.needed, None, "needed again")),
            notes=(reruns.SERVES_ONCE,),
            fix=Fix("manual", "", action),
        )

    def _overwritten(self, saved: torch.Tensor | None, text: str) -> Finding:
        address = None if saved is None else tensors.address(saved)
        if saved is None and (complaint := parse_complaint(text)):  # an older torch does not hand the tensor out
            address = lookalike(self.heap.tensors, complaint)
        sharing = [tensor for tensor in self.heap.tensors if address and tensors.address(tensor) == address]
        names = [str(path) for tensor in sharing for path in self._paths(tensor)[:1]]
        if not names:
            return self._unexplained(text)
        groups = [group for optimizer in self.heap.optimizers for group in vars(optimizer).get("param_groups", ())]
        trained = {id(tensor) for tensor in tensors.tensors_in(group.get("params") for group in groups)}
        stepped = any(id(tensor) in trained for tensor in sharing)
        writes = [place for _, place in self.names.in_place_writes(names[0].rpartition(".")[2], None)]
        place = max(writes, key=lambda place: (place.cell or 0, place.line), default=None)
        fix = Fix(
            "out-of-place", "", f"to leave the saved value alone, make a new tensor instead of changing `{names[0]}`"
        )
        if stepped and place is None:
            action = "to use the weights that the graph saved, call backward before `step()`, or compute the loss anew"
            fix = Fix("reorder", "an optimizer holds it, and `step()` changes it in place", action)
        return Finding(
            kind="stepped-weights" if stepped and place is None else "inplace-overwrite",
            severity="error",
            message=f"`{names[0]}` has been changed in place, but backward needs its earlier value",
            name=names[0],
            location=place or self.needed,
            names=(names[0],),
            events=events(("overwritten", place, None, "may have changed it"), ("needed", self.needed, None, "needed")),
            fix=fix,
        )

    def _unexplained(self, text: str) -> Finding:
        notes = [f"PyTorch said: {text.splitlines()[0][:300] if text else 'nothing'}"]
        if self.losses:
            notes.append(f"its graph has {counted(len(self.walked - self.graph.leaves.keys()), 'operation')}")
        else:
            names = [str(path) for tensor in self.outputs for path in self._paths(tensor)[:1]]
            notes.append(f"{quoted(names) or 'the loss'} has no graph")
        if not torch.is_grad_enabled():
            notes.append("gradients are turned off; `torch.set_grad_enabled(True)` turns them back on")
        message = "backward failed, and what is left does not tell the cause"
        return Finding("unexplained-error", "error", message, None, self.needed, "raised here", notes=tuple(notes))
