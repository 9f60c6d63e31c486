"""Whether a backward pass needs a node that has been freed, or whose saved values have changed."""

from __future__ import annotations

import ast

from gradsan._static.flow.guards import together
from gradsan._static.flow.machine import Machine
from gradsan._static.graph import OP, Node, Pass, Walk
from gradsan._static.tape import Fault

EARLIER_PASSES = 6  # how many of the latest passes have their conditions tried


def crossed_nodes(current: Pass, walk: Walk) -> list[Node]:
    """The nodes that the pass runs, oldest first. It runs only what lies before its targets, if it has any."""
    if current.targets is None:
        return list(walk.edges)
    targets = [leaf for node in current.targets for leaf in (node.inputs if node.op == "group" else [node])]
    wanted = walk.leading_to(targets)
    return [node for node, inputs in walk.edges.items() if node in wanted and (node.weight or wanted & {*inputs})]


def find_fault(current: Pass, walk: Walk, crossed: list[Node]) -> Fault | None:
    freed: list[Fault] = []
    changed: list[Fault] = []
    again: list[Node] = []
    for node in crossed:
        if node.passes:
            again.append(node)
        for earlier in node.passes if node.saves else ():
            if earlier.frees and together(earlier.guard, current.guard) and _holds(earlier, walk):
                freed.append(Fault("freed", current, walk, node, [], earlier))
                break
        for storage in node.saved if current.targets is None else ():
            if not storage.writes or storage.writes[-1].time < node.time:
                continue
            for write in storage.writes:
                counts = write.time > node.time and write.how in ("step", "in-place")
                if counts and together(write.guard, current.guard) and together(write.guard, node.guard):
                    last = node.passes[-1] if node.passes else None
                    changed.append(Fault("changed", current, walk, node, [], last, write, storage))
                    break
    found = freed or changed or _outdated(current, walk, again)
    return found[-1]._replace(spoiled=[fault.node for fault in found]) if found else None


def _holds(earlier: Pass, walk: Walk) -> bool:
    """Whether the walk is the same once the earlier pass is known to have run."""
    return all(walk.facts.get(cond, outcome) == outcome for cond, outcome in earlier.guard.facts.items())


def _outdated(current: Pass, walk: Walk, again: list[Node]) -> list[Fault]:
    """Nodes from before this iteration that were computed from weights which have been updated since."""
    found = []
    for node in again:
        earlier = node.passes[-1]
        if node.kind is not OP or node.op == "cast" or earlier.turns == current.turns:
            continue
        if all(turn in node.turns for turn in current.turns) or not together(earlier.guard, current.guard):
            continue
        for weight in (source.weight for source in node.inputs if source.weight):
            writes = [write for write in weight.storage.writes if write.time > earlier.time]
            if writes and together(writes[0].guard, current.guard) and node.op != "clone":
                found.append(Fault("outdated", current, walk, node, [], earlier, writes[0], weight.storage))
                break
    return found


def fault_by_setting(m: Machine, current: Pass) -> Fault | None:
    """State is carried over in one of two models, between which a setting chooses for the whole loop."""
    earlier = next((done for done in reversed(m.tape.passes[-EARLIER_PASSES:]) if done.at is current.at), None)
    if not earlier or not earlier.frees or current.targets is not None or not together(earlier.guard, current.guard):
        return None
    for cond in [cond for cond in current.walk.forks if cond in earlier.walk.open][:2]:
        for outcome in (True, False):
            facts = earlier.guard.facts | current.guard.facts | {cond: outcome}
            walk = Walk(current.roots, facts)
            old = [node for node in walk.edges if node.saves and node.time < earlier.time]
            spent = Walk(earlier.roots, facts).edges if old else {}
            if spoiled := [node for node in old if node in spent and node.turns]:
                site = cond.site if isinstance(cond.site, ast.AST) else current.at
                return Fault("freed", current, walk, spoiled[-1], spoiled, earlier, condition=site)
    return None
