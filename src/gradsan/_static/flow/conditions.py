"""Tests, comparisons and branches. A test is decided where the source tells, and otherwise given an identity."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable

from gradsan._static.flow.frames import Class
from gradsan._static.flow.guards import (
    ABSENT,
    Condition,
    Literal,
    Phi,
    Truth,
    Value,
    negated,
    opposite,
    remainder,
    resolved,
)
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.values import (
    Instance,
    Layer,
    Library,
    LoopIndex,
    Map,
    Seq,
    Tensor,
    Unknown,
    is_constant,
    is_module,
    is_module_container,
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
# A test such as `i % n == 0` with at least this `n` fails for so long that what piles up meanwhile counts as a leak.
_LONG_PERIOD = 50
_TENSOR_TYPES = ("Tensor", "Variable")
_PLAIN_TYPES = {"tuple", "list", "dict", "str", "int", "float", "bool", "set"}


def as_value(truth: Truth) -> Value:
    """The result of a test, as a value that a variable can hold."""
    if isinstance(truth, bool):
        return truth
    value = number()
    value.truth = truth
    return value


def truth(interp: Interpreter, value: Value, at: ast.AST) -> Truth:
    """What `bool(value)` gives."""
    kind = type(value)
    if is_constant(value):
        return bool(value)
    if kind is Phi:
        return _by_arms(interp, value, lambda arm: truth(interp, arm, at), ("truth", value), at)
    if kind is Unknown and value.loop_index and value.loop_index.start == 0:
        interp.first_iteration_tests += 1
        return bool(value.loop_index.position)
    if kind is Seq or kind is Map:
        items = value.items if kind is Seq else list(value.entries.values())
        if any(type(item) is not Phi for item in items):
            return True
        if value.exact and not items:
            return False
        return Condition(at), True
    if kind is Unknown and value.truth:
        return _decided(interp, value.truth)
    if isinstance(value, Tensor) or kind is Library:
        return _unknown(interp, ("truth", _identity(value)), at)
    if value is ABSENT or kind is Instance:
        return Condition(at), True
    return True


def _identity(value: Value) -> Value:
    """What tells a value apart in a key. A library's object is made anew each time, so its name stands for it."""
    return value.name if type(value) is Library else value


def _decided(interp: Interpreter, literal: Literal) -> Truth:
    """The literal, or its outcome if the current guard knows that."""
    cond, wanted = literal
    outcome = interp.guard.facts.get(cond)
    return literal if outcome is None else outcome == wanted


def _unknown(interp: Interpreter, key: tuple[Value, ...], at: ast.AST, *, once: bool = False) -> Truth:
    """The result of a test that cannot be decided. Tests with equal keys share one condition."""
    cond = interp.memo.get(key)
    if cond is None:
        cond = interp.memo[key] = Condition(at, once=once)
    return _decided(interp, (cond, True))


def _by_arms(
    interp: Interpreter, value: Phi, test: Callable[[Value], Truth], key: tuple[Value, ...], at: ast.AST
) -> Truth:
    """Test each alternative of a value, and combine the results."""
    value = resolved(value, interp.guard.facts)
    if type(value) is not Phi:
        return test(value)
    yes, no = test(value.yes), test(value.no)
    if yes == no:
        return yes
    if isinstance(yes, bool) and isinstance(no, bool):
        return value.cond, yes
    return _unknown(interp, key, at)


def combined(interp: Interpreter, parts: list[Literal], conjunction: bool, at: ast.AST) -> Truth:
    """`a and b`, or `a or b`, where each is unknown."""
    if len(parts) == 1:
        return parts[0]
    key = (conjunction, *parts)
    if key not in interp.memo:
        once = [cond.once and outcome for cond, outcome in parts]
        cond = Condition(at, once=any(once) if conjunction else all(once))
        # If an `and` is true then all its parts are, and if an `or` is false then all its parts are.
        cond.implies = conjunction, parts if conjunction else [opposite(part) for part in parts]
        interp.memo[key] = cond
    return _decided(interp, (interp.memo[key], True))


def compare(interp: Interpreter, op: type, left: Value, right: Value, at: ast.AST) -> Truth:
    if op in _OPPOSITES:
        return negated(compare(interp, _OPPOSITES[op], left, right, at))
    key = (op, _identity(left), _identity(right))
    if type(left) is Phi:
        return _by_arms(interp, left, lambda arm: compare(interp, op, arm, right, at), key, at)
    if type(right) is Phi:
        return _by_arms(interp, right, lambda arm: compare(interp, op, left, arm, at), key, at)
    if is_constant(left) and is_constant(right):
        try:
            return _COMPARISONS[op](left, right)
        except TypeError:
            return Condition(at), True
    if op is ast.In:
        return _contains(interp, left, right, key, at)
    if right is None and op in (ast.Is, ast.Eq):
        return _is_none(interp, left, key, at)
    if type(left) is Unknown and left.loop_index and type(right) is int:
        answer = _compare_counter(interp, op, left.loop_index, right)
        if answer is not None:
            return answer
    if left is right and op in (ast.Is, ast.Eq):
        return True
    periodic = (type(left) is Unknown and left.periodic) or (type(right) is Unknown and right.periodic)
    result = _unknown(interp, key, at, once=op is ast.Eq and not periodic)
    interp.memo[key].seldom = op is ast.Eq and type(left) is Unknown and left.period >= _LONG_PERIOD
    return result


