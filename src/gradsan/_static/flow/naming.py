"""Recording the names that values get, so that a finding can use the words of the program."""

from __future__ import annotations

import ast

from gradsan._static.flow.frames import Function
from gradsan._static.flow.guards import ABSENT, Value, arms
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.values import (
    Instance,
    Layer,
    Library,
    Map,
    Optimizer,
    Seq,
    Tensor,
    Unknown,
    contents,
    is_constant,
)
from gradsan._static.graph import LEAF, OUTSIDE, Binding, Node
from gradsan._static.moments import Moment

# A finding uses only a node's early names, and a value that is passed round a loop can get any number of them.
_MOST_BINDINGS = 12


def record_name(
    interp: Interpreter, at: ast.AST, target: ast.AST, how: str, value: Value, old: Value = None
) -> Binding | None:
    """Record that a value got a name, in place of the `old` value. Gives the binding, if the value has a graph."""
    kind = type(value)
    if kind is Tensor or kind is Unknown:
        node = value.node
        if value.weight or value.alias or (kind is Unknown and value.role == "module"):
            interp.record.named.append((Moment(interp, at), target, value))
        if node is None or node is OUTSIDE or node.kind is LEAF or value.members:
            return None
        nodes = [node]
    elif is_constant(value) or kind is Function or kind is Library:
        return None
    else:
        if kind in (Layer, Instance, Optimizer, Map, Seq):
            interp.record.named.append((Moment(interp, at), target, value))
        held = (item.node for item in contents(value) if isinstance(item, Tensor) and not item.members)
        nodes = [node for node in held if node and node is not OUTSIDE and node.kind is not LEAF]
        if not nodes:
            return None
    binding = record_binding(interp, at, target, how, nodes)
    if old is not None and old is not ABSENT and interp.iterations:
        for arm in arms(old):
            if type(arm) is Tensor and arm.weight and arm.node is arm.weight.node:
                binding.replaced = arm.weight
    return binding


def record_binding(interp: Interpreter, at: ast.AST, target: ast.AST, how: str, nodes: list[Node]) -> Binding:
    binding = Binding(interp, at, target, how, nodes)
    interp.record.bindings.append(binding)
    for node in nodes:
        if len(node.bindings) < _MOST_BINDINGS:
            node.bindings += (binding,)
    return binding
