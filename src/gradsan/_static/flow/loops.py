"""`for` and `while` statements, and comprehensions."""

from __future__ import annotations

import ast

from gradsan._static.flow import assignment, conditions, iterables, mappings
from gradsan._static.flow.frames import Frame
from gradsan._static.flow.guards import ABSENT, Cond, Value
from gradsan._static.flow.loop_runner import Iterations
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Map


def for_loop(m: Machine, node: ast.For) -> bool:
    def body(item: Value) -> bool:
        assignment.assign(m, node.target, item, node.target)
        return m.run(node.body)

    runner, _ = iterables.iterate(m, node, m.eval(node.iter), body)
    return _after(m, runner, node)


def while_loop(m: Machine, node: ast.While) -> bool:
    runner = Iterations(m, node)
    while not runner.over and runner.count < runner.planned():
        truth = conditions.truth(m, m.eval(node.test), node.test)
        if truth is False:
            break
        if truth is not True and runner.count:
            m.guard = m.guard.also(truth, assumed=True)
        runner.run(lambda: m.run(node.body))
    return _after(m, runner, node)


def _after(m: Machine, runner: Iterations, node: ast.For | ast.While) -> bool:
    """Leave a loop, and follow its `else` block."""
    if runner.finish():
        return True
    if node.orelse and runner.broken:
        return conditions.branch(m, (Cond(node), True), node.orelse, [], node)
    return m.run(node.orelse)


def comprehension(m: Machine, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> Value:
    outer = m.frame
    result = m.new_sequence([])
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
                if truth is not True:
                    m.guard = m.guard.also(truth)
            if depth + 1 < len(node.generators):
                level(depth + 1)
            elif isinstance(node, ast.DictComp):
                mappings.put(m, table, m.eval(node.key), m.eval(node.value), node.key)
            else:
                result.items.append(m.written(result.guard, m.eval(node.elt), ABSENT))
                result.exact &= m.guard is result.guard
            m.guard = before
            return False

        runner, exact = iterables.iterate(m, node, m.eval(clause.iter), body)
        runner.finish()
        result.exact &= exact
        table.exact &= exact

    inner = Frame(outer.source, outer, m.guard, outer.caller, outer.call)
    inner.owner = outer.owner
    inner.receiver = outer.receiver
    m.frame = inner
    level(0)
    inner.finished = True
    m.frame = outer
    return table if isinstance(node, ast.DictComp) else result
