"""Calls: of the program's own functions and classes, which are followed, and of everything else."""

from __future__ import annotations

import ast
from collections.abc import Callable

from gradsan._static.flow import attributes, containers, names, standard
from gradsan._static.flow.guards import ABSENT, Phi, Value, arms, chosen
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import (
    Call,
    Class,
    Definition,
    Frame,
    Function,
    Instance,
    Layer,
    Library,
    Map,
    Optimizer,
    Partial,
    Seq,
    Special,
    Tensor,
    Unknown,
    contents,
    given,
    histories,
    is_constant,
    is_module,
)
from gradsan._static.graph import LEAF, OUTSIDE, YES, Moment
from gradsan._static.pytorch import frameworks, library, modules, tensors, updates

_DEEPEST = 32
_DEEPEST_RECURSION = 4
_FEW_CONDITIONS, _MANY_CONDITIONS = 5, 14


def call(m: Machine, callee: Value, call_: Call) -> Value:
    kind = type(callee)
    if kind is Library:
        name = callee.name
        return library.call(m, name, call_) if name.startswith("torch.") else standard.call(m, name, call_)
    if kind is Layer:
        result = modules.call_layer(m, callee, call_)
        return modules.hooked(m, callee, call_, result) if callee.hooks else result
    if kind is Function:
        return _function(m, callee, call_)
    if kind is Partial:
        m.count_values(len(callee.arguments))
        arguments, keywords = [*callee.arguments, *call_.arguments], callee.keywords | call_.keywords
        return call(m, callee.function, Call(call_.at, arguments, keywords, call_.loose))
    if kind is Instance:
        name = "__call__" if has_method(m, callee, "__call__") or not is_module(callee) else "forward"
        result = _instance_method(m, callee, name, call_)
        return modules.hooked(m, callee, call_, result) if callee.hooks else result
    if kind is Class:
        return instantiate(m, callee, call_)
    if kind is Phi:
        return m.spread(callee, lambda arm: call(m, arm, call_))
    if kind is Unknown:
        if callee.role or callee.given or (callee.node and callee.node is not OUTSIDE) or _is_named_module(m, call_):
            forget(m, [value for value in call_.values() if not isinstance(value, Tensor | Seq | Map)], call_.at)
            result = modules.call_unseen(m, callee, call_)
            if not callee.role:
                m.tape.escaped += histories(result)
                forget(m, call_.values(), call_.at)
            return result
    elif kind is Special:
        return _call_special(m, callee, call_)
    return unseen(m, call_)


def _is_named_module(m: Machine, call_: Call) -> bool:
    return isinstance(call_.at, ast.Call) and m.frame.source.used_as_module(call_.at.func)


def _call_special(m: Machine, callee: Special, call_: Call) -> Value:
    if callee.kind == "method":
        return method(m, callee.parts[0], callee.parts[1], call_)
    if callee.kind == "namedtuple":
        return containers.record(m, callee.parts[0], call_)
    if callee.kind == "grad-mode" and isinstance(callee.parts[0], bool):
        return with_grad_mode(call_.get(0), callee.parts[0])
    return call_.get(0) if callee.kind == "decorator" else unseen(m, call_)


def with_grad_mode(function: Value, mode: bool) -> Value:
    if type(function) is not Function:
        return Unknown()
    wrapped = Function(function.definition, function.outer)
    wrapped.owner, wrapped.defaults, wrapped.grad_mode = function.owner, function.defaults, mode
    return wrapped


