"""Making and changing dicts."""

from __future__ import annotations

import ast

from gradsan._static.flow import iterables, subscripts
from gradsan._static.flow.guards import ABSENT, Value
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Call, Map, Seq, Special, given, is_constant
from gradsan._static.moments import Moment


def put(m: Machine, table: Map, key: Value, value: Value, written: ast.AST) -> None:
    """`table[key] = value`, where `written` is the key's expression. An unknown key may replace any other entry."""
    table.snapshot = None
    if key not in table.entries and not is_constant(key):
        m.count_values(len(table.entries))
        for other, held in table.entries.items():
            if other not in table.stores or table.stores[other].at is not written:
                table.entries[other] = subscripts.weak_update(m, value, held, written)
    if not is_constant(key):
        table.exact = False
        table.stores[key] = Moment(m, written)
    table.entries[key] = m.written(table.guard, value, table.entries.get(key, ABSENT))


def merge(m: Machine, table: Map, other: Value, at: ast.AST) -> None:
    """`table.update(other)`."""
    if type(other) is Map:
        m.count_values(len(other.entries))
        for key, value in other.entries.items():
            old = table.entries.get(key, ABSENT)
            put(m, table, key, subscripts.if_present(m, value, value, old, at), at)
        table.exact &= other.exact
    elif type(other) is Seq or type(other) is Special:
        pairs = iterables.collected(m, other, "list", at)
        for pair in pairs.items:
            key, value = iterables.unpack(m, pair, 2, None, at)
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


def _view(m: Machine, table: Map, name: str, at: ast.AST) -> Seq:
    """`keys()`, `values()` or `items()`."""
    m.count_values(len(table.entries))
    entries = {key: value for key, value in table.entries.items() if value is not ABSENT}
    if name == "keys":
        items = subscripts.keys_of(table)
    elif name == "values":
        items = list(entries.values())
    else:
        items = [subscripts.only_if_present(value, Seq([key, value], "tuple"), at) for key, value in entries.items()]
    exact = table.exact and all(subscripts.presence(item, at) is True for item in items)
    return m.new_sequence(items, exact=exact)


def mapping_method(m: Machine, table: Map, name: str, call: Call) -> Value:
    at = call.at
    if name in ("keys", "values", "items"):
        return _view(m, table, name, at)
    if name in ("get", "pop", "setdefault"):
        key = call.get(0)
        found = subscripts.from_mapping(m, table, key, call.get(1), at)
        if name == "pop":
            subscripts.delete_item(m, table, key)
        elif name == "setdefault":
            put(m, table, key, found, at)
        return found
    if name == "update":
        merge(m, table, dictionary(m, call), at)
        return None
    if name == "copy":
        return dictionary(m, Call(at, [table], {}))
    if name == "clear":
        for key in list(table.entries):
            subscripts.delete_item(m, table, key)
        table.entries = {key: value for key, value in table.entries.items() if value is not ABSENT}
        table.exact = not table.entries
    return m.opaque(at, [table])
