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
    unseen_code,
)
from gradsan._static.flow.guards import ABSENT, Literal, Phi, Value, either, negated, opposite, resolved
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.limits import LONGEST_TEXT
from gradsan._static.flow.values import Call, Map, Special, Tensor, Unknown, is_constant, is_special, number
from gradsan._static.pytorch import tensors

_SEQUENCE_KINDS = {ast.Tuple: "tuple", ast.List: "list", ast.Set: "set"}


def _constant(interp: Interpreter, node: ast.Constant) -> Value:
    if is_constant(node.value):
        return node.value
    return Special("slice") if node.value is ... else number()


def _name(interp: Interpreter, node: ast.Name) -> Value:
    value = interp.frame.variables.get(node.id, ABSENT)
    if value is ABSENT:
        value = names.lookup(interp, interp.frame, node.id)
    if type(value) is Phi:
        value = resolved(value, interp.guard.facts)
        return Unknown() if value is ABSENT else value
    return value


def _attribute(interp: Interpreter, node: ast.Attribute) -> Value:
    return attributes.get(interp, interp.eval(node.value), node.attr, node)


def _subscript(interp: Interpreter, node: ast.Subscript) -> Value:
    return subscripts.get_item(interp, interp.eval(node.value), interp.eval(node.slice), node)


def _slice(interp: Interpreter, node: ast.Slice) -> Value:
    bounds = [interp.eval(part) if part else None for part in (node.lower, node.upper, node.step)]
    return Special("slice", *bounds)


def _sequence(interp: Interpreter, node: ast.List | ast.Tuple | ast.Set) -> Value:
    items = []
    exact = True
    for element in node.elts:
        if type(element) is ast.Starred:
            inner = iterables.collect(interp, interp.eval(element.value), "list", element)
            items += inner.items
            exact &= inner.exact
        else:
            items.append(HANDLERS[type(element)](interp, element))
    return interp.new_sequence(items, _SEQUENCE_KINDS[type(node)], exact=exact)


def _dict(interp: Interpreter, node: ast.Dict) -> Value:
    table = Map({}, True, interp.guard)
    for key, value in zip(node.keys, node.values, strict=True):
        if key is None:
            mappings.merge(interp, table, interp.eval(value), value)
            continue
        name = interp.eval(key)
        table.exact &= is_constant(name)
        entry = interp.eval(value)
        table.entries[name] = entry
        if isinstance(entry, Tensor):
            naming.record_name(interp, value, key, "entry", entry)
    return table


def _call(interp: Interpreter, node: ast.Call) -> Value:
    function = node.func
    receiver = interp.eval(function.value if type(function) is ast.Attribute else function)
    arguments: list[Value] = []
    open_ended = False
    for argument in node.args:
        if type(argument) is ast.Starred:
            inner = iterables.collect(interp, interp.eval(argument.value), "list", argument)
            open_ended |= not inner.exact
            arguments += inner.items if inner.exact else [inner]
        else:
            arguments.append(HANDLERS[type(argument)](interp, argument))
    call = Call(node, arguments, {}, open_ended)
    for word in node.keywords:
        value = interp.eval(word.value)
        if word.arg:
            call.keywords[word.arg] = value
        elif type(value) is Map and value.exact:
            interp.count_values(len(value.entries))
            call.keywords |= {key: item for key, item in value.entries.items() if type(key) is str}
        else:
            call.open_ended = True
            call.keywords["**"] = value
    if type(function) is ast.Attribute:
        result = interp.call_method(receiver, function.attr, call)
    else:
        result = interp.call(receiver, call)
    # Of PyTorch's many hooks, on tensors, modules and optimizers, only a plain forward hook is followed.
    name = function.attr if type(function) is ast.Attribute else getattr(receiver, "name", "")
    if name.endswith("_hook") and not is_special(result, "hook"):
        unseen_code.lend(interp, call.values(), node)
    return result


def _binary(interp: Interpreter, node: ast.BinOp) -> Value:
    return arithmetic.binary(interp, type(node.op), interp.eval(node.left), interp.eval(node.right), node)


