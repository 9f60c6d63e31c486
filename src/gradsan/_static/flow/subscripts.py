"""Reading and deleting the items of a list, dict, tensor or any other value."""

from __future__ import annotations

import ast
import re

from gradsan._static.flow import definitions, unseen_code
from gradsan._static.flow.guards import ABSENT, Condition, Phi, Truth, Value, arms, either, resolved
from gradsan._static.flow.interpreter import Interpreter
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
from gradsan._static.moments import Moment
from gradsan._static.pytorch import tensors
from gradsan._static.syntax import first_argument

_VARIABLE_IN_DUMP = re.compile(r"Name\(id='\w+'")
# A dict of this many modules that is read with an unknown key gives one or the other, which a Phi can express.
_MOST_MODULES_TO_CHOOSE_FROM = 2


def presence(value: Value, at: ast.AST) -> Truth:
    """Whether an entry is in its container."""
    if type(value) is not Phi:
        return value is not ABSENT
    yes, no = presence(value.yes, at), presence(value.no, at)
    if isinstance(yes, bool) and isinstance(no, bool):
        return yes if yes == no else (value.cond, yes)
    return Condition(at), True


def only_if_present(entry: Value, value: Value, at: ast.AST) -> Value:
    """The value on the paths where the entry is in its container, and ABSENT on the others."""
    present = presence(entry, at)
    if isinstance(present, bool):
        return value if present else ABSENT
    return either(present, value, ABSENT)


def if_present(interp: Interpreter, entry: Value, value: Value, otherwise: Value, at: ast.AST) -> Value:
    """The value, with `otherwise` as its alternative if it depends on a condition whether the entry is there."""
    present = presence(entry, at)
    if isinstance(present, bool):
        return value
    return interp.widened(either(present, value, otherwise))


def keys_of(table: Map) -> list[Value]:
    return [only_if_present(value, key, ast.Pass()) for key, value in table.entries.items() if value is not ABSENT]


def get_item(interp: Interpreter, value: Value, index: Value, at: ast.AST) -> Value:
    kind = type(value)
    if kind is Tensor:
        return tensors.indexed(interp, at, value, index)
    if kind is Unknown:
        known = is_constant(index) or bool(value.attributes and index in value.attributes)
        return unseen_code.unseen_member(interp, value, index, at) if known else _element(interp, value, at)
    if kind is Phi:
        if all(type(arm) is Tensor for arm in arms(value)):
            return tensors.indexed(interp, at, interp.merged(value, at), index)
        return interp.map_arms(value, lambda arm: get_item(interp, arm, index, at))
    if kind is Seq or (kind is Layer and value.children):
        return _from_sequence(interp, value if kind is Seq else value.children, index, at)
    if kind is Map:
        return from_mapping(interp, value, index, ABSENT, at)
    if kind is Instance:
        return definitions.call_if_defined(interp, value, "__getitem__", [index], at)
    if kind is Special and value.kind in ("pieces", "Subset"):
        return get_item(interp, value.parts[0], index, at)
    if kind is Special and value.kind == "TensorDataset":
        interp.count_values(len(value.parts))
        return Seq([get_item(interp, part, Tensor(None), at) for part in value.parts], "tuple")
    return number() if is_constant(value) else interp.opaque(at, [value])


def _element(interp: Interpreter, value: Unknown, at: ast.AST) -> Unknown:
    item = tensors.part(interp, at, value)
    item.random_index = value.random_index
    return item


def _from_sequence(interp: Interpreter, sequence: Seq, index: Value, at: ast.AST) -> Value:
    if type(index) is int:
        return sample_at(interp, sequence, index, at)
    if is_special(index, "slice"):
        return _sliced(interp, sequence, index.parts, at)
    if type(index) is Unknown and index.random_index:  # A random index can hit any item, so the first stands for all.
        return sample_at(interp, sequence, 0, at)
    position = counter_value(index)
    if position is None:  # A position beyond the known items gives an unknown one.
        position = len(sequence.items)
    return sample_at(interp, sequence, position, at)


def _sliced(interp: Interpreter, sequence: Seq, bounds: tuple[Value, ...], at: ast.AST) -> Seq:
    """`bounds` are the start, stop and step. For `...` there are none."""
    interp.count_values(len(sequence.items))
    has_zero_step = bounds[2:] == (0,)
    if sequence.exact and all(bound is None or type(bound) is int for bound in bounds) and not has_zero_step:
        items = sequence.items[slice(*bounds)] if bounds else sequence.items[:]
        return interp.new_sequence(items, sequence.kind)
    keeps_samples = all(bound is None for bound in bounds[:2]) or all(map(is_module, sequence.items))
    samples = list(sequence.items) if keeps_samples else [interp.opaque(at, [sequence])]
    return interp.new_sequence(samples, sequence.kind, exact=False)


