"""A magnitude is a tensor's largest absolute value: NaN if it has one, and None where it cannot be read."""

from __future__ import annotations

import math
from collections.abc import Iterable


def is_bad(size: float | None) -> bool:
    """Whether a magnitude is NaN or infinite."""
    return size is not None and not math.isfinite(size)


def is_nan(size: float | None) -> bool:
    return size is not None and math.isnan(size)


def largest(sizes: Iterable[float]) -> float:
    """NaN if any is."""
    return max(sizes, key=lambda size: (math.isnan(size), size), default=0.0)
