"""What `copy.deepcopy` makes of each sort of value."""

from __future__ import annotations

import ast

from gradsan._static.flow.guards import Cond, Phi, Value
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Instance, Layer, Map, Seq, Tensor, Unknown
from gradsan._static.graph import OUTSIDE
from gradsan._static.pytorch import tensors


def copied(m: Machine, value: Value, at: ast.AST, copies: dict[int, Value]) -> Value:
    """What copy.deepcopy gives. `copies` has those made so far, by the id of the original, since values form cycles."""
    m.count_values(1)
    if id(value) in copies:
        return copies[id(value)]
    kind = type(value)
    result = value
    if kind is Instance:
        copies[id(value)] = result = Instance(value.of, m.guard)
        result.training = value.training
        result.attributes = {name: copied(m, item, at, copies) for name, item in value.attributes.items()}
    elif kind is Layer:
        copies[id(value)] = result = Layer(value.name, value.made)
        result.inplace = value.inplace
        result.training = value.training
        result.weight = copied(m, value.weight, at, copies)
        result.children = copied(m, value.children, at, copies)
    elif kind is Seq:
        copies[id(value)] = result = m.new_sequence([], value.kind, exact=value.exact)
        result.fields = value.fields
        result.items = [copied(m, item, at, copies) for item in value.items]
    elif kind is Map:
        copies[id(value)] = result = Map({}, value.exact, m.guard)
        result.modules = value.modules
        result.entries = {key: copied(m, item, at, copies) for key, item in value.entries.items()}
    elif kind is Phi:
        result = Phi(value.cond, copied(m, value.yes, at, copies), copied(m, value.no, at, copies))
    elif kind is Tensor:
        copies[id(value)] = result = _copied_tensor(m, value, at)
    elif kind is Unknown and not value.number:
        copies[id(value)] = result = Unknown()
        result.given = value.given
    return result


def _copied_tensor(m: Machine, tensor: Tensor, at: ast.AST) -> Tensor:
    result = Tensor(OUTSIDE if tensor.node and tensor.node.live else None)
    if tensor.weight:
        tensors.leaf(m, at, result)
        result.parameter = tensor.parameter
        if tensor.node is None:  # The original is frozen.
            result.node = None
        elif tensor.node is not tensor.weight.node:  # The original may be frozen.
            result.node = m.choice(Cond(at), result.node, None, at)
    return result
