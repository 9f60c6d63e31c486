"""Code and objects whose source is not followed, and what must be forgotten once they are involved."""

from __future__ import annotations

import ast

from gradsan._static.flow.frames import Function
from gradsan._static.flow.guards import Phi, Value, arms, resolved
from gradsan._static.flow.interpreter import Interpreter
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
from gradsan._static.moments import Moment
from gradsan._static.pytorch import tensors, updates
from gradsan._static.record import Unfollowed

_MAY_HAVE_GRAPH = frozenset([Tensor, Unknown, Phi])


def call_unseen_code(interp: Interpreter, call: Call, receiver: Value = None) -> Value:
    """A call of code that is not followed. It may do anything with what it is given."""
    values = call.values()
    result = interp.opaque(call.at, [receiver, *values])
    interp.record.escaped += histories(result)
    forget(interp, values, call.at)
    lend(interp, values, call.at)
    return result


def lend(interp: Interpreter, values: list[Value], at: ast.AST) -> None:
    """Code that is not followed may keep these objects and functions, and change or call them at any later time."""
    moment = Moment(interp, at)
    for value in values:
        if is_constant(value) or isinstance(value, Tensor):
            continue
        for item in contents(value, objects=True, tensors=False):
            if type(item) is Instance:
                interp.record.lent.append((moment, item.attributes))
        for item in contents(value, tensors=False):
            may_call(interp, item, moment, is_kept=True)


def may_call(interp: Interpreter, callee: Value, moment: Moment, *, is_kept: bool) -> None:
    while type(callee) is Partial:
        callee = callee.function
    if type(callee) is Function:
        interp.record.unfollowed.append(Unfollowed(moment, callee.definition, callee.outer.source, is_kept))


def forget(interp: Interpreter, values: list[Value], at: ast.AST) -> None:
    """Give up what is known of the graphs and gradients that these objects hold."""
    for value in values:
        if is_constant(value) or isinstance(value, Tensor):
            continue
        if type(value) is Seq and value.kind == "tuple" and all(isinstance(item, Tensor) for item in value.items):
            continue
        if type(value) in (Function, Partial) and (interp.record.passes or interp.iterations):
            interp.record.complete = False  # Once training has begun, a callback may do any part of it.
        for item in contents(value, objects=True):
            _forget_one(interp, item, at)
        if interp.record.weights_with_grad and is_module(value):
            updates.clear(interp, None)


def _forget_one(interp: Interpreter, item: Value, at: ast.AST) -> None:
    kind = type(item)
    if kind is Unknown:
        if item.parameters:
            _forget_one(interp, item.parameters, at)
    elif kind is Instance or kind is Map:
        table = item.attributes if kind is Instance else item.entries
        for key, held in table.items():
            if type(held) in _MAY_HAVE_GRAPH:
                table[key] = _made_unknown(interp, held, at)
    elif kind is Seq and item.kind != "modules":
        item.items = [_made_unknown(interp, held, at) for held in item.items]
        if item.kind != "tuple" and not item.items:  # An empty list is probably handed over to be filled.
            item.exact = False
    elif kind is Layer:
        _forget_one(interp, item.weight, at)
    elif kind is Tensor and item.weight:
        item.weight.escaped = True
    elif kind is Optimizer:
        updates.clear(interp, None)
        interp.record.unseen_update = True


def _made_unknown(interp: Interpreter, value: Value, at: ast.AST) -> Value:
    """A held value after unseen code has had its holder. If it had a graph, that may now be used, cut or replaced."""
    nodes = []
    for arm in arms(value):
        if isinstance(arm, Tensor) and arm.node and arm.node.inputs:
            is_weight = arm.weight or arm.members
            if arm.node.requires_grad and not is_weight:
                nodes.append(arm.node)
    if not nodes:
        return value
    interp.record.escaped += nodes
    return interp.opaque(at, [value])


def unseen_member(interp: Interpreter, value: Unknown, key: Value, at: ast.AST) -> Value:
    """An attribute or item of something unknown. It is the same one each time."""
    if value.attributes is None:
        value.attributes = {}
    if key not in value.attributes:
        found = tensors.part(interp, at, value)
        found.parent = value
        found.external = value.external or value.role == "module"
        value.attributes[key] = found
    return resolved(value.attributes[key], interp.guard.facts)
