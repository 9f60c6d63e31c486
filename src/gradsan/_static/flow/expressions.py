"""The value of each kind of expression."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from gradsan._static.flow import (
    arithmetic,
    assignment,
    attributes,
    conditions,
    definitions,
    iterables,
    loops,
    mappings,
    names,
    naming,
    subscripts,
)
from gradsan._static.flow.guards import ABSENT, Literal, Phi, Value, either, negated, opposite, settled
from gradsan._static.flow.limits import LONGEST_TEXT
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Call, Map, Special, Tensor, Unknown, is_constant, number
from gradsan._static.pytorch import tensors

_SEQUENCE_KINDS = {ast.Tuple: "tuple", ast.List: "list", ast.Set: "set"}


def _constant(m: Machine, node: ast.Constant) -> Value:
    if is_constant(node.value):
        return node.value
    return Special("slice") if node.value is ... else number()


def _name(m: Machine, node: ast.Name) -> Value:
    value = m.frame.variables.get(node.id, ABSENT)
    if value is ABSENT:
        value = names.lookup(m, m.frame, node.id)
    if type(value) is Phi:
        value = settled(value, m.guard.facts)
        return Unknown() if value is ABSENT else value
    return value


def _attribute(m: Machine, node: ast.Attribute) -> Value:
    return attributes.get(m, m.eval(node.value), node.attr, node)


def _subscript(m: Machine, node: ast.Subscript) -> Value:
    return subscripts.get_item(m, m.eval(node.value), m.eval(node.slice), node)


def _slice(m: Machine, node: ast.Slice) -> Value:
    bounds = [m.eval(part) if part else None for part in (node.lower, node.upper, node.step)]
    return Special("slice", *bounds)


def _sequence(m: Machine, node: ast.List | ast.Tuple | ast.Set) -> Value:
    items = []
    exact = True
    for element in node.elts:
        if type(element) is ast.Starred:
            inner = iterables.collected(m, m.eval(element.value), "list", element)
            items += inner.items
            exact &= inner.exact
        else:
            items.append(HANDLERS[type(element)](m, element))
    return m.new_sequence(items, _SEQUENCE_KINDS[type(node)], exact=exact)


def _dict(m: Machine, node: ast.Dict) -> Value:
    table = Map({}, True, m.guard)
    for key, value in zip(node.keys, node.values, strict=True):
        if key is None:
            mappings.merge(m, table, m.eval(value), value)
            continue
        name = m.eval(key)
        table.exact &= is_constant(name)
        entry = m.eval(value)
        table.entries[name] = entry
        if isinstance(entry, Tensor):
            naming.record_name(m, value, key, "entry", entry)
    return table


def _call(m: Machine, node: ast.Call) -> Value:
    function = node.func
    receiver = m.eval(function.value if type(function) is ast.Attribute else function)
    arguments: list[Value] = []
    loose = False
    for argument in node.args:
        if type(argument) is ast.Starred:
            inner = iterables.collected(m, m.eval(argument.value), "list", argument)
            loose |= not inner.exact
            arguments += inner.items if inner.exact else [inner]
        else:
            arguments.append(HANDLERS[type(argument)](m, argument))
    call = Call(node, arguments, {}, loose)
    for word in node.keywords:
        value = m.eval(word.value)
        if word.arg:
            call.keywords[word.arg] = value
        elif type(value) is Map and value.exact:
            m.count_values(len(value.entries))
            call.keywords |= {key: item for key, item in value.entries.items() if type(key) is str}
        else:
            call.loose = True
            call.keywords["**"] = value
    if type(function) is ast.Attribute:
        return m.call_method(receiver, function.attr, call)
    return m.call(receiver, call)


def _binary(m: Machine, node: ast.BinOp) -> Value:
    return arithmetic.binary(m, type(node.op), m.eval(node.left), m.eval(node.right), node)


def _unary(m: Machine, node: ast.UnaryOp) -> Value:
    value = m.eval(node.operand)
    if type(node.op) is ast.Not:
        return conditions.as_value(negated(conditions.truth(m, value, node.operand)))
    if type(node.op) is ast.Invert:
        return Tensor(None) if type(value) is Tensor else number()
    if type(value) in (int, float):
        return -value if type(node.op) is ast.USub else value
    result = tensors.apply(m, node, "neg", [value])
    return result if type(value) is Tensor else Unknown(result.node)


def _boolean(m: Machine, node: ast.BoolOp) -> Value:
    """`and` and `or`. Each operand is evaluated on the path where those before it have not ended the evaluation."""
    conjunction = type(node.op) is ast.And
    before = m.guard
    undecided: list[tuple[Literal, Value]] = []
    short_circuits = False
    for operand in node.values:
        value = m.eval(operand)
        truth = conditions.truth(m, value, operand)
        if not isinstance(truth, bool):
            undecided.append((truth, value))
            m.guard = m.guard.also(truth if conjunction else opposite(truth))
        elif truth is not conjunction:
            short_circuits = True
            break
    m.guard = before
    if not undecided:
        return value
    if not (is_constant(value) or type(value) is Unknown):  # The operands matter as objects, as in `model or Net()`.
        for literal, other in reversed(undecided):
            value = either(literal, value, other) if conjunction else either(literal, other, value)
        return m.bounded(value)
    if short_circuits:
        return value if type(value) is bool else number()
    literals = [literal for literal, _ in undecided]
    result = conditions.as_value(conditions.combined(m, literals, conjunction, node))
    if type(result) is Unknown:  # The result is one of the operands, and so may have its history.
        result.node = m.opaque(node, [other for _, other in undecided]).node
        result.number = False
    return result


def _compare(m: Machine, node: ast.Compare) -> Value:
    left = m.eval(node.left)
    right, *further = [m.eval(comparator) for comparator in node.comparators]
    if further:
        return number()
    op = type(node.ops[0])
    elementwise = op not in (ast.Is, ast.IsNot, ast.In, ast.NotIn) and right is not None
    if elementwise and Tensor in (type(left), type(right)):
        return Tensor(tensors.cut(m, node, "comparison", [left, right]))
    return conditions.as_value(conditions.compare(m, op, left, right, node))


def _conditional(m: Machine, node: ast.IfExp) -> Value:
    truth = conditions.truth(m, m.eval(node.test), node.test)
    if isinstance(truth, bool):
        return m.eval(node.body if truth else node.orelse)
    then = m.under(truth, lambda: m.eval(node.body))
    otherwise = m.under(opposite(truth), lambda: m.eval(node.orelse))
    return m.bounded(either(truth, then, otherwise))


def _formatted(m: Machine, node: ast.JoinedStr) -> Value:
    parts = [m.eval(part.value if isinstance(part, ast.FormattedValue) else part) for part in node.values]
    if all(type(part) is str for part in parts) and sum(map(len, parts)) <= LONGEST_TEXT:
        return "".join(parts)
    return m.known.setdefault(("text", *parts), number())


def _named(m: Machine, node: ast.NamedExpr) -> Value:
    value = m.eval(node.value)
    assignment.assign(m, node.target, value, node)
    return value


def _yield(m: Machine, node: ast.Yield | ast.YieldFrom) -> Value:
    value = m.eval(node.value) if node.value else None
    deliver = m.frame.on_yield
    if deliver and type(node) is ast.YieldFrom:
        iterables.iterate(m, node, value, deliver)
    elif deliver:
        deliver(value)
    return Unknown()


def _wrapper(m: Machine, node: ast.Await | ast.Starred) -> Value:
    return m.opaque(node, [m.eval(node.value)])


def _lambda(m: Machine, node: ast.Lambda) -> Value:
    return definitions.define_function(m, node, m.frame)


def _not_modelled(m: Machine, node: ast.AST) -> Value:
    return number()


HANDLERS: dict[type, Callable[[Machine, Any], Value]] = {
    **dict.fromkeys(ast.expr.__subclasses__(), _not_modelled),  # This covers whatever a newer Python adds.
    ast.Constant: _constant,
    ast.Name: _name,
    ast.Attribute: _attribute,
    ast.Subscript: _subscript,
    ast.Slice: _slice,
    ast.List: _sequence,
    ast.Tuple: _sequence,
    ast.Set: _sequence,
    ast.Dict: _dict,
    ast.Call: _call,
    ast.BinOp: _binary,
    ast.UnaryOp: _unary,
    ast.BoolOp: _boolean,
    ast.Compare: _compare,
    ast.IfExp: _conditional,
    ast.JoinedStr: _formatted,
    ast.NamedExpr: _named,
    ast.Yield: _yield,
    ast.YieldFrom: _yield,
    ast.Await: _wrapper,
    ast.Starred: _wrapper,
    ast.Lambda: _lambda,
    **dict.fromkeys((ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp), loops.comprehension),
}
