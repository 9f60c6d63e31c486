"""Why an operation's result is not finite, read from its arguments while they still exist."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from gradsan._model.events import Reason, Trouble
from gradsan._model.magnitudes import is_bad
from gradsan._model.operations.losses import CLASS_LOSSES
from gradsan._model.operations.ranges import DIVISIONS, FILLS, NEED_POSITIVE, NEED_UNIT_RANGE, SOFTMAXES, SPREADS
from gradsan._watch import tensors

# No function overflows on smaller arguments than this: `exp` does from 11 on, in float16.
_LEAST_TO_OVERFLOW = 10


def examine(name: str, result: Tensor, arguments: Sequence[Tensor], numbers: Sequence[object]) -> Trouble | None:
    size = tensors.result_size(result)
    if size is None or math.isfinite(size):
        return None
    nan, name = math.isnan(size), name.strip("_")
    sizes = [size for size in map(tensors.magnitude, arguments) if size is not None]
    as_bad = math.isnan if nan else is_bad
    if any(map(as_bad, sizes)):
        return Trouble(nan, inherited=True)
    if any(map(math.isinf, sizes)):
        if name in SOFTMAXES:
            return Trouble(nan, reason=Reason.MASKED_ROW)
        return Trouble(nan, reason=Reason.INFINITY_TIMES_ZERO if "mul" in name else Reason.INFINITIES)
    if name in FILLS:
        return Trouble(nan, inherited=not nan)
    dtype = str(result.dtype).removeprefix("torch.")
    return replace(_from_finite_arguments(name, nan, arguments, numbers), dtype=dtype)


def _has_zero(divisor: Tensor | None, numbers: Sequence[object]) -> bool:
    """Without a tensor for a divisor, that is one of the plain numbers among the arguments."""
    if divisor is None:
        return any(type(number) in (int, float) and number == 0 for number in numbers)
    return tensors.is_readable(divisor) and bool((divisor.detach() == 0).any())


def _from_finite_arguments(name: str, nan: bool, arguments: Sequence[Tensor], numbers: Sequence[object]) -> Trouble:
    if (empty := next((tensor for tensor in arguments if not tensor.numel()), None)) is not None:
        return Trouble(nan, reason=Reason.EMPTY, shape=tuple(empty.shape))
    if name in DIVISIONS and arguments:
        divisor = arguments[-1] if name.startswith("r") or len(arguments) > 1 else None
        if _has_zero(divisor, numbers):
            return Trouble(nan, reason=Reason.ZERO_DIVISOR)
    values = tensors.values_of(arguments[0]) if arguments else None
    if values is None:
        return Trouble(nan)
    low, high = float(values.min()), float(values.max())
    extreme = max(low, high, key=abs)
    if name in NEED_POSITIVE and low <= 0:
        return Trouble(nan, reason=Reason.NOT_POSITIVE, value=low)
    if name in NEED_UNIT_RANGE and abs(extreme) >= 1:
        return Trouble(nan, reason=Reason.OUTSIDE_UNIT_RANGE, value=extreme)
    if name == "pow" and low <= 0 and (nan or low == 0):
        return Trouble(nan, reason=Reason.POWER)
    if not nan:
        extreme = max(extreme, *(tensors.magnitude(other) or 0.0 for other in arguments), key=abs)
        if abs(extreme) < _LEAST_TO_OVERFLOW:
            return Trouble(nan)
        return Trouble(nan, reason=Reason.OVERFLOW, value=extreme)
    if name in SPREADS:
        return Trouble(nan, reason=Reason.SINGLE_VALUE)
    if name in CLASS_LOSSES:
        return Trouble(nan, reason=Reason.NO_TARGET)
    return Trouble(nan)
