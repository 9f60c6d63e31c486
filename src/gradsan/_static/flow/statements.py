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
from gradsan._static.flow.guards import ABSENT, Condition, Guard, Value, arms, remainder
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.values import Instance, Seq, Tensor, Unknown, is_special
from gradsan._static.pytorch import library, tensors

_EXITS = ("builtins.exit", "builtins.quit", "sys.exit", "os._exit")
_CATCH_ALL = ("RuntimeError", "Exception", "BaseException")
_EXPECTS_ERROR = ("raises", "assertRaises", "assertRaisesRegex", "suppress")
_NEVER_IN_TRAINING = ("ImportError", "ModuleNotFoundError", "KeyboardInterrupt")
_EXIT_KINDS = {ast.Break: "break", ast.Continue: "continue", ast.Raise: "return"}


def _assign(interp: Interpreter, node: ast.Assign) -> None:
    value = interp.eval(node.value)
    for target in node.targets:
        assignment.assign(interp, target, value, node)


def _annotated(interp: Interpreter, node: ast.AnnAssign) -> None:
    if node.value:
        assignment.assign(interp, node.target, interp.eval(node.value), node)


def _augmented(interp: Interpreter, node: ast.AugAssign) -> None:
    target = node.target
    op = type(node.op)
    holder = index = None
    if isinstance(target, ast.Name):
        old = interp.eval(target)
    elif isinstance(target, ast.Subscript):
        holder = interp.eval(target.value)
        index = interp.eval(target.slice)
        old = subscripts.get_item(interp, holder, index, target)
    else:
        holder = interp.eval(target.value)
        old = attributes.get(interp, holder, target.attr, target)
    value = interp.eval(node.value)
    if type(old) is Seq and old.kind != "tuple" and op is ast.Add:
        sequences.extend(interp, old, value, node, target)
        return
    is_item_of_tensor = isinstance(target, ast.Subscript) and isinstance(holder, Tensor)
    is_gradient = type(old) is Unknown and old.storage.gradient_of is not None
    if (type(old) is Tensor or is_gradient) and not is_item_of_tensor and op in arithmetic.OPERATIONS:
        tensors.write(interp, node, target, old, arithmetic.OPERATIONS[op], [value])
        return
    result = arithmetic.binary(interp, op, old, value, node)
    if is_item_of_tensor and isinstance(result, Tensor) and result.node:
        result.node.saved = ()  # An operation in place copies the old values if it needs them.
    if isinstance(target, ast.Name):
        names.store(interp, target, result, node)
    elif isinstance(target, ast.Subscript):
        assignment.set_item(interp, holder, index, result, target, node)
    else:
        attributes.store(interp, holder, target.attr, result, target, node)


def _expression(interp: Interpreter, node: ast.Expr) -> None:
    if type(node.value) is ast.Constant:
        return
    interp.frame.discarded = node.value
    value = interp.eval(node.value)
    if is_special(value, "grad-mode"):
        _, _, acts_at_once = value.parts
        if acts_at_once:
            library.switch_grad(interp, value)


def _jump(interp: Interpreter, node: ast.Break | ast.Continue | ast.Raise) -> bool:
    interp.exits.append(_EXIT_KINDS[type(node)])
    return True


def _aborts(interp: Interpreter, body: list[ast.stmt]) -> bool:
    """Whether the block ends the program or raises: such a path is not followed."""
    last = body[-1] if body else None
    if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call):
        return interp.library_name(last.value.func) in _EXITS
    return type(last) is ast.Raise


def _if(interp: Interpreter, node: ast.If) -> bool:
    truth = conditions.truth(interp, interp.eval(node.test), node.test)
    if isinstance(truth, bool):
        return interp.run(node.body if truth else node.orelse)
    if _aborts(interp, node.body):
        return interp.run(node.orelse)
    if _aborts(interp, node.orelse):
        return interp.run(node.body)
    return conditions.branch(interp, truth, node.body, node.orelse, node)


def _return(interp: Interpreter, node: ast.Return) -> bool:
    value = interp.eval(node.value) if node.value else None
    interp.frame.returns.append((interp.guard, value, node))
    interp.exits.append("return")
    return True


