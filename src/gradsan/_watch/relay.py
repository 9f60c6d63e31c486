"""Make a call on the program's behalf so that warnings and tracebacks look as if we were not there."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from traceback import walk_tb
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

from gradsan._ownership.code import RELAY_MARK, is_in_package, is_ours

Relay = Callable[[Callable[..., Any], tuple[Any, ...], Mapping[str, Any]], Any]

direct: Relay = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731  one line, so one line number
_DEBUGGERS = ("bdb", "pdb", "_pydev", "pydevd", "debugpy", "IPython", "ipdb", "pudb", "_pytest.debugging")
_HAS_MONITORING = sys.version_info >= (3, 12)
_relays: dict[tuple[int, int], tuple[Relay, CodeType]] = {}


def relay(frame: FrameType) -> Relay:
    """A forwarder that bears the frame's file, line and globals, which is where a warning then points."""
    if (_HAS_MONITORING or sys.gettrace() is not None) and _is_debugging():
        return direct  # a breakpoint on the caller's line would stop twice
    code = frame.f_code
    known = _relays.get((id(code), frame.f_lasti))
    if known is None:
        twin = direct.__code__.replace(
            co_filename=code.co_filename,
            co_firstlineno=frame.f_lineno or code.co_firstlineno,
            co_name=code.co_name,
            co_qualname=RELAY_MARK,
        )
        known = _relays[id(code), frame.f_lasti] = FunctionType(twin, frame.f_globals), code
    return known[0]


def _is_debugging() -> bool:
    """A debugger works through a trace function or, from Python 3.12 on, may register with `sys.monitoring`."""
    if sys.version_info >= (3, 12) and sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID) is not None:
        return True
    tracer = sys.gettrace()
    return tracer is not None and str(getattr(tracer, "__module__", "")).startswith(_DEBUGGERS)


def call_as(frame: FrameType, levels: int, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call beneath relays for `frame` and its callers, for a warning whose `stacklevel` reaches that far."""
    caller: FrameType | None = frame
    for _ in range(levels):
        if caller is not None:
            function, args, kwargs = relay(caller), (function, args, kwargs), {}
            caller = caller.f_back
    return function(*args, **kwargs)


def forget() -> None:
    """Let go of the callers' globals."""
    _relays.clear()


def without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback less the watcher's frames, and less the detour by which torch called a mode."""
    if any(
        frame.f_code.co_name in ("step_aside", "switch_off") and is_ours(frame.f_code)
        for frame, _ in walk_tb(traceback)
    ):
        return traceback  # a fault of our own, which GRADSAN_RAISE asked to see
    kept: list[TracebackType] = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if not is_ours(code) or is_in_package(code, "_primitives"):
            # A function that is written in Python calls `handle_torch_function`, and is then entered a second time.
            detour = len(kept) > 1 and kept[-1].tb_frame.f_code.co_name == "handle_torch_function"
            if detour and kept[-2].tb_frame.f_code is code:
                del kept[-2:]
            kept.append(traceback)
        traceback = traceback.tb_next
    result = None
    for entry in reversed(kept):
        line = entry.tb_lineno or -1  # a signal can arrive at a jump that belongs to no line
        result = TracebackType(result, entry.tb_frame, entry.tb_lasti, line)
    return result
