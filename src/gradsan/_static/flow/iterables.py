"""Going through the items of any iterable value, generators included."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import NamedTuple

from gradsan._static.flow import definitions, guards, invocation, subscripts, unseen_code
from gradsan._static.flow.guards import ABSENT, Phi, Value, arms, chosen, either, settled
from gradsan._static.flow.limits import LONGEST_LIST
from gradsan._static.flow.loop_runner import Iterations
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Call, Instance, Layer, Map, Seq, Special, Tensor, Unknown, is_constant, number
from gradsan._static.pytorch import tensors

_MOST_ITEMS = 16
_MOST_CONSTANTS = 4

Body = Callable[[Value], bool]


class Stream(NamedTuple):
    """What a loop goes over. `item` takes the position, and whether that is the last one followed."""

    item: Callable[[int, bool], Value]
    length: int | None = None  # None: as many as are asked for
    exact: bool = False


def _index(start: int | None, position: int, last: bool) -> Unknown:
    value = number()
    value.index = start, position, last
    return value


def stream(m: Machine, value: Value, at: ast.AST) -> Stream:
    kind = type(value)
    if kind is Phi:
        value = settled(value, m.guard.facts)
        return stream(m, flattened(m, value, at) if type(value) is Phi else value, at)
    if kind is Layer and value.children:
        return stream(m, value.children, at)
    if kind is Seq or kind is Map:
        items = list(value.items) if kind is Seq else subscripts.keys_of(value)
        m.count_values(len(items))
        if not items and not value.exact:
            return Stream(lambda position, last: Unknown())
        if len(items) > _MOST_CONSTANTS and all(type(item) in (int, float) for item in items):
            return Stream(lambda position, last: number())
        if len(items) > _MOST_ITEMS:
            m.tape.complete &= all(map(is_constant, items))
            unseen_code.forget(m, items[_MOST_ITEMS:], at)
        return Stream(lambda position, last: items[position], min(len(items), _MOST_ITEMS), value.exact)
    if kind is Tensor:
        return Stream(lambda position, last: tensors.indexed(m, at, value, position))
    if kind is Unknown:
        return Stream(lambda position, last: _element(m, value, at))
    if kind is Instance:
        if definitions.has_method(m, value, "__iter__"):
            inner = definitions.call_if_defined(m, value, "__iter__", [], at)
            if not any(type(arm) is Instance for arm in arms(inner)):
                return stream(m, inner, at)
            return Stream(lambda position, last: m.call_method(inner, "__next__", Call(at, [], {})))
        return Stream(lambda position, last: subscripts.get_item(m, value, _index(0, position, last), at))
    return _special_stream(m, value, at) if kind is Special else _unseen()


def _unseen() -> Stream:
    return Stream(lambda position, last: Unknown())


def _element(m: Machine, whole: Unknown, at: ast.AST) -> Unknown:
    item = tensors.part(m, at, whole)
    item.drawn, item.given = whole.drawn, whole.given
    return item


def _special_stream(m: Machine, value: Special, at: ast.AST) -> Stream:
    kind, parts = value.kind, value.parts
    m.count_values(len(parts))
    if kind == "range":
        start = 0 if len(parts) == 1 else parts[0] if type(parts[0]) is int and len(parts) < 4 else None
        if all(type(part) is int for part in parts) and 0 < len(parts) < 4 and parts[2:] != (0,):
            numbers = range(*parts)
            if len(numbers[:2]) < 2:
                return Stream(lambda position, last: numbers[0], len(numbers), True)
        return Stream(lambda position, last: _index(start, position, last))
    if kind == "enumerate":
        inner, start = stream(m, parts[0], at), parts[1] if type(parts[1]) is int else None

        def counted(position: int, last: bool) -> Value:
            count = start + position if inner.exact and start is not None else _index(start, position, last)
            return _row([count, inner.item(position, last)], at)

        return Stream(counted, inner.length, inner.exact)
    if kind == "zip":
        return _zipped(m, [stream(m, part, at) if not _is_generator(part) else _unseen() for part in parts], at)
    if kind == "generator":
        return stream(m, collected(m, value, "list", at), at)
    if kind == "iterator":
        return stream(m, parts[0], at)
    if kind == "DataLoader" and parts[1] is not None:
        rows = _special_stream(m, Special(kind, parts[0], None), at).item
        return Stream(lambda *where: m.call(parts[1], Call(at, [Seq([rows(*where)], "list", False)], {})))
    if kind in ("DataLoader", "Subset"):
        return Stream(lambda position, last: subscripts.get_item(m, parts[0], _index(0, position, last), at))
    if kind in ("pieces", "TensorDataset"):
        return Stream(lambda position, last: subscripts.get_item(m, value, position, at))
    return Stream(lambda position, last: m.opaque(at, [value]))


def _zipped(m: Machine, streams: list[Stream], at: ast.AST) -> Stream:
    exact = [inner.length or 0 for inner in streams if inner.exact]
    lengths = [inner.length for inner in streams if inner.length is not None]

    def item(position: int, last: bool) -> Value:
        present = [inner.length is None or position < inner.length for inner in streams]
        return _row([s.item(position, last) if has else Unknown() for s, has in zip(streams, present, strict=True)], at)

    return Stream(item, min(exact) if exact else max(lengths, default=None), bool(exact))


def _row(items: list[Value], at: ast.AST) -> Value:
    """A tuple, which is there only if all its items are."""
    present = [subscripts.presence(item, at) for item in items if type(item) is Phi]
    literals = list(dict.fromkeys(truth for truth in present if not isinstance(truth, bool)))
    return chosen(literals, Seq(items, "tuple"), ABSENT)


def _is_generator(value: Value) -> bool:
    return type(value) is Special and value.kind == "generator"


def iterate(m: Machine, at: ast.AST, iterable: Value, body: Body) -> tuple[Iterations, bool]:
    """Run `body` on the items. Also tells whether those were all."""
    if _is_generator(iterable):
        return _over_generator(m, at, iterable, body), False
    if type(iterable) is Special and iterable.kind == "enumerate" and _is_generator(iterable.parts[0]):
        return _over_generator(m, at, iterable.parts[0], lambda item: body(Seq([number(), item], "tuple"))), False
    source = stream(m, iterable, at)
    turns = Iterations(m, at, exact=source.exact)

    def one() -> bool:
        position = turns.count - 1
        item = source.item(position, turns.count >= (turns.wanted() if source.length is None else source.length))
        if type(item) is not Phi:
            return body(item)
        present = subscripts.presence(settled(item, m.guard.facts), at)
        if isinstance(present, bool):
            return present and body(settled(item, m.guard.facts))
        before, mark = m.guard, len(m.exits)
        m.guard = before.also(present)
        body(settled(item, m.guard.facts))
        m.guard = before if len(m.exits) == mark else guards.remainder(before, at)
        return False

    while not turns.over and turns.count < (turns.wanted() if source.length is None else source.length):
        turns.run(one)
    return turns, source.exact


def _over_generator(m: Machine, at: ast.AST, generator: Special, body: Body) -> Iterations:
    """The generator runs, and each `yield` runs the body: so everything happens in its true order."""
    turns = Iterations(m, at)
    frame, exits = m.frame, m.exits

    def deliver(item: Value) -> bool:
        if turns.over or turns.count >= _MOST_ITEMS:
            return False
        inner = m.frame, m.guard, m.turns, m.repeating, m.exits, m.grad
        turns.before = m.guard, m.turns, m.repeating, len(exits)
        m.frame, m.exits = frame, exits
        turns.loop.exact = len(m.turns) > depth  # then the generator's own loop counts the iterations
        turns.run(lambda: body(item))
        turns.before = before
        m.frame, m.guard, m.turns, m.repeating, m.exits, m.grad = inner
        return False

    before, depth = turns.before, len(m.turns)
    invocation.resume(m, generator, deliver)
    if not turns.count:  # nothing was seen to be yielded
        turns.run(lambda: body(Unknown()))
    return turns


def enter_generator(m: Machine, manager: Special, body: Body) -> bool:
    """`with` on a function under @contextmanager."""
    frame, exits, outcomes = m.frame, m.exits, []

    def deliver(value: Value) -> bool:
        inner = m.frame, m.guard, m.exits
        m.frame, m.exits = frame, exits
        outcomes.append(body(value))
        m.frame, m.guard, m.exits = inner
        return False

    mark = len(exits)
    invocation.resume(m, manager, deliver)
    if not outcomes:
        return body(Unknown())
    if len(exits) > mark and not all(outcomes):
        m.guard = guards.remainder(m.guard, manager.parts[1])
    return all(outcomes)


def collected(m: Machine, value: Value, kind: str, at: ast.AST) -> Seq:
    """A new sequence with the items of any iterable."""
    value = settled(value, m.guard.facts)
    if type(value) is Seq:
        m.count_values(len(value.items))
        return Seq(list(value.items), kind, value.exact, m.guard, m.turns)
    result = Seq([], kind, True, m.guard, m.turns)

    def add(item: Value) -> bool:
        result.items.append(m.written(result.guard, item, ABSENT))
        return False

    turns, result.exact = iterate(m, at, value, add)
    turns.finish()
    return result


def flattened(m: Machine, value: Phi, at: ast.AST) -> Value:
    """Alternative collections as one, whose items are alternatives."""
    if all(isinstance(arm, Tensor) or is_constant(arm) for arm in arms(value)):
        return m.merged(value, at)
    if value.yes in (None, ABSENT) or value.no in (None, ABSENT):
        return value.no if value.yes in (None, ABSENT) else value.yes
    yes, no = (m.under((value.cond, side), lambda: collected(m, value, "list", at)) for side in (True, False))
    if len(yes.items) == len(no.items):
        pairs = zip(yes.items, no.items, strict=True)
        return Seq([m.bounded(either((value.cond, True), a, b)) for a, b in pairs], "list", yes.exact and no.exact)
    items = [m.bounded(either((value.cond, side is yes), item, ABSENT)) for side in (yes, no) for item in side.items]
    return Seq(items[:LONGEST_LIST], "list", False)


def unpack(m: Machine, value: Value, count: int, star: int | None, at: ast.AST) -> list[Value]:
    kind = type(value)
    if kind is Phi:
        if all(type(arm) is Tensor for arm in arms(value)):
            return unpack(m, m.merged(value, at), count, star, at)
        rows = m.spread(value, lambda arm: Seq(unpack(m, arm, count, star, at), "tuple"))
        return [subscripts.get_item(m, rows, position, at) for position in range(count)]
    if kind is Tensor or kind is Unknown or (kind is Special and value.kind == "pieces"):
        return [subscripts.get_item(m, value, position, at) for position in range(count)]
    found = value if kind is Seq else collected(m, value, "list", at)
    items = found.items
    if found.exact and star is None and len(items) == count:
        return items
    if found.exact and star is not None and len(items) >= count - 1:
        m.count_values(len(items))
        end = len(items) - (count - star - 1)
        return [*items[:star], Seq(items[star:end], "list", True, m.guard, m.turns), *items[end:]]
    return [subscripts.sample_at(m, found, position, at) if position != star else found for position in range(count)]
