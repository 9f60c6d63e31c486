"""Backward passes: their arguments, and what each one crosses and frees."""

from __future__ import annotations

import ast

from gradsan._static.flow import conditions
from gradsan._static.flow.guards import Truth, Value
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Call, Seq, Tensor, Unknown, contents
from gradsan._static.graph import CUT, MAYBE, NO, OP, OPAQUE, OUTSIDE, Node, Pass, Walk
from gradsan._static.pytorch import faults, tensors, unseen_modules, updates
from gradsan._static.syntax import first_argument

# The position of `allow_unused` among the arguments of autograd.grad.
_ALLOW_UNUSED = 6


def backward(m: Machine, call: Call, subject: ast.AST | None, framework: str = "") -> None:
    """`torch.autograd.backward(tensors, grad_tensors, retain_graph, create_graph, inputs)`."""
    current = _start(m, call, call.get(0, "tensors"), retain_position=2)
    current.subject = subject
    current.framework = framework
    inputs = call.get(4, "inputs")
    if inputs is not None:
        current.targets = tensors.operands(m, [inputs], call.at)
    _run(m, current)


def grad(m: Machine, call: Call) -> Value:
    """`torch.autograd.grad(outputs, inputs, grad_outputs, retain_graph, create_graph)`."""
    at = call.at
    inputs = call.get(1, "inputs")
    current = _start(m, call, call.get(0, "outputs"), retain_position=3)
    current.subject = first_argument(at)
    current.targets = tensors.operands(m, [inputs], at)
    current.accumulates = False
    current.strict = not _may_allow_unused(call)
    for item in contents(inputs):
        if isinstance(item, Tensor):
            for weight in updates.weights_of(item):
                weight.wanted = True
    _run(m, current)
    creates_graph = conditions.truth(m, call.get(4, "create_graph", Unknown() if call.loose else False), at)
    if type(inputs) is Seq:
        return Seq([_gradient(m, current, creates_graph) for _ in inputs.items], "tuple", inputs.exact)
    return Seq([_gradient(m, current, creates_graph)], "tuple", exact=type(inputs) is Tensor)


def _may_allow_unused(call: Call) -> bool:
    by_keyword = "allow_unused" in call.keywords or "materialize_grads" in call.keywords
    return by_keyword or call.loose or len(call.arguments) > _ALLOW_UNUSED


def _gradient(m: Machine, current: Pass, creates_graph: Truth) -> Tensor:
    """One of the results of autograd.grad."""
    if creates_graph is True:
        live = max((root.live for root in current.roots), default=NO)
        node = Node(m, current.at, OP, "grad", current.roots, live)
    elif creates_graph is False:
        node = Node(m, current.at, CUT, "grad", current.roots, NO)
    else:
        node = Node(m, current.at, OPAQUE, "grad", current.roots, MAYBE)
    node.cause = current
    return Tensor(node)


def _start(m: Machine, call: Call, outputs: Value, retain_position: int) -> Pass:
    """Read the arguments that backward and autograd.grad have in common."""
    roots = [node for node in tensors.operands(m, [outputs], call.at) if node is not OUTSIDE]
    current = Pass(m, call.at, roots)
    retain = call.get(retain_position, "retain_graph", call.keywords.get("retain_variables"))
    create = call.get(retain_position + 1, "create_graph", False)
    if retain is not None and create is False and isinstance(call.at, ast.Call):
        current.retain = next((word for word in call.at.keywords if word.arg == "retain_graph"), None)
    retains = conditions.truth(m, create if retain is None else retain, call.at)
    may_be_among_unknown_arguments = call.loose and retain is None
    if isinstance(retains, bool) and not may_be_among_unknown_arguments:
        current.frees = not retains
    else:
        current.frees = None
    # A handler outside the loop does not count, since the error still ends the training.
    current.caught = m.catching is not None and m.catching >= len(m.turns)
    return current


def _run(m: Machine, current: Pass) -> None:
    if current.roots and all(root.live == MAYBE for root in current.roots):
        unseen_modules.infer_roles(m, current)
    current.walk = Walk(current.roots, m.guard.facts)
    crossed = faults.crossed_nodes(current, current.walk)
    fault = faults.find_fault(current, crossed, m.tape.passes)
    if fault:
        m.tape.faults.append(fault)
    m.tape.passes.append(current)
    for node in crossed:
        if not node.weight:
            if not fault and not node.passes:
                _plan_third_iteration(m, node)
            node.passes = (*node.passes[-faults.EARLIER_PASSES :], current)
        elif current.accumulates:
            node.weight.pending = current
            m.tape.holding.add(node.weight)


def _plan_third_iteration(m: Machine, node: Node) -> None:
    """If the node was built in an earlier iteration and is first freed now, the next iteration may fail on it."""
    if not m.turns or not node.turns or node.turns[-1] is m.turns[-1]:
        return
    for turn in m.turns:
        if turn.number > 1 and turn not in node.turns and node.turn_of(turn.loop):
            turn.loop.again = True
