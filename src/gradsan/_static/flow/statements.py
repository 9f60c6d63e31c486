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
from gradsan._static.flow.guards import ABSENT, Cond, Guard, Value, arms, remainder
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Instance, Seq, Tensor, Unknown, is_special
from gradsan._static.pytorch import library, tensors

_EXITS = ("exit", "quit", "_exit")
_CATCH_ALL = ("RuntimeError", "Exception", "BaseException")
_EXPECTS_ERROR = ("raises", "assertRaises", "assertRaisesRegex", "suppress")
_NEVER_IN_TRAINING = ("ImportError", "ModuleNotFoundError", "KeyboardInterrupt")
_EXIT_KINDS = {ast.Break: "break", ast.Continue: "continue", ast.Raise: "return"}


def _assign(m: Machine, node: ast.Assign) -> None:
    value = m.eval(node.value)
    for target in node.targets:
        assignment.assign(m, target, value, node)


def _annotated(m: Machine, node: ast.AnnAssign) -> None:
    if node.value:
        assignment.assign(m, node.target, m.eval(node.value), node)


def _augmented(m: Machine, node: ast.AugAssign) -> None:
    target = node.target
    op = type(node.op)
    holder = index = None
    if isinstance(target, ast.Name):
        old = m.eval(target)
    elif isinstance(target, ast.Subscript):
        holder = m.eval(target.value)
        index = m.eval(target.slice)
        old = subscripts.get_item(m, holder, index, target)
    else:
        holder = m.eval(target.value)
        old = attributes.get(m, holder, target.attr, target)
    value = m.eval(node.value)
    if type(old) is Seq and old.kind != "tuple" and op is ast.Add:
        sequences.extend(m, old, value, node, target)
        return
    is_item_of_tensor = isinstance(target, ast.Subscript) and isinstance(holder, Tensor)
    is_gradient = type(old) is Unknown and old.storage.gradient_of is not None
    if (type(old) is Tensor or is_gradient) and not is_item_of_tensor and op in arithmetic.OPERATIONS:
        tensors.write(m, node, target, old, arithmetic.OPERATIONS[op], [value])
        return
    result = arithmetic.binary(m, op, old, value, node)
    if is_item_of_tensor and isinstance(result, Tensor) and result.node:
        result.node.saved = ()  # An operation in place copies the old values if it needs them.
    if isinstance(target, ast.Name):
        names.store(m, target, result, node)
    elif isinstance(target, ast.Subscript):
        assignment.set_item(m, holder, index, result, target, node)
    else:
        attributes.store(m, holder, target.attr, result, target, node)


def _expression(m: Machine, node: ast.Expr) -> None:
    if type(node.value) is ast.Constant:
        return
    value = m.eval(node.value)
    if is_special(value, "grad-mode"):
        _, _, acts_at_once = value.parts
        if acts_at_once:
            library.switch_grad(m, value)


def _jump(m: Machine, node: ast.Break | ast.Continue | ast.Raise) -> bool:
    m.exits.append(_EXIT_KINDS[type(node)])
    return True


def _gives_up(body: list[ast.stmt]) -> bool:
    """Whether the block ends the program or raises: such a path is not followed."""
    last = body[-1] if body else None
    if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call):
        return last_name(last.value.func) in _EXITS
    return type(last) is ast.Raise


def last_name(node: ast.AST | None) -> str:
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


def _with(m: Machine, node: ast.With, position: int = 0) -> bool:
    """Enter the context managers from `position` on, and follow the body within them."""
    if position == len(node.items):
        return m.run(node.body)
    item = node.items[position]
    manager = m.eval(item.context_expr)

    def body(value: Value) -> bool:
        if item.optional_vars:
            assignment.assign(m, item.optional_vars, value, item.optional_vars)
        return _with(m, node, position + 1)

    if is_special(manager, "context-manager"):
        return iterables.enter_generator(m, manager, body)
    grad_state = m.grad, m.grad_cause
    catching = m.catching
    mode = next((arm for arm in arms(manager) if is_special(arm, "grad-mode")), None)
    if mode:
        enabled, m.grad_cause, _ = mode.parts
        # If the grad mode is only one of the manager's alternatives, it is not known whether gradients are on.
        m.grad = enabled if manager is mode else (Cond(node), True)
    elif isinstance(item.context_expr, ast.Call) and last_name(item.context_expr.func) in _EXPECTS_ERROR:
        m.catching = len(m.turns)
    if type(manager) is Instance:
        ends = body(definitions.call_if_defined(m, manager, "__enter__", [], node))
        definitions.call_if_defined(m, manager, "__exit__", [None, None, None], node)
    else:
        ends = body(Unknown())
    if mode or type(manager) is Instance:
        m.grad, m.grad_cause = grad_state
    m.catching = catching
    return ends


def _try(m: Machine, node: ast.Try) -> bool:
    """The body is taken to succeed. Each handler is then followed under a condition that rarely holds."""
    before = m.guard
    catching = m.catching
    caught = {handler: _caught(handler) for handler in node.handlers if not _gives_up(handler.body)}
    if any(not kinds.isdisjoint(_CATCH_ALL) for kinds in caught.values()):
        m.catching = len(m.turns)
    ends = m.run(node.body)
    m.catching = catching
    if not ends:
        ends = m.run(node.orelse)
    for handler, kinds in caught.items():
        if not kinds.issubset(_NEVER_IN_TRAINING):
            _follow_handler(m, handler, before if ends else m.guard)
    if not ends:
        return m.run(node.finalbody)
    m.guard = before
    m.run(node.finalbody)
    return True


def _follow_handler(m: Machine, handler: ast.ExceptHandler, guard: Guard) -> None:
    """Follow an `except` block. However it ends, the code after it is followed as if no error had been raised."""
    after = m.guard
    exit_count = len(m.exits)
    m.guard = guard.also((Cond(handler, rare=True), True))
    if handler.name:
        m.frame.variables[handler.name] = Unknown(None)
    m.run(handler.body)
    m.guard = after
    del m.exits[exit_count:]


def _caught(handler: ast.ExceptHandler) -> set[str]:
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    return {last_name(kind) if kind else "BaseException" for kind in kinds}


def _match(m: Machine, node: ast.Match) -> bool:
    subject = m.eval(node.subject)
    before = m.guard
    exit_count = len(m.exits)
    for case in node.cases:
        for part in ast.walk(case.pattern):
            captured = getattr(part, "name", None) or getattr(part, "rest", None)
            if captured:
                m.frame.variables[captured] = m.opaque(part, [subject])
        matches = Cond(case)
        rest = m.guard.also((matches, False))
        m.guard = m.guard.also((matches, True))
        m.run(case.body)
        m.guard = rest
    m.guard = before if len(m.exits) == exit_count else remainder(before, node)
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
    ast.Break: _jump,
    ast.Continue: _jump,
    ast.Raise: _jump,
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
