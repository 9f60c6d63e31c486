"""Lists, tuples and dicts: their items, and what their methods do."""

from __future__ import annotations

import ast

from gradsan._static.flow import attributes, calls, loops, names
from gradsan._static.flow.guards import ABSENT, ALWAYS, Cond, Phi, Truth, Value, arms, either, settled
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
    given,
    is_constant,
    is_module,
    number,
)
from gradsan._static.graph import OUTSIDE, Moment
from gradsan._static.pytorch import tensors

_LONGEST = 64  # a longer list, made by repeating or joining, keeps samples only


def presence(value: Value, at: ast.AST) -> Truth:
    """Whether an entry is in its container."""
    if type(value) is not Phi:
        return value is not ABSENT
    yes, no = presence(value.yes, at), presence(value.no, at)
    if isinstance(yes, bool) and isinstance(no, bool):
        return yes if yes == no else (value.cond, yes)
    return Cond(at), True


def _only_if(entry: Value, value: Value, at: ast.AST) -> Value:
    present = presence(entry, at)
    return either(present, value, ABSENT) if not isinstance(present, bool) else value if present else ABSENT


def keys(table: Map) -> list[Value]:
    return [_only_if(value, key, ast.Pass()) for key, value in table.entries.items() if value is not ABSENT]


def flattened(m: Machine, value: Phi, at: ast.AST) -> Value:
    """Alternative collections as one, whose items are alternatives."""
    if all(isinstance(arm, Tensor) or is_constant(arm) for arm in arms(value)):
        return m.merged(value, at)
    if value.yes in (None, ABSENT) or value.no in (None, ABSENT):
        return value.no if value.yes in (None, ABSENT) else value.yes
    yes, no = (m.under((value.cond, side), lambda: collected(m, value, "list", at)) for side in (True, False))
    if len(yes.items) == len(no.items):
        pairs = zip(yes.items, no.items, strict=True)
        return Seq([m.bounded(either((value.cond, True), a, b)) for a, b in pairs], "list", yes.exact and no.exact)
    items = [m.bounded(either((value.cond, side is yes), item, ABSENT)) for side in (yes, no) for item in side.items]
    return Seq(items[:_LONGEST], "list", False)


def collected(m: Machine, value: Value, kind: str, at: ast.AST) -> Seq:
    """A new sequence with the items of any iterable."""
    value = settled(value, m.guard.facts)
    if type(value) is Seq:
        m.count_values(len(value.items))
        return Seq(list(value.items), kind, value.exact, m.guard, m.turns)
    result = Seq([], kind, True, m.guard, m.turns)

    def add(item: Value) -> bool:
        result.items.append(m.written(result.guard, item, ABSENT))
        return False

    turns, result.exact = loops.iterate(m, at, value, add)
    turns.finish()
    return result


def unpack(m: Machine, value: Value, count: int, star: int | None, at: ast.AST) -> list[Value]:
    kind = type(value)
    if kind is Phi:
        if all(type(arm) is Tensor for arm in arms(value)):
            return unpack(m, m.merged(value, at), count, star, at)
        rows = m.spread(value, lambda arm: Seq(unpack(m, arm, count, star, at), "tuple"))
        return [get_item(m, rows, position, at) for position in range(count)]
    if kind is Tensor or kind is Unknown or (kind is Special and value.kind == "pieces"):
        return [get_item(m, value, position, at) for position in range(count)]
    found = value if kind is Seq else collected(m, value, "list", at)
    items = found.items
    if found.exact and star is None and len(items) == count:
        return items
    if found.exact and star is not None and len(items) >= count - 1:
        m.count_values(len(items))
        end = len(items) - (count - star - 1)
        return [*items[:star], Seq(items[star:end], "list", True, m.guard, m.turns), *items[end:]]
    return [_sample(m, found, position, at) if position != star else found for position in range(count)]


def _sample(m: Machine, sequence: Seq, position: int, at: ast.AST) -> Value:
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


def get_item(m: Machine, value: Value, index: Value, at: ast.AST) -> Value:
    kind = type(value)
    if kind is Tensor:
        return tensors.indexed(m, at, value, index)
    if kind is Unknown:
        known = is_constant(index) or bool(value.attributes and index in value.attributes)
        return attributes.unseen_member(m, value, index, at) if known else _element(m, value, at)
    if kind is Phi:
        if all(type(arm) is Tensor for arm in arms(value)):
            return tensors.indexed(m, at, m.merged(value, at), index)
        return m.spread(value, lambda arm: get_item(m, arm, index, at))
    if kind is Seq or (kind is Layer and value.children):
        return _from_sequence(m, value if kind is Seq else value.children, index, at)
    if kind is Map:
        return _from_mapping(m, value, index, ABSENT, at)
    if kind is Instance:
        return calls.special(m, value, "__getitem__", [index], at)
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
        return _sample(m, sequence, index, at)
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
        return _sample(m, sequence, 0, at)
    if type(index) is Unknown and index.index and index.index[0] is not None:
        return _sample(m, sequence, index.index[0] + index.index[1], at)
    return _sample(m, sequence, len(sequence.items), at)