def method(m: Machine, receiver: Value, name: str, call_: Call) -> Value:
    kind, at = type(receiver), call_.at
    if kind is Library:
        return call(m, Library(f"{receiver.name}.{name}"), call_)
    if kind is Tensor:
        if name in tensors.METHODS:
            return tensors.method(m, receiver, name, call_)
        if name.endswith("_"):  # in place, in a way that is not understood
            m.rewrite(
                receiver, m.opaque(at, [receiver, *call_.values()]).node if not receiver.weight else receiver.node, at
            )
        return m.opaque(at, [receiver, *call_.values()])
    if kind is Instance:
        return _instance_method(m, receiver, name, call_)
    if kind is Unknown:
        return _unseen_method(m, receiver, name, call_)
    if kind is Phi:
        if name in tensors.PURE_METHODS and all(_is_operand(arm) for arm in arms(receiver)):
            return tensors.method(m, m.merged(receiver, at), name, call_)
        return m.spread(receiver, lambda arm: method(m, arm, name, call_))
    if name in modules.METHODS and (
        kind is Layer or getattr(receiver, "modules", getattr(receiver, "kind", "") == "modules")
    ):
        return modules.method(m, receiver, name, call_)
    if kind is Layer and name == "forward":
        return modules.call_layer(m, receiver, call_)
    if kind is Seq or (kind is Layer and receiver.children and name in ("append", "extend", "insert")):
        return containers.sequence_method(m, receiver if kind is Seq else receiver.children, name, call_)
    if kind is Map:
        return containers.mapping_method(m, receiver, name, call_)
    if name == "cache_clear" and type(function := getattr(receiver, "function", receiver)) is Function:
        function.cache = {}
    if kind is Optimizer:
        return updates.optimizer_method(m, receiver, name, call_)
    if kind is Special and receiver.kind not in ("module", "super"):
        return library.special_method(m, receiver, name, call_)
    if kind is Special and receiver.kind == "super" and names.class_member(m, receiver.parts[1], name) is ABSENT:
        return _foreign_method(m, receiver.parts[0], name, call_)
    if kind is Class and names.class_member(m, receiver.lineage, name) is ABSENT:
        custom = name == "apply" and any(base.endswith("Function") for base in receiver.foreign)
        return library.apply_function(m, receiver, call_) if custom else unseen(m, call_)
    if kind is Class or kind is Special:
        return call(m, attributes.get(m, receiver, name, at), call_)
    return Unknown(None) if is_constant(receiver) else m.opaque(at, call_.values())


def _is_operand(value: Value) -> bool:
    if type(value) is Unknown:
        return not value.role and (value.node is not OUTSIDE or not value.given)
    return (type(value) is Tensor and not value.weight) or is_constant(value)


def has_method(m: Machine, value: Instance, name: str) -> bool:
    return value.of is not None and names.class_member(m, value.of.lineage, name) is not ABSENT


def special(m: Machine, value: Instance, name: str, arguments: list[Value], at: ast.AST) -> Value:
    """Call a method such as __getitem__, if the class has it."""
    return method(m, value, name, Call(at, arguments, {})) if has_method(m, value, name) else m.opaque(at, [value])


def _instance_method(m: Machine, receiver: Instance, name: str, call_: Call) -> Value:
    if name in receiver.attributes or has_method(m, receiver, name):
        return call(m, attributes.get(m, receiver, name, call_.at), call_)
    return _foreign_method(m, receiver, name, call_)


def _foreign_method(m: Machine, receiver: Value, name: str, call_: Call) -> Value:
    """A method that the class has from a base whose source is not followed."""
    if type(receiver) is not Instance or receiver.of is None:
        return unseen(m, call_)
    if name == "__init__":
        m.tape.unseen_update |= any("optim" in base.lower() for base in receiver.of.foreign)
        return None
    if (result := frameworks.inherited(m, receiver, name, call_)) is not NotImplemented:
        return result
    if receiver.of.is_module and name in modules.METHODS:
        return modules.method(m, receiver, name, call_)
    if not receiver.of.open or name in ("forward", "model"):
        return call(m, attributes.get(m, receiver, name if name != "forward" else "<forward>", call_.at), call_)
    if name == "zero_grad" or name == "step":
        return library.unseen_method(m, Unknown(), name, Call(call_.at, [], {}))
    return unseen(m, Call(call_.at, [receiver, *call_.arguments], call_.keywords))


def _unseen_method(m: Machine, receiver: Unknown, name: str, call_: Call) -> Value:
    at = call_.at
    if name in ("fit", "train") and (result := frameworks.fit(m, call_)) is not NotImplemented:
        return result
    if (result := library.unseen_method(m, receiver, name, call_)) is not NotImplemented:
        return result
    if name in modules.EVIDENCE or (receiver.role == "module" and name in modules.METHODS):
        return modules.method(m, receiver, name, call_)
    if name == "forward":
        return call(m, receiver, call_)
    if name in tensors.METHODS and not receiver.role and name not in standard.ALSO_ON_CONTAINERS:
        return tensors.method(m, receiver, name, call_)
    if name == "get" and len(call_.arguments) == 1:
        return containers.get_item(m, receiver, call_.arguments[0], at)
    if name in standard.READS or receiver.number:
        return m.opaque(at, [receiver, *call_.values()])
    held = receiver.attributes and receiver.attributes.get(name)
    if held and type(held) is not Unknown:
        return call(m, held, call_)
    on_self = isinstance(at, ast.Call) and getattr(getattr(at.func, "value", None), "id", "") == "self"
    if call_.arguments and (on_self or (held and held.role) or _is_named_module(m, call_)):
        return call(m, attributes.unseen_member(m, receiver, name, at), call_)
    # The object may have changed, so what was read from it or put on it no longer counts.
    if receiver.attributes:
        kept = {key: item for key, item in receiver.attributes.items() if not histories(item)}
        receiver.attributes = kept
    if receiver.node and receiver.node.live and receiver.node.kind is not LEAF and not receiver.node.inputs:
        receiver.node = OUTSIDE
    return unseen(m, call_, receiver)


