"""Settings of Python itself that suit a deeply recursive interpreter which keeps many syntax trees."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")

# The interpreter recurses as the source nests. This allows for 1,000 levels of operators.
_RECURSION_LIMIT = 5000
# This many slots are a megabyte, which holds about as many frames as the recursion limit allows.
_STACK_SLOTS = 2**17


def run(work: Callable[[], _Result]) -> _Result:
    """The work must collect its own garbage: left to itself, the collector rescans every tree that is kept."""
    enabled = gc.isenabled()
    limit = sys.getrecursionlimit()
    gc.disable()
    sys.setrecursionlimit(_RECURSION_LIMIT)
    try:
        return _in_large_frame(work)
    finally:
        sys.setrecursionlimit(limit)
        if enabled:
            gc.enable()


def _in_large_frame(work: Callable[[], _Result]) -> _Result:
    return work()


# CPython keeps frames in blocks of 16 kB, and maps and unmaps a block each time the stack crosses into it. For one
# large frame it maps a block of twice the size, in whose other half all deeper calls then find room.
_in_large_frame.__code__ = _in_large_frame.__code__.replace(co_stacksize=_STACK_SLOTS)
