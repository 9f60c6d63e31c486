"""The function mode that feeds the tape, and getting it on and off torch's stack safely."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from gradsan._watch import private, relay
from gradsan._watch.private import mode_count, transforming, unobserved
from gradsan._watch.roles import ROLES, Role
from gradsan._watch.sites import is_hidden

if TYPE_CHECKING:
    from gradsan._watch.recorder import Recorder

_HANDLE = torch.overrides.handle_torch_function.__code__
_STASHING = frozenset({"handle_torch_function", "__torch_function__", "__torch_dispatch__", "_compile"})
_NO_KWARGS: Mapping[str, Any] = {}
_is_compiling = torch.compiler.is_compiling


class Mode(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._waiting = 0
        self.lifted = False  # off the stack by `lift`, so that nobody else is holding it aside

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or _NO_KWARGS
        if _is_compiling():
            return func(*args, **kwargs)
        recorder, op, transformed, frame, silent = self.recorder, None, None, sys._getframe(1), False
        try:
            role = ROLES[func]
            silent = role.silent
            if frame.f_code is _HANDLE:  # `func` is written in Python, and is about to be entered a second time
                frame = frame.f_back.f_back or frame  # type: ignore[union-attr]
            if not recorder.observing:
                self.sync()
            elif role.ordinary or self._is_taped(role, args, frame):
                if transforming():
                    transformed = private.sequence_nr()
                else:
                    with unobserved():
                        op, given = recorder.tape.begin(role, (*args, *kwargs.values()) if kwargs else args, frame)
        except Exception as fault:
            recorder.monitor.step_aside(fault)
        try:
            if silent:
                return func(*args, **kwargs)
            if kwargs and "_stacklevel" in kwargs:
                result = relay.call_as(frame, kwargs["_stacklevel"] - 2, func, args, kwargs)
            else:
                result = relay.relay(frame)(func, args, kwargs)
        except BaseException as error:
            error.__traceback__ = relay.without_our_frames(error.__traceback__)
            raise
        if op is not None:
            try:
                with unobserved():
                    recorder.tape.finish(op, role, given, args, kwargs, result, frame)
                    plan = recorder.schedule
                    plan.window_ops -= 1
                    plan.stretch_ops -= 1
                    if plan.stretch_ops <= 0 and not plan.every_step:
                        recorder.set_watching(False)
            except Exception as fault:
                recorder.monitor.step_aside(fault)
        elif transformed is not None:
            recorder.monitor.guarded(recorder.credit, role.name, frame, transformed)
        return result

    def _is_taped(self, role: Role, args: tuple[Any, ...], frame: FrameType) -> bool:
        if role.name == "_set_grad_enabled":
            if args and not args[0] and torch.is_grad_enabled():
                self.recorder.tape.grad_switch = self.recorder.sites.here(frame)
            return False
        return not (role.passive or (role.name == "grad" and is_hidden(frame.f_code)))

    def sync(self) -> None:
        """Be on this thread's stack exactly while the recorder observes: now, or at the first safe moment."""
        if _safe(sys._getframe(1)):
            self.switch()
        elif sys.getprofile() is None:
            self._waiting = 2000
            sys.setprofile(self._on_event)

    def switch(self) -> None:
        stack, self.lifted = private.modes(), False
        if (id(self) in map(id, stack)) != self.recorder.observing:
            stack = [mode for mode in stack if mode is not self]
            if self.recorder.observing:  # beneath the program's modes, which are popped by position
                stack.insert(int(bool(stack) and private.is_device_mode(stack[0])), self)
            private.set_modes(stack)

    def lift(self) -> bool:
        """Come off the stack for one call of torch's, if that is simple. `put_back` is then due when the call ends."""
        if mode_count() != 1 or private.mode_at(0) is not self or private.inside_backward():
            return False
        private.pop_mode()
        self.lifted = True
        return True

    def put_back(self) -> None:
        if self.recorder.observing and not mode_count():
            private.push_mode(self)
            self.lifted = False
        else:
            self.switch()

    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        """While a mode handles a call, torch holds it off the stack. Wait for the program's own next step."""
        compiler = private.set_frame_compiler(None)
        self._waiting -= 1
        if not is_hidden(frame.f_code) and _safe(frame):
            sys.setprofile(None)
            self.switch()
        elif self._waiting <= 0:
            sys.setprofile(None)
        private.set_frame_compiler(compiler)

    def leave_now(self) -> None:
        """Do not wait for the program's next step to come off the stack."""
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
            self.sync()


def _safe(frame: FrameType | None) -> bool:
    """Whether no one beneath this frame has set modes aside, to put them back later."""
    if private.inside_backward() or _is_compiling():
        return False
    while frame is not None:
        code = frame.f_code
        if code.co_name in _STASHING and (code.co_name != "_compile" or "_dynamo" in code.co_filename):
            return False
        frame = frame.f_back
    return True


def only_ours_override(arguments: Any) -> bool:
    """Whether our mode is the one reason that torch would divert a call with these arguments."""
    stack = private.modes()
    if not stack or not all(type(mode) is Mode for mode in stack):
        return False
    private.set_modes([])
    try:
        return not torch.overrides.has_torch_function_variadic(*arguments)
    finally:
        private.set_modes(stack)


private.hide_from_compiler(Mode._on_event.__code__)
