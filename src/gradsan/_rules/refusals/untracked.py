"""A gradient is asked of something that autograd does not track."""

from __future__ import annotations

import ast

from gradsan._findings import Place
from gradsan._kinds.untracked_tensor import FrozenInputs, GradientWatched, InputUntracked, NotATensor, NotFloating
from gradsan._model.errors import Detail, Error
from gradsan._model.events import Op
from gradsan._model.inspector import TensorId
from gradsan._model.operands import Operand
from gradsan._model.operations.values import SPLITS
from gradsan._model.paths import best
from gradsan._model.timeline import ancestors
from gradsan._rules.refusals.call import RefusedCall, RefusedPass
from gradsan._rules.refusals.modes import WITHOUT_GRADIENTS, switch_of
from gradsan._source import syntax
from gradsan._source.stores import stores_in

_WATCHING_METHODS = ("register_hook", "register_post_accumulate_grad_hook", "retain_grad")
# The classes that a loss has by mistake. On any other, a missing `backward` has nothing to do with autograd.
_FORMER_LOSSES = ("float", "int", "NoneType", "tuple", "list", "dict")


def input_untracked(call: RefusedPass) -> InputUntracked | FrozenInputs | None:
    inspector = call.inspector
    untracked = [tensor for tensor in call.view.unused_inputs if not inspector.describe(tensor).requires_grad]
    if not untracked:
        return None
    if all(inspector.describe(tensor).is_parameter for tensor in untracked):
        paths = filter(None, map(call.heap.paths, untracked))
        return FrozenInputs(raised=call.place, names=[str(best(each)) for each in paths])
    operand = inspector.operand(untracked[0])
    return InputUntracked(raised=call.place, culprit=call.culprit(operand), first_use=_first_use(call, operand))


def _first_use(call: RefusedPass, operand: Operand) -> Place | None:
    """The line of the function that differentiates in which the output begins to depend on the tensor."""
    maker = operand.maker
    if maker is None or maker.name in SPLITS:  # a split's users may be those of another of its results
        return None
    users = [op for op in ancestors(call.view.loss_ops) if maker in op.inputs]
    if not users:
        return None
    first = min(users, key=lambda op: op.position)
    return call.names.place_beside(first.site, call.site)


def gradient_watched(call: RefusedCall) -> GradientWatched:
    receiver = call.receiver(*_WATCHING_METHODS)
    operand = call.operands.refused or next(iter(call.operands.given), None) or call.value(receiver)
    maker = operand.maker if operand else None
    tensor: TensorId | None = call.inspector.tensor_of(operand) if operand else None
    switch = switch_of(call.source, call.site, WITHOUT_GRADIENTS)
    if maker is not None and maker.cut == "no-grad":
        switch = call.names.place(maker.switch) or switch
    return GradientWatched(
        raised=call.place,
        culprit=call.culprit(operand, receiver),
        method="retain_grad" if call.error is Error.RETAIN_UNTRACKED else "register_hook",
        is_frozen=tensor is not None and call.inspector.describe(tensor).is_parameter,
        gradients_were_off=switch is not None or (maker is not None and maker.cut == "no-grad"),
        switch=switch,
    )


def not_floating(call: RefusedCall) -> NotFloating:
    operand = call.operands.refused or call.only(lambda operand: not operand.dtype.startswith(("float", "bfloat")))
    maker = operand.maker if operand else None
    return NotFloating(
        raised=call.place,
        culprit=call.culprit(operand, call.receiver("requires_grad", "requires_grad_")),
        is_discrete_result=maker is not None and maker.cut == "discrete",
    )


def not_a_tensor(call: RefusedCall) -> NotATensor | None:
    class_name = call.detail(Detail.CLASS_WITHOUT_BACKWARD)
    if class_name not in _FORMER_LOSSES and not class_name.startswith("numpy."):
        return None
    loss = call.receiver("backward")
    name = call.spelled(loss)
    escape = _escape(call, loss) if class_name.startswith(("float", "numpy.")) else None
    is_untouched = class_name == "int" or (class_name == "float" and escape is None and call.is_watched)
    return NotATensor(
        raised=call.place,
        name=name,
        class_name=class_name,
        converted=call.names.place(escape.site) if escape else None,
        converter=escape.name.strip("_") if escape else None,
        constant=_constant(call, name) if is_untouched else None,
    )


def _escape(call: RefusedCall, loss: ast.expr | None) -> Op | None:
    """The last operation that took the value of a tensor with a graph out, for the loss."""
    if loss is None:
        return None
    words = {part.id for part in ast.walk(loss) if isinstance(part, ast.Name)}
    for op in reversed(call.timeline.ops):
        if op.cut == "escape" and op.moment == call.timeline.moment and op.cuts_history:
            is_inside = call.names.own_node(op.site) in set(ast.walk(loss))
            if is_inside or call.names.assigned(op.site).name in words:
                return op
    return None


def _constant(call: RefusedCall, name: str | None) -> Place | None:
    """Where a sum starts, if every other assignment to it in this function adds to it."""
    chain = call.source.local_chain(call.spot) if call.spot else []
    if call.spot is None or not chain:
        return None
    stores = [
        store for store in stores_in(syntax.own_nodes(chain[0])) if store.target and syntax.text(store.target) == name
    ]
    starts = [store for store in stores if not store.feeds_itself()]
    if len(starts) != 1 or not isinstance(starts[0].share or starts[0].value, ast.Constant):
        return None
    return call.source.place_of(starts[0].node, call.spot.code.co_filename)
