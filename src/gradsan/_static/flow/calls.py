"""Calls of any value: this decides which model applies to a callee, or to a receiver and a method's name."""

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
    is_module_container,
)
from gradsan._static.graph import LEAF, OUTSIDE
from gradsan._static.pytorch import frameworks, layers, library, modules, tensor_methods, unseen_modules, updates
from gradsan._static.syntax import receiver_of

# Methods of an unknown object that change nothing, and keep nothing.
_READ_ONLY_METHODS = {"get", "items", "keys", "values", "copy", "index", "count", "astype"}
_READ_ONLY_METHODS |= {"format", "join", "startswith", "endswith", "lower", "upper", "strip", "write", "print"}
_READ_ONLY_METHODS |= {"info", "debug", "warning", "error", "log"}
_READ_ONLY_METHODS |= {"add_scalar", "add_scalars", "set_description", "set_postfix"}
# Tensors have methods of these names, and so do too many other things.
_AMBIGUOUS_METHODS = {"add", "copy", "sort", "select", "fill", "pad", "normalize", "new", "solve", "scatter"}


def _is_named_module(m: Machine, call_: Call) -> bool:
    return isinstance(call_.at, ast.Call) and m.frame.source.used_as_module(call_.at.func)


def call_value(m: Machine, callee: Value, call: Call) -> Value:
    kind = type(callee)
    if kind is Library:
        if callee.name.startswith("torch."):
            return library.call_torch(m, callee.name, call)
        return standard.call_library(m, callee.name, call)
    if kind is Layer:
        result = layers.call_layer(m, callee, call)
        return layers.hooked(m, callee, call, result) if callee.hooks else result
    if kind is Function:
        return invocation.call_function(m, callee, call)
    if kind is Partial:
        m.count_values(len(callee.arguments))
        arguments = [*callee.arguments, *call.arguments]
        keywords = callee.keywords | call.keywords
        return call_value(m, callee.function, Call(call.at, arguments, keywords, call.loose))
    if kind is Instance:
        runs_forward = not definitions.has_method(m, callee, "__call__") and is_module(callee)
        result = _instance_method(m, callee, "forward" if runs_forward else "__call__", call)
        return layers.hooked(m, callee, call, result) if callee.hooks else result
    if kind is Class:
        return instantiate(m, callee, call)
    if kind is Phi:
        return m.spread(callee, lambda arm: call_value(m, arm, call))
    if kind is Unknown and _may_be_module(m, callee, call):
        return _call_possible_module(m, callee, call)
    if kind is Special:
        return _call_special(m, callee, call)
    return unseen_code.call_unseen_code(m, call)


def _may_be_module(m: Machine, callee: Unknown, call: Call) -> bool:
    was_computed = callee.node is not None and callee.node is not OUTSIDE
    return bool(callee.role) or callee.given or was_computed or _is_named_module(m, call)


def _call_possible_module(m: Machine, callee: Unknown, call: Call) -> Value:
    objects = [value for value in call.values() if not isinstance(value, Tensor | Seq | Map)]
    unseen_code.forget(m, objects, call.at)
    result = unseen_modules.call_unseen(m, callee, call)
    if not callee.role:  # It may just as well be a function that calls backward, or changes its arguments.
        m.tape.escaped += histories(result)
        unseen_code.forget(m, call.values(), call.at)
    return result


def _call_special(m: Machine, callee: Special, call: Call) -> Value:
    if callee.kind == "method":
        receiver, name = callee.parts
        return call_method(m, receiver, name, call)
    if callee.kind == "namedtuple":
        return sequences.named_tuple(m, callee.parts[0], call)
    if callee.kind == "grad-mode" and isinstance(callee.parts[0], bool):
        return invocation.with_grad_mode(call.get(0), callee.parts[0])
    if callee.kind == "decorator":
        return call.get(0)
    return unseen_code.call_unseen_code(m, call)


def call_method(m: Machine, receiver: Value, name: str, call: Call) -> Value:
    kind = type(receiver)
    if kind is Library:
        return call_value(m, Library(f"{receiver.name}.{name}"), call)
    if kind is Tensor:
        return _tensor_method(m, receiver, name, call)
    if kind is Instance:
        return _instance_method(m, receiver, name, call)
    if kind is Unknown:
        return _unseen_method(m, receiver, name, call)
    if kind is Phi:
        if name in tensor_methods.PURE_METHODS and all(_is_operand(arm) for arm in arms(receiver)):
            return tensor_methods.method(m, m.merged(receiver, call.at), name, call)
        return m.spread(receiver, lambda arm: call_method(m, arm, name, call))
    if name in modules.METHODS and (kind is Layer or is_module_container(receiver)):
        return modules.method(m, receiver, name, call)
    if kind is Layer and name == "forward":
        return layers.call_layer(m, receiver, call)
    if kind is Layer and receiver.children and name in ("append", "extend", "insert"):
        return sequences.sequence_method(m, receiver.children, name, call)
    if kind is Seq:
        return sequences.sequence_method(m, receiver, name, call)
    if kind is Map:
        return mappings.mapping_method(m, receiver, name, call)
    if kind is Optimizer:
        return updates.optimizer_method(m, receiver, name, call)
    if kind is Special:
        return _special_method(m, receiver, name, call)
    if kind is Class:
        return _class_method(m, receiver, name, call)
    if name == "cache_clear":
        function = receiver.function if kind is Partial else receiver
        if type(function) is Function:
            function.cache = {}
    return Unknown(None) if is_constant(receiver) else m.opaque(call.at, call.values())