def _is_none(interp: Interpreter, value: Value, key: tuple[Value, ...], at: ast.AST) -> Truth:
    if type(value) is Unknown:
        is_part_of_result = value.node is not None and value.node.op == "part"
        if value.number or value.role or is_part_of_result:
            return False
        return _unknown(interp, (ast.Is, value, None), at)
    if value is ABSENT or type(value) is Library:
        return _unknown(interp, key, at)
    return False


def _compare_counter(interp: Interpreter, op: type, counter: LoopIndex, bound: int) -> bool | None:
    """Decide a comparison that only asks whether a loop is in its first iteration. None for any other."""
    if counter.start is None:
        return None
    if bound in (counter.start, counter.start + 1):
        interp.first_iteration_tests += 1
    later = counter.position > 0
    if (op is ast.Eq and bound == counter.start) or (op is ast.Lt and bound == counter.start + 1):
        return not later
    if op is ast.Gt and bound == counter.start:
        return later
    return None


def _contains(interp: Interpreter, item: Value, whole: Value, key: tuple[Value, ...], at: ast.AST) -> Truth:
    if type(whole) is Map:
        entry = whole.entries.get(item, ABSENT)
        if type(entry) is Phi:
            return _by_arms(interp, entry, lambda arm: arm is not ABSENT, (ast.In, entry), at)
        if entry is not ABSENT:
            return True
        if whole.exact and (is_constant(item) or not whole.entries):
            return False
        return Condition(at), True
    if type(whole) is Seq:
        if whole.exact and is_constant(item) and all(map(is_constant, whole.items)):
            return item in whole.items
        interp.count_values(len(whole.items))
        return _unknown(interp, (ast.In, item, *whole.items), at)
    return _unknown(interp, key, at)


def is_instance(interp: Interpreter, value: Value, types: list[Value], at: ast.AST) -> Value:
    """`isinstance`. Each type is a Class or a dotted name."""

    def test(arm: Value) -> Truth:
        answers = [_is_a(arm, wanted) for wanted in types]
        if any(answers):
            return True
        if None in answers:
            return _unknown(interp, ("type", arm, *types), at)
        return False

    if type(value) is Phi:
        return as_value(_by_arms(interp, value, test, ("type", value, *types), at))
    return as_value(test(value))


def _is_a(value: Value, wanted: Value) -> bool | None:
    """Whether the value has the type. None if that is not known."""
    kind = type(value)
    if kind is Unknown or value is ABSENT or type(wanted) not in (Class, str):
        return None
    if type(wanted) is Class:
        return kind is Instance and value.cls is not None and wanted in value.cls.mro
    if not wanted.startswith(("torch.", "builtins.")):
        return None
    name = wanted.rpartition(".")[2]
    if name == "Module":
        return is_module(value) or is_module_container(value)
    if name in _TENSOR_TYPES:
        return kind is Tensor
    if name in _PLAIN_TYPES:
        return _has_builtin_type(value, name)
    if wanted.startswith("torch.nn.") and name != "Parameter" and not name.startswith("_"):
        return _is_layer_named(value, name)
    return None


def _has_builtin_type(value: Value, name: str) -> bool | None:
    kind = type(value)
    if kind is Seq:
        return bool(value.kind == name)
    if is_constant(value):
        return name in (base.__name__ for base in kind.__mro__)
    if kind is Map:
        return name == "dict" and not value.modules
    return False if kind in (Tensor, Layer) else None


def _is_layer_named(value: Value, name: str) -> bool | None:
    kind = type(value)
    if kind is Layer:
        return bool(value.name == name)
    has_unseen_base = kind is Instance and (value.cls is None or value.cls.has_unseen_members)
    return None if has_unseen_base or kind in (Seq, Map) else False


def branch(interp: Interpreter, literal: Literal, then: list[ast.stmt], otherwise: list[ast.stmt], at: ast.AST) -> bool:
    """Follow both arms of an unknown condition. True if no path comes out of either."""
    before = interp.guard
    then_start = before.also(literal)
    interp.guard = then_start
    then_ends = interp.run(then)
    then_finish = interp.guard
    # A block changes the guard only if some of its paths leave it early, by a return, break or continue.
    then_keeps_paths = then_finish is then_start
    if not otherwise and then_keeps_paths and not then_ends:
        interp.guard = before
        return False
    otherwise_start = before.also(opposite(literal))
    interp.guard = otherwise_start
    otherwise_ends = interp.run(otherwise)
    if then_ends:
        return otherwise_ends
    if otherwise_ends:
        interp.guard = then_finish
    elif then_keeps_paths and interp.guard is otherwise_start:
        interp.guard = before
    else:
        interp.guard = remainder(before, at)
    return False
