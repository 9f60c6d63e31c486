"""Calls: of the program's own functions and classes, which are followed, and of everything else."""

from __future__ import annotations

import ast

from gradsan._static.flow import (
    attributes,
    definitions,
    invocation,
    mappings,
    sequences,
    standard,
    subscripts,
    unseen_code,
)
from gradsan._static.flow.frames import Class, Function
from gradsan._static.flow.guards import ABSENT, Phi, Value, arms
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import (
    Call,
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
    given,
    histories,
    is_constant,
    is_module,
)
from gradsan._static.graph import LEAF, OUTSIDE
from gradsan._static.pytorch import frameworks, layers, library, modules, tensor_methods, unseen_modules, updates

# Methods of an unknown object that change nothing, and keep nothing.
READS = {"get", "items", "keys", "values", "copy", "index", "count", "astype"}
READS |= {"format", "join", "startswith", "endswith", "lower", "upper", "strip", "write", "print"}
READS |= {"info", "debug", "warning", "error", "log", "add_scalar", "add_scalars", "set_description", "set_postfix"}
# Tensors have methods of these names, and so do too many other things.
ALSO_ON_CONTAINERS = frozenset(["add", "copy", "sort", "select", "fill", "pad", "normalize", "new", "solve", "scatter"])


def call(m: Machine, callee: Value, call_: Call) -> Value:
    kind = type(callee)
    if kind is Library:
        name = callee.name
        return library.call(m, name, call_) if name.startswith("torch.") else standard.call(m, name, call_)
    if kind is Layer:
        result = layers.call_layer(m, callee, call_)
        return layers.hooked(m, callee, call_, result) if callee.hooks else result
    if kind is Function:
        return invocation.call_function(m, callee, call_)
    if kind is Partial:
        m.count_values(len(callee.arguments))
        arguments, keywords = [*callee.arguments, *call_.arguments], callee.keywords | call_.keywords
        return call(m, callee.function, Call(call_.at, arguments, keywords, call_.loose))
    if kind is Instance:
        name = "__call__" if definitions.has_method(m, callee, "__call__") or not is_module(callee) else "forward"
        result = _instance_method(m, callee, name, call_)
        return layers.hooked(m, callee, call_, result) if callee.hooks else result
    if kind is Class:
        return instantiate(m, callee, call_)
    if kind is Phi:
        return m.spread(callee, lambda arm: call(m, arm, call_))
    if kind is Unknown:
        if callee.role or callee.given or (callee.node and callee.node is not OUTSIDE) or _is_named_module(m, call_):
            unseen_code.forget(
                m, [value for value in call_.values() if not isinstance(value, Tensor | Seq | Map)], call_.at
            )
            result = unseen_modules.call_unseen(m, callee, call_)
            if not callee.role:
                m.tape.escaped += histories(result)
                unseen_code.forget(m, call_.values(), call_.at)
            return result
    elif kind is Special:
        return _call_special(m, callee, call_)
    return unseen_code.call_unseen_code(m, call_)


def _is_named_module(m: Machine, call_: Call) -> bool:
    return isinstance(call_.at, ast.Call) and m.frame.source.used_as_module(call_.at.func)


def _call_special(m: Machine, callee: Special, call_: Call) -> Value:
    if callee.kind == "method":
        return method(m, callee.parts[0], callee.parts[1], call_)
    if callee.kind == "namedtuple":
        return sequences.named_tuple(m, callee.parts[0], call_)
    if callee.kind == "grad-mode" and isinstance(callee.parts[0], bool):
        return invocation.with_grad_mode(call_.get(0), callee.parts[0])
    return call_.get(0) if callee.kind == "decorator" else unseen_code.call_unseen_code(m, call_)


