"""Reading and setting attributes."""

from __future__ import annotations

import ast

from gradsan._static.flow import definitions, names, naming, unseen_code
from gradsan._static.flow.frames import Class, Function
from gradsan._static.flow.guards import ABSENT, ALWAYS, Phi, Value, arms, settled
from gradsan._static.flow.machine import Machine
from gradsan._static.flow.values import (
    Call,
    Instance,
    Layer,
    Library,
    Map,
    Partial,
    Seq,
    Special,
    Tensor,
    Unknown,
    given,
    is_module,
    is_special,
    number,
)
from gradsan._static.graph import OUTSIDE, Write
from gradsan._static.moments import Moment
from gradsan._static.pytorch import tensor_methods, tensors, unseen_modules, updates
from gradsan._static.tape import NonLeaf

_DISTRIBUTION_PARAMETERS = ("mean", "loc", "probs", "logits", "stddev", "scale")


def get(m: Machine, value: Value, name: str, at: ast.AST) -> Value:
    kind = type(value)
    if kind is Instance:
        found = value.attributes.get(name, ABSENT)
        if type(found) is Phi:
            found = settled(found, m.guard.facts)
        return _inherited(m, value, name, at) if found is ABSENT else found
    if kind is Library:
        return Library(f"{value.name}.{name}")
    if kind is Tensor or kind is Unknown:
        if kind is Unknown and value.attributes and name in value.attributes:
            return settled(value.attributes[name], m.guard.facts)
        found = tensor_methods.attribute(m, at, value, name)
        if found is not None:
            return found
        return unseen_code.unseen_member(m, value, name, at) if kind is Unknown else m.opaque(at, [value])
    if kind is Phi:
        return m.spread(value, lambda arm: get(m, arm, name, at))
    if kind is Class:
        found = definitions.class_member(m, value.lineage, name)
        if type(found) is Function and found.kind == "classmethod":
            return Partial(found, [value], {})
        return Special("method", value, name) if found is ABSENT else found
    if kind is Seq and name in value.fields[: len(value.items)]:
        return value.items[value.fields.index(name)]
    if kind is Map and name in value.entries:
        return value.entries[name]
    if kind is Layer and name == "weight" and value.weight:
        return value.weight
    if kind is Layer and name == "training":
        return value.training
    if is_special(value, "module"):
        return names.member(m, value, name)
    if is_special(value, "super"):
        instance, classes = value.parts
        found = definitions.class_member(m, classes, name)
        return Unknown() if found is ABSENT else _bound(m, instance, found, name, at)
    if is_special(value, "distribution") and name in _DISTRIBUTION_PARAMETERS:
        return tensors.apply(m, at, "part", [value])
    return m.known.setdefault((value, name), Unknown() if kind is Layer else m.opaque(at, [value]))


def _inherited(m: Machine, value: Instance, name: str, at: ast.AST) -> Value:
    """An attribute that the instance does not hold itself."""
    if name == "__dict__":
        return unseen_code.call_unseen_code(m, Call(at, [value], {}))
    if value.of:
        found = definitions.class_member(m, value.of.lineage, name)
        if found is not ABSENT:
            return _bound(m, value, found, name, at)
        if name == "training" and value.of.is_module:
            return settled(value.training, m.guard.facts)
        if name == "__class__":
            return value.of
    return m.known.setdefault((value, name), number() if name == "device" else given())


def _bound(m: Machine, value: Value, found: Value, name: str, at: ast.AST) -> Value:
    """A class's member, as it is read from an object: a method is bound to it, and a property is called."""
    if type(found) is not Function or found.kind == "staticmethod":
        return found
    if not found.kind.endswith("property"):
        return Partial(found, [value.of if found.kind == "classmethod" and type(value) is Instance else value], {})
    result = m.call(found, Call(at, [value], {}))
    if found.kind == "cached_property" and type(value) is Instance:
        value.attributes[name] = result
        naming.record_name(m, at, at, "cache", result)
    return result


def store(m: Machine, holder: Value, name: str, value: Value, target: ast.AST, at: ast.AST) -> None:
    kind = type(holder)
    if kind is Phi:
        m.spread(holder, lambda arm: store(m, arm, name, value, target, at))
        return
    if isinstance(holder, Tensor) and name in ("requires_grad", "grad", "data"):
        _store_on_tensor(m, holder, name, value, target, at)
        return
    old = None
    if kind is Instance:
        old = holder.attributes.get(name, ABSENT)
        holder.attributes[name] = m.written(holder.guard, value, old)
        if is_module(holder) and _is_cast_of_new_parameter(m, value, at):
            m.tape.non_leaves.append(NonLeaf("parameter", Moment(m, at), value.node, target))
    elif kind is Unknown:
        old = unseen_code.unseen_member(m, holder, name, at)
        holder.attributes[name] = m.written(ALWAYS, value, old)
    elif kind is Class:
        holder.members[name] = m.written(ALWAYS, value, definitions.class_member(m, holder.lineage, name))
    elif is_special(holder, "module") and holder.parts[1]:
        _, frame = holder.parts
        frame.variables[name] = m.written(ALWAYS, value, names.member(m, holder, name))
    elif kind is Layer and name == "weight":
        tied = [arm for arm in arms(value) if type(arm) is Tensor]
        holder.weight = tied[0] if tied else unseen_modules.unseen_parameters(m, Unknown(), at)
    else:
        m.tape.escaped += tensors.operands(m, [value], at)
    naming.record_name(m, at, target, "attribute", value, old)


def _is_cast_of_new_parameter(m: Machine, value: Value, statement: ast.AST) -> bool:
    """Whether the statement makes a parameter and keeps only a cast of it, as `nn.Parameter(x).cuda()` does."""
    if type(value) is not Tensor or value.node is None or value.node.op != "cast":
        return False
    source = value.node.inputs[0]
    if not source.weight or source.frame is not m.frame:
        return False
    return getattr(source.at, "lineno", 0) >= getattr(statement, "lineno", 0)


def _store_on_tensor(m: Machine, tensor: Tensor, name: str, value: Value, target: ast.AST, at: ast.AST) -> None:
    if name == "requires_grad":
        tensors.set_requires_grad(m, at, tensor, value)
        return
    weights = updates.weights_of(tensor)
    if name == "grad":
        updates.clear(m, weights or None)
        for weight in weights:
            weight.wanted |= value is not None
        return
    updates.changed(m, tensor, Write(m, at, "replaced", target))
    source = tensors.cut(m, at, "data assignment", [value])
    if source and tensor.weight and tensor.node is not OUTSIDE:
        tensor.weight.origin = source
