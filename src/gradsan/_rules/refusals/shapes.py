"""A loss or a gradient has the wrong shape or type."""

from __future__ import annotations

import ast
from dataclasses import replace

from gradsan._kinds.misshapen_gradient import GradAssigned, MixedTypes, NotReal, NotScalar, ReshapedLeaf, SeedMismatch
from gradsan._kinds.refusals import Culprit
from gradsan._model.errors import Detail
from gradsan._rules.refusals.call import RefusedCall, RefusedPass
from gradsan._source.syntax import last_word

# The types by the names that torch's C++ code has for them.
_DTYPES = {
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "Byte": "uint8",
    "Int": "int32",
    "Long": "int64",
    "Bool": "bool",
}


def _loss(call: RefusedCall) -> Culprit:
    receiver = call.receiver("backward")
    is_method = receiver is not None and last_word(receiver) != "autograd"
    return call.culprit(call.operands.refused, receiver if is_method else None)


def not_scalar(call: RefusedCall) -> NotScalar | None:
    loss = _loss(call)
    if loss.shape is None:
        return None
    return NotScalar(raised=call.place, culprit=loss, fills_grad=call.called != "grad")


def not_real(call: RefusedCall) -> NotReal:
    return NotReal(raised=call.place, culprit=_loss(call))


def seed_mismatch(call: RefusedCall) -> SeedMismatch | None:
    loss, seed = _loss(call), call.culprit(call.operands.gradient)
    if loss.shape is None or seed.shape is None:
        return None
    return SeedMismatch(raised=call.place, culprit=loss, seed=seed)


def grad_assigned(call: RefusedCall) -> GradAssigned:
    owner, value, *_ = *call.operands.given, None, None
    expression = call.statement.value if call.is_direct and isinstance(call.statement, ast.Assign) else None
    return GradAssigned(
        raised=call.place,
        owner=call.culprit(owner, call.receiver("grad")),
        value=call.culprit(value, expression),
        has_other_shape=bool(call.detail(Detail.ASSIGNED_SHAPE)),
        class_name=call.detail(Detail.ASSIGNED_CLASS),
    )


def _types(call: RefusedCall) -> tuple[str | None, str | None]:
    return _DTYPES.get(call.detail(Detail.FOUND_TYPE)), _DTYPES.get(call.detail(Detail.EXPECTED_TYPE))


def mixed_types(call: RefusedCall) -> MixedTypes | None:
    found, expected = _types(call)
    operand = call.only(lambda operand: operand.dtype == found)
    if operand is None or expected is None:
        return None
    return MixedTypes(raised=call.place, culprit=call.culprit(operand), other_dtype=expected, used=None)


def mixed_types_in_pass(call: RefusedPass) -> MixedTypes | None:
    """Some losses take two types, and their derivatives do not."""
    found, expected = _types(call)
    for node in reversed(call.graph.by_age(call.graph.inner)):
        if not call.graph.operation(node).endswith("Loss") or call.graph.is_freed(node):
            continue
        saved = {
            operand.dtype: operand for operand in map(call.inspector.operand, call.inspector.saved(call.graph, node))
        }
        if found in saved and expected in saved:
            culprit = replace(call.culprit(saved[found]), code=None)
            return MixedTypes(raised=call.place, culprit=culprit, other_dtype=expected, used=call.place_of(node))
    return None


def reshaped_leaf(call: RefusedPass) -> ReshapedLeaf | None:
    for node, leaf in call.view.reached.items():
        tensor = call.inspector.tensor_of(leaf)
        shape = None if tensor is None else call.inspector.describe(tensor).shape
        former = call.graph.shapes(node)
        if tensor is None or shape is None or not former or former == [shape]:
            continue
        maker = call.inspector.maker(tensor)
        call.inspector.search()
        return ReshapedLeaf(
            raised=call.place,
            name=call.names.leaf(leaf),
            former_shape=former[0],
            shape=shape,
            replaced=call.names.place(maker.site) if maker and maker.name == "set data" else None,
        )
    return None