def method(m: Machine, receiver: Value, name: str, call_: Call) -> Value:
    kind, at = type(receiver), call_.at
    if kind is Library:
        return call(m, Library(f"{receiver.name}.{name}"), call_)
    if kind is Tensor:
        if name in tensor_methods.METHODS:
            return tensor_methods.method(m, receiver, name, call_)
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
        if name in tensor_methods.PURE_METHODS and all(_is_operand(arm) for arm in arms(receiver)):
            return tensor_methods.method(m, m.merged(receiver, at), name, call_)
        return m.spread(receiver, lambda arm: method(m, arm, name, call_))
    if name in modules.METHODS and (
        kind is Layer or getattr(receiver, "modules", getattr(receiver, "kind", "") == "modules")
    ):
        return modules.method(m, receiver, name, call_)
    if kind is Layer and name == "forward":
        return layers.call_layer(m, receiver, call_)
    if kind is Seq or (kind is Layer and receiver.children and name in ("append", "extend", "insert")):
        return sequences.sequence_method(m, receiver if kind is Seq else receiver.children, name, call_)
    if kind is Map:
        return mappings.mapping_method(m, receiver, name, call_)
    if name == "cache_clear" and type(function := getattr(receiver, "function", receiver)) is Function:
        function.cache = {}
    if kind is Optimizer:
        return updates.optimizer_method(m, receiver, name, call_)
    if kind is Special and receiver.kind not in ("module", "super"):
        return library.special_method(m, receiver, name, call_)
    if kind is Special and receiver.kind == "super" and definitions.class_member(m, receiver.parts[1], name) is ABSENT:
        return _foreign_method(m, receiver.parts[0], name, call_)
    if kind is Class and definitions.class_member(m, receiver.lineage, name) is ABSENT:
        custom = name == "apply" and any(base.endswith("Function") for base in receiver.foreign)
        return library.apply_function(m, receiver, call_) if custom else unseen_code.call_unseen_code(m, call_)
    if kind is Class or kind is Special:
        return call(m, attributes.get(m, receiver, name, at), call_)
    return Unknown(None) if is_constant(receiver) else m.opaque(at, call_.values())


def _is_operand(value: Value) -> bool:
    if type(value) is Unknown:
        return not value.role and (value.node is not OUTSIDE or not value.given)
    return (type(value) is Tensor and not value.weight) or is_constant(value)


def _instance_method(m: Machine, receiver: Instance, name: str, call_: Call) -> Value:
    if name in receiver.attributes or definitions.has_method(m, receiver, name):
        return call(m, attributes.get(m, receiver, name, call_.at), call_)
    return _foreign_method(m, receiver, name, call_)


def _foreign_method(m: Machine, receiver: Value, name: str, call_: Call) -> Value:
    """A method that the class has from a base whose source is not followed."""
    if type(receiver) is not Instance or receiver.of is None:
        return unseen_code.call_unseen_code(m, call_)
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
    return unseen_code.call_unseen_code(m, Call(call_.at, [receiver, *call_.arguments], call_.keywords))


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
    if name in tensor_methods.METHODS and not receiver.role and name not in ALSO_ON_CONTAINERS:
        return tensor_methods.method(m, receiver, name, call_)
    if name == "get" and len(call_.arguments) == 1:
        return subscripts.get_item(m, receiver, call_.arguments[0], at)
    if name in READS or receiver.number:
        return m.opaque(at, [receiver, *call_.values()])
    held = receiver.attributes and receiver.attributes.get(name)
    if held and type(held) is not Unknown:
        return call(m, held, call_)
    on_self = isinstance(at, ast.Call) and getattr(getattr(at.func, "value", None), "id", "") == "self"
    if call_.arguments and (on_self or (held and held.role) or _is_named_module(m, call_)):
        return call(m, unseen_code.unseen_member(m, receiver, name, at), call_)
    # The object may have changed, so what was read from it or put on it no longer counts.
    if receiver.attributes:
        kept = {key: item for key, item in receiver.attributes.items() if not histories(item)}
        receiver.attributes = kept
    if receiver.node and receiver.node.live and receiver.node.kind is not LEAF and not receiver.node.inputs:
        receiver.node = OUTSIDE
    return unseen_code.call_unseen_code(m, call_, receiver)


def instantiate(m: Machine, of: Class, call_: Call) -> Value:
    made = Instance(of, m.guard)
    if definitions.has_method(m, made, "__init__"):
        method(m, made, "__init__", call_)
    elif any(owner.is_record for owner in of.lineage):
        fields = _fields(m, of, call_)
        if any(base.endswith("NamedTuple") for base in of.foreign):
            return sequences.named_tuple(m, tuple(fields), Call(call_.at, list(fields.values()), {}))
        made.attributes = fields
        definitions.call_if_defined(m, made, "__post_init__", [], call_.at)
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
