"""Hand the program an interruption that has landed in one of our finalizers.

Python prints and drops any exception that leaves a `__del__` or the callback of a weak reference. Ours run as graphs
and optimizers die, so a signal handler may well be run inside one.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType, MethodType

from gradsan._ownership import blame
from gradsan._ownership.code import is_hidden, is_ours

Hook = Callable[["sys.UnraisableHookArgs"], object]


def unraisable_hook(original: Hook) -> Hook:
    def hook(details: sys.UnraisableHookArgs) -> object:
        error, traceback = details.exc_value, details.exc_traceback
        if error is None or traceback is None or not is_ours(traceback.tb_frame.f_code):
            return original(details)
        if not blame.is_the_programs(error) or _someone_profiles():
            return original(details)
        _raise_at_next_call(error)
        return None

    return hook


def _someone_profiles() -> bool:
    """A profiler of the program's has the right of way. A profile function of ours can be set again later."""
    profiler = sys.getprofile()
    return profiler is not None and not (type(profiler) is MethodType and is_ours(profiler.__func__.__code__))


def _raise_at_next_call(error: BaseException) -> None:
    def deliver(frame: FrameType, event: str, argument: object) -> None:
        if not is_hidden(frame.f_code):
            sys.setprofile(None)
            raise error

    sys.setprofile(deliver)
