"""Binary operators, on values of every sort."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable

from gradsan._static.flow import sequences
from gradsan._static.flow.guards import Phi, Value
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.limits import LONGEST_TEXT
from gradsan._static.flow.values import Library, Seq, Tensor, Unknown, all_tensors_or_constants, is_constant, number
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
# Larger numbers are not computed with, since a few multiplications would give an integer that fills the memory.
_LARGEST_FOLDED = 1e9


def binary(interp: Interpreter, op: type, left: Value, right: Value, at: ast.AST) -> Value:
    kinds = type(left), type(right)
    if Phi in kinds:
        return _on_alternatives(interp, op, left, right, at)
    if Library in kinds:
        return binary(interp, op, _library_constant(interp, left), _library_constant(interp, right), at)
    if Seq in kinds and Tensor not in kinds:
        return sequences.joined(interp, op, left, right, at)
    if type(left) is str:
        joins = op is ast.Add and type(right) is str
        return left + right if joins and max(len(left), len(right)) < LONGEST_TEXT else number()
    if is_constant(left) and is_constant(right):
        return _on_constants(interp, op, left, right)
    if not all(kind in (Tensor, Unknown, int, float, bool) for kind in kinds):
        return interp.opaque(at, [left, right])
    if Tensor not in kinds and all(getattr(side, "node", None) in (None, OUTSIDE) for side in (left, right)):
        return _without_history(interp, (op, left, right), op, left, right)
    if op not in OPERATIONS:
        return interp.opaque(at, [left, right])
    if op is ast.Sub:
        updates.record_difference(interp, at, left, right)
    result = tensors.apply(interp, at, OPERATIONS[op], [left, right])
    return result if Tensor in kinds else Unknown(result.node)


def _on_alternatives(interp: Interpreter, op: type, left: Value, right: Value, at: ast.AST) -> Value:
    if all_tensors_or_constants(left) and all_tensors_or_constants(right):
        if type(left) is Phi:
            left = interp.merged(left, at)
        if type(right) is Phi:
            right = interp.merged(right, at)
        return binary(interp, op, left, right, at)
    if type(left) is Phi:
        return interp.map_arms(left, lambda arm: binary(interp, op, arm, right, at))
    return interp.map_arms(right, lambda arm: binary(interp, op, left, arm, at))


def _library_constant(interp: Interpreter, operand: Value) -> Value:
    """An operand that comes from a library is taken for a constant, such as `math.pi`."""
    if type(operand) is Library:
        return interp.memo.setdefault(("constant", operand.name), number())
    return operand


def _on_constants(interp: Interpreter, op: type, left: Value, right: Value) -> Value:
    both_numbers = type(left) in (int, float) and type(right) in (int, float)
    # In a loop, a number that changes takes many values that are not followed.
    if op in _FOLDED and both_numbers and right != 0 and not interp.iterations:
        small = abs(left) < _LARGEST_FOLDED and abs(right) < _LARGEST_FOLDED
        return _FOLDED[op](left, right) if small else number()
    return _without_history(interp, (op, left, right, interp.time), op, left, right)


def _without_history(interp: Interpreter, key: tuple[Value, ...], op: type, left: Value, right: Value) -> Value:
    """Arithmetic that adds nothing to a graph. Computations with equal keys give the same value."""
    if key in interp.memo:
        return interp.memo[key]
    interp.time += 1
    may_be_tensor = op is not ast.Mod and OUTSIDE in (getattr(left, "node", None), getattr(right, "node", None))
    value = Unknown() if may_be_tensor else number()
    if op is ast.Mod:
        value.periodic = True
        value.period = right if type(right) is int else 0
    if type(left) is Unknown and left.loop_index and type(right) is int and op in (ast.Add, ast.Sub):
        start = left.loop_index.start
        shifted = None if start is None else _FOLDED[op](start, right)
        value.loop_index = left.loop_index._replace(start=shifted)
    interp.memo[key] = value
    return value
