"""Where a failing backward pass enters an older graph, and the names under which that graph was kept."""

from __future__ import annotations

import ast
from collections.abc import Callable

from gradsan._static.flow.frames import Frame
from gradsan._static.graph import OPAQUE, VIEW, Binding, GraphWalk, Node, Weight, reachable, reachable_weights
from gradsan._static.moments import LoopExecution, Moment
from gradsan._static.record import Fault
from gradsan._static.rules import wording
from gradsan._words import quoted


class OldGraph:
    """The older graph that a failing pass runs into.

    `is_old` tells which nodes belong to it, and `pick` chooses the binding by which a node is to be named.
    """

    def __init__(self, fault: Fault, is_old: Callable[[Node], bool], pick: Callable[[Node], Binding | None]) -> None:
        self.nodes = _faulty_entries(fault, is_old) or [fault.node]  # The pass enters the graph at these.
        named = []
        for node in self.nodes:
            binding = _named(node, pick)
            if binding:
                named.append((binding, node))
        named.sort(key=lambda pair: pair[0].time)
        self.bindings = [binding for binding, _ in named]
        self.node = named[0][1] if named else self.nodes[0]
        self.names = wording.distinct(map(wording.binding_name, self.bindings))
        self.name = self.names[0] if self.names else None
        self.places = list(dict.fromkeys(map(wording.place, self.bindings))) or [wording.place(self.node)]
        self.location = self.places[0]
        self.weights = reachable_weights(self.nodes)
        # The pass reaches these weights without going through the old graph.
        self.elsewhere = set(reachable_weights(fault.walk.roots, seen=set(self.nodes)))

    def trained_only_through_it(self, loop: LoopExecution) -> list[Weight]:
        """The weights that the loop updates, and that would get no gradient if the old graph were detached."""
        updated = [
            weight for weight in self.weights if any(write.iteration_of(loop) for write in weight.storage.writes)
        ]
        return [weight for weight in updated if weight not in self.elsewhere]

    @property
    def subject(self) -> str:
        return quoted(self.names) or "a tensor"

    def verb(self, one: str, several: str) -> str:
        return several if len(self.names) > 1 else one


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
    running = {frame for frame, _ in wording.callers(needed)}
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
