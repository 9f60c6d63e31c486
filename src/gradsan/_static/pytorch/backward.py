"""Backward passes: their arguments, and what each one crosses and frees."""

from __future__ import annotations

import ast

from gradsan._static.flow import conditions
from gradsan._static.flow.guards import Truth, Value
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.values import Call, Seq, Tensor, Unknown, contents
from gradsan._static.graph import CUT, MAYBE, NO, OP, OPAQUE, OUTSIDE, BackwardCall, GraphWalk, Node
from gradsan._static.pytorch import faults, tensors, unseen_modules, updates
from gradsan._static.syntax import first_argument

# The position of `allow_unused` among the arguments of autograd.grad.
_ALLOW_UNUSED = 6


def backward(interp: Interpreter, call: Call, subject: ast.AST | None, framework: str = "") -> None:
    """`torch.autograd.backward(tensors, grad_tensors, retain_graph, create_graph, inputs)`."""
    current = _start(interp, call, call.get(0, "tensors"), retain_position=2)
    current.subject = subject
    current.framework = framework
    inputs = call.get(4, "inputs")
    if inputs is not None:
        current.targets = tensors.operands(interp, [inputs], call.at)
    _run(interp, current)


def grad(interp: Interpreter, call: Call) -> Value:
    """`torch.autograd.grad(outputs, inputs, grad_outputs, retain_graph, create_graph)`."""
    at = call.at
    inputs = call.get(1, "inputs")
    current = _start(interp, call, call.get(0, "outputs"), retain_position=3)
    current.subject = first_argument(at)
    current.targets = tensors.operands(interp, [inputs], at)
    current.accumulates = False
    current.strict = not _may_allow_unused(call)
    for item in contents(inputs):
        if isinstance(item, Tensor):
            for weight in updates.weights_of(item):
                weight.grad_accessed = True
    _run(interp, current)
    creates_graph = conditions.truth(interp, call.get(4, "create_graph", Unknown() if call.open_ended else False), at)
    if type(inputs) is Seq:
        return Seq([_gradient(interp, current, creates_graph) for _ in inputs.items], "tuple", inputs.exact)
    return Seq([_gradient(interp, current, creates_graph)], "tuple", exact=type(inputs) is Tensor)


def _may_allow_unused(call: Call) -> bool:
    by_keyword = "allow_unused" in call.keywords or "materialize_grads" in call.keywords
    return by_keyword or call.open_ended or len(call.arguments) > _ALLOW_UNUSED


def _gradient(interp: Interpreter, current: BackwardCall, creates_graph: Truth) -> Tensor:
    """One of the results of autograd.grad."""
    if creates_graph is True:
        requires_grad = max((root.requires_grad for root in current.roots), default=NO)
        node = Node(interp, current.at, OP, "grad", current.roots, requires_grad)
    elif creates_graph is False:
        node = Node(interp, current.at, CUT, "grad", current.roots, NO)
    else:
        node = Node(interp, current.at, OPAQUE, "grad", current.roots, MAYBE)
    node.cause = current
    return Tensor(node)


def _start(interp: Interpreter, call: Call, outputs: Value, retain_position: int) -> BackwardCall:
    """Read the arguments that backward and autograd.grad have in common."""
    roots = [node for node in tensors.operands(interp, [outputs], call.at) if node is not OUTSIDE]
    current = BackwardCall(interp, call.at, roots)
    retain = call.get(retain_position, "retain_graph", call.keywords.get("retain_variables"))
    create = call.get(retain_position + 1, "create_graph", False)
    if retain is not None and create is False and isinstance(call.at, ast.Call):
        current.retain = next((word for word in call.at.keywords if word.arg == "retain_graph"), None)
    retains = conditions.truth(interp, create if retain is None else retain, call.at)
    may_be_among_unknown_arguments = call.open_ended and retain is None
    if isinstance(retains, bool) and not may_be_among_unknown_arguments:
        current.frees = not retains
    else:
        current.frees = None
    # A handler outside the loop does not count, since the error still ends the training.
    current.caught = interp.catching is not None and interp.catching >= len(interp.iterations)
    return current


def _run(interp: Interpreter, current: BackwardCall) -> None:
    if current.roots and all(root.requires_grad == MAYBE for root in current.roots):
        unseen_modules.infer_roles(interp, current)
    current.walk = GraphWalk(current.roots, interp.guard.facts)
    crossed = faults.crossed_nodes(current, current.walk)
    fault = faults.find_fault(current, crossed, interp.record.passes)
    if fault:
        interp.record.faults.append(fault)
    interp.record.passes.append(current)
    for node in crossed:
        if not node.weight:
            if not fault and not node.passes:
                _plan_third_iteration(interp, node)
            node.passes = (*node.passes[-faults.EARLIER_PASSES :], current)
        elif current.accumulates:
            node.weight.pending = current
            interp.record.weights_with_grad.add(node.weight)


def _plan_third_iteration(interp: Interpreter, node: Node) -> None:
    """If the node was built in an earlier iteration and is first freed now, the next iteration may fail on it."""
    if not interp.iterations or not node.iterations or node.iterations[-1] is interp.iterations[-1]:
        return
    for iteration in interp.iterations:
        if iteration.number > 1 and iteration not in node.iterations and node.iteration_of(iteration.loop):
            iteration.loop.needs_third_iteration = True
