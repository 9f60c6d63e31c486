"""Reading and deleting the items of a list, dict, tensor or any other value."""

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
    counter_value,
    is_constant,
    is_module,
    is_special,
    number,
)
from gradsan._static.graph import OUTSIDE
from gradsan._static.pytorch import tensors
from gradsan._static.syntax import first_argument

# A dict of this many modules that is read with an unknown key gives one or the other, which a Phi can express.
_MOST_MODULES_TO_CHOOSE_FROM = 2


def presence(value: Value, at: ast.AST) -> Truth:
    """Whether an entry is in its container."""
    if type(value) is not Phi:
        return value is not ABSENT
    yes, no = presence(value.yes, at), presence(value.no, at)
    if isinstance(yes, bool) and isinstance(no, bool):
        return yes if yes == no else (value.cond, yes)
    return Cond(at), True


def only_if_present(entry: Value, value: Value, at: ast.AST) -> Value:
    """The value on the paths where the entry is in its container, and ABSENT on the others."""
    present = presence(entry, at)
    if isinstance(present, bool):
        return value if present else ABSENT
    return either(present, value, ABSENT)


def if_present(m: Machine, entry: Value, value: Value, otherwise: Value, at: ast.AST) -> Value:
    """The value, with `otherwise` as its alternative if it depends on a condition whether the entry is there."""
    present = presence(entry, at)
    if isinstance(present, bool):
        return value
    return m.bounded(either(present, value, otherwise))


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
    if is_special(index, "slice"):
        return _sliced(m, sequence, index.parts, at)
    if type(index) is Unknown and index.drawn:  # A random index can hit any item, so the first stands for all.
        return sample_at(m, sequence, 0, at)
    position = counter_value(index)
    if position is None:  # A position beyond the known items gives an unknown one.
        position = len(sequence.items)
    return sample_at(m, sequence, position, at)


def _sliced(m: Machine, sequence: Seq, bounds: tuple[Value, ...], at: ast.AST) -> Seq:
    """`bounds` are the start, stop and step. For `...` there are none."""
    m.count_values(len(sequence.items))
    has_zero_step = bounds[2:] == (0,)
    if sequence.exact and all(bound is None or type(bound) is int for bound in bounds) and not has_zero_step:
        items = sequence.items[slice(*bounds)] if bounds else sequence.items[:]
        return m.new_sequence(items, sequence.kind)
    keeps_samples = all(bound is None for bound in bounds[:2]) or all(map(is_module, sequence.items))
    samples = list(sequence.items) if keeps_samples else [m.opaque(at, [sequence])]
    return m.new_sequence(samples, sequence.kind, exact=False)


def sample_at(m: Machine, sequence: Seq, position: int, at: ast.AST) -> Value:
    """An item at a position that may lie beyond the samples."""
    items = sequence.items
    if -len(items) <= position < len(items):
        item = settled(items[position], m.guard.facts)
        if item is not ABSENT and presence(item, at) is True:
            return item
    result = m.opaque(at, [sequence])
    if items and all(is_module(item) for item in items):
        result.role = "module"
        result.node = OUTSIDE
    return result


def from_mapping(m: Machine, table: Map, key: Value, default: Value, at: ast.AST) -> Value:
    """`table.get(key, default)`, or `table[key]` if the default is ABSENT."""
    entry = settled(table.entries.get(key, ABSENT), m.guard.facts)
    if entry is not ABSENT:
        return entry if default is ABSENT else if_present(m, entry, entry, default, at)
    if not is_constant(key) and isinstance(at, ast.Subscript | ast.Call):
        stored = _key_from_earlier_iteration(m, table, at)
        if stored is not ABSENT:
            return settled(table.entries[stored], m.guard.facts)
    certainly_missing = table.exact and (is_constant(key) or not table.entries)
    if table.factory is not None and default is ABSENT:
        return _from_factory(m, table, key, certainly_missing, at)
    if certainly_missing and default is not ABSENT:
        return default
    held = list(table.entries.values())
    if 0 < len(held) <= _MOST_MODULES_TO_CHOOSE_FROM and all(map(is_module, held)) and not table.modules:
        return held[0] if len(held) == 1 else either((Cond(at), True), *held)
    result = m.opaque(at, [table, default])
    result.given = True
    if table.modules:
        result.role = "module"
        result.node = OUTSIDE
    return result


def _key_from_earlier_iteration(m: Machine, table: Map, at: ast.Subscript | ast.Call) -> Value:
    """A table that is written and read by one key expression, in successive iterations, is meant to hit.

    Gives the key that was written in that way, or ABSENT.
    """
    asked = at.slice if isinstance(at, ast.Subscript) else first_argument(at)
    for key, moment in reversed(table.stores.items()):
        earlier = any(turn not in moment.turns and moment.turn_of(turn.loop) for turn in m.turns)
        if earlier and key in table.entries and ast.dump(moment.at) == ast.dump(asked or at):
            return key
    return ABSENT


def _from_factory(m: Machine, table: Map, key: Value, certainly_missing: bool, at: ast.AST) -> Value:
    """Read a key that a defaultdict is not known to have."""
    made = m.call(table.factory, Call(at, [], {}))
    if not certainly_missing and not is_constant(made):  # The program may get, and change, any of the entries.
        unseen_code.forget(m, [table], at)
    table.entries[key] = made
    table.exact &= is_constant(key)
    if certainly_missing or not is_constant(made):
        return made
    return m.opaque(at, [table])


def weak_update(m: Machine, new: Value, old: Value, at: ast.AST) -> Value:
    """The value of an entry that a write may or may not have replaced."""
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