def unseen(m: Machine, call_: Call, receiver: Value = None) -> Value:
    """A call of code that is not followed. It may do anything with what it is given."""
    values = call_.values()
    result = m.opaque(call_.at, [receiver, *values])
    m.tape.escaped += histories(result)
    forget(m, values, call_.at)
    return result


def forget(m: Machine, values: list[Value], at: ast.AST) -> None:
    """Give up what is known of the graphs and gradients that these objects hold."""
    for value in values:
        if is_constant(value) or isinstance(value, Tensor):
            continue
        if type(value) is Seq and value.kind == "tuple" and all(isinstance(item, Tensor) for item in value.items):
            continue
        for item in contents(value, objects=True):
            kind = type(item)
            tensor = item.weight if kind is Layer else item.parameters if kind is Unknown else item
            if type(tensor) is Tensor and tensor.weight:
                tensor.weight.handed_over = True
            elif kind is Optimizer:
                updates.clear(m, None)
                m.tape.unseen_update = True
            elif kind in (Function, Partial) and item is value:
                m.tape.complete &= not m.tape.passes and not m.turns
            elif kind is Instance or kind is Map:
                table = item.attributes if kind is Instance else item.entries
                table.update({key: _blurred(m, held, at) for key, held in table.items()})
            elif kind is Seq and item.kind != "modules":
                item.items = [_blurred(m, held, at) for held in item.items]
                item.exact &= item.kind == "tuple" or bool(item.items)
        if m.tape.holding and is_module(value):
            updates.clear(m, None)


def _blurred(m: Machine, value: Value, at: ast.AST) -> Value:
    held = [arm.node for arm in arms(value) if isinstance(arm, Tensor) and not arm.weight and not arm.members]
    nodes = [node for node in held if node and node.live and node is not OUTSIDE and node.inputs]
    m.tape.escaped += nodes
    return m.opaque(at, [value]) if nodes else value


def defaults(node: Definition) -> dict[str, ast.expr]:
    signature = node.args
    positional = zip(reversed(signature.posonlyargs + signature.args), reversed(signature.defaults), strict=False)
    named = zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
    return {parameter.arg: default for parameter, default in (*positional, *named) if default}


def _function(m: Machine, function: Function, call_: Call) -> Value:
    node = function.definition
    if not _is_worth_following(m, function, call_):
        return unseen(m, call_)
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
        names.note(m, call_.at, getattr(call_.at, "func", call_.at), "cache", result)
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
        written = defaults(function.definition)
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


def instantiate(m: Machine, of: Class, call_: Call) -> Value:
    made = Instance(of, m.guard)
    if has_method(m, made, "__init__"):
        method(m, made, "__init__", call_)
    elif any(owner.record for owner in of.lineage):
        fields = _fields(m, of, call_)
        if any(base.endswith("NamedTuple") for base in of.foreign):
            return containers.record(m, tuple(fields), Call(call_.at, list(fields.values()), {}))
        made.attributes = fields
        special(m, made, "__post_init__", [], call_.at)
    return made


def _fields(m: Machine, of: Class, call_: Call) -> dict[str, Value]:
    declared = {
        name: (owner, statement.value)
        for owner in reversed(of.lineage)
        for name, statement in owner.statements.items()
        if isinstance(statement, ast.AnnAssign)
    }
    fields = {}
    for position, (name, (owner, default)) in enumerate(declared.items()):
        value = call_.get(position, name, ABSENT)
        if call_.loose and name not in call_.keywords:
            value = m.opaque(call_.at, call_.values())
        elif value is ABSENT and default:
            before, m.frame = m.frame, owner.outer
            value = m.eval(default)
            m.frame = before
        fields[name] = given() if value is ABSENT else value
    return fields
