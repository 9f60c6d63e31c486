"""What `copy.deepcopy` makes of each sort of value."""

from __future__ import annotations

import ast

from gradsan._static.flow.guards import Condition, Phi, Value
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.values import Instance, Layer, Map, Seq, Tensor, Unknown
from gradsan._static.graph import OUTSIDE
from gradsan._static.pytorch import tensors


def copied(interp: Interpreter, value: Value, at: ast.AST, copies: dict[int, Value]) -> Value:
    """What copy.deepcopy gives. `copies` has those made so far, by the id of the original, since values form cycles."""
    interp.count_values(1)
    if id(value) in copies:
        return copies[id(value)]
    kind = type(value)
    result = value
    if kind is Instance:
        copies[id(value)] = result = Instance(value.cls, interp.guard)
        result.training = value.training
        result.attributes = {name: copied(interp, item, at, copies) for name, item in value.attributes.items()}
    elif kind is Layer:
        copies[id(value)] = result = Layer(value.name, value.made)
        result.inplace = value.inplace
        result.training = value.training
        result.weight = copied(interp, value.weight, at, copies)
        result.children = copied(interp, value.children, at, copies)
    elif kind is Seq:
        copies[id(value)] = result = interp.new_sequence([], value.kind, exact=value.exact)
        result.fields = value.fields
        result.items = [copied(interp, item, at, copies) for item in value.items]
    elif kind is Map:
        copies[id(value)] = result = Map({}, value.exact, interp.guard)
        result.modules = value.modules
        result.entries = {key: copied(interp, item, at, copies) for key, item in value.entries.items()}
    elif kind is Phi:
        result = Phi(value.cond, copied(interp, value.yes, at, copies), copied(interp, value.no, at, copies))
    elif kind is Tensor:
        copies[id(value)] = result = _copied_tensor(interp, value, at)
    elif kind is Unknown and not value.number:
        copies[id(value)] = result = Unknown()
        result.external = value.external
    return result


def _copied_tensor(interp: Interpreter, tensor: Tensor, at: ast.AST) -> Tensor:
    result = Tensor(OUTSIDE if tensor.node and tensor.node.requires_grad else None)
    if tensor.weight:
        tensors.leaf(interp, at, result)
        result.parameter = tensor.parameter
        if tensor.node is None:  # The original is frozen.
            result.node = None
        elif tensor.node is not tensor.weight.node:  # The original may be frozen.
            result.node = interp.choice(Condition(at), result.node, None, at)
    return result
