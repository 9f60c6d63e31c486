"""Calls of Python's builtin functions."""

from __future__ import annotations

import ast

from gradsan._static.flow import attributes, conditions, definitions, iterables, mappings, subscripts, unseen_code
from gradsan._static.flow.frames import Class
from gradsan._static.flow.guards import ABSENT, Condition, Phi, Value, arms
from gradsan._static.flow.interpreter import Interpreter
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
    is_special,
    number,
)
from gradsan._static.graph import VIEW, reachable
from gradsan._static.pytorch import modules, tensor_methods, tensors

_SEQUENCES = frozenset(["list", "tuple", "set", "frozenset", "deque"])


def new_sequence(interp: Interpreter, name: str, call: Call) -> Seq:
    made = iterables.collect(interp, call.get(0, "iterable", Seq([], "list")), name, call.at)
    made.limit = call.get(1, "maxlen")
    made.bounded = made.limit is not None
    return made


def call_builtin(interp: Interpreter, name: str, call: Call) -> Value:
    """The result of a builtin function, or NotImplemented if it is not modelled."""
    at = call.at
    first = call.get(0)
    if name == "print":
        return None
    if name == "range":
        return Special("range", *call.arguments) if call.arguments else Unknown(None)
    if name == "len":
        return _length(interp, first)
    if name == "enumerate":
        return Special("enumerate", call.get(0, "iterable"), call.get(1, "start", 0))
    if name == "zip":
        return _transposed(interp, first, at) if call.open_ended else Special("zip", *call.arguments)
    if name in _SEQUENCES:
        return new_sequence(interp, name, call)
    if name == "dict":
        return mappings.dictionary(interp, call)
    if name in ("float", "int"):
        return first if type(first) in (int, float) else Unknown(tensors.cut(interp, at, "item", call.arguments))
    if name == "bool":
        return conditions.as_value(conditions.truth(interp, first, at))
    if name in ("str", "repr", "round", "format", "id", "hash", "any", "all"):
        return number()
    if name == "sum" and call.arguments:
        terms = iterables.collect(interp, first, "list", at)
        return Unknown(tensors.apply(interp, at, "add", [terms, call.get(1, "start")]).node)
    if name == "abs" and type(first) is Tensor:
        return tensors.apply(interp, at, "abs", [first])
    if name == "reversed":
        if type(first) is not Seq:
            return interp.opaque(at, [first])
        copy = iterables.collect(interp, first, "list", at)
        return Seq(copy.items[::-1], "list", copy.exact)
    if name in ("map", "filter") and len(call.arguments) > 1:
        rows = iterables.collect(interp, Special("zip", *call.arguments[1:]), "list", at)
        if name == "filter":
            return call.arguments[1]
        mapped = [interp.call(first, Call(at, getattr(row, "items", [Unknown()]), {})) for row in rows.items]
        return interp.new_sequence(mapped, exact=rows.exact)
    if name == "next":
        return _next(interp, first, at)
    return _reflection(interp, name, call)


def _length(interp: Interpreter, value: Value) -> Value:
    if type(value) is Seq and value.exact:
        return len(value.items)
    length = number()
    length.periodic = True
    if type(value) in (Seq, Map, Instance, Phi):  # It may have changed since its length was last taken.
        return length
    return interp.memo.setdefault(("len", value), length)


def _next(interp: Interpreter, iterator: Value, at: ast.AST) -> Value:
    if not is_special(iterator, "generator", "iterator"):
        source = iterables.stream(interp, iterator, at)
        return source.item(0, True) if source.length != 0 else Unknown()
    key = ("next", iterator)
    if key not in interp.memo:
        interp.memo[key] = _run_ahead(interp, iterator, at), 0
    items, position = interp.memo[key]
    interp.memo[key] = items, position + 1
    return subscripts.get_item(interp, items, position, at)


