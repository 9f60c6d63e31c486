"""Lists, tuples and dicts: their items, and what their methods do."""

from __future__ import annotations

import ast

from gradsan._static.flow import iterables, naming, subscripts
from gradsan._static.flow.guards import ABSENT, Value
from gradsan._static.flow.limits import LONGEST_LIST
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Call, Seq, Special, Unknown, is_constant, number


def append(m: Machine, sequence: Seq, value: Value, at: ast.AST, target: ast.AST | None) -> None:
    entry = m.written(sequence.guard, value, ABSENT)
    if type(sequence.limit) is int and sequence.limit <= LONGEST_LIST:  # the older items may fall out
        sequence.items = [subscripts.weak_update(m, ABSENT, item, at) for item in sequence.items[-LONGEST_LIST:]]
    sequence.items.append(entry)
    sequence.exact &= sequence.limit is None
    if entry is not value or not all(turn.loop.exact or turn in sequence.turns for turn in m.turns):
        sequence.exact = False
    if target is not None and (binding := naming.record_name(m, at, target, "append", value)):
        binding.container = sequence


def extend(m: Machine, sequence: Seq, values: Value, at: ast.AST, target: ast.AST | None) -> None:
    more = iterables.collected(m, values, "list", at)
    for item in more.items[:LONGEST_LIST]:
        append(m, sequence, item, at, target)
    sequence.exact &= more.exact and len(more.items) <= LONGEST_LIST


def joined(m: Machine, op: type, left: Value, right: Value, at: ast.AST) -> Value:
    """`+` and `*` with a sequence."""
    sequence, other = (left, right) if type(left) is Seq else (right, left)
    if op is ast.Add:
        first, second = (iterables.collected(m, side, sequence.kind, at) for side in (left, right))
        items, exact = first.items + second.items, first.exact and second.exact
    elif op is ast.Mult:
        exact = sequence.exact and type(other) is int and other <= 8
        items = sequence.items * (max(other, 0) if exact else 2)
    else:
        return number() if op is ast.Mod else m.opaque(at, [left, right])
    m.tape.complete &= len(items) <= LONGEST_LIST or all(map(is_constant, items))
    return Seq(items[:LONGEST_LIST], sequence.kind, exact and len(items) <= LONGEST_LIST, m.guard, m.turns)


def named_tuple(m: Machine, fields: tuple[str, ...], call: Call) -> Seq:
    """A named tuple."""
    values = [call.get(position, name, Unknown()) for position, name in enumerate(fields)]
    made = Seq([m.opaque(call.at, call.values()) for _ in fields] if call.loose else values, "tuple")
    made.fields = fields
    return made


def _receiver(at: ast.AST) -> ast.AST | None:
    return at.func.value if isinstance(at, ast.Call) and isinstance(at.func, ast.Attribute) else None


def sequence_method(m: Machine, sequence: Seq, name: str, call: Call) -> Value:
    at = call.at
    if name in ("append", "appendleft", "add", "insert"):
        append(m, sequence, call.get(name == "insert"), at, _receiver(at))
        if call.get(0) == 0 if name == "insert" else name == "appendleft":
            sequence.items.insert(0, sequence.items.pop())
    elif name in ("extend", "update"):
        extend(m, sequence, call.get(0), at, _receiver(at))
    elif name == "clear":
        subscripts.delete_item(m, sequence, Special("slice"))
    elif name == "copy":
        return iterables.collected(m, sequence, sequence.kind, at)
    elif name == "reverse":
        sequence.items.reverse()
    elif name in ("pop", "popleft", "remove"):
        if name == "pop" and not call.arguments and sequence.items and m.guard is sequence.guard and sequence.exact:
            return sequence.items.pop()
        sequence.bounded = True
        subscripts.delete_item(m, sequence, None)
    return None if name in ("append", "extend", "clear") else m.opaque(at, [sequence, *call.values()])
