"""Graphs that are kept for nothing."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsan._findings import Event, Finding, Fix
from gradsan._static.graph import LEAF, OP, OPAQUE, OUTSIDE, YES, Binding, Node, Pass, behind
from gradsan._static.moments import Loop
from gradsan._static.rules import leaves
from gradsan._static.rules import wording as say
from gradsan._static.tape import Tape
from gradsan._words import quoted

_ARITHMETIC = ("add", "sub", "mul", "div", "cat", "copy", "part", "")


def leaks(tape: Tape) -> Iterator[Finding]:
    if not tape.complete or not tape.passes:
        return
    by_target: dict[ast.AST, list[Binding]] = {}
    for binding in tape.bindings:
        stores = binding.how != "entry" and binding.at is not binding.target  # a loop's variable stores nothing
        if binding.turns and stores and any(node.live for node in binding.nodes):
            by_target.setdefault(binding.target, []).append(binding)
    found: dict[object, list[tuple[Binding, Pass | None]]] = {}
    wanted = set(behind(root for done in tape.passes for root in done.roots))
    for bindings in by_target.values():
        pair = _successive(bindings)
        if pair and (first := leaves.rebinding(tape, pair[0])) and (asked := _only_asked_for(tape, bindings)):
            label = "each new value keeps the graph of all earlier ones"
            yield leaves.rebound(first, (Event("needed", say.place(asked), None, label),), asked)
        elif pair and (leak := _leak(tape, bindings, pair[2], wanted)):
            found.setdefault((pair[2], leak[1]), []).append(leak)
    for group in found.values():
        yield _leak_finding(group)


def _only_asked_for(tape: Tape, bindings: list[Binding]) -> Pass | None:
    """A pass that differentiates for what the bindings hold, if none goes on through it as meta-learning does."""
    nodes = {node for binding in bindings for node in binding.nodes}
    reaching = [done for done in tape.passes if not nodes.isdisjoint(behind(done.roots))]
    stops = all(done.frees and done.targets and nodes.issuperset(done.targets) for done in reaching)
    return reaching[0] if reaching and stops and tape.whole else None


def _successive(bindings: list[Binding]) -> tuple[Binding, Binding, Loop] | None:
    """Two executions of one statement, in different iterations of a loop of unknown length."""
    first = bindings[0]
    for second in reversed(bindings[1:6]):
        for turn in second.turns:
            mine = first.turn_of(turn.loop)
            if mine and mine is not turn and not turn.loop.exact and not turn.loop.implied and _grows(first, second):
                return first, second, turn.loop
    return None


def _grows(first: Binding, second: Binding) -> bool:
    """Whether what the second stores is added to what the first stored."""
    if second.how == "append":
        held = second.container
        if held is None or held is not first.container or held.bounded:
            return False
        return not any(first.time <= time < second.time for time in held.emptied)
    stack = list(second.nodes)
    for node in stack:
        if node in first.nodes and node not in second.nodes:
            return True
        if node.op in _ARITHMETIC and node.live and node.time > first.nodes[0].time and len(stack) < 40:
            reset = node.choice and not node.choice[0].seldom and not all(arm and arm.live for arm in node.choice[1:])
            stack += [] if reset else node.inputs
    return False


def _leak(tape: Tape, bindings: list[Binding], loop: Loop, wanted: set[Node]) -> tuple[Binding, Pass | None] | None:
    """The statement, and the pass after which its graph is of no more use, if what it keeps is never needed."""
    binding = bindings[0]
    turn = binding.turn_of(loop)
    live = [node for node in binding.nodes if node.live == YES]
    if not live or binding.replaced:
        return None
    built = [node for node in behind(live) if node.kind is OP and turn in node.turns]
    spent = next((done for node in built for done in node.passes if turn in done.turns and done.accumulates), None)
    if any(_is_needed(tape, kept, own_pass_too=not spent) for kept in bindings if not wanted.isdisjoint(kept.nodes)):
        return None
    if any(node.op == "part" and _from_unseen(node) for node in behind(live, seen=set(wanted))):
        return None  # one of the results of unseen code, which need not be a tensor
    if spent:
        return (binding, spent) if any(update.turn_of(loop) for update in tape.updates) else None
    in_model = loop.frame.owner is not None and loop.frame.owner.is_module
    if in_model or not tape.whole or not any(node.op in ("layer", "unseen") for node in built):
        return None
    escaped = set(behind(tape.escaped))
    return (binding, None) if all(escaped.isdisjoint(kept.nodes) for kept in bindings) else None


def _is_needed(tape: Tape, kept: Binding, *, own_pass_too: bool) -> bool:
    """Whether a later pass goes through what was kept. A loss that is logged just before its own backward is not."""
    for done in tape.passes:
        is_own = kept.how == "append" and done.turns == kept.turns[: len(done.turns)]
        if done.time > kept.time and (own_pass_too or not is_own) and set(kept.nodes).intersection(behind(done.roots)):
            return True
    return False


def _from_unseen(node: Node) -> bool:
    return any(source.op == "unseen" for source in node.inputs)


def _leak_finding(group: list[tuple[Binding, Pass | None]]) -> Finding:
    binding, spent = group[0]
    names = tuple(dict.fromkeys(filter(None, (say.binding_name(kept) for kept, _ in group))))
    who, location = quoted(names) or "this value", say.place(binding)
    events = [Event("stored", say.place(kept), None, "kept with its graph") for kept, _ in group[:4]]
    if spent:
        events.append(say.pass_event("freed", "the graph's last use", spent, spent))
        fact = "backward frees the values that a graph saved; its nodes stay for as long as a tensor refers to them"
        action = "to keep only the value, store `.item()` or `.detach()` of it"
    else:
        fact = "no backward frees these graphs, so each keeps all the activations of its forward pass"
        action = "to build no graph, run this loop under `torch.no_grad()`, or store `.detach()` of the value"
    return Finding(
        "graph-leak",
        "warning",
        f"{who} {'keep' if len(names) > 1 else 'keeps'} the graph of every iteration alive",
        next(iter(names), None),
        location,
        "kept with its graph",
        names,
        tuple(events),
        (fact, say.assumption("the loop runs many times", nodes=binding.nodes)[0]),
        Fix("detach", "no backward pass goes through what is kept here", action),
    )


def needless_retains(tape: Tape) -> Iterator[Finding]:
    retained: dict[ast.AST, list[Pass]] = {}
    for done in tape.passes:
        if done.retain and done.frees is not True:
            retained.setdefault(done.retain, []).append(done)
    if not retained or not tape.complete or tape.faults:
        return
    last_use: dict[Node, Pass] = {}
    seen: set[Node] = set()
    for done in reversed(tape.passes):
        last_use |= dict.fromkeys(behind(done.roots, seen=seen), done)
    for keyword, passes in retained.items():
        first = passes[0]
        chosen = isinstance(getattr(keyword, "value", None), ast.Compare) or first.frees is False
        repeats = len({done.turns for done in passes}) > 1 and (
            tape.whole or any(u.time > first.time for u in tape.updates)
        )
        graph = [(done, node) for done in passes for node in behind(done.roots) if node.kind is not LEAF]
        built = [last_use[node] is done for done, node in graph if node.live == YES]
        if chosen and repeats and built and all(built) and not _may_be_walked(tape, passes, [n for _, n in graph]):
            yield _retain_finding(tape, first, keyword, list(seen))


def _may_be_walked(tape: Tape, passes: list[Pass], graph: list[Node]) -> bool:
    """Whether code that was not seen is given the graph, other than the loss itself for a log."""
    roots = {root for done in passes for root in done.roots}
    return not tape.whole and not {node for node in graph if node.saves}.isdisjoint(behind(tape.escaped, seen=roots))


def _retain_finding(tape: Tape, done: Pass, keyword: ast.AST, graph: list[Node]) -> Finding:
    name, location = say.text(done.subject), say.place(done, keyword)
    # Unseen code may keep state of its own, and so may an argument whose caller was not seen.
    unsure = any(node.op == "unseen" or (node.kind is OPAQUE and node.inputs) for node in graph) or (
        not tape.whole and OUTSIDE in graph
    )
    claim = "the model and the data hold no graph from an earlier iteration"
    return Finding(
        "needless-retain",
        "advice" if unsure else "warning",
        f"the graph of {say.subject(name, 'the loss')} is retained, but no later pass walks it",
        name,
        location,
        "keeps the saved values alive into the next forward pass",
        (name,) if name else (),
        (Event("retained", location, None, "keeps the saved values alive into the next forward pass"),),
        ("each iteration builds a graph of its own", say.assumption(claim)[0]),
        Fix(
            "drop-retain", "the gradients stay the same", "to free each graph when it has served, remove `retain_graph`"
        ),
    )
