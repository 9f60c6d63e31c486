"""Making and changing lists, tuples, sets and deques."""

from __future__ import annotations

import ast

from gradsan._static.flow import iterables, naming, subscripts
from gradsan._static.flow.guards import ABSENT, Value
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.limits import LONGEST_LIST
from gradsan._static.flow.values import Call, Seq, Special, Unknown, is_constant, number
from gradsan._static.syntax import receiver_of

# `[a] * n` is spelled out up to this `n`. Beyond it, two copies stand for all, as two iterations do for a loop.
_MOST_REPEATS = 8
_SAMPLE_REPEATS = 2


def append(interp: Interpreter, sequence: Seq, value: Value, at: ast.AST, target: ast.AST | None) -> None:
    """`target` is the expression for the sequence, if the program names it."""
    entry = interp.after_write(sequence.guard, value, ABSENT)
    if type(sequence.limit) is int and sequence.limit <= LONGEST_LIST:  # The older items may fall out of the deque.
        sequence.items = [subscripts.weak_update(interp, ABSENT, item, at) for item in sequence.items[-LONGEST_LIST:]]
    sequence.items.append(entry)
    conditional = entry is not value
    all_iterations_followed = all(
        iteration.loop.exact or iteration in sequence.iterations for iteration in interp.iterations
    )
    if conditional or not all_iterations_followed or sequence.limit is not None:
        sequence.exact = False
    if target is not None:
        binding = naming.record_name(interp, at, target, "append", value)
        if binding:
            binding.container = sequence


def extend(interp: Interpreter, sequence: Seq, values: Value, at: ast.AST, target: ast.AST | None) -> None:
    more = iterables.collect(interp, values, "list", at)
    for item in more.items[:LONGEST_LIST]:
        append(interp, sequence, item, at, target)
    sequence.exact &= more.exact and len(more.items) <= LONGEST_LIST


def joined(interp: Interpreter, op: type, left: Value, right: Value, at: ast.AST) -> Value:
    """`+` and `*` with a sequence."""
    sequence, other = (left, right) if type(left) is Seq else (right, left)
    if op is ast.Add:
        first, second = (iterables.collect(interp, side, sequence.kind, at) for side in (left, right))
        items = first.items + second.items
        exact = first.exact and second.exact
    elif op is ast.Mult:
        exact = sequence.exact and type(other) is int and other <= _MOST_REPEATS
        items = sequence.items * (max(other, 0) if exact else _SAMPLE_REPEATS)
    else:
        return number() if op is ast.Mod else interp.opaque(at, [left, right])
    interp.record.complete &= len(items) <= LONGEST_LIST or all(map(is_constant, items))
    return Seq(
        items[:LONGEST_LIST], sequence.kind, exact and len(items) <= LONGEST_LIST, interp.guard, interp.iterations
    )


def named_tuple(interp: Interpreter, fields: tuple[str, ...], call: Call) -> Seq:
    """A named tuple."""
    values = [call.get(position, name, Unknown()) for position, name in enumerate(fields)]
    made = Seq([interp.opaque(call.at, call.values()) for _ in fields] if call.open_ended else values, "tuple")
    made.fields = fields
    return made


def sequence_method(interp: Interpreter, sequence: Seq, name: str, call: Call) -> Value:
    at = call.at
    if name in ("append", "appendleft", "add", "insert"):
        item = call.get(1) if name == "insert" else call.get(0)
        append(interp, sequence, item, at, receiver_of(at))
        if name == "appendleft" or (name == "insert" and call.get(0) == 0):
            sequence.items.insert(0, sequence.items.pop())
    elif name in ("extend", "update"):
        extend(interp, sequence, call.get(0), at, receiver_of(at))
    elif name == "clear":
        subscripts.delete_item(interp, sequence, Special("slice"))
    elif name == "copy":
        return iterables.collect(interp, sequence, sequence.kind, at)
    elif name == "reverse":
        sequence.items.reverse()
    elif name in ("pop", "popleft", "remove"):
        takes_last = name == "pop" and not call.arguments
        if takes_last and sequence.items and sequence.exact and interp.guard is sequence.guard:
            return sequence.items.pop()
        sequence.bounded = True
        subscripts.delete_item(interp, sequence, None)
    if name in ("append", "extend", "clear"):
        return None
    return interp.opaque(at, [sequence, *call.values()])
