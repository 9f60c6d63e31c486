"""`for` and `while` statements, and comprehensions."""

from __future__ import annotations

import ast

from gradsan._static.flow import assignment, conditions, iterables, mappings
from gradsan._static.flow.frames import Frame
from gradsan._static.flow.guards import ABSENT, Condition, Value
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.loop_runner import LoopRunner
from gradsan._static.flow.values import Map

_Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp


def for_loop(interp: Interpreter, node: ast.For) -> bool:
    def body(item: Value) -> bool:
        assignment.assign(interp, node.target, item, node.target)
        return interp.run(node.body)

    runner, _ = iterables.iterate(interp, node, interp.eval(node.iter), body)
    return _after(interp, runner, node)


def while_loop(interp: Interpreter, node: ast.While) -> bool:
    runner = LoopRunner(interp, node)
    while not runner.over and runner.count < runner.planned():
        truth = conditions.truth(interp, interp.eval(node.test), node.test)
        if truth is False:
            break
        if truth is not True and runner.count:
            interp.guard = interp.guard.also(truth, assumed=True)
        runner.run(lambda: interp.run(node.body))
    return _after(interp, runner, node)


def _after(interp: Interpreter, runner: LoopRunner, node: ast.For | ast.While) -> bool:
    """Leave a loop, and follow its `else` block."""
    if runner.finish():
        return True
    if node.orelse and runner.broken:
        return conditions.branch(interp, (Condition(node), True), node.orelse, [], node)
    return interp.run(node.orelse)


def comprehension(interp: Interpreter, node: _Comprehension) -> Value:
    outer = interp.frame
    result = Map({}, True, interp.guard) if isinstance(node, ast.DictComp) else interp.new_sequence([])
    inner = Frame(outer.source, outer, interp.guard, outer.caller, outer.call)
    inner.owner = outer.owner
    inner.receiver = outer.receiver
    interp.frame = inner
    _follow_clause(interp, node, 0, result)
    inner.finished = True
    interp.frame = outer
    return result


def _follow_clause(interp: Interpreter, node: _Comprehension, depth: int, result: Value) -> None:
    """Follow one `for` of a comprehension, with those within it, and add the items to the result."""
    clause = node.generators[depth]

    def body(item: Value) -> bool:
        before = interp.guard
        assignment.assign(interp, clause.target, item, clause.target)
        for test in clause.ifs:
            truth = conditions.truth(interp, interp.eval(test), test)
            if truth is False:
                interp.guard = before
                return False
            if truth is not True:
                interp.guard = interp.guard.also(truth)
        if depth + 1 < len(node.generators):
            _follow_clause(interp, node, depth + 1, result)
        elif isinstance(node, ast.DictComp):
            mappings.put(interp, result, interp.eval(node.key), interp.eval(node.value), node.key)
        else:
            result.items.append(interp.after_write(result.guard, interp.eval(node.elt), ABSENT))
            result.exact &= interp.guard is result.guard
        interp.guard = before
        return False

    runner, exact = iterables.iterate(interp, node, interp.eval(clause.iter), body)
    runner.finish()
    result.exact &= exact
