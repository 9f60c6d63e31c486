"""Making and changing dicts."""

from __future__ import annotations

import ast

from gradsan._static.flow import iterables, subscripts
from gradsan._static.flow.guards import ABSENT, Value
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.values import Call, Map, Seq, Special, external, is_constant
from gradsan._static.moments import Moment


def put(interp: Interpreter, table: Map, key: Value, value: Value, written: ast.AST) -> None:
    """`table[key] = value`, where `written` is the key's expression. An unknown key may replace any other entry."""
    table.snapshot = None
    if key not in table.entries and not is_constant(key):
        interp.count_values(len(table.entries))
        for other, held in table.entries.items():
            if other not in table.stores or table.stores[other].at is not written:
                table.entries[other] = subscripts.weak_update(interp, value, held, written)
    if not is_constant(key):
        table.exact = False
        table.stores[key] = Moment(interp, written)
    table.entries[key] = interp.after_write(table.guard, value, table.entries.get(key, ABSENT))


def merge(interp: Interpreter, table: Map, other: Value, at: ast.AST) -> None:
    """`table.update(other)`."""
    if type(other) is Map:
        interp.count_values(len(other.entries))
        for key, value in other.entries.items():
            old = table.entries.get(key, ABSENT)
            put(interp, table, key, subscripts.if_present(interp, value, value, old, at), at)
        table.exact &= other.exact
    elif type(other) is Seq or type(other) is Special:
        pairs = iterables.collect(interp, other, "list", at)
        for pair in pairs.items:
            key, value = iterables.unpack(interp, pair, 2, None, at)
            put(interp, table, key, value, at)
        table.exact &= pairs.exact
    else:
        put(interp, table, external(), interp.opaque(at, [other]), at)


def dictionary(interp: Interpreter, call: Call) -> Map:
    """`dict(...)`."""
    table = Map({}, not call.open_ended, interp.guard)
    if call.arguments:
        merge(interp, table, call.arguments[0], call.at)
        table.snapshot = getattr(call.arguments[0], "snapshot", None)
    table.entries |= call.keywords
    return table


def _view(interp: Interpreter, table: Map, name: str, at: ast.AST) -> Seq:
    """`keys()`, `values()` or `items()`."""
    interp.count_values(len(table.entries))
    entries = {key: value for key, value in table.entries.items() if value is not ABSENT}
    if name == "keys":
        items = subscripts.keys_of(table)
    elif name == "values":
        items = list(entries.values())
    else:
        items = [subscripts.only_if_present(value, Seq([key, value], "tuple"), at) for key, value in entries.items()]
    exact = table.exact and all(subscripts.presence(item, at) is True for item in items)
    return interp.new_sequence(items, exact=exact)


def mapping_method(interp: Interpreter, table: Map, name: str, call: Call) -> Value:
    at = call.at
    if name in ("keys", "values", "items"):
        return _view(interp, table, name, at)
    if name in ("get", "pop", "setdefault"):
        key = call.get(0)
        found = subscripts.from_mapping(interp, table, key, call.get(1), at)
        if name == "pop":
            subscripts.delete_item(interp, table, key)
        elif name == "setdefault":
            put(interp, table, key, found, at)
        return found
    if name == "update":
        merge(interp, table, dictionary(interp, call), at)
        return None
    if name == "copy":
        return dictionary(interp, Call(at, [table], {}))
    if name == "clear":
        for key in list(table.entries):
            subscripts.delete_item(interp, table, key)
        table.entries = {key: value for key, value in table.entries.items() if value is not ABSENT}
        table.exact = not table.entries
    return interp.opaque(at, [table])
