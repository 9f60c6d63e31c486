"""Whether a backward pass needs a node that has been freed, or whose saved values have changed."""

from __future__ import annotations

import ast

from gradsan._static.flow.guards import can_both_run, contradict
from gradsan._static.graph import OP, BackwardCall, GraphWalk, InPlaceWrite, Node, Storage
from gradsan._static.record import Fault

# A pass is compared with only this many of the latest ones, so that the cost does not grow with their square.
EARLIER_PASSES = 6
# Each setting that is tried costs up to four more walks of the graph.
_MOST_SETTINGS = 2


def crossed_nodes(current: BackwardCall, walk: GraphWalk) -> list[Node]:
    """The nodes that the pass runs, oldest first. If it has targets, it runs only what leads to them."""
    if current.targets is None:
        return list(walk.edges)
    targets = []
    for target in current.targets:
        targets += target.inputs if target.op == "group" else [target]
    leading = walk.leading_to(targets)
    # The node of a computed target does not run, unless another target lies beyond it.
    return [
        node for node, inputs in walk.edges.items() if node in leading and (node.weight or leading.intersection(inputs))
    ]


def find_fault(current: BackwardCall, crossed: list[Node], earlier_passes: list[BackwardCall]) -> Fault | None:
    latest_first = earlier_passes[-EARLIER_PASSES:][::-1]
    return (
        _fault_in(current, current.walk, crossed)
        or _fault_given_earlier_pass(current, latest_first)
        or _fault_by_setting(current, latest_first)
    )


def _fault_given_earlier_pass(current: BackwardCall, latest_first: list[BackwardCall]) -> Fault | None:
    """A condition that is open in this pass may be decided by the fact that an earlier pass ran."""
    tried = {current.guard}
    for earlier in latest_first:
        if earlier.guard in tried or current.walk.open.isdisjoint(earlier.guard.facts):
            continue
        tried.add(earlier.guard)
        if can_both_run(earlier.guard, current.guard):
            walk = GraphWalk(current.roots, earlier.guard.facts | current.guard.facts)
            fault = _fault_in(current, walk, crossed_nodes(current, walk))
            if fault:
                return fault
    return None


def _fault_by_setting(current: BackwardCall, latest_first: list[BackwardCall]) -> Fault | None:
    """State is carried over in one of two models, between which a setting chooses for the whole loop."""
    earlier = next((backward for backward in latest_first if backward.at is current.at), None)
    if (
        not earlier
        or not earlier.frees
        or current.targets is not None
        or not can_both_run(earlier.guard, current.guard)
    ):
        return None
    settings = [cond for cond in current.walk.forks if cond in earlier.walk.open]
    for cond in settings[:_MOST_SETTINGS]:
        for outcome in (True, False):
            facts = earlier.guard.facts | current.guard.facts | {cond: outcome}
            walk = GraphWalk(current.roots, facts)
            old = [node for node in walk.edges if node.saves and node.time < earlier.time]
            if not old:
                continue
            freed = GraphWalk(earlier.roots, facts).edges
            affected = [node for node in old if node in freed and node.iterations]
            if affected:
                site = cond.site if isinstance(cond.site, ast.AST) else current.at
                return Fault("freed", current, walk, affected[-1], affected, earlier, condition=site)
    return None


def _fault_in(current: BackwardCall, walk: GraphWalk, crossed: list[Node]) -> Fault | None:
    """The gravest symptom among the crossed nodes, at the newest node that has it."""
    found = _freed(current, walk, crossed) or _changed(current, walk, crossed) or _outdated(current, walk, crossed)
    return found[-1]._replace(affected=[fault.node for fault in found]) if found else None


def _freed(current: BackwardCall, walk: GraphWalk, crossed: list[Node]) -> list[Fault]:
    """Nodes whose saved values an earlier pass has released."""
    found = []
    for node in crossed:
        if not node.saves:
            continue
        for earlier in node.passes:
            if not earlier.frees or contradict(walk.facts, earlier.guard.facts):
                continue
            if can_both_run(earlier.guard, current.guard):
                found.append(Fault("freed", current, walk, node, [], earlier))
                break
    return found


def _changed(current: BackwardCall, walk: GraphWalk, crossed: list[Node]) -> list[Fault]:
    """Nodes whose saved values have been written to."""
    if current.targets is not None:  # Such a pass needs only some of the saved values, and it is not known which.
        return []
    found = []
    for node in crossed:
        for storage in node.saved:
            write = _write_after(node, storage, current)
            if write:
                last_pass = node.passes[-1] if node.passes else None
                found.append(Fault("changed", current, walk, node, [], last_pass, write, storage))
    return found


def _write_after(node: Node, storage: Storage, current: BackwardCall) -> InPlaceWrite | None:
    """The first write that autograd sees after the node saved this memory."""
    if not storage.writes or storage.writes[-1].time < node.time:
        return None
    for write in storage.writes:
        counts = write.time > node.time and write.how in ("step", "in-place")
        if counts and can_both_run(write.guard, current.guard) and can_both_run(write.guard, node.guard):
            return write
    return None


def _outdated(current: BackwardCall, walk: GraphWalk, crossed: list[Node]) -> list[Fault]:
    """Nodes from before this iteration that were computed from weights which have been updated since."""
    found = []
    for node in crossed:
        if not node.passes or node.kind is not OP or node.op in ("cast", "clone"):
            continue
        earlier = node.passes[-1]
        built_in_this_iteration = all(iteration in node.iterations for iteration in current.iterations)
        if (
            built_in_this_iteration
            or earlier.iterations == current.iterations
            or not can_both_run(earlier.guard, current.guard)
        ):
            continue
        for weight in (source.weight for source in node.inputs if source.weight):
            writes = [write for write in weight.storage.writes if write.time > earlier.time]
            if writes and can_both_run(writes[0].guard, current.guard):
                found.append(Fault("outdated", current, walk, node, [], earlier, writes[0], weight.storage))
                break
    return found
