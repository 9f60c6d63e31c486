"""Running one of the program's own functions: binding its arguments, and following its body."""

from __future__ import annotations

import ast
from collections.abc import Callable

from gradsan._static.flow import definitions, naming, unseen_code
from gradsan._static.flow.frames import Frame, Function
from gradsan._static.flow.guards import ABSENT, Value, chosen
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import Call, Instance, Map, Seq, Special, Unknown, histories, is_constant, is_module
from gradsan._static.graph import YES
from gradsan._static.moments import Moment

_DEEPEST = 32
_DEEPEST_RECURSION = 4
_FEW_CONDITIONS, _MANY_CONDITIONS = 5, 14


def with_grad_mode(function: Value, mode: bool) -> Value:
    if type(function) is not Function:
        return Unknown()
    wrapped = Function(function.definition, function.outer)
    wrapped.owner, wrapped.defaults, wrapped.grad_mode = function.owner, function.defaults, mode
    return wrapped


def call_function(m: Machine, function: Function, call_: Call) -> Value:
    node = function.definition
    if not _is_worth_following(m, function, call_):
        return unseen_code.call_unseen_code(m, call_)
    key = (
        tuple(value if is_constant(value) or type(value) is Instance else ... for value in call_.values())
        if function.cache is not None
        else ()
    )
    if function.cache and key in function.cache:
        return function.cache[key]
    frame = Frame(function.outer.source, function.outer, m.guard, m.frame, call_.at)
    frame.function, frame.owner = node, function.owner or function.outer.owner
    frame.receiver = call_.get(0) if function.owner else function.outer.receiver
    _bind(m, function, frame, call_)
    if not isinstance(node, ast.Lambda) and frame.source.is_generator(node):
        return Special("context-manager" if function.kind == "contextmanager" else "generator", function, node, frame)
    result = _enter(m, function, frame)
    if function.cache is not None:
        function.cache[key] = result
        naming.record_name(m, call_.at, getattr(call_.at, "func", call_.at), "cache", result)
    return result


def _is_worth_following(m: Machine, function: Function, call_: Call) -> bool:
    """Little is certain under many unknown conditions, or in a recursion over unknown data: and both cost much."""
    node, conditions = function.definition, len(m.guard.chain)
    depth = m.active.count(node)
    if not depth and conditions <= _FEW_CONDITIONS and len(m.active) < _DEEPEST:
        return True
    if len(m.active) >= _DEEPEST or depth >= _DEEPEST_RECURSION:
        return False
    if not depth and function.outer.source.has_pass(node):
        return True
    values = call_.values()
    holds_graph = any(source.live == YES for value in values for source in histories(value))
    if depth and not all(type(value) is not Unknown or value.number for value in values[:1]):
        return False
    return conditions <= _MANY_CONDITIONS and (holds_graph or any(map(is_module, values)))


def _bind(m: Machine, function: Function, frame: Frame, call_: Call) -> None:
    signature, variables = function.definition.args, frame.variables
    positional = signature.posonlyargs + signature.args if signature.posonlyargs else signature.args
    arguments, spilled = call_.arguments, []
    if call_.loose:  # from the first list of unknown length on, positions are not known
        count = next((i for i, item in enumerate(arguments) if type(item) is Seq and not item.exact), len(arguments))
        arguments, spilled = arguments[:count], arguments[count:]
    for parameter, value in zip(positional, arguments, strict=False):
        variables[parameter.arg] = value
    if signature.vararg:
        rest = arguments[len(positional) :] + [m.opaque(call_.at, spilled)] * bool(spilled)
        variables[signature.vararg.arg] = Seq(rest, "tuple", not spilled)
    keywords = dict(call_.keywords)
    if len(arguments) < len(positional) or signature.kwonlyargs:
        written = definitions.default_expressions(function.definition)
        for name in (parameter.arg for parameter in positional[len(arguments) :] + signature.kwonlyargs):
            if name in keywords:
                variables[name] = keywords.pop(name)
            elif call_.loose or name not in written:
                variables[name] = m.opaque(call_.at, [*spilled, keywords.get("**")])
                variables[name].given = True
            elif function.defaults is not None:
                variables[name] = function.defaults[name]
            else:
                before, m.frame = m.frame, function.outer
                variables[name] = m.eval(written[name])
                m.frame = before
    if signature.kwarg:
        variables[signature.kwarg.arg] = Map(dict(keywords), not call_.loose, m.guard)


def _enter(m: Machine, function: Function, frame: Frame) -> Value:
    node = function.definition
    before = m.frame, m.guard, m.exits
    grad = m.grad, m.grad_cause
    if function.grad_mode is not None:
        marks = getattr(node, "decorator_list", None)
        m.frame = frame
        m.grad, m.grad_cause = function.grad_mode, Moment(m, marks[0] if marks else node)
    m.frame, m.exits, frame.guard = frame, [], m.guard
    m.active.append(node)
    m.followed[node] = frame.source
    m.count_steps(1)
    if isinstance(node, ast.Lambda):
        result = m.eval(node.body)
    else:
        result = ABSENT if m.run(node.body) else None
        for guard, value, _ in reversed(frame.returns):
            result = value if result is ABSENT else m.bounded(chosen(guard.since(frame.guard), value, result))
    m.active.pop()
    m.frame, m.guard, m.exits = before
    frame.finished = True
    if function.grad_mode is not None:
        m.grad, m.grad_cause = grad
    return Unknown() if result is ABSENT else result


def resume(m: Machine, generator: Special, deliver: Callable[[Value], bool]) -> None:
    """Run a generator from its start, handing each value that it yields to `deliver`."""
    function, node, frame = generator.parts
    if not frame.finished and frame.on_yield is None and m.active.count(node) < _DEEPEST_RECURSION:
        frame.on_yield = deliver
        _enter(m, function, frame)
