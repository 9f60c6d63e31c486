"""Why an operation's result is not finite, read from its arguments while they still exist."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from gradsan._model.events import Trouble
from gradsan._watch import tensors

# These put infinities in on purpose, as masks.
_FILLS = ("full", "full_like", "new_full", "masked_fill", "fill", "setitem", "where", "tensor")
_SOFTMAXES = ("softmax", "log_softmax", "logsumexp")


def examine(name: str, result: Tensor, arguments: Sequence[Tensor], numbers: Sequence[object]) -> Trouble | None:
    size = tensors.result_size(result)
    if size is None or math.isfinite(size):
        return None
    nan, name = math.isnan(size), name.strip("_")
    sizes = [size for size in map(tensors.magnitude, arguments) if size is not None]
    as_bad = math.isnan if nan else tensors.is_bad
    if any(map(as_bad, sizes)):
        return Trouble(nan, "", inherited=True)
    if any(map(math.isinf, sizes)):
        if name in _SOFTMAXES:
            reason = "a whole row of its argument is infinite, as when a mask hides every entry"
        elif "mul" in name:
            reason = "it multiplies infinity by 0"
        else:
            reason = "it combines infinities"
        return Trouble(nan, reason, inherited=False, from_infinity=True)
    if name in _FILLS:
        return Trouble(nan, "", inherited=not nan)
    return Trouble(nan, _reason(name, nan, arguments, numbers), inherited=False)


def _has_zero(divisor: Tensor | None, numbers: Sequence[object]) -> bool:
    """Without a tensor for a divisor, that is one of the plain numbers among the arguments."""
    if divisor is None:
        return any(type(number) in (int, float) and number == 0 for number in numbers)
    return tensors.is_readable(divisor) and bool((divisor.detach() == 0).any())


def _reason(name: str, nan: bool, arguments: Sequence[Tensor], numbers: Sequence[object]) -> str:
    if (empty := next((tensor for tensor in arguments if not tensor.numel()), None)) is not None:
        return f"it averages over an empty argument, of shape {list(empty.shape)}"
    values = tensors.values_of(arguments[0]) if arguments else None
    if values is None:
        return ""
    low, high = float(values.min()), float(values.max())
    if name in ("log", "log2", "log10", "sqrt", "rsqrt") and low <= 0:
        return f"its argument is {low:.3g}" + (", which is negative" if low < 0 else "")
    if name in ("div", "truediv", "true_divide", "divide", "rdiv", "rtruediv", "reciprocal"):
        divisor = arguments[-1] if name.startswith("r") or len(arguments) > 1 else None
        if _has_zero(divisor, numbers):
            return "it divides 0 by 0" if nan else "it divides by 0"
    if name in ("acos", "asin", "atanh", "arccos", "arcsin", "arctanh") and max(-low, high) >= 1:
        return f"its argument reaches {max(low, high, key=abs):.8g}, and must stay between -1 and 1"
    if name == "pow" and low <= 0 and (nan or low == 0):
        return "it takes a fractional power of a negative number" if nan else "it takes a negative power of 0"
    if name in ("std", "var", "std_mean", "var_mean") and nan:
        return "it estimates a spread from a single value"
    if name in ("cross_entropy", "nll_loss") and nan:
        return "no target counts (all are ignored or weigh nothing), so it divides 0 by 0"
    if not nan:
        return (
            f"it overflows {str(values.dtype).removeprefix('torch.')}: "
            f"its argument reaches {max(low, high, key=abs):.3g}"
        )
    return ""
