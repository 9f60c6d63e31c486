"""Backward passes: what each one crosses and frees, and whether that can still be used."""

from __future__ import annotations

import ast

from gradsan._static.flow import conditions
from gradsan._static.flow.guards import Value, together
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Call, Seq, Tensor, Unknown, contents
from gradsan._static.graph import CUT, MAYBE, NO, OP, OPAQUE, OUTSIDE, Node, Pass, Walk
from gradsan._static.pytorch import faults, tensors, unseen_modules, updates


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
        unseen_modules.infer_roles(m, current)
    current.walk = walk = Walk(current.roots, m.guard.facts)
    crossed = faults.crossed_nodes(current, walk)
    fault = faults.find_fault(current, walk, crossed)
    tried = {current.guard}
    for earlier in reversed(m.tape.passes[-faults.EARLIER_PASSES :]):
        # A condition that is open here may be settled by the fact that an earlier pass ran.
        if fault or earlier.guard in tried or walk.open.isdisjoint(earlier.guard.facts):
            continue
        tried.add(earlier.guard)
        if together(earlier.guard, current.guard):
            other = Walk(current.roots, earlier.guard.facts | current.guard.facts)
            fault = faults.find_fault(current, other, faults.crossed_nodes(current, other))
    fault = fault or faults.fault_by_setting(m, current)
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
        node.passes = (*node.passes[-faults.EARLIER_PASSES :], current)
