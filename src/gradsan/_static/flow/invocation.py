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

# Models nest their modules far less deeply than this, and each call takes several of Python's own frames.
_DEEPEST = 32
# This is enough to walk through nested tuples of state, as functions that detach them do.
_DEEPEST_RECURSION = 4
# Under few unknown conditions every call is followed. Under more, only one that is given a graph or a module is,
# and under many, only one that itself runs a backward pass.
_FEW_CONDITIONS = 5
_MANY_CONDITIONS = 14


def with_grad_mode(function: Value, mode: bool) -> Value:
    """What a decorator such as `torch.no_grad()` makes of a function."""
    if type(function) is not Function:
        return Unknown()
    wrapped = Function(function.definition, function.outer)
    wrapped.owner = function.owner
    wrapped.defaults = function.defaults
    wrapped.grad_mode = mode
    return wrapped


def call_function(m: Machine, function: Function, call: Call) -> Value:
    node = function.definition
    if not _is_worth_following(m, function, call):
        return unseen_code.call_unseen_code(m, call)
    if function.cache and _cache_key(call) in function.cache:
        return function.cache[_cache_key(call)]
    frame = Frame(function.outer.source, function.outer, m.guard, m.frame, call.at)
    frame.function = node
    frame.owner = function.owner or function.outer.owner
    frame.receiver = call.get(0) if function.owner else function.outer.receiver
    _bind(m, function, frame, call)
    if not isinstance(node, ast.Lambda) and frame.source.is_generator(node):
        return Special("context-manager" if function.kind == "contextmanager" else "generator", function, node, frame)
    result = _enter(m, function, frame)
    if function.cache is not None:
        function.cache[_cache_key(call)] = result
        naming.record_name(m, call.at, getattr(call.at, "func", call.at), "cache", result)
    return result


def _cache_key(call: Call) -> tuple[Value, ...]:
    """A cache is meant to hit, so arguments that cannot be compared count as equal."""
    return tuple(value if is_constant(value) or type(value) is Instance else ... for value in call.values())


def _is_worth_following(m: Machine, function: Function, call: Call) -> bool:
    """Little is certain under many unknown conditions, or in a recursion over unknown data, and both cost much."""
    node = function.definition
    recursion = m.active.count(node)
    if len(m.active) >= _DEEPEST or recursion >= _DEEPEST_RECURSION:
        return False
    condition_count = len(m.guard.chain)
    if not recursion and (condition_count <= _FEW_CONDITIONS or function.outer.source.has_pass(node)):
        return True
    values = call.values()
    if recursion and values and type(values[0]) is Unknown and not values[0].number:
        return False
    if condition_count > _MANY_CONDITIONS:
        return False
    holds_graph = any(source.live == YES for value in values for source in histories(value))
    return holds_graph or any(map(is_module, values))


def _bind(m: Machine, function: Function, frame: Frame, call: Call) -> None:
    """Give each parameter its value."""
    signature = function.definition.args
    variables = frame.variables
    positional = signature.posonlyargs + signature.args
    arguments, unplaced = _split_arguments(call)
    for parameter, value in zip(positional, arguments, strict=False):
        variables[parameter.arg] = value
    if signature.vararg:
        rest = arguments[len(positional) :]
        if unplaced:
            rest.append(m.opaque(call.at, unplaced))
        variables[signature.vararg.arg] = Seq(rest, "tuple", exact=not unplaced)
    keywords = dict(call.keywords)
    remaining = positional[len(arguments) :] + signature.kwonlyargs
    defaults = definitions.default_expressions(function.definition) if remaining else {}
    for parameter in remaining:
        name = parameter.arg
        if name in keywords:
            variables[name] = keywords.pop(name)
        elif call.loose or name not in defaults:
            variables[name] = m.opaque(call.at, [*unplaced, keywords.get("**")])
            variables[name].given = True
        elif function.defaults is not None:
            variables[name] = function.defaults[name]
        else:
            variables[name] = m.eval_in(function.outer, defaults[name])
    if signature.kwarg:
        variables[signature.kwarg.arg] = Map(keywords, not call.loose, m.guard)


def _split_arguments(call: Call) -> tuple[list[Value], list[Value]]:
    """The arguments whose positions are known, and the rest: those from the first `*` of unknown length on."""
    if call.loose:
        for position, argument in enumerate(call.arguments):
            if type(argument) is Seq and not argument.exact:
                return call.arguments[:position], call.arguments[position:]
    return call.arguments, []


def _enter(m: Machine, function: Function, frame: Frame) -> Value:
    """Follow the function's body in its frame, and give what it returns."""
    node = function.definition
    caller_state = m.frame, m.guard, m.exits
    grad_state = m.grad, m.grad_cause
    frame.guard = m.guard
    m.frame = frame
    m.exits = []
    if function.grad_mode is not None:
        decorators = getattr(node, "decorator_list", None)
        m.grad = function.grad_mode
        m.grad_cause = Moment(m, decorators[0] if decorators else node)
    m.active.append(node)
    m.followed[node] = frame.source
    m.count_steps(1)
    if isinstance(node, ast.Lambda):
        result = m.eval(node.body)
    else:
        always_leaves = m.run(node.body)
        result = _returned(m, frame, always_leaves)
    m.active.pop()
    m.frame, m.guard, m.exits = caller_state
    frame.finished = True
    if function.grad_mode is not None:
        m.grad, m.grad_cause = grad_state
    return Unknown() if result is ABSENT else result


def _returned(m: Machine, frame: Frame, always_leaves: bool) -> Value:
    """The values of all `return`s as one, each under its conditions. A path that gets to the end gives None."""
    result = ABSENT if always_leaves else None
    for guard, value, _ in reversed(frame.returns):
        result = value if result is ABSENT else m.bounded(chosen(guard.since(frame.guard), value, result))
    return result


def resume(m: Machine, generator: Special, deliver: Callable[[Value], bool]) -> None:
    """Run a generator from its start, handing each value that it yields to `deliver`."""
    function, node, frame = generator.parts
    if not frame.finished and frame.on_yield is None and m.active.count(node) < _DEEPEST_RECURSION:
        frame.on_yield = deliver
        _enter(m, function, frame)