def _with(interp: Interpreter, node: ast.With, position: int = 0) -> bool:
    """Enter the context managers from `position` on, and follow the body within them."""
    if position == len(node.items):
        return interp.run(node.body)
    item = node.items[position]
    manager = interp.eval(item.context_expr)

    def body(value: Value) -> bool:
        if item.optional_vars:
            assignment.assign(interp, item.optional_vars, value, item.optional_vars)
        return _with(interp, node, position + 1)

    if is_special(manager, "context-manager"):
        return iterables.enter_generator(interp, manager, body)
    grad_state = interp.grad, interp.grad_cause
    catching = interp.catching
    mode = next((arm for arm in arms(manager) if is_special(arm, "grad-mode")), None)
    if mode:
        enabled, interp.grad_cause, _ = mode.parts
        # If the grad mode is only one of the manager's alternatives, it is not known whether gradients are on.
        interp.grad = enabled if manager is mode else (Condition(node), True)
    elif type(manager) is Unknown and _expects_error(interp, item.context_expr):
        interp.catching = len(interp.iterations)
    if type(manager) is Instance:
        ends = body(definitions.call_if_defined(interp, manager, "__enter__", [], node))
        definitions.call_if_defined(interp, manager, "__exit__", [None, None, None], node)
    else:
        ends = body(Unknown())
    if mode or type(manager) is Instance:
        interp.grad, interp.grad_cause = grad_state
    interp.catching = catching
    return ends


def _expects_error(interp: Interpreter, manager: ast.expr) -> bool:
    if not isinstance(manager, ast.Call):
        return False
    name = interp.library_name(manager.func).rpartition(".")[2]
    # The methods of a test case come from a base whose source is not seen, so only their names tell.
    return (name or getattr(manager.func, "attr", "")) in _EXPECTS_ERROR


def _try(interp: Interpreter, node: ast.Try) -> bool:
    """The body is taken to succeed. Each handler is then followed under a condition that rarely holds."""
    before = interp.guard
    catching = interp.catching
    caught = {handler: _caught(interp, handler) for handler in node.handlers if not _aborts(interp, handler.body)}
    if any(not kinds.isdisjoint(_CATCH_ALL) for kinds in caught.values()):
        interp.catching = len(interp.iterations)
    ends = interp.run(node.body)
    interp.catching = catching
    if not ends:
        ends = interp.run(node.orelse)
    for handler, kinds in caught.items():
        if not kinds.issubset(_NEVER_IN_TRAINING):
            _follow_handler(interp, handler, before if ends else interp.guard)
    if not ends:
        return interp.run(node.finalbody)
    interp.guard = before
    interp.run(node.finalbody)
    return True


def _follow_handler(interp: Interpreter, handler: ast.ExceptHandler, guard: Guard) -> None:
    """Follow an `except` block. However it ends, the code after it is followed as if no error had been raised."""
    after = interp.guard
    exit_count = len(interp.exits)
    interp.guard = guard.also((Condition(handler, rare=True), True))
    if handler.name:
        interp.frame.variables[handler.name] = Unknown(None)
    interp.run(handler.body)
    interp.guard = after
    del interp.exits[exit_count:]


def _caught(interp: Interpreter, handler: ast.ExceptHandler) -> set[str]:
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    return {interp.library_name(kind).removeprefix("builtins.") if kind else "BaseException" for kind in kinds}


def _match(interp: Interpreter, node: ast.Match) -> bool:
    subject = interp.eval(node.subject)
    before = interp.guard
    exit_count = len(interp.exits)
    for case in node.cases:
        for part in ast.walk(case.pattern):
            captured = getattr(part, "name", None) or getattr(part, "rest", None)
            if captured:
                interp.frame.variables[captured] = interp.opaque(part, [subject])
        matches = Condition(case)
        rest = interp.guard.also((matches, False))
        interp.guard = interp.guard.also((matches, True))
        interp.run(case.body)
        interp.guard = rest
    interp.guard = before if len(interp.exits) == exit_count else remainder(before, node)
    return False


def _delete(interp: Interpreter, node: ast.Delete) -> None:
    for target in node.targets:
        if isinstance(target, ast.Subscript):
            subscripts.delete_item(interp, interp.eval(target.value), interp.eval(target.slice))
        elif isinstance(target, ast.Name | ast.Attribute):
            assignment.assign(interp, target, ABSENT, node)


def _define(interp: Interpreter, node: ast.stmt) -> None:
    names.define(interp, node, interp.frame)


def _nothing(interp: Interpreter, node: ast.stmt) -> None:
    pass


HANDLERS: dict[type, Callable[[Interpreter, Any], bool | None]] = {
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
    ast.Global: names.share,
    ast.Nonlocal: names.share,
    ast.FunctionDef: _define,
    ast.AsyncFunctionDef: _define,
    ast.ClassDef: _define,
    ast.Import: _define,
    ast.ImportFrom: _define,
}
