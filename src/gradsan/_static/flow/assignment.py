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
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Instance, Map, Seq, Tensor, Unknown, counter_value, is_constant, is_special
from gradsan._static.pytorch import tensors


def assign(m: Machine, target: ast.expr, value: Value, at: ast.AST) -> None:
    if type(target) is ast.Name:
        names.store(m, target, value, at)
    elif type(target) is ast.Attribute:
        attributes.store(m, m.eval(target.value), target.attr, value, target, at)
    elif type(target) is ast.Subscript:
        set_item(m, m.eval(target.value), m.eval(target.slice), value, target, at)
    elif isinstance(target, ast.Tuple | ast.List):
        count = len(target.elts)
        star = next((i for i, part in enumerate(target.elts) if type(part) is ast.Starred), None)
        for part, item in zip(target.elts, iterables.unpack(m, value, count, star, target), strict=True):
            assign(m, part.value if type(part) is ast.Starred else part, item, at)


def set_item(m: Machine, holder: Value, index: Value, value: Value, target: ast.Subscript, at: ast.AST) -> None:
    kind = type(holder)
    if kind is Phi:
        m.spread(holder, lambda arm: set_item(m, arm, index, value, target, at))
    elif kind is Tensor:
        tensors.write(m, at, target, holder, "copy", [value])
    elif kind is Instance:
        definitions.call_if_defined(m, holder, "__setitem__", [index, value], at)
    elif kind is Map:
        old = holder.entries.get(index)
        mappings.put(m, holder, index, value, target.slice)
        naming.record_name(m, at, target, "item", value, old)
    elif kind is Seq:
        _set_in_sequence(m, holder, index, value, at)
        naming.record_name(m, at, target, "item", value)
    else:
        m.tape.escaped += tensors.operands(m, [value], at)
        if kind is Unknown:
            old = unseen_code.unseen_member(m, holder, index, at)
            # An unknown index may replace any of the items that were known.
            others = holder.attributes if is_constant(index) else {}
            holder.attributes = others | {index: m.written(ALWAYS, value, old)}
            naming.record_name(m, at, target, "item", value)


def _set_in_sequence(m: Machine, sequence: Seq, index: Value, value: Value, at: ast.AST) -> None:
    if is_special(index, "slice"):
        subscripts.delete_item(m, sequence, index)
        sequences.extend(m, sequence, value, at, None)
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
        items[other] = subscripts.weak_update(m, value, items[other], at)
    if position is not None and -len(items) <= position < len(items):
        items[position] = m.written(sequence.guard, value, items[position])
    elif not maybe_replaced:
        items.append(subscripts.weak_update(m, value, ABSENT, at))
        sequence.exact = False
