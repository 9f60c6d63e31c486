"""Where a failing backward pass enters an older graph, and the names under which that graph was kept."""

from __future__ import annotations

import ast
from collections.abc import Callable

from gradsan._static.graph import OPAQUE, VIEW, Binding, Node, Walk, behind, weights_behind
from gradsan._static.moments import Moment
from gradsan._static.rules import wording as say
from gradsan._static.tape import Fault
from gradsan._words import quoted


class Crossing:
    """Where the needing pass enters the older graph, and the names under which that was kept."""

    def __init__(self, fault: Fault, is_old: Callable[[Node], bool], pick: Callable[[Node], Binding | None]) -> None:
        walk = fault.walk
        spoiled = walk.leading_to(fault.spoiled)
        self.nodes = [
            node
            for node in _entries(walk, is_old)
            if node in spoiled or (node not in walk.edges and not spoiled.isdisjoint(behind([node])))
        ] or [fault.node]
        picked = [(binding, node) for node in self.nodes if (binding := _named(node, pick))]
        picked.sort(key=lambda pair: pair[0].time)
        self.bindings = [binding for binding, _ in picked]
        self.node = picked[0][1] if picked else self.nodes[0]
        self.names = tuple(dict.fromkeys(filter(None, map(say.binding_name, self.bindings))))
        self.name = self.names[0] if self.names else None
        self.places = list(dict.fromkeys(map(say.place, self.bindings))) or [say.place(self.node)]
        self.location = self.places[0]
        self.weights = weights_behind(self.nodes)
        self.elsewhere = set(weights_behind(walk.roots, set(self.nodes)))  # reached without the old graph

    @property
    def subject(self) -> str:
        return quoted(self.names) or "a tensor"

    def verb(self, one: str, several: str) -> str:
        return several if len(self.names) > 1 else one


def _entries(walk: Walk, is_old: Callable[[Node], bool]) -> list[Node]:
    """The old nodes that new ones lead to. Names lie on the arms of an open choice, so both are taken."""
    found, seen, stack = [], set(), walk.roots[::-1]
    while stack:
        node = stack.pop()
        if node in seen or not node.live or node.kind is OPAQUE:
            continue
        seen.add(node)
        if is_old(node):
            found.append(node)
        else:
            settled = node.choice is not None and node.choice[0] in walk.facts
            stack += reversed(walk.edges.get(node, node.inputs) if settled else node.inputs)
    return found


def _named(node: Node, pick: Callable[[Node], Binding | None]) -> Binding | None:
    """The node's binding, or that of what it is a view of."""
    while not (binding := pick(node)) and (node.kind is VIEW or node.choice) and node.inputs:
        node = node.inputs[0]
    return binding


def lasting_bindings(node: Node, needed: Moment, before: Callable[[Binding], bool]) -> list[Binding]:
    """The node's bindings, without those to locals of calls that had returned by the time of the pass."""
    bindings = [binding for binding in node.bindings if binding.time < needed.time and before(binding)]
    alive = {frame for frame, _ in say.callers(needed)}

    def lasts(binding: Binding) -> bool:
        target, frame = binding.target, binding.frame
        while isinstance(target, ast.Subscript):
            target = target.value
        if binding.how == "entry" or not isinstance(target, ast.Name):
            return binding.how != "entry"
        return (
            frame in alive or frame.outer is None or (target.id not in frame.variables and frame.function is not None)
        )

    return list(filter(lasts, bindings)) or bindings
