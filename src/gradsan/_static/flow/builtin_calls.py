"""Calls of Python's builtin functions."""

from __future__ import annotations

import ast

from gradsan._static.flow import attributes, conditions, definitions, iterables, mappings, subscripts, unseen_code
from gradsan._static.flow.frames import Class
from gradsan._static.flow.guards import ABSENT, Cond, Phi, Value, arms
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import (
    Call,
    Instance,
    Library,
    Map,
    Seq,
    Special,
    Tensor,
    Unknown,
    histories,
    is_constant,
    is_module,
    number,
)
from gradsan._static.graph import VIEW, behind
from gradsan._static.pytorch import modules, tensor_methods, tensors

_SEQUENCES = frozenset(["list", "tuple", "set", "frozenset", "deque"])


def new_sequence(m: Machine, name: str, call_: Call) -> Seq:
    made = iterables.collected(m, call_.get(0, "iterable", Seq([], "list")), name, call_.at)
    made.limit = call_.get(1, "maxlen")
    made.bounded = made.limit is not None
    return made


def call_builtin(m: Machine, name: str, call_: Call) -> Value:
    at, first = call_.at, call_.get(0)
    if name == "print":
        return None
    if name == "range":
        return Special("range", *call_.arguments) if call_.arguments else Unknown(None)
    if name == "len":
        if type(first) is Seq and first.exact:
            return len(first.items)
        length = number()
        length.periodic = True
        return length if type(first) in (Seq, Map, Instance, Phi) else m.known.setdefault(("len", first), length)
    if name == "enumerate":
        return Special("enumerate", call_.get(0, "iterable"), call_.get(1, "start", 0))
    if name == "zip":
        return _transposed(m, first, at) if call_.loose else Special("zip", *call_.arguments)
    if name in _SEQUENCES:
        return new_sequence(m, name, call_)
    if name == "dict":
        return mappings.dictionary(m, call_)
    if name in ("float", "int"):
        return first if type(first) in (int, float) else Unknown(tensors.cut(m, at, "item", call_.arguments))
    if name == "bool":
        return conditions.as_value(conditions.truth(m, first, at))
    if name in ("str", "repr", "round", "format", "id", "hash", "any", "all"):
        return number()
    if name == "sum" and call_.arguments:
        total = tensors.apply(m, at, "add", [iterables.collected(m, first, "list", at), call_.get(1, "start")])
        return Unknown(total.node)
    if name == "abs" and type(first) is Tensor:
        return tensors.apply(m, at, "abs", [first])
    if name == "reversed":
        made = iterables.collected(m, first, "list", at) if type(first) is Seq else None
        return Seq(made.items[::-1], "list", made.exact) if made else Unknown(m.opaque(at, [first]).node)
    if name in ("map", "filter") and len(call_.arguments) > 1:
        rows = iterables.collected(m, Special("zip", *call_.arguments[1:]), "list", at)
        if name == "filter":
            return call_.arguments[1]
        mapped = [m.call(first, Call(at, getattr(row, "items", [Unknown()]), {})) for row in rows.items]
        return Seq(mapped, "list", rows.exact, m.guard, m.turns)
    if name == "next":
        if type(first) is Special and first.kind in ("generator", "iterator"):
            return _next(m, first, at)
        source = iterables.stream(m, first, at)
        return source.item(0, True) if source.length != 0 else Unknown()
    return _reflection(m, name, call_)


def _next(m: Machine, iterator: Special, at: ast.AST) -> Value:
    """A generator is run once, ahead of time. So of what it yields, only older graphs can be trusted."""
    key = ("next", iterator)
    if key not in m.known:
        start = m.time
        items = iterables.collected(m, iterator, "list", at)
        fresh = [node for node in behind(histories(items)) if node.time > start and node.kind is not VIEW]
        m.known[key] = [Seq([m.opaque(at, [items])], "list", False) if fresh else items, -1]
    m.known[key][1] += 1
    items, position = m.known[key]
    return subscripts.get_item(m, items, position, at)


def _reflection(m: Machine, name: str, call_: Call) -> Value:
    at, first, second = call_.at, call_.get(0), call_.get(1)
    if name == "super":
        owner, receiver = first if type(first) is Class else m.frame.owner, m.frame.receiver
        of = receiver.of if type(receiver) is Instance else receiver if type(receiver) is Class else None
        if of is None or owner not in of.lineage:
            return Unknown()
        return Special("super", receiver, of.lineage[of.lineage.index(owner) + 1 :])
    if name == "isinstance":
        kinds = second.items if type(second) is Seq else [second]
        return conditions.is_instance(m, first, [kind.name if type(kind) is Library else kind for kind in kinds], at)
    if name == "type" and type(first) is Seq and not first.fields:
        return Library(f"builtins.{first.kind}")
    if (
        name == "getattr"
        and type(first) is Library
        and first.name in ("torch.nn", "torch.optim")
        and not is_constant(second)
    ):
        return Library(f"{first.name}.<any>")
    if name in ("getattr", "hasattr") and type(second) is str:
        has = _has(m, first, second, at)
        if name == "hasattr":
            return has
        if has is False and len(call_.arguments) > 2:
            return call_.arguments[2]
        return attributes.get(m, first, second, at)
    if name == "vars":
        return unseen_code.call_unseen_code(m, call_)
    if name in ("setattr", "delattr"):
        if type(second) is not str or not isinstance(at, ast.Call):
            return unseen_code.call_unseen_code(m, call_)
        attributes.store(m, first, second, call_.get(2, "", ABSENT), at.args[1] if len(at.args) > 1 else at, at)
        return None
    return NotImplemented


def _has(m: Machine, value: Value, name: str, at: ast.AST) -> Value:
    if type(value) is Instance and value.of:
        present = subscripts.presence(value.attributes.get(name, ABSENT), at)
        if present is False and definitions.class_member(m, value.of.lineage, name) is not ABSENT:
            return True
        if present is not False or not (value.of.open or (is_module(value) and name in modules.METHODS)):
            return conditions.as_value(present)
    if type(value) is Tensor and name in tensor_methods.METHODS:
        return True
    return m.known.setdefault(("has", value, name), conditions.as_value((Cond(at), True)))


def _transposed(m: Machine, rows: Value, at: ast.AST) -> Value:
    """`zip(*rows)`, where the number of rows is not known."""
    shapes = [arm for row in getattr(rows, "items", ()) for arm in arms(row)]
    if not shapes or not all(
        type(row) is Seq and row.exact and len(row.items) == len(shapes[0].items) for row in shapes
    ):
        return m.opaque(at, [rows])
    columns = range(len(shapes[0].items))
    m.count_values(len(columns) * len(rows.items))
    picked = [[subscripts.get_item(m, row, i, at) for row in rows.items if type(row) is Seq] for i in columns]
    rest = [m.opaque(at, [rows])] * any(type(row) is not Seq for row in rows.items)
    return Seq([Seq(column + rest, "tuple", False) for column in picked], "list")
