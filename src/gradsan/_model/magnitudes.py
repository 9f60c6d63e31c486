"""A magnitude is a tensor's largest absolute value: NaN if it has one, and None where it cannot be read."""

from __future__ import annotations

import math
from collections.abc import Iterable

HALF_TYPES = ("float16", "bfloat16")
# The bits of each type's fraction.
_FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "complex64": 23, "float64": 52, "complex128": 52}
# Each type's numbers stay below this power of 2.
_EXPONENTS = {"float16": 16, "bfloat16": 128, "float32": 128, "float64": 1024}


def spacing(value: float, dtype: str) -> float:
    """How far apart the type's numbers lie around the value."""
    return math.ulp(value) * 2.0 ** (_FRACTION_BITS["float64"] - _FRACTION_BITS.get(dtype, _FRACTION_BITS["float32"]))


def is_bad(size: float | None) -> bool:
    """Whether a magnitude is NaN or infinite."""
    return size is not None and not math.isfinite(size)


def is_nan(size: float | None) -> bool:
    return size is not None and math.isnan(size)


def overflows_when_squared(size: float, dtype: str) -> bool:
    return dtype in _EXPONENTS and size >= 2.0 ** (_EXPONENTS[dtype] / 2)


def largest(sizes: Iterable[float]) -> float:
    """NaN if any is."""
    return max(sizes, key=lambda size: (math.isnan(size), size), default=0.0)