def _from_mapping(m: Machine, table: Map, key: Value, default: Value, at: ast.AST) -> Value:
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
        made = calls.call(m, table.factory, Call(at, [], {}))
        if not missing and not is_constant(made):
            calls.forget(m, [table], at)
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


def _blur(m: Machine, new: Value, old: Value, at: ast.AST) -> Value:
    """An entry that a write may have replaced."""
    return m.bounded(either((Cond(at), True), new, old))


def put(m: Machine, table: Map, key: Value, value: Value, written: ast.AST) -> None:
    table.snapshot = None
    if key not in table.entries and not is_constant(key):
        m.count_values(len(table.entries))
        for other, held in table.entries.items():
            if other not in table.stores or table.stores[other].at is not written:
                table.entries[other] = _blur(m, value, held, written)
    if not is_constant(key):
        table.exact = False
        table.stores[key] = Moment(m, written)
    table.entries[key] = m.written(table.guard, value, table.entries.get(key, ABSENT))


def set_item(m: Machine, holder: Value, index: Value, value: Value, target: ast.Subscript, at: ast.AST) -> None:
    kind = type(holder)
    if kind is Phi:
        m.spread(holder, lambda arm: set_item(m, arm, index, value, target, at))
    elif kind is Tensor:
        tensors.write(m, at, target, holder, "copy", [value])
    elif kind is Instance:
        calls.special(m, holder, "__setitem__", [index, value], at)
    elif kind is Map:
        old = holder.entries.get(index)
        put(m, holder, index, value, target.slice)
        names.note(m, at, target, "item", value, old)
    elif kind is Seq:
        _set_in_sequence(m, holder, index, value, at)
        names.note(m, at, target, "item", value)
    else:
        m.tape.escaped += tensors.operands(m, [value], at)
        if kind is Unknown:
            old = attributes.unseen_member(m, holder, index, at)
            holder.attributes = (holder.attributes if is_constant(index) else {}) | {
                index: m.written(ALWAYS, value, old)
            }
            names.note(m, at, target, "item", value)


def _set_in_sequence(m: Machine, sequence: Seq, index: Value, value: Value, at: ast.AST) -> None:
    items, position, rest = sequence.items, None, range(len(sequence.items))
    if type(index) is Special and index.kind == "slice":
        delete_item(m, sequence, index)
        extend(m, sequence, value, at, None)
        return
    if type(index) is int:
        position, rest = index, range(0)
    elif type(index) is Unknown and index.index and index.index[0] is not None:
        position = index.index[0] + index.index[1]
        rest = range(max(position + 1, 0), len(items)) if index.index[2] else range(0)
    for other in rest:
        items[other] = _blur(m, value, items[other], at)
    if position is not None and -len(items) <= position < len(items):
        items[position] = m.written(sequence.guard, value, items[position])
    elif not rest:
        items.append(_blur(m, value, ABSENT, at))
        sequence.exact = False


def delete_item(m: Machine, holder: Value, index: Value) -> None:
    at = m.frame.source.tree
    if type(holder) is Phi:
        m.spread(holder, lambda arm: delete_item(m, arm, index))
    elif type(holder) is Map and index in holder.entries:
        holder.entries[index] = m.written(holder.guard, ABSENT, holder.entries[index])
    elif type(holder) is Map:
        holder.entries = {key: _blur(m, ABSENT, held, at) for key, held in holder.entries.items()}
    elif type(holder) is Seq:
        holder.emptied += (m.time,)
        if type(index) is Special and all(bound is None for bound in index.parts):
            left = [m.written(holder.guard, ABSENT, item) for item in holder.items]
        else:
            left = [_blur(m, ABSENT, item, at) for item in holder.items]
        holder.items = [item for item in left if item is not ABSENT]
        holder.exact = not holder.items


def append(m: Machine, sequence: Seq, value: Value, at: ast.AST, target: ast.AST | None) -> None:
    entry = m.written(sequence.guard, value, ABSENT)
    if type(sequence.limit) is int and sequence.limit <= _LONGEST:  # the older items may fall out
        sequence.items = [_blur(m, ABSENT, item, at) for item in sequence.items[-_LONGEST:]]
    sequence.items.append(entry)
    sequence.exact &= sequence.limit is None
    if entry is not value or not all(turn.loop.exact or turn in sequence.turns for turn in m.turns):
        sequence.exact = False
    if target is not None and (binding := names.note(m, at, target, "append", value)):
        binding.container = sequence


