"""Backward passes: what each one crosses and frees, and whether that can still be used."""

from __future__ import annotations

import ast

from gradsan._static.flow import conditions
from gradsan._static.flow.guards import Value, together
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Call, Seq, Tensor, Unknown, contents
from gradsan._static.graph import (
    CHOICE,
    CUT,
    LEAF,
    MAYBE,
    NO,
    OP,
    OPAQUE,
    OUTSIDE,
    YES,
    Node,
    Walk,
    behind,
    choice_liveness,
    weights_behind,
)
from gradsan._static.pytorch import modules, tensors, updates
from gradsan._static.tape import Fault, Pass

_EARLIER_PASSES = 6  # how many of the latest passes have their conditions tried


def backward(m: Machine, call: Call, subject: ast.AST | None, framework: str = "") -> None:
    """`torch.autograd.backward(tensors, grad_tensors, retain_graph, create_graph, inputs)`."""
    current = _start(m, call, call.get(0, "tensors"), 2)
    current.subject, current.framework = subject, framework
    if (inputs := call.get(4, "inputs")) is not None:
        current.targets = tensors.operands(m, [inputs], call.at)
    _run(m, current)


def grad(m: Machine, call: Call) -> Value:
    """`torch.autograd.grad(outputs, inputs, grad_outputs, retain_graph, create_graph)`."""
    at, inputs = call.at, call.get(1, "inputs")
    current = _start(m, call, call.get(0, "outputs"), 3)
    current.subject = at.args[0] if isinstance(at, ast.Call) and at.args else None
    current.targets = tensors.operands(m, [inputs], at)
    current.accumulates = False
    current.strict = len(call.arguments) < 7 and not (
        call.loose or {"allow_unused", "materialize_grads"} & {*call.keywords}
    )
    for item in contents(inputs):
        for weight in updates.weights_of(item) if isinstance(item, Tensor) else ():
            weight.wanted = True
    _run(m, current)
    creates = conditions.truth(m, call.get(4, "create_graph", Unknown() if call.loose else False), at)

    def gradient() -> Tensor:
        if creates is True:
            live = max((root.live for root in current.roots), default=NO)
            node = Node(m, at, OP, "grad", current.roots, live)
        elif creates is False:
            node = Node(m, at, CUT, "grad", current.roots, NO)
        else:
            node = Node(m, at, OPAQUE, "grad", current.roots, MAYBE)
        node.cause = current
        return Tensor(node)

    if type(inputs) is Seq:
        return Seq([gradient() for _ in inputs.items], "tuple", inputs.exact)
    return Seq([gradient()], "tuple", type(inputs) is Tensor)


def _start(m: Machine, call: Call, outputs: Value, position: int) -> Pass:
    current = Pass(m, call.at, [node for node in tensors.operands(m, [outputs], call.at) if node is not OUTSIDE])
    retain = call.get(position, "retain_graph", call.keywords.get("retain_variables"))
    create = call.get(position + 1, "create_graph", False)
    if retain is not None and create is False and isinstance(call.at, ast.Call):
        current.retain = next((word for word in call.at.keywords if word.arg == "retain_graph"), None)
    kept = conditions.truth(m, create if retain is None else retain, call.at)
    current.frees = not kept if isinstance(kept, bool) and not (call.loose and retain is None) else None
    current.caught = m.catching is not None and m.catching >= len(m.turns)
    return current


def _run(m: Machine, current: Pass) -> None:
    if current.roots and all(root.live == MAYBE for root in current.roots):
        _infer_roles(m, current)
    current.walk = walk = Walk(current.roots, m.guard.facts)
    crossed = _crossed(current, walk)
    fault = _fault(current, walk, crossed)
    tried = {current.guard}
    for earlier in reversed(m.tape.passes[-_EARLIER_PASSES:]):
        # A condition that is open here may be settled by the fact that an earlier pass ran.
        if fault or earlier.guard in tried or walk.open.isdisjoint(earlier.guard.facts):
            continue
        tried.add(earlier.guard)
        if together(earlier.guard, current.guard):
            other = Walk(current.roots, earlier.guard.facts | current.guard.facts)
            fault = _fault(current, other, _crossed(current, other))
    fault = fault or _fault_by_setting(m, current)
    if fault:
        m.tape.faults.append(fault)
    m.tape.passes.append(current)
    innermost = m.turns[-1] if m.turns else None
    for node in crossed:
        if node.weight:
            if current.accumulates:
                node.weight.pending = current
                m.tape.holding.add(node.weight)
            continue
        if innermost and not fault and not node.passes and node.turns and node.turns[-1] is not innermost:
            for turn in m.turns:  # built in an earlier iteration, and first freed now: the next would fail
                if turn.number > 1 and turn not in node.turns and node.turn_of(turn.loop):
                    turn.loop.again = True
        node.passes = (*node.passes[-_EARLIER_PASSES:], current)


def _fault_by_setting(m: Machine, current: Pass) -> Fault | None:
    """State is carried over in one of two models, between which a setting chooses for the whole loop."""
    earlier = next((done for done in reversed(m.tape.passes[-_EARLIER_PASSES:]) if done.at is current.at), None)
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


def _crossed(current: Pass, walk: Walk) -> list[Node]:
    """The nodes that the pass runs, oldest first. It runs only what lies before its targets, if it has any."""
    if current.targets is None:
        return list(walk.edges)
    targets = [leaf for node in current.targets for leaf in (node.inputs if node.op == "group" else [node])]
    wanted = walk.leading_to(targets)
    return [node for node, inputs in walk.edges.items() if node in wanted and (node.weight or wanted & {*inputs})]


def _fault(current: Pass, walk: Walk, crossed: list[Node]) -> Fault | None:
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


def _infer_roles(m: Machine, current: Pass) -> None:
    """The loss has no known source of gradient. Since backward is meant to work, unseen code must give it one.

    The unseen call nearest to the loss is taken for a loss function if its first argument has a
    graph or comes from another such call, and otherwise for the model.
    """
    if weights_behind(current.roots, {node for node in behind(current.roots) if node.kind is OPAQUE}):
        return
    inferred = False
    for node in _nearest_calls(current.roots, current):
        assert node.callee
        inner = _nearest_calls(node.inputs[:1], current) if len(node.inputs) > 1 else []
        if inner or any(source.live == YES for source in node.inputs):
            node.callee.role = node.callee.role or "loss"
            inferred = True
        else:
            inner = [node]
        for source in inner:
            assert source.callee
            if source.callee.given and not source.callee.role and not any(n.live == YES for n in node.inputs):
                source.callee.role = "module"
                inferred = True
    if not inferred:
        return
    stored = [node for binding in m.tape.bindings[-200:] for node in binding.nodes]
    for node in sorted(behind(current.roots + stored), key=lambda node: node.time):
        if node.kind is OPAQUE and node.callee and node.callee.role:
            modules.understand(m, node)
        elif node.kind is CHOICE:
            node.live = choice_liveness(node)
        elif node.kind not in (OPAQUE, LEAF):
            node.live = max(source.live for source in node.inputs)


def _nearest_calls(roots: list[Node], current: Pass) -> list[Node]:
    """The first unseen calls behind `roots` that were made in the iteration of the pass."""
    found, seen, stack = [], set(), roots[:]
    while stack:
        node = stack.pop()
        if node in seen or not node.live or node.turns[: len(current.turns)] != current.turns:
            continue
        seen.add(node)
        if node.kind is not OPAQUE:
            stack += node.inputs
        elif node.callee:
            found.append(node)
    return found
