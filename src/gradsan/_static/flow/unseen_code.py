"""Code and objects whose source is not followed, and what must be forgotten once they are involved."""

from __future__ import annotations

import ast

from gradsan._static.flow.frames import Function
from gradsan._static.flow.guards import Value, arms, settled
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import (
    Call,
    Instance,
    Layer,
    Map,
    Optimizer,
    Partial,
    Seq,
    Tensor,
    Unknown,
    contents,
    histories,
    is_constant,
    is_module,
)
from gradsan._static.graph import OUTSIDE
from gradsan._static.pytorch import tensors, updates


def call_unseen_code(m: Machine, call_: Call, receiver: Value = None) -> Value:
    """A call of code that is not followed. It may do anything with what it is given."""
    values = call_.values()
    result = m.opaque(call_.at, [receiver, *values])
    m.tape.escaped += histories(result)
    forget(m, values, call_.at)
    return result


def forget(m: Machine, values: list[Value], at: ast.AST) -> None:
    """Give up what is known of the graphs and gradients that these objects hold."""
    for value in values:
        if is_constant(value) or isinstance(value, Tensor):
            continue
        if type(value) is Seq and value.kind == "tuple" and all(isinstance(item, Tensor) for item in value.items):
            continue
        for item in contents(value, objects=True):
            kind = type(item)
            tensor = item.weight if kind is Layer else item.parameters if kind is Unknown else item
            if type(tensor) is Tensor and tensor.weight:
                tensor.weight.handed_over = True
            elif kind is Optimizer:
                updates.clear(m, None)
                m.tape.unseen_update = True
            elif kind in (Function, Partial) and item is value:
                m.tape.complete &= not m.tape.passes and not m.turns
            elif kind is Instance or kind is Map:
                table = item.attributes if kind is Instance else item.entries
                table.update({key: _blurred(m, held, at) for key, held in table.items()})
            elif kind is Seq and item.kind != "modules":
                item.items = [_blurred(m, held, at) for held in item.items]
                item.exact &= item.kind == "tuple" or bool(item.items)
        if m.tape.holding and is_module(value):
            updates.clear(m, None)


def _blurred(m: Machine, value: Value, at: ast.AST) -> Value:
    held = [arm.node for arm in arms(value) if isinstance(arm, Tensor) and not arm.weight and not arm.members]
    nodes = [node for node in held if node and node.live and node is not OUTSIDE and node.inputs]
    m.tape.escaped += nodes
    return m.opaque(at, [value]) if nodes else value


def unseen_member(m: Machine, value: Unknown, key: Value, at: ast.AST) -> Value:
    """An attribute or item of something unknown. It is the same one each time."""
    if value.attributes is None:
        value.attributes = {}
    if key not in value.attributes:
        value.attributes[key] = found = tensors.part(m, at, value)
        found.parent, found.given = value, value.given or value.role == "module"
    return settled(value.attributes[key], m.guard.facts)
