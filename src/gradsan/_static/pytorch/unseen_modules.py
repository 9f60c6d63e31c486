"""Modules and loss functions whose source was not seen. Their role is inferred from how they are used."""

from __future__ import annotations

import ast

from gradsan._static.flow.guards import Value
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Call, Tensor, Unknown
from gradsan._static.graph import (
    CHOICE,
    LEAF,
    MAYBE,
    OP,
    OPAQUE,
    OUTSIDE,
    YES,
    Node,
    Pass,
    behind,
    choice_liveness,
    weights_behind,
)
from gradsan._static.pytorch import tensors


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


def unseen_parameters(m: Machine, module: Unknown, at: ast.AST) -> Tensor:
    if module.parameters is None:
        module.parameters = tensors.make_parameter(m, at, Tensor(None))
        assert module.parameters.weight
        module.parameters.weight.unseen = True
        module.parameters.weight.node.turns = ()
        module.parameters.weight.node.time = -m.time  # older than any use of it
        module.parameters.weight.node.guard = m.modules[next(iter(m.modules))].guard
    return module.parameters


def call_unseen(m: Machine, callee: Unknown, call: Call) -> Value:
    """Call something that may be a module, a loss function, or neither."""
    at = call.at
    if not callee.role and isinstance(at, ast.Call) and m.frame.source.used_as_module(at.func):
        callee.role = "module"
    inputs = tensors.operands(m, call.values(), at)
    if m.grad is False:
        return Unknown(tensors.build(m, at, "layer", inputs, True) if callee.role else OUTSIDE)
    node = Node(m, at, OPAQUE, "", inputs, MAYBE)
    if m.grad is True:
        node.callee = callee
        if callee.role:
            understand(m, node)
    return Unknown(node)


def understand(m: Machine, node: Node) -> None:
    """Take an unseen call for what its callee's role says: it keeps the graph of its arguments."""
    callee = node.callee
    assert callee
    node.kind, node.op, node.saves = OP, "unseen", True
    if callee.role == "module":
        weights = unseen_parameters(m, callee, node.at)
        owner, frozen = callee.parent, weights.node is None
        while owner and not frozen:
            frozen, owner = owner.parameters is not None and owner.parameters.node is None, owner.parent
        node.inputs = [*node.inputs, OUTSIDE if frozen or weights.node is None else weights.node]
        node.saved = (weights.storage,)
    node.live = max((source.live for source in node.inputs), default=MAYBE)


def infer_roles(m: Machine, current: Pass) -> None:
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
            understand(m, node)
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