def _unary(interp: Interpreter, node: ast.UnaryOp) -> Value:
    value = interp.eval(node.operand)
    if type(node.op) is ast.Not:
        return conditions.as_value(negated(conditions.truth(interp, value, node.operand)))
    if type(node.op) is ast.Invert:
        return Tensor(None) if type(value) is Tensor else number()
    if type(value) in (int, float):
        return -value if type(node.op) is ast.USub else value
    result = tensors.apply(interp, node, "neg", [value])
    return result if type(value) is Tensor else Unknown(result.node)


def _boolean(interp: Interpreter, node: ast.BoolOp) -> Value:
    """`and` and `or`. Each operand is evaluated on the path where those before it have not ended the evaluation."""
    conjunction = type(node.op) is ast.And
    before = interp.guard
    undecided: list[tuple[Literal, Value]] = []
    short_circuits = False
    for operand in node.values:
        value = interp.eval(operand)
        truth = conditions.truth(interp, value, operand)
        if not isinstance(truth, bool):
            undecided.append((truth, value))
            interp.guard = interp.guard.also(truth if conjunction else opposite(truth))
        elif truth is not conjunction:
            short_circuits = True
            break
    interp.guard = before
    if not undecided:
        return value
    if not (is_constant(value) or type(value) is Unknown):  # The operands matter as objects, as in `model or Net()`.
        for literal, other in reversed(undecided):
            value = either(literal, value, other) if conjunction else either(literal, other, value)
        return interp.widened(value)
    if short_circuits:
        return value if type(value) is bool else number()
    literals = [literal for literal, _ in undecided]
    result = conditions.as_value(conditions.combined(interp, literals, conjunction, node))
    if type(result) is Unknown:  # The result is one of the operands, and so may have its history.
        result.node = interp.opaque(node, [other for _, other in undecided]).node
        result.number = False
    return result


def _compare(interp: Interpreter, node: ast.Compare) -> Value:
    left = interp.eval(node.left)
    for comparator in node.comparators:
        right = interp.eval(comparator)
    if len(node.comparators) > 1:
        return number()
    op = type(node.ops[0])
    has_tensor = type(left) is Tensor or type(right) is Tensor
    if has_tensor and right is not None and op not in (ast.Is, ast.IsNot, ast.In, ast.NotIn):
        return Tensor(tensors.cut(interp, node, "comparison", [left, right]))
    return conditions.as_value(conditions.compare(interp, op, left, right, node))


def _conditional(interp: Interpreter, node: ast.IfExp) -> Value:
    truth = conditions.truth(interp, interp.eval(node.test), node.test)
    if isinstance(truth, bool):
        return interp.eval(node.body if truth else node.orelse)
    then = interp.under(truth, lambda: interp.eval(node.body))
    otherwise = interp.under(opposite(truth), lambda: interp.eval(node.orelse))
    return interp.widened(either(truth, then, otherwise))


def _formatted(interp: Interpreter, node: ast.JoinedStr) -> Value:
    parts = [interp.eval(part.value if isinstance(part, ast.FormattedValue) else part) for part in node.values]
    if all(type(part) is str for part in parts) and sum(map(len, parts)) <= LONGEST_TEXT:
        return "".join(parts)
    return interp.memo.setdefault(("text", *parts), number())


def _named(interp: Interpreter, node: ast.NamedExpr) -> Value:
    value = interp.eval(node.value)
    assignment.assign(interp, node.target, value, node)
    return value


def _yield(interp: Interpreter, node: ast.Yield | ast.YieldFrom) -> Value:
    value = interp.eval(node.value) if node.value else None
    deliver = interp.frame.on_yield
    if deliver and type(node) is ast.YieldFrom:
        iterables.iterate(interp, node, value, deliver)
    elif deliver:
        deliver(value)
    return Unknown()


def _wrapper(interp: Interpreter, node: ast.Await | ast.Starred) -> Value:
    return interp.opaque(node, [interp.eval(node.value)])


def _lambda(interp: Interpreter, node: ast.Lambda) -> Value:
    return definitions.define_function(interp, node, interp.frame)


def _not_modelled(interp: Interpreter, node: ast.AST) -> Value:
    return number()


HANDLERS: dict[type, Callable[[Interpreter, Any], Value]] = {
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
