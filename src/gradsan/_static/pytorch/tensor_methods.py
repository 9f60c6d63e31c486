"""The methods and attributes of tensors, and torch's functions of the same names."""

from __future__ import annotations

import ast

from gradsan._model.operations.queries import METADATA
from gradsan._model.operations.saving import DIFFERENTIABLE
from gradsan._model.operations.values import (
    DISCRETE,
    EXPORTS,
    FACTORIES,
    INTEGER_TYPES,
    MOVES,
    REFILLS,
    SPLITS,
    WITH_INDICES,
)
from gradsan._static.flow.guards import Value
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.flow.values import Call, Library, Seq, Special, Tensor, Unknown, is_non_leaf, number
from gradsan._static.graph import MAYBE, NO, OUTSIDE, YES
from gradsan._static.moments import Moment
from gradsan._static.pytorch import backward, tensors, updates
from gradsan._static.record import NonLeaf
from gradsan._static.syntax import first_argument, receiver_of

_HOOKS = ("register_hook", "register_post_accumulate_grad_hook")
# These methods leave their tensor as it is.
PURE_METHODS = DIFFERENTIABLE | DISCRETE | EXPORTS | METADATA | FACTORIES | {"detach", "backward"}
METHODS = PURE_METHODS | {"requires_grad_", "retain_grad", "detach_", "new_tensor", *_HOOKS}
METHODS |= {f"{name}_" for name in DIFFERENTIABLE | REFILLS}
# A new tensor has this device and type anyway.
_DEFAULT_PLACEMENTS = ("cpu", "torch.float", "torch.float32", "torch.FloatTensor")


def method(interp: Interpreter, tensor: Tensor, name: str, call: Call) -> Value:
    """Call one of METHODS, or the function of torch's that has the same name."""
    at = call.at
    if name in DIFFERENTIABLE:
        return operation(interp, name, [tensor, *call.values()], call)
    if name in METADATA:
        return number()
    if name == "detach":
        return tensors.detached(interp, at, name, tensor)
    if name in EXPORTS:
        return Unknown(tensors.cut(interp, at, name, [tensor]))
    if name in DISCRETE:
        return Tensor(tensors.cut(interp, at, name, [tensor]))
    if name in FACTORIES or name == "new_tensor":
        node = tensors.cut(interp, at, "tensor", call.arguments[:1]) if name == "new_tensor" else None
        return tensors.created(interp, call, Tensor(node), call.keywords.get("requires_grad"))
    receiver = receiver_of(at)
    if name == "backward":
        backward.backward(interp, Call(at, [tensor, *call.arguments], call.keywords, call.open_ended), receiver)
        return None
    if name == "requires_grad_":
        tensors.set_requires_grad(interp, at, tensor, call.get(0, "requires_grad", True))
    elif name == "retain_grad":
        tensor.retains = True
    elif name in _HOOKS:
        for weight in updates.weights_of(tensor):
            weight.grad_accessed = True
        return Unknown()
    elif name == "detach_" and (tensor.weight or tensor.members):
        tensors.set_requires_grad(interp, at, tensor, False)
    elif name == "detach_":
        interp.rewrite(tensor, tensors.cut(interp, at, "detach", [tensor]), at)
    else:
        tensors.write(interp, at, receiver, tensor, name[:-1], call.values())
    return tensor


def operation(interp: Interpreter, name: str, values: list[Value], call: Call) -> Value:
    """A differentiable operation on these values, whether it is written as a method or as a function."""
    at = call.at
    first = values[0] if values else None
    if name in MOVES and isinstance(first, Tensor):
        return _cast(interp, name, first, values[1:], at)
    if "out" in call.keywords:
        return interp.opaque(at, values)
    if call.keywords.get("inplace") is True and type(first) is Tensor:
        return tensors.write(interp, at, first_argument(at), first, name, [])
    if name in ("mse_loss", "l1_loss", "dist", "sub") and len(values) > 1:
        updates.record_difference(interp, at, first, values[1])
    result = tensors.apply(interp, at, name, values)
    if name in SPLITS:
        return Special("pieces", result)
    if name in WITH_INDICES:
        second = values[1] if len(values) > 1 else None
        if name in ("topk", "sort") or type(second) is int or "dim" in call.keywords:
            pair = Seq([result, Tensor(tensors.cut(interp, at, "argmax", [first]))], "tuple")
            pair.fields = ("values", "indices")
            return pair
        if second is not None and type(second) is not Tensor:  # It may be an axis, or the other operand.
            return interp.opaque(at, [result])
    return result


def _cast(interp: Interpreter, name: str, tensor: Tensor, arguments: list[Value], at: ast.AST) -> Value:
    if any(type(value) is Library and value.name.rpartition(".")[2] in INTEGER_TYPES for value in arguments):
        return Tensor(tensors.cut(interp, at, "long", [tensor]))
    if name == "type" and not arguments:
        return number()
    if tensor.weight or tensor.members:
        if tensor.placement_unknown or _asks_for_default(name, arguments):
            return tensor  # A cast that changes nothing gives the tensor itself.
        return tensors.apply(interp, at, "cast", [tensor])
    if type(tensor) is Unknown and _may_be_module(tensor):
        return tensor
    result = tensors.apply(interp, at, "part", [tensor])
    result.retains = tensor.retains
    return Unknown(result.node) if type(tensor) is Unknown else result


def _asks_for_default(cast: str, arguments: list[Value]) -> bool:
    if cast in ("cpu", "float", "pin_memory"):
        return True
    asked = [value.name if type(value) is Library else value for value in arguments]
    return bool(asked) and all(placement in _DEFAULT_PLACEMENTS for placement in asked)


def _may_be_module(value: Unknown) -> bool:
    node = value.node
    from_unknown_call = node is not None and node.requires_grad == MAYBE and node.callee is not None
    return node is OUTSIDE or bool(value.role) or from_unknown_call


def attribute(interp: Interpreter, at: ast.AST, tensor: Tensor, name: str) -> Value:
    """An attribute that tensors have, or None."""
    if name in METADATA:
        return interp.memo.setdefault((name, tensor), number())
    if name == "data":
        return tensors.detached(interp, at, "data", tensor)
    if name in ("T", "mT"):
        return tensors.apply(interp, at, name, [tensor])
    if name == "requires_grad":
        states = {member.node.requires_grad if member.node else NO for member in tensor.represented()}
        if states == {YES}:
            return True
        if states == {NO}:
            return False
        return interp.memo.setdefault((name, tensor), number())
    if name == "grad":
        return _read_grad(interp, at, tensor)
    return None


def _read_grad(interp: Interpreter, at: ast.AST, tensor: Tensor) -> Unknown:
    node = tensor.node
    if node and type(tensor) is Tensor and is_non_leaf(tensor) and not tensor.retains and interp.catching is None:
        interp.record.non_leaves.append(NonLeaf("grad", Moment(interp, at), node, getattr(at, "value", None)))
    gradient = Unknown(OUTSIDE)
    gradient.storage.gradient_of = updates.weights_of(tensor)
    for weight in gradient.storage.gradient_of:
        weight.grad_accessed = True
    return gradient
