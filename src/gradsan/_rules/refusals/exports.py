"""A tensor with a graph is taken where no graph can follow."""

from __future__ import annotations

import ast
from dataclasses import replace

from gradsan._kinds.refusals import Culprit
from gradsan._kinds.unwanted_graph import ConstantArgument, DeepCopied, FlagChanged, GivenToNumpy, Serialized
from gradsan._model.errors import Detail, Error
from gradsan._model.inspector import TensorId
from gradsan._model.operands import Operand
from gradsan._model.paths import Path
from gradsan._rules.refusals.call import RefusedCall


def given_to_numpy(call: RefusedCall) -> GivenToNumpy:
    operand = call.operands.refused or next(iter(call.operands.given), None)
    culprit = call.culprit(operand, call.receiver("numpy"))
    _, path = _holding_argument(call, operand, culprit)
    container = str(path.container()) if path is not None and path.container() != path else None
    return GivenToNumpy(
        raised=call.place, culprit=replace(culprit, name=container or culprit.name), container=container
    )


def deep_copied(call: RefusedCall) -> DeepCopied:
    operand = call.operands.refused
    culprit = call.culprit(operand)
    owner, path = _holding_argument(call, operand, culprit)
    if owner is None or path is None:
        return DeepCopied(raised=call.place, culprit=culprit, owner=None, holders=(), are_all_tensors=False)
    paths = [path for tensor, path in call.inside(owner).items() if call.inspector.operand(tensor).has_graph]
    return DeepCopied(
        raised=call.place,
        culprit=replace(culprit, name=str(path.container())),
        owner=call.spelled(owner),
        holders=list(dict.fromkeys(str(path.container()) for path in paths)),
        are_all_tensors=all(path.container() == path for path in paths),
    )


def _holding_argument(
    call: RefusedCall, operand: Operand | None, culprit: Culprit
) -> tuple[ast.expr, Path] | tuple[None, None]:
    """The argument of the user's call that holds the tensor without being it, and the way from there."""
    tensor: TensorId | None = call.inspector.tensor_of(operand) if operand else None
    if tensor is not None and culprit.code is None:
        for argument in call.arguments():
            if (path := call.inside(argument).get(tensor)) is not None:
                return argument, path
    return None, None


def serialized(call: RefusedCall) -> Serialized:
    return Serialized(raised=call.place, culprit=call.culprit(call.operands.refused))


def flag_changed(call: RefusedCall) -> FlagChanged:
    culprit = call.culprit(next(iter(call.operands.given), None), call.receiver("requires_grad", "requires_grad_"))
    return FlagChanged(raised=call.place, culprit=culprit, to=call.error is Error.FLAG_SET)


def constant_argument(call: RefusedCall) -> ConstantArgument:
    argument = call.detail(Detail.CONSTANT_ARGUMENT)
    by_name = call.keyword(argument)
    operand = call.value(by_name) or call.operands.refused
    if operand is not None and operand.base is not None and not call.is_held(operand):
        operand = operand.base  # torch has expanded what it was given
    return ConstantArgument(
        raised=call.place,
        culprit=call.culprit(operand, by_name),
        function=call.operands.layer or call.called or call.detail(Detail.CONSTANT_FUNCTION),
        argument=argument,
        is_optimised=operand is not None and operand.leaf is not None and bool(operand.leaf.optimizers),
    )
