"""Loops, comprehensions and generators.

A loop over a short, known collection is followed to its end. Any other is followed for its first
iteration and for one that stands for all later ones. Within a later iteration inner loops run once,
so that nesting adds to the cost and does not multiply it.
"""

from __future__ import annotations

import ast

from gradsan._static.flow import assignment, conditions, iterables, mappings
from gradsan._static.flow.frames import Frame
from gradsan._static.flow.guards import ABSENT, Cond, Value
from gradsan._static.flow.loop_runner import Iterations
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Map, Seq


def for_loop(m: Machine, node: ast.For) -> bool:
    def body(item: Value) -> bool:
        assignment.assign(m, node.target, item, node.target)
        return m.run(node.body)

    return _after(m, iterables.iterate(m, node, m.eval(node.iter), body)[0], node)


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
        return conditions.branch(m, (Cond(node), True), node.orelse, [], node)
    return m.run(node.orelse)


def comprehension(m: Machine, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> Value:
    outer = m.frame
    result = Seq([], "list", True, m.guard, m.turns)
    table = Map({}, True, m.guard)

    def level(depth: int) -> None:
        clause = node.generators[depth]

        def body(item: Value) -> bool:
            before = m.guard
            assignment.assign(m, clause.target, item, clause.target)
            for test in clause.ifs:
                truth = conditions.truth(m, m.eval(test), test)
                if truth is False:
                    m.guard = before
                    return False
                m.guard = m.guard if truth is True else m.guard.also(truth)
            if depth + 1 < len(node.generators):
                level(depth + 1)
            elif isinstance(node, ast.DictComp):
                mappings.put(m, table, m.eval(node.key), m.eval(node.value), node.key)
            else:
                result.items.append(m.written(result.guard, m.eval(node.elt), ABSENT))
                result.exact &= m.guard is result.guard
            m.guard = before
            return False

        turns, exact = iterables.iterate(m, node, m.eval(clause.iter), body)
        turns.finish()
        result.exact &= exact
        table.exact &= exact

    m.frame = inner = Frame(outer.source, outer, m.guard, outer.caller, outer.call)
    inner.owner, inner.receiver = outer.owner, outer.receiver
    level(0)
    m.frame, inner.finished = outer, True
    return table if isinstance(node, ast.DictComp) else result
