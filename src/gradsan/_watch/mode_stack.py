"""Getting our function mode on and off torch's stack of modes, without disturbing the program's own.

A `with` block pushes its mode on top of the stack, and at its end pops whatever is on top. Our mode therefore only ever
sits at the very bottom, where no block of the program's can pop it.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from gradsan._ownership.code import is_hidden
from gradsan._torch import private
from gradsan._torch.private import mode_count
from gradsan._watch import relay

# While one of these functions runs, torch holds a mode off the stack, and will put it back afterwards.
_DISPATCHERS = frozenset({"handle_torch_function", "__torch_function__", "__torch_dispatch__"})
# A profile function slows every call, so the wait for a safe moment is given up after so many calls and returns.
_MOST_EVENTS = 2000


class BottomMode(TorchFunctionMode):
    """A mode of one thread's, which is at the bottom of that thread's stack while it is `wanted`."""

    def __init__(self) -> None:
        self.wanted = False
        self.lifted = False  # whether `lift` has taken it off the stack, so that nobody else is holding it aside
        self.overdue = False  # whether the stack may not be as wanted, because no safe moment has come yet
        self._thread = threading.get_ident()
        self._events_left = 0

    def sync(self) -> None:
        """Get on or off the stack, as wanted: now, or at the first safe moment."""
        self.overdue = True
        if threading.get_ident() != self._thread:
            return
        if _is_safe(sys._getframe(1)):
            self._switch()
        elif sys.getprofile() is None:
            self._events_left = _MOST_EVENTS
            sys.setprofile(self._on_event)

    def sync_without_waiting(self) -> None:
        """Do not leave it to the program's next step, if this moment is safe."""
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
            self.sync()

    def lift(self) -> bool:
        """Come off the stack for one call of torch's, if that is simple. `put_back` is then due when the call ends."""
        if mode_count() != 1 or private.mode_at(0) is not self or private.inside_backward():
            return False
        self.lifted = True
        private.pop_mode()
        return True

    def put_back(self) -> None:
        if self.wanted and not mode_count():
            self.lifted = False
            private.push_mode(self)
        else:
            self._switch()

    def _switch(self) -> None:
        self.lifted = False
        stack = private.modes()
        others = [mode for mode in stack if mode is not self]
        target = [self, *others] if self.wanted else others
        if len(target) != len(stack):
            private.set_modes(target)
        self.overdue = False

    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        """The profile function that waits for the program's own next step."""
        compiler = private.set_frame_compiler(None)
        try:
            self._events_left -= 1
            if not is_hidden(frame.f_code) and _is_safe(frame):
                sys.setprofile(None)
                self._switch()
            elif self._events_left <= 0:
                sys.setprofile(None)
        finally:
            private.set_frame_compiler(compiler)


def _is_safe(frame: FrameType | None) -> bool:
    """Whether no one beneath this frame has set modes aside, to put them back later."""
    if private.inside_backward() or is_compiling():
        return False
    while frame is not None:
        code = frame.f_code
        if code.co_name in _DISPATCHERS or (code.co_name == "_compile" and "_dynamo" in code.co_filename):
            return False
        frame = frame.f_back
    return True


def caller_of_modes(frame: FrameType) -> FrameType:
    """The frame that called a torch function, given one by which the call has come down through the program's modes."""
    while frame.f_code.co_name == "__torch_function__" and frame.f_back is not None:
        frame = frame.f_back
    return frame


def only_ours_override(arguments: Any) -> bool:
    """Whether our mode is the one reason that torch would divert a call with these arguments."""
    stack = private.modes()
    if not stack or _programs_modes():
        return False
    try:
        private.set_modes([])
        return not torch.overrides.has_torch_function_variadic(*arguments)
    finally:
        private.set_modes(stack)


def without_our_modes(original: Callable[..., Any]) -> Callable[..., Any]:
    """For the methods behind `torch.set_default_device`, which rebuild the stack and claim its bottom."""

    def method(*args: Any) -> Any:
        if is_compiling():
            return original(*args)
        ours = _our_modes()
        try:
            private.set_modes(_programs_modes())
            return original(*args)
        except BaseException as error:
            error.__traceback__ = relay.without_our_frames(error.__traceback__)
            raise
        finally:
            private.set_modes([*ours, *_programs_modes()])

    return method


def _our_modes() -> list[object]:
    return [mode for mode in private.modes() if issubclass(type(mode), BottomMode)]


def _programs_modes() -> list[object]:
    return [mode for mode in private.modes() if not issubclass(type(mode), BottomMode)]


private.hide_from_compiler(BottomMode._on_event.__code__)
