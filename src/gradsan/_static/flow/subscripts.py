"""Reading an item of a list, dict, tensor or any other value."""

from __future__ import annotations

import ast

from gradsan._static.flow import definitions, unseen_code
from gradsan._static.flow.guards import ABSENT, Cond, Phi, Truth, Value, arms, either, settled
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import (
    Call,
    Instance,
    Layer,
    Map,
    Seq,
    Special,
    Tensor,
    Unknown,
    is_constant,
    is_module,
    number,
)
from gradsan._static.graph import OUTSIDE
from gradsan._static.pytorch import tensors


def presence(value: Value, at: ast.AST) -> Truth:
    """Whether an entry is in its container."""
    if type(value) is not Phi:
        return value is not ABSENT
    yes, no = presence(value.yes, at), presence(value.no, at)
    if isinstance(yes, bool) and isinstance(no, bool):
        return yes if yes == no else (value.cond, yes)
    return Cond(at), True


def only_if_present(entry: Value, value: Value, at: ast.AST) -> Value:
    present = presence(entry, at)
    return either(present, value, ABSENT) if not isinstance(present, bool) else value if present else ABSENT


def keys_of(table: Map) -> list[Value]:
    return [only_if_present(value, key, ast.Pass()) for key, value in table.entries.items() if value is not ABSENT]


def get_item(m: Machine, value: Value, index: Value, at: ast.AST) -> Value:
    kind = type(value)
    if kind is Tensor:
        return tensors.indexed(m, at, value, index)
    if kind is Unknown:
        known = is_constant(index) or bool(value.attributes and index in value.attributes)
        return unseen_code.unseen_member(m, value, index, at) if known else _element(m, value, at)
    if kind is Phi:
        if all(type(arm) is Tensor for arm in arms(value)):
            return tensors.indexed(m, at, m.merged(value, at), index)
        return m.spread(value, lambda arm: get_item(m, arm, index, at))
    if kind is Seq or (kind is Layer and value.children):
        return _from_sequence(m, value if kind is Seq else value.children, index, at)
    if kind is Map:
        return from_mapping(m, value, index, ABSENT, at)
    if kind is Instance:
        return definitions.call_if_defined(m, value, "__getitem__", [index], at)
    if kind is Special and value.kind in ("pieces", "Subset"):
        return get_item(m, value.parts[0], index, at)
    if kind is Special and value.kind == "TensorDataset":
        m.count_values(len(value.parts))
        return Seq([get_item(m, part, Tensor(None), at) for part in value.parts], "tuple")
    return number() if is_constant(value) else m.opaque(at, [value])


def _element(m: Machine, value: Unknown, at: ast.AST) -> Unknown:
    item = tensors.part(m, at, value)
    item.drawn = value.drawn
    return item


def _from_sequence(m: Machine, sequence: Seq, index: Value, at: ast.AST) -> Value:
    if type(index) is int:
        return sample_at(m, sequence, index, at)
    if type(index) is Special and index.kind == "slice":
        m.count_values(len(sequence.items))
        bounds = index.parts
        if sequence.exact and all(bound is None or type(bound) is int for bound in bounds) and bounds[2:] != (0,):
            return Seq(sequence.items[slice(*bounds or [None])], sequence.kind, True, m.guard, m.turns)
        whole = all(bound is None for bound in bounds[:2]) or all(map(is_module, sequence.items))
        return Seq(
            list(sequence.items) if whole else [m.opaque(at, [sequence])], sequence.kind, False, m.guard, m.turns
        )
    if type(index) is Unknown and index.drawn:
        return sample_at(m, sequence, 0, at)
    if type(index) is Unknown and index.index and index.index[0] is not None:
        return sample_at(m, sequence, index.index[0] + index.index[1], at)
    return sample_at(m, sequence, len(sequence.items), at)


def sample_at(m: Machine, sequence: Seq, position: int, at: ast.AST) -> Value:
    """An item at a position that may lie beyond the samples."""
    items = sequence.items
    if -len(items) <= position < len(items):
        item = settled(items[position], m.guard.facts)
        if item is not ABSENT and presence(item, at) is True:
            return item
    result = m.opaque(at, [sequence])
    if items and all(is_module(item) for item in items):
        result.role, result.node = "module", OUTSIDE
    return result


def from_mapping(m: Machine, table: Map, key: Value, default: Value, at: ast.AST) -> Value:
    entry = settled(table.entries.get(key, ABSENT), m.guard.facts)
    if entry is not ABSENT:
        present = presence(entry, at)
        return entry if isinstance(present, bool) or default is ABSENT else m.bounded(either(present, entry, default))
    if not is_constant(key) and isinstance(at, ast.Subscript | ast.Call):
        # A table that is written and read by one key expression, in successive iterations, is meant to hit.
        asked = at.slice if isinstance(at, ast.Subscript) else at.args[0] if at.args else at
        for stored, moment in reversed(table.stores.items()):
            earlier = any(turn not in moment.turns and moment.turn_of(turn.loop) for turn in m.turns)
            if earlier and stored in table.entries and ast.dump(moment.at) == ast.dump(asked):
                return settled(table.entries[stored], m.guard.facts)
    missing = table.exact and (is_constant(key) or not table.entries)
    if table.factory is not None and default is ABSENT:
        made = m.call(table.factory, Call(at, [], {}))
        if not missing and not is_constant(made):
            unseen_code.forget(m, [table], at)
        table.entries[key], table.exact = made, table.exact and is_constant(key)
        return made if missing or not is_constant(made) else m.opaque(at, [table])
    if missing and default is not ABSENT:
        return default
    values = list(table.entries.values())
    if values and len(values) <= 2 and all(is_module(value) for value in values) and not table.modules:
        return values[0] if len(values) == 1 else either((Cond(at), True), *values)
    result = m.opaque(at, [table, default])
    result.given = True
    if table.modules:
        result.role, result.node = "module", OUTSIDE
    return result


def weak_update(m: Machine, new: Value, old: Value, at: ast.AST) -> Value:
    """An entry that a write may have replaced."""
    return m.bounded(either((Cond(at), True), new, old))


def delete_item(m: Machine, holder: Value, index: Value) -> None:
    at = m.frame.source.tree
    if type(holder) is Phi:
        m.spread(holder, lambda arm: delete_item(m, arm, index))
    elif type(holder) is Map and index in holder.entries:
        holder.entries[index] = m.written(holder.guard, ABSENT, holder.entries[index])
    elif type(holder) is Map:
        holder.entries = {key: weak_update(m, ABSENT, held, at) for key, held in holder.entries.items()}
    elif type(holder) is Seq:
        holder.emptied += (m.time,)
        if type(index) is Special and all(bound is None for bound in index.parts):
            left = [m.written(holder.guard, ABSENT, item) for item in holder.items]
        else:
            left = [weak_update(m, ABSENT, item, at) for item in holder.items]
        holder.items = [item for item in left if item is not ABSENT]
        holder.exact = not holder.items
