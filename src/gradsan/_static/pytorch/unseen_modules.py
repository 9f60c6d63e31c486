"""Modules and loss functions whose source was not seen. Their role is inferred from how they are used."""

from __future__ import annotations

import ast

from gradsan._static.flow.guards import ALWAYS, Value
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.values import Call, Tensor, Unknown
from gradsan._static.graph import (
    CHOICE,
    LEAF,
    MAYBE,
    OP,
    OPAQUE,
    OUTSIDE,
    YES,
    BackwardCall,
    Node,
    choice_requires_grad,
    reachable,
    reachable_weights,
)
from gradsan._static.pytorch import tensors

# Once a role is inferred, the graphs of this many of the latest names are revised too. All would cost too much.
_REVISED_BINDINGS = 200


def unseen_module() -> Unknown:
    module = Unknown()
    module.role = "module"
    return module


def builds_module(name: str) -> bool:
    """Whether a library's function, by its dotted name, is known to give a module that can be trained."""
    home, _, short = name.rpartition(".")
    if short == "from_pretrained":
        return home.startswith("transformers.") and ("Model" in home or "For" in home)
    if home.startswith("torchvision.models"):
        return "Weights" not in name and "_utils" not in name
    return name == "timm.create_model" or (home.startswith("torch_geometric.nn") and short.endswith("Conv"))


def unseen_parameters(interp: Interpreter, module: Unknown, at: ast.AST) -> Tensor:
    """The one tensor that stands for all parameters of an unseen module. It is made when it is first needed."""
    if module.parameters is None:
        module.parameters = tensors.make_parameter(interp, at, Tensor(None))
        weight = module.parameters.weight
        assert weight
        weight.unseen = True
        # The real parameters were made before any use of them, outside all loops and conditions.
        weight.node.iterations = ()
        weight.node.time = -interp.time
        weight.node.guard = ALWAYS
    return module.parameters


def call_unseen(interp: Interpreter, callee: Unknown, call: Call) -> Value:
    """Call something that may be a module, a loss function, or neither."""
    at = call.at
    if not callee.role and isinstance(at, ast.Call) and interp.frame.source.used_as_module(at.func):
        callee.role = "module"
    inputs = tensors.operands(interp, call.values(), at)
    if interp.grad is False:
        return Unknown(tensors.build(interp, at, "layer", inputs, True) if callee.role else OUTSIDE)
    node = Node(interp, at, OPAQUE, "", inputs, MAYBE)
    if interp.grad is True:
        node.callee = callee
        if callee.role:
            apply_role(interp, node)
    return Unknown(node)


def apply_role(interp: Interpreter, node: Node) -> None:
    """Take an unseen call for what its callee's role says: it keeps the graph of its arguments."""
    callee = node.callee
    assert callee
    node.kind = OP
    node.op = "unseen"
    node.saves = True
    if callee.role == "module":
        weights = unseen_parameters(interp, callee, node.at)
        if weights.node is None or _is_within_frozen_module(callee):
            node.inputs = [*node.inputs, OUTSIDE]
        else:
            node.inputs = [*node.inputs, weights.node]
        node.saved = (weights.storage,)
    node.requires_grad = max((source.requires_grad for source in node.inputs), default=MAYBE)


def _is_within_frozen_module(module: Unknown) -> bool:
    owner = module.parent
    while owner:
        if owner.parameters is not None and owner.parameters.node is None:
            return True
        owner = owner.parent
    return False


def infer_roles(interp: Interpreter, current: BackwardCall) -> None:
    """The loss has no known source of gradient. Since backward is meant to work, unseen code must give it one.

    The unseen call nearest to the loss is taken for a loss function if its first argument has a
    graph or comes from another such call, and otherwise for the model.
    """
    opaque = {node for node in reachable(current.roots) if node.kind is OPAQUE}
    if reachable_weights(current.roots, seen=opaque):
        return
    inferred = False
    for node in _nearest_calls(current.roots, current):
        has_graph = any(source.requires_grad == YES for source in node.inputs)
        inner_calls = _nearest_calls(node.inputs[:1], current) if len(node.inputs) > 1 else []
        if inner_calls or has_graph:
            node.callee.role = node.callee.role or "loss"
            inferred = True
        if has_graph:
            continue
        for candidate in inner_calls or [node]:
            if candidate.callee.external and not candidate.callee.role:
                candidate.callee.role = "module"
                inferred = True
    if inferred:
        _revise(interp, current.roots)


def _revise(interp: Interpreter, roots: list[Node]) -> None:
    """Work out again which nodes require grad, oldest first, now that more callees have a role."""
    stored = [node for binding in interp.record.bindings[-_REVISED_BINDINGS:] for node in binding.nodes]
    for node in sorted(reachable(roots + stored), key=lambda node: node.time):
        if node.kind is OPAQUE and node.callee and node.callee.role:
            apply_role(interp, node)
        elif node.kind is CHOICE:
            node.requires_grad = choice_requires_grad(node)
        elif node.kind not in (OPAQUE, LEAF):
            node.requires_grad = max(source.requires_grad for source in node.inputs)


def _nearest_calls(roots: list[Node], current: BackwardCall) -> list[Node]:
    """The first unseen calls behind `roots` that were made in the iteration of the pass."""
    found = []
    seen = set()
    stack = roots[:]
    while stack:
        node = stack.pop()
        if node in seen or not node.requires_grad or node.iterations[: len(current.iterations)] != current.iterations:
            continue
        seen.add(node)
        if node.kind is not OPAQUE:
            stack += node.inputs
        elif node.callee:
            found.append(node)
    return found
