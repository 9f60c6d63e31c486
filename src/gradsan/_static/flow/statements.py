"""What each kind of statement does. Each gives True if no path goes on to the next statement."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from gradsan._static.flow import (
    arithmetic,
    assignment,
    attributes,
    conditions,
    definitions,
    iterables,
    loops,
    names,
    sequences,
    subscripts,
)
from gradsan._static.flow.guards import ABSENT, Cond, Value, arms, remainder
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Instance, Seq, Special, Tensor, Unknown
from gradsan._static.pytorch import library, tensors

_EXITS = ("exit", "quit", "_exit")
_CATCH_ALL = ("RuntimeError", "Exception", "BaseException")
_EXPECTS_ERROR = ("raises", "assertRaises", "assertRaisesRegex", "suppress")
_NEVER_IN_TRAINING = ("ImportError", "ModuleNotFoundError", "KeyboardInterrupt")


def _assign(m: Machine, node: ast.Assign) -> None:
    value = m.eval(node.value)
    for target in node.targets:
        assignment.assign(m, target, value, node)


def _annotated(m: Machine, node: ast.AnnAssign) -> None:
    if node.value:
        assignment.assign(m, node.target, m.eval(node.value), node)


def _augmented(m: Machine, node: ast.AugAssign) -> None:
    target, op = node.target, type(node.op)
    if isinstance(target, ast.Name):
        old = m.eval(target)
    else:
        holder = m.eval(target.value)
        index = m.eval(target.slice) if isinstance(target, ast.Subscript) else None
        if isinstance(target, ast.Subscript):
            old = subscripts.get_item(m, holder, index, target)
        else:
            old = attributes.get(m, holder, target.attr, target)
    value = m.eval(node.value)
    if type(old) is Seq and old.kind != "tuple" and op is ast.Add:
        sequences.extend(m, old, value, node, target)
        return
    in_tensor = isinstance(target, ast.Subscript) and isinstance(holder, Tensor)
    tensor = type(old) is Tensor or (type(old) is Unknown and old.storage.gradient_of is not None)
    if tensor and not in_tensor and op in arithmetic.OPERATIONS:
        tensors.write(m, node, target, old, arithmetic.OPERATIONS[op], [value])
        return
    result = arithmetic.binary(m, op, old, value, node)
    if in_tensor and isinstance(result, Tensor) and result.node:
        result.node.saved = ()  # in place, the old values are copied if they are needed
    if isinstance(target, ast.Name):
        names.store(m, target, result, node)
    elif isinstance(target, ast.Subscript):
        assignment.set_item(m, holder, index, result, target, node)
    else:
        attributes.store(m, holder, target.attr, result, target, node)


def _expression(m: Machine, node: ast.Expr) -> None:
    if type(node.value) is not ast.Constant:
        value = m.eval(node.value)
        if type(value) is Special and value.kind == "grad-mode" and value.parts[2]:
            library.switch_grad(m, value)


def _gives_up(body: list[ast.stmt]) -> bool:
    """Whether the block ends the program or raises: such a path is not followed."""
    last = body[-1] if body else None
    if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call):
        return _last_name(last.value.func) in _EXITS
    return type(last) is ast.Raise


def _last_name(node: ast.AST | None) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _if(m: Machine, node: ast.If) -> bool:
    truth = conditions.truth(m, m.eval(node.test), node.test)
    if isinstance(truth, bool):
        return m.run(node.body if truth else node.orelse)
    if _gives_up(node.body):
        return m.run(node.orelse)
    if _gives_up(node.orelse):
        return m.run(node.body)
    return conditions.branch(m, truth, node.body, node.orelse, node)


def _return(m: Machine, node: ast.Return) -> bool:
    value = m.eval(node.value) if node.value else None
    m.frame.returns.append((m.guard, value, node))
    m.exits.append("return")
    return True


def _leave(m: Machine, node: ast.Break | ast.Continue | ast.Raise) -> bool:
    m.exits.append("break" if type(node) is ast.Break else "continue" if type(node) is ast.Continue else "return")
    return True


def _with(m: Machine, node: ast.With, position: int = 0) -> bool:
    if position == len(node.items):
        return m.run(node.body)
    item = node.items[position]
    manager = m.eval(item.context_expr)

    def body(value: Value) -> bool:
        if item.optional_vars:
            assignment.assign(m, item.optional_vars, value, item.optional_vars)
        return _with(m, node, position + 1)

    if type(manager) is Special and manager.kind == "context-manager":
        return iterables.enter_generator(m, manager, body)
    before = m.grad, m.grad_cause, m.catching
    modes = [arm for arm in arms(manager) if type(arm) is Special and arm.kind == "grad-mode"]
    if modes:
        m.grad, m.grad_cause = (modes[0].parts[0] if manager is modes[0] else (Cond(node), True)), modes[0].parts[1]
    elif isinstance(item.context_expr, ast.Call) and _last_name(item.context_expr.func) in _EXPECTS_ERROR:
        m.catching = len(m.turns)
    own = type(manager) is Instance
    ends = body(definitions.call_if_defined(m, manager, "__enter__", [], node) if own else Unknown())
    if own:
        definitions.call_if_defined(m, manager, "__exit__", [None, None, None], node)
    if modes or own:
        m.grad, m.grad_cause = before[:2]
    m.catching = before[2]
    return ends


def _try(m: Machine, node: ast.Try) -> bool:
    before, catching, exits = m.guard, m.catching, len(m.exits)
    caught = {handler: _caught(handler) for handler in node.handlers if not _gives_up(handler.body)}
    if any(not kinds.isdisjoint(_CATCH_ALL) for kinds in caught.values()):
        m.catching = len(m.turns)
    ends = m.run(node.body)
    m.catching = catching
    ends = ends or m.run(node.orelse)
    for handler, kinds in caught.items():
        if kinds.issubset(_NEVER_IN_TRAINING):
            continue
        after, exits = m.guard, len(m.exits)
        m.guard = (before if ends else after).also((Cond(handler, rare=True), True))
        if handler.name:
            m.frame.variables[handler.name] = Unknown(None)
        m.run(handler.body)
        m.guard = after
        del m.exits[exits:]
    if not ends:
        return m.run(node.finalbody)
    m.guard = before
    m.run(node.finalbody)
    return True


def _caught(handler: ast.ExceptHandler) -> set[str]:
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    return {_last_name(kind) if kind else "BaseException" for kind in kinds}


def _match(m: Machine, node: ast.Match) -> bool:
    subject = m.eval(node.subject)
    before, exits = m.guard, len(m.exits)
    for case in node.cases:
        for part in ast.walk(case.pattern):
            if name := getattr(part, "name", None) or getattr(part, "rest", None):
                m.frame.variables[name] = m.opaque(part, [subject])
        matches = Cond(case)
        rest = m.guard.also((matches, False))
        m.guard = m.guard.also((matches, True))
        m.run(case.body)
        m.guard = rest
    m.guard = before if len(m.exits) == exits else remainder(before, node)
    return False


def _delete(m: Machine, node: ast.Delete) -> None:
    for target in node.targets:
        if isinstance(target, ast.Subscript):
            subscripts.delete_item(m, m.eval(target.value), m.eval(target.slice))
        elif isinstance(target, ast.Name | ast.Attribute):
            assignment.assign(m, target, ABSENT, node)


def _share(m: Machine, node: ast.Global | ast.Nonlocal) -> None:
    names.share(m, node)


def _define(m: Machine, node: ast.stmt) -> None:
    names.define(m, node, m.frame)


def _nothing(m: Machine, node: ast.stmt) -> None:
    pass


HANDLERS: dict[type, Callable[[Machine, Any], bool | None]] = {
    **dict.fromkeys(ast.stmt.__subclasses__(), _nothing),
    ast.Assign: _assign,
    ast.AnnAssign: _annotated,
    ast.AugAssign: _augmented,
    ast.Expr: _expression,
    ast.If: _if,
    ast.Return: _return,
    ast.Break: _leave,
    ast.Continue: _leave,
    ast.Raise: _leave,
    ast.With: _with,
    ast.AsyncWith: _with,
    ast.Try: _try,
    ast.TryStar: _try,
    ast.Match: _match,
    ast.Delete: _delete,
    ast.For: loops.for_loop,
    ast.AsyncFor: loops.for_loop,
    ast.While: loops.while_loop,
    ast.Global: _share,
    ast.Nonlocal: _share,
    ast.FunctionDef: _define,
    ast.AsyncFunctionDef: _define,
    ast.ClassDef: _define,
    ast.Import: _define,
    ast.ImportFrom: _define,
}