def sample_at(interp: Interpreter, sequence: Seq, position: int, at: ast.AST) -> Value:
    """An item at a position that may lie beyond the samples."""
    items = sequence.items
    if -len(items) <= position < len(items):
        item = resolved(items[position], interp.guard.facts)
        if item is not ABSENT and presence(item, at) is True:
            return item
    result = interp.opaque(at, [sequence])
    if items and all(is_module(item) for item in items):
        result.role = "module"
        result.node = OUTSIDE
    return result


def from_mapping(interp: Interpreter, table: Map, key: Value, default: Value, at: ast.AST) -> Value:
    """`table.get(key, default)`, or `table[key]` if the default is ABSENT."""
    entry = resolved(table.entries.get(key, ABSENT), interp.guard.facts)
    if entry is not ABSENT:
        return entry if default is ABSENT else if_present(interp, entry, entry, default, at)
    if not is_constant(key) and isinstance(at, ast.Subscript | ast.Call):
        stored = _key_from_earlier_iteration(interp, table, at)
        if stored is not ABSENT:
            return resolved(table.entries[stored], interp.guard.facts)
    certainly_missing = table.exact and (is_constant(key) or not table.entries)
    if table.factory is not None and default is ABSENT:
        return _from_factory(interp, table, key, certainly_missing, at)
    if certainly_missing and default is not ABSENT:
        return default
    held = list(table.entries.values())
    if 0 < len(held) <= _MOST_MODULES_TO_CHOOSE_FROM and all(map(is_module, held)) and not table.modules:
        return held[0] if len(held) == 1 else either((Condition(at), True), *held)
    result = interp.opaque(at, [table, default])
    result.external = True
    if table.modules:
        result.role = "module"
        result.node = OUTSIDE
    return result


def _key_from_earlier_iteration(interp: Interpreter, table: Map, at: ast.Subscript | ast.Call) -> Value:
    """A table that is written and read by one key expression, in successive iterations, is meant to hit.

    Gives the key that was written in that way, or ABSENT.
    """
    asked = at.slice if isinstance(at, ast.Subscript) else first_argument(at)
    for key, moment in reversed(table.stores.items()):
        earlier = any(
            iteration not in moment.iterations and moment.iteration_of(iteration.loop)
            for iteration in interp.iterations
        )
        if earlier and key in table.entries and _is_same_key(interp, moment, asked or at):
            return key
    return ABSENT


def _is_same_key(interp: Interpreter, written: Moment, asked: ast.AST) -> bool:
    """Whether two key expressions have the same form, and variables that stand for the same thing."""
    writer = written.frame
    reader = interp.frame
    if _form(written.at) != _form(asked):
        return False
    # Each method of an object has variables of its own, so between two of them only the form can be compared.
    if writer.receiver is not None and writer.receiver is reader.receiver and writer.function is not reader.function:
        return True
    return writer.source.scopes.variables_in(written.at) == reader.source.scopes.variables_in(asked)


def _form(expression: ast.AST) -> str:
    """The expression without the names of its variables."""
    return _VARIABLE_IN_DUMP.sub("Name(", ast.dump(expression))


def _from_factory(interp: Interpreter, table: Map, key: Value, certainly_missing: bool, at: ast.AST) -> Value:
    """Read a key that a defaultdict is not known to have."""
    made = interp.call(table.factory, Call(at, [], {}))
    if not certainly_missing and not is_constant(made):  # The program may get, and change, any of the entries.
        unseen_code.forget(interp, [table], at)
    table.entries[key] = made
    table.exact &= is_constant(key)
    if certainly_missing or not is_constant(made):
        return made
    return interp.opaque(at, [table])


def weak_update(interp: Interpreter, new: Value, old: Value, at: ast.AST) -> Value:
    """The value of an entry that a write may or may not have replaced."""
    return interp.widened(either((Condition(at), True), new, old))


def delete_item(interp: Interpreter, holder: Value, index: Value) -> None:
    at = interp.frame.source.tree
    if type(holder) is Phi:
        interp.map_arms(holder, lambda arm: delete_item(interp, arm, index))
    elif type(holder) is Map and index in holder.entries:
        holder.entries[index] = interp.after_write(holder.guard, ABSENT, holder.entries[index])
    elif type(holder) is Map:
        holder.entries = {key: weak_update(interp, ABSENT, held, at) for key, held in holder.entries.items()}
    elif type(holder) is Seq:
        holder.emptied += (interp.time,)
        if type(index) is Special and all(bound is None for bound in index.parts):
            left = [interp.after_write(holder.guard, ABSENT, item) for item in holder.items]
        else:
            left = [weak_update(interp, ABSENT, item, at) for item in holder.items]
        holder.items = [item for item in left if item is not ABSENT]
        holder.exact = not holder.items
