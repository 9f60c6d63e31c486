"""Loops, comprehensions and generators.

A loop over a short, known collection is followed to its end. Any other is followed for its first
iteration and for one that stands for all later ones. Within a later iteration inner loops run once,
so that nesting adds to the cost and does not multiply it.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import NamedTuple

from gradsan._static.flow import calls, conditions, containers, statements
from gradsan._static.flow.guards import ABSENT, Cond, Phi, Value, arms, chosen, settled
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import (
    Call,
    Frame,
    Instance,
    Layer,
    Map,
    Seq,
    Special,
    Tensor,
    Unknown,
    is_constant,
    number,
)
from gradsan._static.graph import YES, Loop, Turn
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
        return stream(m, containers.flattened(m, value, at) if type(value) is Phi else value, at)
    if kind is Layer and value.children:
        return stream(m, value.children, at)
    if kind is Seq or kind is Map:
        items = list(value.items) if kind is Seq else containers.keys(value)
        m.count_values(len(items))
        if not items and not value.exact:
            return Stream(lambda position, last: Unknown())
        if len(items) > _MOST_CONSTANTS and all(type(item) in (int, float) for item in items):
            return Stream(lambda position, last: number())
        if len(items) > _MOST_ITEMS:
            m.tape.complete &= all(map(is_constant, items))
            calls.forget(m, items[_MOST_ITEMS:], at)
        return Stream(lambda position, last: items[position], min(len(items), _MOST_ITEMS), value.exact)
    if kind is Tensor:
        return Stream(lambda position, last: tensors.indexed(m, at, value, position))
    if kind is Unknown:
        return Stream(lambda position, last: _element(m, value, at))
    if kind is Instance:
        if calls.has_method(m, value, "__iter__"):
            inner = calls.special(m, value, "__iter__", [], at)
            if not any(type(arm) is Instance for arm in arms(inner)):
                return stream(m, inner, at)
            return Stream(lambda position, last: calls.method(m, inner, "__next__", Call(at, [], {})))
        return Stream(lambda position, last: containers.get_item(m, value, _index(0, position, last), at))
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
        return stream(m, containers.collected(m, value, "list", at), at)
    if kind == "iterator":
        return stream(m, parts[0], at)
    if kind == "DataLoader" and parts[1] is not None:
        rows = _special_stream(m, Special(kind, parts[0], None), at).item
        return Stream(lambda *where: calls.call(m, parts[1], Call(at, [Seq([rows(*where)], "list", False)], {})))
    if kind in ("DataLoader", "Subset"):
        return Stream(lambda position, last: containers.get_item(m, parts[0], _index(0, position, last), at))
    if kind in ("pieces", "TensorDataset"):
        return Stream(lambda position, last: containers.get_item(m, value, position, at))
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
    present = [containers.presence(item, at) for item in items if type(item) is Phi]
    literals = list(dict.fromkeys(truth for truth in present if not isinstance(truth, bool)))
    return chosen(literals, Seq(items, "tuple"), ABSENT)


def _is_generator(value: Value) -> bool:
    return type(value) is Special and value.kind == "generator"


class Iterations:
    """Follows the iterations of one loop, and keeps track of the paths that leave it."""

    def __init__(self, m: Machine, at: ast.AST, *, exact: bool = False, implied: bool = False) -> None:
        self.m = m
        self.loop = Loop(at, m.frame, exact=exact, implied=implied)
        self.before = m.guard, m.turns, m.repeating, len(m.exits)
        self.start = len(m.tape.passes), len(m.tape.bindings), m.first_turn_tests, m.grad
        self.once = m.repeating or m.grad is False
        self.count = 0
        self.broken = False
        self.over = False  # no path gets to another iteration

    def wanted(self) -> int:
        """How many iterations to follow, if their number is not known."""
        return 1 if self.once else 3 if self.loop.again else 2

    def _only_repeats_training(self) -> bool:
        """Whether all that the first iteration did with graphs was a training loop, which has been seen to repeat."""
        m, depth = self.m, len(self.before[1]) + 1
        passes, bindings, tests, grad = self.start
        inner = {done.turns[depth] if len(done.turns) > depth else None for done in m.tape.passes[passes:]}
        loops = {turn and turn.loop for turn in inner}
        if len(inner) < 2 or len(loops) > 1 or tests != m.first_turn_tests or grad is not m.grad:
            return False
        if any(turn is None or turn.loop.exact for turn in inner):
            return False
        for binding in m.tape.bindings[bindings:]:
            within = len(binding.turns) > depth and binding.turns[depth] in inner
            if (not within or binding.how == "append") and any(node.live == YES for node in binding.nodes):
                return False
        crossed = (node for done in m.tape.passes[passes:] for node in done.walk.edges)
        return all(node.weight or (len(node.turns) > depth and node.turns[depth] in inner) for node in crossed)

    def run(self, body: Callable[[], bool]) -> None:
        m = self.m
        self.count += 1
        m.count_steps(1)
        m.turns = (*self.before[1], Turn(self.loop, self.count))
        m.repeating = self.before[2] or (self.count > 1 and not self.loop.exact)
        start, mark = m.guard, len(m.exits)
        ends = body()
        if len(m.exits) > mark:
            exits = m.exits[mark:]
            m.exits[mark:] = ["return"] * ("return" in exits)
            self.broken |= "break" in exits
            if "continue" in exits:
                ends = False
                m.guard = start if set(exits) == {"continue"} else statements.remainder(start, self.loop.at)
        self.over = ends
        m.turns, m.repeating = self.before[1:3]
        if self.count == 1 and not self.once and len(m.tape.passes) > self.start[0] + 1:
            self.once = self._only_repeats_training()

    def finish(self) -> bool:
        """True if no path gets past the loop."""
        m, (guard, _, _, mark) = self.m, self.before
        returned = len(m.exits) > mark
        m.guard = statements.remainder(guard, self.loop.at) if returned else guard
        return returned and self.over and not self.broken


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
        present = containers.presence(settled(item, m.guard.facts), at)
        if isinstance(present, bool):
            return present and body(settled(item, m.guard.facts))
        before, mark = m.guard, len(m.exits)
        m.guard = before.also(present)
        body(settled(item, m.guard.facts))
        m.guard = before if len(m.exits) == mark else statements.remainder(before, at)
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
    calls.resume(m, generator, deliver)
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
    calls.resume(m, manager, deliver)
    if not outcomes:
        return body(Unknown())
    if len(exits) > mark and not all(outcomes):
        m.guard = statements.remainder(m.guard, manager.parts[1])
    return all(outcomes)


def for_loop(m: Machine, node: ast.For) -> bool:
    def body(item: Value) -> bool:
        statements.assign(m, node.target, item, node.target)
        return m.run(node.body)

    return _after(m, iterate(m, node, m.eval(node.iter), body)[0], node)


def while_loop(m: Machine, node: ast.While) -> bool:
    turns = Iterations(m, node)
    while not turns.over and turns.count < turns.wanted():
        truth = conditions.truth(m, m.eval(node.test), node.test)
        if truth is False:
            break
        if truth is not True and turns.count:
            m.guard = m.guard.also(truth, assumed=True)
        turns.run(lambda: m.run(node.body))
    return _after(m, turns, node)


def _after(m: Machine, turns: Iterations, node: ast.For | ast.While) -> bool:
    if turns.finish():
        return True
    if node.orelse and turns.broken:
        return statements.branch(m, (Cond(node), True), node.orelse, [], node)
    return m.run(node.orelse)


def comprehension(m: Machine, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> Value:
    outer = m.frame
    result = Seq([], "list", True, m.guard, m.turns)
    table = Map({}, True, m.guard)

    def level(depth: int) -> None:
        clause = node.generators[depth]

        def body(item: Value) -> bool:
            before = m.guard
            statements.assign(m, clause.target, item, clause.target)
            for test in clause.ifs:
                truth = conditions.truth(m, m.eval(test), test)
                if truth is False:
                    m.guard = before
                    return False
                m.guard = m.guard if truth is True else m.guard.also(truth)
            if depth + 1 < len(node.generators):
                level(depth + 1)
            elif isinstance(node, ast.DictComp):
                containers.put(m, table, m.eval(node.key), m.eval(node.value), node.key)
            else:
                result.items.append(m.written(result.guard, m.eval(node.elt), ABSENT))
                result.exact &= m.guard is result.guard
            m.guard = before
            return False

        turns, exact = iterate(m, node, m.eval(clause.iter), body)
        turns.finish()
        result.exact &= exact
        table.exact &= exact

    m.frame = inner = Frame(outer.source, outer, m.guard, outer.caller, outer.call)
    inner.owner, inner.receiver = outer.owner, outer.receiver
    level(0)
    m.frame, inner.finished = outer, True
    return table if isinstance(node, ast.DictComp) else result


def repeat(m: Machine, at: ast.AST, body: Callable[[], bool], *, implied: bool = False) -> None:
    """A loop that is not in the source: a framework's, or that of a caller who was not seen."""
    turns = Iterations(m, at, implied=implied)
    while turns.count < turns.wanted():
        turns.run(body)
    turns.finish()
