"""The value of each kind of expression."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable

from gradsan._static.flow import attributes, calls, conditions, containers, loops, names, statements
from gradsan._static.flow.guards import ABSENT, Literal, Phi, Value, arms, either, negated, settled
from gradsan._static.flow.limits import LONGEST_TEXT
from gradsan._static.flow.machine import EXPRESSIONS, Machine
from gradsan._static.flow.values import Call, Library, Map, Seq, Special, Tensor, Unknown, is_constant, number
from gradsan._static.graph import OUTSIDE
from gradsan._static.pytorch import tensors, updates

OPERATIONS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.MatMult: "matmul", ast.Pow: "pow"}
_FOLDED: dict[type, Callable[[Value, Value], Value]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}


def _constant(m: Machine, node: ast.Constant) -> Value:
    value = node.value
    return value if is_constant(value) else Special("slice") if value is ... else number()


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
    return containers.get_item(m, m.eval(node.value), m.eval(node.slice), node)


def _slice(m: Machine, node: ast.Slice) -> Value:
    return Special("slice", *[part and m.eval(part) for part in (node.lower, node.upper, node.step)])


def unpacked(m: Machine, elements: list[ast.expr]) -> tuple[list[Value], bool]:
    """The values of a list of expressions, and whether those are all that its `*`s hold."""
    values, exact = [], True
    for element in elements:
        if type(element) is ast.Starred:
            inner = containers.collected(m, m.eval(element.value), "list", element)
            values += inner.items
            exact &= inner.exact
        else:
            values.append(EXPRESSIONS[type(element)](m, element))
    return values, exact


def _sequence(m: Machine, node: ast.List | ast.Tuple | ast.Set) -> Value:
    items, exact = unpacked(m, node.elts)
    kind = "tuple" if type(node) is ast.Tuple else "list" if type(node) is ast.List else "set"
    return Seq(items, kind, exact, m.guard, m.turns)


def _dict(m: Machine, node: ast.Dict) -> Value:
    table = Map({}, True, m.guard)
    for key, value in zip(node.keys, node.values, strict=True):
        if key is None:
            containers.merge(m, table, m.eval(value), value)
            continue
        name = m.eval(key)
        table.exact &= is_constant(name)
        table.entries[name] = entry = m.eval(value)
        if isinstance(entry, Tensor):
            names.note(m, value, key, "entry", entry)
    return table


def _call(m: Machine, node: ast.Call) -> Value:
    function = node.func
    receiver = m.eval(function.value if type(function) is ast.Attribute else function)
    arguments: list[Value] = []
    loose = False
    for argument in node.args:
        if type(argument) is ast.Starred:
            inner = containers.collected(m, m.eval(argument.value), "list", argument)
            loose |= not inner.exact
            arguments += inner.items if inner.exact else [inner]
        else:
            arguments.append(EXPRESSIONS[type(argument)](m, argument))
    call = Call(node, arguments, {}, loose)
    for word in node.keywords:
        value = m.eval(word.value)
        if word.arg:
            call.keywords[word.arg] = value
        elif type(value) is Map and value.exact:
            m.count_values(len(value.entries))
            call.keywords |= {key: item for key, item in value.entries.items() if type(key) is str}
        else:
            call.loose, call.keywords["**"] = True, value
    if type(function) is ast.Attribute:
        return calls.method(m, receiver, function.attr, call)
    return calls.call(m, receiver, call)


def _binary(m: Machine, node: ast.BinOp) -> Value:
    return binary(m, type(node.op), m.eval(node.left), m.eval(node.right), node)


def binary(m: Machine, op: type, left: Value, right: Value, at: ast.AST) -> Value:
    kinds = type(left), type(right)
    if Phi in kinds:
        if all(isinstance(arm, Tensor) or is_constant(arm) for side in (left, right) for arm in arms(side)):
            left, right = (m.merged(side, at) if type(side) is Phi else side for side in (left, right))
            return binary(m, op, left, right, at)
        if kinds[0] is Phi:
            return m.spread(left, lambda arm: binary(m, op, arm, right, at))
        return m.spread(right, lambda arm: binary(m, op, left, arm, at))
    if Library in kinds:  # a constant, such as math.pi
        left, right = (
            m.known.setdefault(("constant", side.name), number()) if type(side) is Library else side
            for side in (left, right)
        )
        return binary(m, op, left, right, at)
    if Seq in kinds and Tensor not in kinds:
        return containers.joined(m, op, left, right, at)
    if kinds[0] is str:
        joins = op is ast.Add and kinds[1] is str
        return left + right if joins and max(len(left), len(right)) < LONGEST_TEXT else number()
    if is_constant(left) and is_constant(right):
        # In a loop, a number that changes takes many values that are not followed.
        if op in _FOLDED and not m.turns and all(kind in (int, float) for kind in kinds) and right:
            return _FOLDED[op](left, right) if abs(left) < 1e9 and abs(right) < 1e9 else number()
        return _computed(m, (op, left, right, m.time), left, right)
    if not all(kind is Tensor or kind is Unknown or kind in (int, float, bool) for kind in kinds):
        return m.opaque(at, [left, right])
    if Tensor not in kinds and all(getattr(side, "node", None) in (None, OUTSIDE) for side in (left, right)):
        return _computed(m, (op, left, right), left, right)
    if op not in OPERATIONS:
        return m.opaque(at, [left, right])
    if op is ast.Sub:
        updates.compared(m, at, left, right)
    result = tensors.apply(m, at, OPERATIONS[op], [left, right])
    return result if Tensor in kinds else Unknown(result.node)


def _computed(m: Machine, key: tuple[Value, ...], left: Value, right: Value) -> Value:
    """Arithmetic with no history. The same sum on the same unknowns is the same value."""
    value = m.known.get(key)
    if value is None:
        m.time += 1
        outside = key[0] is not ast.Mod and OUTSIDE in (getattr(left, "node", None), getattr(right, "node", None))
        m.known[key] = value = Unknown() if outside else number()
        value.periodic = key[0] is ast.Mod
        value.period = right if value.periodic and type(right) is int else 0
        if type(left) is Unknown and left.index and type(right) is int and key[0] in (ast.Add, ast.Sub):
            start = left.index[0]
            value.index = None if start is None else _FOLDED[key[0]](start, right), *left.index[1:]
    return value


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
    conjunction, before = type(node.op) is ast.And, m.guard
    undecided: list[tuple[Literal, Value]] = []
    for operand in node.values:
        value = m.eval(operand)
        truth = conditions.truth(m, value, operand)
        if truth is not conjunction and isinstance(truth, bool):
            break
        if not isinstance(truth, bool):
            undecided.append((truth, value))
            m.guard = m.guard.also((truth[0], truth[1] == conjunction))
    m.guard = before
    if not undecided:
        return value
    if not (is_constant(value) or type(value) is Unknown):  # as in `model or Net()`
        for literal, other in reversed(undecided):
            value = either(literal, value, other) if conjunction else either(literal, other, value)
        return m.bounded(value)
    if truth is not conjunction and isinstance(truth, bool):
        return truth if type(value) is bool else number()
    result = conditions.as_value(conditions.combined(m, [literal for literal, _ in undecided], conjunction, node))
    if type(result) is Unknown:
        result.node, result.number = m.opaque(node, [other for _, other in undecided]).node, False
    return result


def _compare(m: Machine, node: ast.Compare) -> Value:
    left, rights = m.eval(node.left), [m.eval(right) for right in node.comparators]
    op = type(node.ops[0])
    if len(rights) > 1:
        return number()
    elementwise = op not in (ast.Is, ast.IsNot, ast.In, ast.NotIn) and rights[0] is not None
    if elementwise and Tensor in (type(left), type(rights[0])):
        return Tensor(tensors.cut(m, node, "comparison", [left, rights[0]]))
    return conditions.as_value(conditions.compare(m, op, left, rights[0], node))


def _conditional(m: Machine, node: ast.IfExp) -> Value:
    truth = conditions.truth(m, m.eval(node.test), node.test)
    if isinstance(truth, bool):
        return m.eval(node.body if truth else node.orelse)
    then = m.under(truth, lambda: m.eval(node.body))
    return m.bounded(either(truth, then, m.under((truth[0], not truth[1]), lambda: m.eval(node.orelse))))


def _formatted(m: Machine, node: ast.JoinedStr) -> Value:
    parts = [m.eval(part.value if isinstance(part, ast.FormattedValue) else part) for part in node.values]
    if all(type(part) is str for part in parts) and sum(map(len, parts)) <= LONGEST_TEXT:
        return "".join(parts)
    return m.known.setdefault(("text", *parts), number())


def _named(m: Machine, node: ast.NamedExpr) -> Value:
    value = m.eval(node.value)
    statements.assign(m, node.target, value, node)
    return value


def _yield(m: Machine, node: ast.Yield | ast.YieldFrom) -> Value:
    value = m.eval(node.value) if node.value else None
    deliver = m.frame.on_yield
    if deliver and type(node) is ast.YieldFrom:
        loops.iterate(m, node, value, deliver)
    elif deliver:
        deliver(value)
    return Unknown()


def _wrapper(m: Machine, node: ast.Await | ast.Starred) -> Value:
    return m.opaque(node, [m.eval(node.value)])


def _template(m: Machine, node: ast.AST) -> Value:
    return number()


EXPRESSIONS.update(dict.fromkeys(ast.expr.__subclasses__(), _template))  # whatever a newer Python adds
EXPRESSIONS.update(
    {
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
        ast.Lambda: lambda m, node: names.function(m, node, m.frame),
        **dict.fromkeys(
            (ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp), lambda m, node: loops.comprehension(m, node)
        ),
    }
)
