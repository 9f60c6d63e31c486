"""Binary operators, on values of every sort."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable

from gradsan._static.flow import sequences
from gradsan._static.flow.guards import Phi, Value, arms
from gradsan._static.flow.limits import LONGEST_TEXT
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Library, Seq, Tensor, Unknown, is_constant, number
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
        return sequences.joined(m, op, left, right, at)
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