def extend(m: Machine, sequence: Seq, values: Value, at: ast.AST, target: ast.AST | None) -> None:
    more = collected(m, values, "list", at)
    for item in more.items[:_LONGEST]:
        append(m, sequence, item, at, target)
    sequence.exact &= more.exact and len(more.items) <= _LONGEST


def joined(m: Machine, op: type, left: Value, right: Value, at: ast.AST) -> Value:
    """`+` and `*` with a sequence."""
    sequence, other = (left, right) if type(left) is Seq else (right, left)
    if op is ast.Add:
        first, second = (collected(m, side, sequence.kind, at) for side in (left, right))
        items, exact = first.items + second.items, first.exact and second.exact
    elif op is ast.Mult:
        exact = sequence.exact and type(other) is int and other <= 8
        items = sequence.items * (max(other, 0) if exact else 2)
    else:
        return number() if op is ast.Mod else m.opaque(at, [left, right])
    m.tape.complete &= len(items) <= _LONGEST or all(map(is_constant, items))
    return Seq(items[:_LONGEST], sequence.kind, exact and len(items) <= _LONGEST, m.guard, m.turns)


def record(m: Machine, fields: tuple[str, ...], call: Call) -> Seq:
    """A named tuple."""
    values = [call.get(position, name, Unknown()) for position, name in enumerate(fields)]
    made = Seq([m.opaque(call.at, call.values()) for _ in fields] if call.loose else values, "tuple")
    made.fields = fields
    return made


def _receiver(at: ast.AST) -> ast.AST | None:
    return at.func.value if isinstance(at, ast.Call) and isinstance(at.func, ast.Attribute) else None


def sequence_method(m: Machine, sequence: Seq, name: str, call: Call) -> Value:
    at = call.at
    if name in ("append", "appendleft", "add", "insert"):
        append(m, sequence, call.get(name == "insert"), at, _receiver(at))
        if call.get(0) == 0 if name == "insert" else name == "appendleft":
            sequence.items.insert(0, sequence.items.pop())
    elif name in ("extend", "update"):
        extend(m, sequence, call.get(0), at, _receiver(at))
    elif name == "clear":
        delete_item(m, sequence, Special("slice"))
    elif name == "copy":
        return collected(m, sequence, sequence.kind, at)
    elif name == "reverse":
        sequence.items.reverse()
    elif name in ("pop", "popleft", "remove"):
        if name == "pop" and not call.arguments and sequence.items and m.guard is sequence.guard and sequence.exact:
            return sequence.items.pop()
        sequence.bounded = True
        delete_item(m, sequence, None)
    return None if name in ("append", "extend", "clear") else m.opaque(at, [sequence, *call.values()])


def merge(m: Machine, table: Map, other: Value, at: ast.AST) -> None:
    """`table.update(other)`."""
    if type(other) is Map:
        m.count_values(len(other.entries))
        for key, value in other.entries.items():
            present = presence(value, at)
            old = table.entries.get(key, ABSENT)
            put(m, table, key, value if isinstance(present, bool) else m.bounded(either(present, value, old)), at)
        table.exact &= other.exact
    elif type(other) is Seq or type(other) is Special:
        pairs = collected(m, other, "list", at)
        for pair in pairs.items:
            key, value = unpack(m, pair, 2, None, at)
            put(m, table, key, value, at)
        table.exact &= pairs.exact
    else:
        put(m, table, given(), m.opaque(at, [other]), at)


def dictionary(m: Machine, call: Call) -> Map:
    """`dict(...)`."""
    table = Map({}, not call.loose, m.guard)
    if call.arguments:
        merge(m, table, call.arguments[0], call.at)
        table.snapshot = getattr(call.arguments[0], "snapshot", None)
    table.entries |= call.keywords
    return table


def mapping_method(m: Machine, table: Map, name: str, call: Call) -> Value:
    at, key = call.at, call.get(0)
    if name in ("keys", "values", "items"):
        m.count_values(len(table.entries))
        entries = {key: value for key, value in table.entries.items() if value is not ABSENT}
        pairs = [_only_if(value, Seq([key, value], "tuple"), at) for key, value in entries.items()]
        items = pairs if name == "items" else keys(table) if name == "keys" else list(entries.values())
        return Seq(items, "list", table.exact and all(presence(item, at) is True for item in items), m.guard, m.turns)
    if name in ("get", "pop", "setdefault"):
        found = _from_mapping(m, table, key, call.get(1), at)
        if name == "pop":
            delete_item(m, table, key)
        elif name == "setdefault":
            put(m, table, key, found, at)
        return found
    if name == "update":
        merge(m, table, dictionary(m, call), at)
        return None
    elif name == "clear":
        for key in list(table.entries):
            delete_item(m, table, key)
        table.entries = {key: value for key, value in table.entries.items() if value is not ABSENT}
        table.exact = not table.entries
    elif name == "copy":
        return dictionary(m, Call(at, [table], {}))
    return m.opaque(at, [table])