def _run_ahead(interp: Interpreter, iterator: Special, at: ast.AST) -> Seq:
    """All the items of an iterator. A generator runs ahead of time, so only older graphs among them can be trusted."""
    start = interp.time
    items = iterables.collect(interp, iterator, "list", at)
    if any(node.time > start and node.kind is not VIEW for node in reachable(histories(items))):
        return Seq([interp.opaque(at, [items])], "list", exact=False)
    return items


def _reflection(interp: Interpreter, name: str, call: Call) -> Value:
    """The builtins that deal with types and attributes. NotImplemented for any other."""
    at = call.at
    first = call.get(0)
    second = call.get(1)
    if name == "super":
        return _super(interp, first)
    if name == "isinstance":
        kinds = second.items if type(second) is Seq else [second]
        return conditions.is_instance(
            interp, first, [kind.name if type(kind) is Library else kind for kind in kinds], at
        )
    if name == "type" and type(first) is Seq and not first.fields:
        return Library(f"builtins.{first.kind}")
    is_catalogue = type(first) is Library and first.name in ("torch.nn", "torch.optim")
    if name == "getattr" and is_catalogue and not is_constant(second):  # A setting chooses a layer or an optimizer.
        return Library(f"{first.name}.<any>")
    if name in ("getattr", "hasattr") and type(second) is str:
        has = _has(interp, first, second, at)
        if name == "hasattr":
            return has
        default = call.arguments[2:]
        if has is False and default:
            return default[0]
        return attributes.get(interp, first, second, at)
    if name == "vars":
        return unseen_code.call_unseen_code(interp, call)
    if name in ("setattr", "delattr"):
        if type(second) is not str or not isinstance(at, ast.Call):
            return unseen_code.call_unseen_code(interp, call)
        target = at.args[1] if len(at.args) > 1 else at
        attributes.store(interp, first, second, call.get(2, default=ABSENT), target, at)
        return None
    return NotImplemented


def _super(interp: Interpreter, named_class: Value) -> Value:
    owner = named_class if type(named_class) is Class else interp.frame.owner
    receiver = interp.frame.receiver
    cls = receiver.cls if type(receiver) is Instance else receiver
    if type(cls) is not Class or owner not in cls.mro:
        return Unknown()
    return Special("super", receiver, cls.mro[cls.mro.index(owner) + 1 :])


def _has(interp: Interpreter, value: Value, name: str, at: ast.AST) -> Value:
    """`hasattr`."""
    if type(value) is Instance and value.cls:
        present = subscripts.presence(value.attributes.get(name, ABSENT), at)
        if present is not False:
            return conditions.as_value(present)
        if definitions.class_member(interp, value.cls.mro, name) is not ABSENT:
            return True
        may_inherit = value.cls.has_unseen_members or (is_module(value) and name in modules.METHODS)
        if not may_inherit:
            return False
    if type(value) is Tensor and name in tensor_methods.METHODS:
        return True
    return interp.memo.setdefault(("has", value, name), conditions.as_value((Condition(at), True)))


def _transposed(interp: Interpreter, rows: Value, at: ast.AST) -> Value:
    """`zip(*rows)`, where the number of rows is not known."""
    possible_rows = [arm for row in getattr(rows, "items", ()) for arm in arms(row)]
    if not all(type(row) is Seq and row.exact for row in possible_rows):
        return interp.opaque(at, [rows])
    widths = {len(row.items) for row in possible_rows}
    if len(widths) != 1:
        return interp.opaque(at, [rows])
    width = widths.pop()
    interp.count_values(width * len(rows.items))
    certain_rows = [row for row in rows.items if type(row) is Seq]
    columns = [[subscripts.get_item(interp, row, i, at) for row in certain_rows] for i in range(width)]
    any_item = interp.opaque(at, [rows])
    if len(certain_rows) < len(rows.items):
        for column in columns:
            column.append(any_item)
    return Seq([Seq(column, "tuple", exact=False) for column in columns], "list")
