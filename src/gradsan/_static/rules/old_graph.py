"""Where a failing backward pass enters an older graph, and the names under which that graph was kept."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gradsan._engine.diagnosis import Diagnosis, Facts
from gradsan._engine.vocabulary import line_of
from gradsan._findings import Place
from gradsan._kinds.inferences import Premise
from gradsan._kinds.old_graph import Symptom
from gradsan._static.flow.frames import Frame
from gradsan._static.graph import OPAQUE, VIEW, Binding, GraphWalk, Node, Weight, reachable, reachable_weights
from gradsan._static.moments import LoopExecution, Moment
from gradsan._static.record import ExecutionRecord, Fault
from gradsan._static.rules import assumptions, naming, places, resets, subjects

_SYMPTOMS: dict[str, Symptom] = {"freed": "freed", "changed": "overwritten", "outdated": "outdated"}
# A report should fit one screen, so it marks no more than this many of the places that keep the graph.
_MOST_PLACES = 4


class OldGraph:
    """The older graph that a failing pass runs into.

    `is_old` tells which nodes belong to it, and `pick` chooses the binding by which a node is to be named.
    """

    def __init__(
        self,
        record: ExecutionRecord,
        fault: Fault,
        is_old: Callable[[Node], bool],
        pick: Callable[[Node], Binding | None],
    ) -> None:
        self._record = record
        self._fault = fault
        self.nodes = _faulty_entries(fault, is_old) or [fault.node]  # The pass enters the graph at these.
        named = []
        for node in self.nodes:
            binding = _named(node, pick)
            if binding:
                named.append((binding, node))
        named.sort(key=lambda pair: pair[0].time)
        self.bindings = [binding for binding, _ in named]
        self.node = named[0][1] if named else self.nodes[0]
        self.names = naming.distinct(map(naming.binding_name, self.bindings))
        self.places = list(dict.fromkeys(map(places.place, self.bindings))) or [places.place(self.node)]
        self.location = self.places[0]
        self.weights = reachable_weights(self.nodes)
        # The pass reaches these weights without going through the old graph.
        self.elsewhere = set(reachable_weights(fault.walk.roots, seen=set(self.nodes)))

    def updated_in(self, loop: LoopExecution) -> list[Weight]:
        return [weight for weight in self.weights if any(write.iteration_of(loop) for write in weight.storage.writes)]

    def trained_only_through_it(self, loop: LoopExecution) -> list[Weight]:
        """The weights that the loop updates, and that would get no gradient if the old graph were detached."""
        return [weight for weight in self.updated_in(loop) if weight not in self.elsewhere]

    def built(self, location: Place) -> Place:
        """If the graph is built on the line of the finding's location, one mark serves for both."""
        built = places.place(self.node)
        if self.bindings and self.bindings[0].frame is not self.node.frame:
            built = places.seen_from(self.node, self.bindings[0])
        return location if places.on_same_line(built, location) else built

    def life(self) -> dict[str, Any]:
        """The facts that say where and when it was built, stored, freed, changed and needed."""
        fault = self._fault
        needed, earlier, write = fault.needed, fault.earlier, fault.write
        cause = write or earlier
        assert cause
        # The pass or update may have a known number where the node, in an inner loop or under a condition, has none.
        in_same_iteration = bool(cause.iterations) and set(cause.iterations) <= set(self.node.iterations)
        retained = earlier is not None and earlier.retain is not None and earlier.frees is False
        outdated = [weight for weight in self.weights if _is_written_between(weight, self.node, needed)]
        life: dict[str, Any] = {
            "symptom": _SYMPTOMS[fault.symptom],
            "names": self.names,
            "location": self.location,
            "others": self.places[1:_MOST_PLACES],
            "built": self.built(self.location),
            "built_in": places.when(cause if in_same_iteration else self.node, needed),
            "outdated": naming.weight_names(self._record, outdated),
        }
        if write:
            life.update(changed=places.apart(write, needed), changed_in=places.when(write, needed), retained=retained)
        else:
            life.update(crossed=places.apart(cause, needed), crossed_in=places.when(cause, needed))
        life.update(needed=places.apart(needed, cause), needed_in=places.when(needed, cause))
        return life

    def diagnosis(self, facts: Facts, premise: Premise) -> Diagnosis:
        fault = self._fault
        moments = [moment for moment in (fault.earlier, fault.write, fault.needed) if moment]
        assumed = assumptions.assumed(premise, nodes=self.nodes, moments=moments)
        if fault.condition is not None:
            assumed = replace(assumed, rests_on_setting=True, setting=naming.text(fault.condition))
        reset = resets.possible_reset(self._record, self.bindings, self.node, fault.needed)
        if reset:
            assumed = replace(assumed, possible_reset=line_of(reset.place, self.location))
        severity = assumptions.severity(assumed, raises=fault.symptom != "outdated")
        about = subjects.of_fault(fault) | {binding.target for binding in self.bindings}
        return Diagnosis(facts, about, "advice" if reset and reset.is_likely else severity, assumed)


def _is_written_between(weight: Weight, first: Moment, second: Moment) -> bool:
    return any(first.time < write.time < second.time for write in weight.storage.writes)


def _faulty_entries(fault: Fault, is_old: Callable[[Node], bool]) -> list[Node]:
    """The entries into the old graph from which a node with the fault is reached."""
    walk = fault.walk
    leading = walk.leading_to(fault.affected)

    def leads_to_fault(node: Node) -> bool:
        if node in walk.edges:
            return node in leading
        return not leading.isdisjoint(reachable([node]))  # The node lies on one arm of an open choice.

    return list(filter(leads_to_fault, _entries(walk, is_old)))


def _entries(walk: GraphWalk, is_old: Callable[[Node], bool]) -> list[Node]:
    """The old nodes that new ones lead to. Names lie on the arms of an open choice, so both are taken."""
    found = []
    seen = set()
    stack = walk.roots[::-1]
    while stack:
        node = stack.pop()
        if node in seen or not node.requires_grad or node.kind is OPAQUE:
            continue
        seen.add(node)
        if is_old(node):
            found.append(node)
        else:
            is_decided = node.choice is not None and node.choice[0] in walk.facts
            stack += reversed(walk.edges.get(node, node.inputs) if is_decided else node.inputs)
    return found


def _named(node: Node, pick: Callable[[Node], Binding | None]) -> Binding | None:
    """The node's binding, or that of what it is a view of."""
    binding = pick(node)
    while not binding and (node.kind is VIEW or node.choice) and node.inputs:
        node = node.inputs[0]
        binding = pick(node)
    return binding


def lasting_bindings(node: Node, needed: Moment, wanted: Callable[[Binding], bool]) -> list[Binding]:
    """The node's wanted bindings from before the pass. If some of them still held at the pass, only those."""
    bindings = [binding for binding in node.bindings if binding.time < needed.time and wanted(binding)]
    running = {frame for frame, _ in places.callers(needed)}
    return [binding for binding in bindings if _lasts(binding, running)] or bindings


def _lasts(binding: Binding, running: set[Frame]) -> bool:
    """Whether the binding outlives the calls that have returned, as their local variables do not."""
    if binding.how == "entry":
        return False
    target = binding.target
    while isinstance(target, ast.Subscript):
        target = target.value
    if not isinstance(target, ast.Name):
        return True
    frame = binding.frame
    is_nonlocal = frame.function is not None and target.id not in frame.variables
    return frame in running or frame.outer is None or is_nonlocal
