"""Assignment to any target: a name, an attribute, an item, or a tuple of those."""

from __future__ import annotations

import ast

from gradsan._static.flow import (
    attributes,
    definitions,
    iterables,
    mappings,
    names,
    naming,
    sequences,
    subscripts,
    unseen_code,
)
from gradsan._static.flow.guards import ABSENT, ALWAYS, Phi, Value
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.values import Instance, Map, Seq, Tensor, Unknown, counter_value, is_constant, is_special
from gradsan._static.pytorch import tensors


def assign(interp: Interpreter, target: ast.expr, value: Value, at: ast.AST) -> None:
    if type(target) is ast.Name:
        names.store(interp, target, value, at)
    elif type(target) is ast.Attribute:
        attributes.store(interp, interp.eval(target.value), target.attr, value, target, at)
    elif type(target) is ast.Subscript:
        set_item(interp, interp.eval(target.value), interp.eval(target.slice), value, target, at)
    elif isinstance(target, ast.Tuple | ast.List):
        count = len(target.elts)
        star = next((i for i, part in enumerate(target.elts) if type(part) is ast.Starred), None)
        for part, item in zip(target.elts, iterables.unpack(interp, value, count, star, target), strict=True):
            assign(interp, part.value if type(part) is ast.Starred else part, item, at)


def set_item(
    interp: Interpreter, holder: Value, index: Value, value: Value, target: ast.Subscript, at: ast.AST
) -> None:
    kind = type(holder)
    if kind is Phi:
        interp.map_arms(holder, lambda arm: set_item(interp, arm, index, value, target, at))
    elif kind is Tensor:
        tensors.write(interp, at, target, holder, "copy", [value])
    elif kind is Instance:
        definitions.call_if_defined(interp, holder, "__setitem__", [index, value], at)
    elif kind is Map:
        old = holder.entries.get(index)
        mappings.put(interp, holder, index, value, target.slice)
        naming.record_name(interp, at, target, "item", value, old)
    elif kind is Seq:
        _set_in_sequence(interp, holder, index, value, at)
        naming.record_name(interp, at, target, "item", value)
    else:
        interp.record.escaped += tensors.operands(interp, [value], at)
        if kind is Unknown:
            old = unseen_code.unseen_member(interp, holder, index, at)
            # An unknown index may replace any of the items that were known.
            others = holder.attributes if is_constant(index) else {}
            holder.attributes = others | {index: interp.after_write(ALWAYS, value, old)}
            naming.record_name(interp, at, target, "item", value)


def _set_in_sequence(interp: Interpreter, sequence: Seq, index: Value, value: Value, at: ast.AST) -> None:
    if is_special(index, "slice"):
        subscripts.delete_item(interp, sequence, index)
        sequences.extend(interp, sequence, value, at, None)
        return
    items = sequence.items
    position = index if type(index) is int else counter_value(index)
    if position is None:
        maybe_replaced = range(len(items))
    elif type(index) is Unknown and index.loop_index and index.loop_index.last:
        # The iterations that are not followed would go on to the later items.
        maybe_replaced = range(max(position + 1, 0), len(items))
    else:
        maybe_replaced = range(0)
    for other in maybe_replaced:
        items[other] = subscripts.weak_update(interp, value, items[other], at)
    if position is not None and -len(items) <= position < len(items):
        items[position] = interp.after_write(sequence.guard, value, items[position])
    elif not maybe_replaced:
        items.append(subscripts.weak_update(interp, value, ABSENT, at))
        sequence.exact = False
