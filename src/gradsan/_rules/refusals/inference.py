"""A tensor from inference mode is used in training. Find where that mode was on."""

from __future__ import annotations

from dataclasses import replace

from gradsan._kinds.inference_tensor import InferenceTensor
from gradsan._model.events import Op
from gradsan._model.operations.values import DETACHING, RESHAPES, SPLITS, VIEWS
from gradsan._rules.refusals.call import RefusedCall
from gradsan._rules.refusals.modes import INFERENCE_MODE, switch_of

# What these make of an inference tensor may be one too, whether the mode is on or not.
_SHARING = VIEWS | RESHAPES | SPLITS | DETACHING | {"__getitem__"}


def inference_tensor(call: RefusedCall) -> InferenceTensor:
    operand = next(iter(call.among(lambda operand: operand.is_inference)), None)
    culprit = call.culprit(operand)
    maker = _first_maker(call, operand.maker if operand else None)
    if maker is not None:
        culprit = call.made_by(culprit, maker)
    elif culprit.maker is not None:
        culprit = replace(culprit, made=None, maker=None)
    return InferenceTensor(
        raised=call.place,
        culprit=culprit,
        error=call.error,
        switch=switch_of(call.source, maker.site, INFERENCE_MODE) if maker else None,
        is_made_by_user=maker is not None and any(not spot.library for spot in maker.site.spots[:1]),
        has_trained_source=maker is not None and maker.cut == "no-grad" and not (operand and operand.requires_grad),
    )


def _first_maker(call: RefusedCall, maker: Op | None) -> Op | None:
    """Go back through the views that were taken outside the mode."""
    while maker is not None and maker.name in _SHARING and switch_of(call.source, maker.site, INFERENCE_MODE) is None:
        maker = next(iter(maker.inputs), None)
    return maker
