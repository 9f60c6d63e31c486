"""Running one of the program's own functions: binding its arguments, and following its body."""

from __future__ import annotations

import ast
from collections.abc import Callable

from gradsan._static.flow import definitions, naming, unseen_code
from gradsan._static.flow.frames import Frame, Function
from gradsan._static.flow.guards import ABSENT, Value, where_all
from gradsan._static.flow.interpreter import Interpreter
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


def call_function(interp: Interpreter, function: Function, call: Call) -> Value:
    node = function.definition
    if not _is_worth_following(interp, function, call):
        unseen_code.may_call(interp, function, Moment(interp, call.at), is_kept=False)
        return unseen_code.call_unseen_code(interp, call)
    if function.cache and _cache_key(call) in function.cache:
        return function.cache[_cache_key(call)]
    frame = Frame(function.outer.source, function.outer, interp.guard, interp.frame, call.at)
    frame.function = node
    frame.owner = function.owner or function.outer.owner
    frame.receiver = call.get(0) if function.owner else function.outer.receiver
    _bind(interp, function, frame, call)
    if not isinstance(node, ast.Lambda) and frame.source.is_generator(node):
        return Special("context-manager" if function.kind == "contextmanager" else "generator", function, node, frame)
    result = _enter(interp, function, frame)
    if function.cache is not None:
        function.cache[_cache_key(call)] = result
        naming.record_name(interp, call.at, getattr(call.at, "func", call.at), "cache", result)
    return result


def _cache_key(call: Call) -> tuple[Value, ...]:
    """A cache is meant to hit, so arguments that cannot be compared count as equal."""
    return tuple(value if is_constant(value) or type(value) is Instance else ... for value in call.values())


def _is_worth_following(interp: Interpreter, function: Function, call: Call) -> bool:
    """Little is certain under many unknown conditions, or in a recursion over unknown data, and both cost much."""
    node = function.definition
    recursion = interp.active.count(node)
    if len(interp.active) >= _DEEPEST or recursion >= _DEEPEST_RECURSION:
        return False
    condition_count = len(interp.guard.chain)
    if not recursion and (condition_count <= _FEW_CONDITIONS or function.outer.source.has_pass(node)):
        return True
    values = call.values()
    if recursion and values and type(values[0]) is Unknown and not values[0].number:
        return False
    if condition_count > _MANY_CONDITIONS:
        return False
    holds_graph = any(source.requires_grad == YES for value in values for source in histories(value))
    return holds_graph or any(map(is_module, values))


def _bind(interp: Interpreter, function: Function, frame: Frame, call: Call) -> None:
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
            rest.append(interp.opaque(call.at, unplaced))
        variables[signature.vararg.arg] = Seq(rest, "tuple", exact=not unplaced)
    keywords = dict(call.keywords)
    remaining = positional[len(arguments) :] + signature.kwonlyargs
    defaults = definitions.default_expressions(function.definition) if remaining else {}
    for parameter in remaining:
        name = parameter.arg
        if name in keywords:
            variables[name] = keywords.pop(name)
        elif call.open_ended or name not in defaults:
            variables[name] = interp.opaque(call.at, [*unplaced, keywords.get("**")])
            variables[name].external = True
        elif function.defaults is not None:
            variables[name] = function.defaults[name]
        else:
            variables[name] = interp.eval_in(function.outer, defaults[name])
    if signature.kwarg:
        variables[signature.kwarg.arg] = Map(keywords, not call.open_ended, interp.guard)


def _split_arguments(call: Call) -> tuple[list[Value], list[Value]]:
    """The arguments whose positions are known, and the rest: those from the first `*` of unknown length on."""
    if call.open_ended:
        for position, argument in enumerate(call.arguments):
            if type(argument) is Seq and not argument.exact:
                return call.arguments[:position], call.arguments[position:]
    return call.arguments, []


def _enter(interp: Interpreter, function: Function, frame: Frame) -> Value:
    """Follow the function's body in its frame, and give what it returns."""
    node = function.definition
    caller_state = interp.frame, interp.guard, interp.exits
    grad_state = interp.grad, interp.grad_cause
    frame.guard = interp.guard
    interp.frame = frame
    interp.exits = []
    if function.grad_mode is not None:
        decorators = getattr(node, "decorator_list", None)
        interp.grad = function.grad_mode
        interp.grad_cause = Moment(interp, decorators[0] if decorators else node)
    interp.active.append(node)
    interp.followed[node] = frame.source
    interp.count_steps(1)
    if isinstance(node, ast.Lambda):
        result = interp.eval(node.body)
    else:
        always_leaves = interp.run(node.body)
        result = _returned(interp, frame, always_leaves)
    interp.active.pop()
    interp.frame, interp.guard, interp.exits = caller_state
    frame.finished = True
    if function.grad_mode is not None:
        interp.grad, interp.grad_cause = grad_state
    return Unknown() if result is ABSENT else result


def _returned(interp: Interpreter, frame: Frame, always_leaves: bool) -> Value:
    """The values of all `return`s as one, each under its conditions. A path that gets to the end gives None."""
    result = ABSENT if always_leaves else None
    for guard, value, _ in reversed(frame.returns):
        result = value if result is ABSENT else interp.widened(where_all(guard.since(frame.guard), value, result))
    return result


def resume(interp: Interpreter, generator: Special, deliver: Callable[[Value], bool]) -> None:
    """Run a generator from its start, handing each value that it yields to `deliver`."""
    function, node, frame = generator.parts
    if not frame.finished and frame.on_yield is None and interp.active.count(node) < _DEEPEST_RECURSION:
        frame.on_yield = deliver
        try:
            _enter(interp, function, frame)
        finally:
            frame.on_yield = None  # It refers to the interpreter, which is freed much faster if it is in no cycle.
