"""Tests and comparisons: decided where the source tells, and otherwise given an identity."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable

from gradsan._static.flow.frames import Class
from gradsan._static.flow.guards import ABSENT, Cond, Literal, Phi, Truth, Value, negated, remainder, settled
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import (
    Instance,
    Layer,
    Library,
    Map,
    Seq,
    Tensor,
    Unknown,
    is_constant,
    is_module,
    number,
)

_COMPARISONS: dict[type, Callable[[Value, Value], bool]] = {
    ast.Eq: operator.eq,
    ast.Lt: operator.lt,
    ast.Gt: operator.gt,
    ast.In: lambda item, whole: item in whole,
    ast.Is: operator.is_,
}
_OPPOSITES = {ast.NotEq: ast.Eq, ast.GtE: ast.Lt, ast.LtE: ast.Gt, ast.NotIn: ast.In, ast.IsNot: ast.Is}
_LONG_PERIOD = 50
_TENSOR_TYPES = ("Tensor", "Variable")
_PLAIN_TYPES = {"tuple", "list", "dict", "str", "int", "float", "bool", "set"}


def as_value(truth: Truth) -> Value:
    if isinstance(truth, bool):
        return truth
    value = number()
    value.truth = truth
    return value


def truth(m: Machine, value: Value, at: ast.AST) -> Truth:
    kind = type(value)
    if kind is bool:
        return value  # type: ignore[no-any-return]
    if is_constant(value):
        return bool(value)
    if kind is Phi:
        return _by_arms(m, value, lambda arm: truth(m, arm, at), ("truth", value), at)
    if kind is Unknown and value.index and value.index[0] == 0:
        m.first_turn_tests += 1
        return bool(value.index[1])
    if kind is Seq or kind is Map:
        items = value.items if kind is Seq else list(value.entries.values())
        if any(type(item) is not Phi for item in items) or (value.exact and not items):
            return bool(items)
        return Cond(at), True
    if isinstance(value, Tensor) or kind is Library:
        if kind is Unknown and value.truth:
            return _decided(m, value.truth)
        return _unknown(m, ("truth", value.name if kind is Library else value), at)
    return (Cond(at), True) if value is ABSENT or kind is Instance else True


def _decided(m: Machine, literal: Literal) -> Truth:
    outcome = m.guard.facts.get(literal[0])
    return literal if outcome is None else outcome == literal[1]


def _unknown(m: Machine, key: tuple[Value, ...], at: ast.AST, *, once: bool = False) -> Truth:
    if key not in m.known:
        m.known[key] = Cond(at, once=once)
    return _decided(m, (m.known[key], True))


def _by_arms(m: Machine, value: Phi, test: Callable[[Value], Truth], key: tuple[Value, ...], at: ast.AST) -> Truth:
    value = settled(value, m.guard.facts)
    if type(value) is not Phi:
        return test(value)
    yes, no = test(value.yes), test(value.no)
    if yes == no:
        return yes
    if isinstance(yes, bool) and isinstance(no, bool):
        return value.cond, yes
    return _unknown(m, key, at)


def combined(m: Machine, parts: list[Literal], conjunction: bool, at: ast.AST) -> Truth:
    """`a and b`, or `a or b`, where each is unknown."""
    if len(parts) == 1:
        return parts[0]
    key = (conjunction, *parts)
    if key not in m.known:
        once = [cond.once and outcome for cond, outcome in parts]
        m.known[key] = cond = Cond(at, once=any(once) if conjunction else all(once))
        cond.implies = conjunction, [(part, outcome == conjunction) for part, outcome in parts]
    return _decided(m, (m.known[key], True))


def compare(m: Machine, op: type, left: Value, right: Value, at: ast.AST) -> Truth:
    if op in _OPPOSITES:
        return negated(compare(m, _OPPOSITES[op], left, right, at))
    key = (op, *(side.name if type(side) is Library else side for side in (left, right)))
    if type(left) is Phi:
        return _by_arms(m, left, lambda arm: compare(m, op, arm, right, at), key, at)
    if type(right) is Phi:
        return _by_arms(m, right, lambda arm: compare(m, op, left, arm, at), key, at)
    if is_constant(left) and is_constant(right):
        try:
            return _COMPARISONS[op](left, right)
        except TypeError:
            return Cond(at), True
    if op is ast.In:
        return _contains(m, left, right, key, at)
    if right is None and op in (ast.Is, ast.Eq):
        if type(left) is Unknown and not (left.number or left.role or (left.node and left.node.op == "part")):
            return _unknown(m, (ast.Is, left, None), at)
        return False if left is not ABSENT and type(left) is not Library else _unknown(m, key, at)
    if type(left) is Unknown and left.index and type(right) is int and left.index[0] is not None:
        start, later = left.index[0], left.index[1] > 0
        m.first_turn_tests += right in (start, start + 1)
        if (op is ast.Eq and right == start) or (op is ast.Lt and right == start + 1):
            return not later
        if op is ast.Gt and right == start:
            return later
    if left is right and op in (ast.Is, ast.Eq):
        return True
    periodic = any(type(side) is Unknown and side.periodic for side in (left, right))
    result = _unknown(m, key, at, once=op is ast.Eq and not periodic)
    m.known[key].seldom = op is ast.Eq and type(left) is Unknown and left.period >= _LONG_PERIOD
    return result


def _contains(m: Machine, item: Value, whole: Value, key: tuple[Value, ...], at: ast.AST) -> Truth:
    if type(whole) is Map:
        entry = whole.entries.get(item, ABSENT)
        if entry is not ABSENT:
            return type(entry) is not Phi or _by_arms(m, entry, lambda arm: arm is not ABSENT, (ast.In, entry), at)
        if whole.exact and (is_constant(item) or not whole.entries):
            return False
        return Cond(at), True
    if type(whole) is Seq:
        if whole.exact and is_constant(item) and all(map(is_constant, whole.items)):
            return item in whole.items
        m.count_values(len(whole.items))
        return _unknown(m, (ast.In, item, *whole.items), at)
    return _unknown(m, key, at)


def is_instance(m: Machine, value: Value, types: list[Value], at: ast.AST) -> Value:
    """`isinstance`. Each type is a Class or a dotted name."""

    def test(arm: Value) -> Truth:
        answers = [_is_a(arm, wanted) for wanted in types]
        return any(answers) or (False if None not in answers else _unknown(m, ("type", arm, *types), at))

    return as_value(_by_arms(m, value, test, ("type", value, *types), at) if type(value) is Phi else test(value))


def _is_a(value: Value, wanted: Value) -> bool | None:
    kind = type(value)
    if kind is Unknown or value is ABSENT or type(wanted) not in (Class, str):
        return None
    if type(wanted) is Class:
        return kind is Instance and value.of is not None and wanted in value.of.lineage
    name = wanted.rpartition(".")[2]
    if name == "Module":
        return is_module(value) or (kind is Seq and value.kind == "modules") or (kind is Map and value.modules)
    if name in _TENSOR_TYPES:
        return kind is Tensor
    if name in _PLAIN_TYPES:
        if kind is Seq:
            return bool(value.kind == name)
        if is_constant(value):
            return name in (base.__name__ for base in kind.__mro__)
        return name == "dict" and not value.modules if kind is Map else False if kind in (Tensor, Layer) else None
    if wanted.startswith("torch.nn.") and name != "Parameter" and not name.startswith("_"):
        if kind is Layer:
            return bool(value.name == name)
        return None if kind in (Seq, Map) or (kind is Instance and (value.of is None or value.of.open)) else False
    return None


def branch(m: Machine, literal: Literal, then: list[ast.stmt], otherwise: list[ast.stmt], at: ast.AST) -> bool:
    before = m.guard
    m.guard = start = before.also(literal)
    first_ends, first = m.run(then), m.guard
    whole = first is start
    if not otherwise and whole and not first_ends:
        m.guard = before
        return False
    m.guard = start = before.also((literal[0], not literal[1]))
    second_ends = m.run(otherwise)
    if first_ends:
        return second_ends
    if second_ends:
        m.guard = first
    else:
        m.guard = before if whole and m.guard is start else remainder(before, at)
    return False
