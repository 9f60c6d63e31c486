"""The function mode that feeds the tape."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from gradsan._watch import relay
from gradsan._watch.mode_stack import BottomMode, caller_of_modes
from gradsan._watch.private import transforming, unobserved
from gradsan._watch.roles import ROLES, Role
from gradsan._watch.sites import is_hidden

if TYPE_CHECKING:
    from gradsan._watch.recorder import Recorder

_HANDLE = torch.overrides.handle_torch_function.__code__
_NO_KWARGS: Mapping[str, Any] = {}
_is_compiling = torch.compiler.is_compiling


class Mode(BottomMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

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
            if not self.wanted:
                self.sync()
            elif role.ordinary or self._is_taped(role, args, frame):
                if transforming():
                    transformed = recorder.clock.now()
                else:
                    with unobserved():
                        op, given = recorder.tape.begin(role, (*args, *kwargs.values()) if kwargs else args, frame)
        except BaseException as error:
            if not recorder.monitor.absorbs(error):
                raise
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
            except BaseException as error:
                if not recorder.monitor.absorbs(error):
                    raise
        elif transformed is not None:
            recorder.monitor.guarded(recorder.credit, role.name, frame, transformed)
        return result

    def _is_taped(self, role: Role, args: tuple[Any, ...], frame: FrameType) -> bool:
        if role.name == "_set_grad_enabled":
            if args and not args[0] and torch.is_grad_enabled():
                self.recorder.tape.gradients_turned_off(frame)
            return False
        if role.name == "grad" and is_hidden(caller_of_modes(frame).f_code):
            return False  # torch itself reads `.grad`, as in clipping, and that says nothing of what the program wants
        return not role.passive
