"""Sums and lists that keep the graph of every iteration alive."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gradsan._findings import Event, Finding, Fix
from gradsan._static.graph import OP, YES, Binding, Node, Pass, behind
from gradsan._static.moments import Loop
from gradsan._static.rules import leaves
from gradsan._static.rules import wording as say
from gradsan._static.tape import Tape
from gradsan._words import quoted

# A running total is made with these operations. A choice between two graphs has no name.
_ARITHMETIC = ("add", "sub", "mul", "div", "cat", "copy", "part", "")
# A total lies only a few operations from its last value, so the search for that ends after this many nodes.
_MOST_NODES_SEARCHED = 40
# If a statement makes something grow, that shows within this many of its executions.
_EXECUTIONS_COMPARED = 6
# A report should fit one screen, so it marks no more than this many of the statements that keep a graph.
_MOST_PLACES = 4


class Leak(NamedTuple):
    """A statement keeps graphs that are never needed. `last_use` is the pass that frees each, if there is one."""

    binding: Binding
    last_use: Pass | None


def leaks(tape: Tape) -> Iterator[Finding]:
    if not tape.complete or not tape.passes:
        return
    differentiated = set(behind(root for done in tape.passes for root in done.roots))
    by_cause: dict[tuple[Loop, Pass | None], list[Leak]] = {}
    for bindings in _stores_in_loops(tape):
        loop = _growing_loop(bindings)
        if loop is None:
            continue
        rebinding = leaves.rebinding(tape, bindings[0])
        asking = _only_asked_for(tape, bindings) if rebinding else None
        if rebinding and asking:
            label = "each new value keeps the graph of all earlier ones"
            yield leaves.rebound(rebinding, (Event("needed", say.place(asking), None, label),), asking)
            continue
        leak = _leak(tape, bindings, loop, differentiated)
        if leak:
            by_cause.setdefault((loop, leak.last_use), []).append(leak)
    for group in by_cause.values():
        yield _leak_finding(group)


def _stores_in_loops(tape: Tape) -> Iterable[list[Binding]]:
    """For each target that is given a graph within a loop, all the times that this happens."""
    by_target: dict[ast.AST, list[Binding]] = {}
    for binding in tape.bindings:
        is_loop_variable = binding.at is binding.target
        stores = binding.how != "entry" and not is_loop_variable
        if binding.turns and stores and any(node.live for node in binding.nodes):
            by_target.setdefault(binding.target, []).append(binding)
    return by_target.values()


def _growing_loop(bindings: list[Binding]) -> Loop | None:
    """A loop of unknown length, in whose iterations one statement adds to what it has stored before."""
    first = bindings[0]
    for second in reversed(bindings[1:_EXECUTIONS_COMPARED]):
        for turn in second.turns:
            if turn.loop.exact or turn.loop.implied:
                continue
            first_turn = first.turn_of(turn.loop)
            if first_turn and first_turn is not turn and _grows(first, second):
                return turn.loop
    return None


def _only_asked_for(tape: Tape, bindings: list[Binding]) -> Pass | None:
    """A pass that differentiates for what the bindings hold, if none goes on through it as meta-learning does."""
    nodes = {node for binding in bindings for node in binding.nodes}
    reaching = [done for done in tape.passes if not nodes.isdisjoint(behind(done.roots))]
    stops = all(done.frees and done.targets and nodes.issuperset(done.targets) for done in reaching)
    return reaching[0] if reaching and stops and tape.whole else None


def _grows(first: Binding, second: Binding) -> bool:
    """Whether what the second stores is added to what the first stored."""
    if second.how == "append":
        held = second.container
        if held is None or held is not first.container or held.bounded:
            return False
        return not any(first.time <= time < second.time for time in held.emptied)
    queue = list(second.nodes)
    for node in queue:
        if node in first.nodes and node not in second.nodes:
            return True
        is_new_arithmetic = node.op in _ARITHMETIC and node.live and node.time > first.nodes[0].time
        if is_new_arithmetic and len(queue) < _MOST_NODES_SEARCHED and not _is_often_reset(node):
            queue += node.inputs
    return False


def _is_often_reset(node: Node) -> bool:
    """Whether the node chooses between a total and a fresh start, by a condition that may hold at any time."""
    if node.choice is None:
        return False
    cond, yes, no = node.choice
    return not cond.seldom and not all(arm and arm.live for arm in (yes, no))


def _leak(tape: Tape, bindings: list[Binding], loop: Loop, differentiated: set[Node]) -> Leak | None:
    """The leak, if what the bindings of one statement keep is never needed."""
    binding = bindings[0]
    turn = binding.turn_of(loop)
    kept_nodes = [node for node in binding.nodes if node.live == YES]
    if not kept_nodes or binding.replaced:
        return None
    built = [node for node in behind(kept_nodes) if node.kind is OP and turn in node.turns]
    crossing = (done for node in built for done in node.passes)
    last_use = next((done for done in crossing if turn in done.turns and done.accumulates), None)
    for kept in bindings:
        if not differentiated.isdisjoint(kept.nodes) and _is_needed(tape, kept, own_pass_too=not last_use):
            return None
    if any(node.op == "part" and _from_unseen(node) for node in behind(kept_nodes, seen=set(differentiated))):
        return None  # It is one of the results of unseen code, which need not be a tensor.
    if last_use:
        return Leak(binding, last_use) if any(update.turn_of(loop) for update in tape.updates) else None
    # With no pass in the loop, it leaks only if it evaluates a model and nothing could differentiate that later.
    in_model = loop.frame.owner is not None and loop.frame.owner.is_module
    if in_model or not tape.whole or not any(node.op in ("layer", "unseen") for node in built):
        return None
    escaped = set(behind(tape.escaped))
    return Leak(binding, None) if all(escaped.isdisjoint(kept.nodes) for kept in bindings) else None


def _is_needed(tape: Tape, kept: Binding, *, own_pass_too: bool) -> bool:
    """Whether a later pass goes through what was kept. A loss that is logged just before its own backward is not."""
    for done in tape.passes:
        is_own = kept.how == "append" and done.turns == kept.turns[: len(done.turns)]
        if done.time > kept.time and (own_pass_too or not is_own) and set(kept.nodes).intersection(behind(done.roots)):
            return True
    return False


def _from_unseen(node: Node) -> bool:
    return any(source.op == "unseen" for source in node.inputs)


def _leak_finding(group: list[Leak]) -> Finding:
    binding, last_use = group[0]
    names = say.distinct(say.binding_name(leak.binding) for leak in group)
    who = quoted(names) or "this value"
    events = [Event("stored", say.place(leak.binding), None, "kept with its graph") for leak in group[:_MOST_PLACES]]
    if last_use:
        events.append(say.pass_event("freed", "the graph's last use", last_use, last_use))
        fact = "backward frees the values that a graph saved; its nodes stay for as long as a tensor refers to them"
        action = "to keep only the value, store `.item()` or `.detach()` of it"
    else:
        fact = "no backward frees these graphs, so each keeps all the activations of its forward pass"
        action = "to build no graph, run this loop under `torch.no_grad()`, or store `.detach()` of the value"
    return Finding(
        "graph-leak",
        "warning",
        f"{who} {'keep' if len(names) > 1 else 'keeps'} the graph of every iteration alive",
        names[0] if names else None,
        say.place(binding),
        "kept with its graph",
        names,
        tuple(events),
        (fact, say.assumption("the loop runs many times", nodes=binding.nodes)),
        Fix("detach", "no backward pass goes through what is kept here", action),
    )