def _tensor_method(m: Machine, tensor: Tensor, name: str, call: Call) -> Value:
    if name in tensor_methods.METHODS:
        return tensor_methods.method(m, tensor, name, call)
    operands = [tensor, *call.values()]
    if name.endswith("_"):  # It works in place, in a way that is not modelled. A leaf stays a leaf.
        node = tensor.node if tensor.weight else m.opaque(call.at, operands).node
        m.rewrite(tensor, node, call.at)
    return m.opaque(call.at, operands)


def _special_method(m: Machine, receiver: Special, name: str, call: Call) -> Value:
    if receiver.kind not in ("module", "super"):
        return library.special_method(m, receiver, name, call)
    if receiver.kind == "super":
        instance, classes = receiver.parts
        if definitions.class_member(m, classes, name) is ABSENT:
            return _foreign_method(m, instance, name, call)
    return call_value(m, attributes.get(m, receiver, name, call.at), call)


def _class_method(m: Machine, receiver: Class, name: str, call: Call) -> Value:
    if definitions.class_member(m, receiver.lineage, name) is not ABSENT:
        return call_value(m, attributes.get(m, receiver, name, call.at), call)
    if name == "apply" and any(base.endswith("Function") for base in receiver.foreign):
        return library.apply_function(m, receiver, call)
    return unseen_code.call_unseen_code(m, call)


def _is_operand(value: Value) -> bool:
    """Whether the value can be merged with other alternatives into one tensor. A weight or a possible module
    cannot.
    """
    if type(value) is Unknown:
        return not value.role and (value.node is not OUTSIDE or not value.given)
    return (type(value) is Tensor and not value.weight) or is_constant(value)


def _instance_method(m: Machine, receiver: Instance, name: str, call: Call) -> Value:
    if name in receiver.attributes or definitions.has_method(m, receiver, name):
        return call_value(m, attributes.get(m, receiver, name, call.at), call)
    return _foreign_method(m, receiver, name, call)


def _foreign_method(m: Machine, receiver: Value, name: str, call: Call) -> Value:
    """A method that the class has from a base whose source is not followed."""
    if type(receiver) is not Instance or receiver.of is None:
        return unseen_code.call_unseen_code(m, call)
    if name == "__init__":
        m.tape.unseen_update |= any("optim" in base.lower() for base in receiver.of.foreign)
        return None
    result = frameworks.inherited(m, receiver, name, call)
    if result is not NotImplemented:
        return result
    if receiver.of.is_module and name in modules.METHODS:
        return modules.method(m, receiver, name, call)
    if name == "forward":  # No attribute can have this name, so the lookup gives one lasting unknown callee.
        return call_value(m, attributes.get(m, receiver, "<forward>", call.at), call)
    if not receiver.of.open or name == "model":
        return call_value(m, attributes.get(m, receiver, name, call.at), call)
    if name in ("zero_grad", "step"):
        return library.unseen_method(m, Unknown(), name, Call(call.at, [], {}))
    return unseen_code.call_unseen_code(m, Call(call.at, [receiver, *call.arguments], call.keywords))


def _unseen_method(m: Machine, receiver: Unknown, name: str, call: Call) -> Value:
    """A method of an unknown object, of which only its name and its use tell what it does."""
    at = call.at
    if name in ("fit", "train"):
        result = frameworks.fit(m, call)
        if result is not NotImplemented:
            return result
    result = library.unseen_method(m, receiver, name, call)
    if result is not NotImplemented:
        return result
    if name in modules.EVIDENCE or (receiver.role == "module" and name in modules.METHODS):
        return modules.method(m, receiver, name, call)
    if name == "forward":
        return call_value(m, receiver, call)
    if name in tensor_methods.METHODS and not receiver.role and name not in _AMBIGUOUS_METHODS:
        return tensor_methods.method(m, receiver, name, call)
    if name == "get" and len(call.arguments) == 1:
        return subscripts.get_item(m, receiver, call.arguments[0], at)
    if name in _READ_ONLY_METHODS or receiver.number:
        return m.opaque(at, [receiver, *call.values()])
    held = receiver.attributes.get(name) if receiver.attributes else None
    if held and type(held) is not Unknown:
        return call_value(m, held, call)
    on_self = getattr(receiver_of(at), "id", "") == "self"
    if call.arguments and (on_self or (held and held.role) or _is_named_module(m, call)):
        return call_value(m, unseen_code.unseen_member(m, receiver, name, at), call)
    _forget_state(receiver)
    return unseen_code.call_unseen_code(m, call, receiver)


def _forget_state(receiver: Unknown) -> None:
    """The object may have changed, so what was read from it or put on it no longer counts."""
    if receiver.attributes:
        receiver.attributes = {key: item for key, item in receiver.attributes.items() if not histories(item)}
    node = receiver.node
    if node and node.live and node.kind is not LEAF and not node.inputs:
        receiver.node = OUTSIDE


def instantiate(m: Machine, of: Class, call_: Call) -> Value:
    made = Instance(of, m.guard)
    if definitions.has_method(m, made, "__init__"):
        call_method(m, made, "__init__", call_)
    elif any(owner.is_record for owner in of.lineage):
        fields = _fields(m, of, call_)
        if any(base.endswith("NamedTuple") for base in of.foreign):
            return sequences.named_tuple(m, tuple(fields), Call(call_.at, list(fields.values()), {}))
        made.attributes = fields
        definitions.call_if_defined(m, made, "__post_init__", [], call_.at)
    return made


def _fields(m: Machine, of: Class, call_: Call) -> dict[str, Value]:
    """The values that a dataclass or a NamedTuple gives its fields, when it is called with these arguments."""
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
            value = m.eval_in(owner.outer, default)
        fields[name] = given() if value is ABSENT else value
    return fields
