"""Hear from `nn.DataParallel`, which runs each forward pass in new threads. The wrappers only listen."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradsan._model.operands import Operands
from gradsan._model.sites import Site
from gradsan._torch import private
from gradsan._watch import patches, relay, tensors
from gradsan._watch.monitor import monitors
from gradsan._watch.operands import text_of
from gradsan._watch.record import CopiedError
from gradsan._watch.recorder import Recorder
from gradsan._watch.replicas import ReplicaMode, Replication

Function = Callable[..., Any]
_is_compiling = torch.compiler.is_compiling


def install(undo: contextlib.ExitStack) -> None:
    patches.patch(sys.modules.get("torch.nn.parallel.data_parallel"), "parallel_apply", _parallel_apply, undo)
    for name in ("Broadcast", "Scatter", "Gather"):
        function = getattr(sys.modules.get(private.PARALLEL_FUNCTIONS), name, None)
        if function is not None and "apply" not in vars(function):
            function.apply = staticmethod(_as_one_operation(function.apply, is_taped=name != "Broadcast"))
            undo.callback(delattr, function, "apply")


def _own_recorder() -> Recorder | None:
    return None if _is_compiling() or not monitors else monitors[-1].local.recorder


def _as_one_operation(original: Function, is_taped: bool) -> Function:
    """These Functions copy between devices in C++, where no mode sees which result comes from which argument.

    Copying the parameters is no use of them, and so is kept off the tape.
    """

    def apply(*args: Any) -> Any:
        recorder = _own_recorder()
        mode = recorder.mode if recorder is not None and recorder.mode.wanted else None
        lifted = False
        try:
            lifted = mode is not None and mode.lift()
            if mode is not None and lifted and is_taped:
                return mode.__torch_function__(original, (), args)
            return original(*args)
        except BaseException as error:
            error.__traceback__ = relay.without_our_frames(error.__traceback__)
            raise
        finally:
            if mode is not None and lifted:
                mode.put_back()

    private.hide_from_compiler(apply.__code__)
    return apply


def _parallel_apply(original: Function) -> Function:
    def parallel_apply(modules: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        recorder = _own_recorder()
        call = None if recorder is None else recorder.guard.guarded(_Call, recorder, modules, sys._getframe(1))
        try:
            outputs = original(modules if call is None else call.modules, *args, **kwargs)
        except BaseException as error:
            error.__traceback__ = relay.without_our_frames(error.__traceback__)
            if call is not None:
                call.guard.guarded(call.failed, error)
            raise
        finally:
            if call is not None:
                call.end()
        if call is not None:
            call.guard.guarded(call.replication.date_outputs, outputs)
        return outputs

    return parallel_apply


class _Call:
    """One call of `parallel_apply`. Its `modules` stand in for the replicas."""

    def __init__(self, recorder: Recorder, modules: Sequence[Any], frame: FrameType) -> None:
        self.guard = recorder.guard
        self.modules = modules
        self._recorder = recorder
        self._errors: dict[int, tuple[Site, Operands]] = {}  # by the replica's position
        has_threads = len(modules) > 1  # torch runs a single replica in the caller's thread
        recorder.has_replicas = True
        self.replication = Replication(recorder, recorder.guard, len(modules) if has_threads else 0)
        if not recorder.mode.wanted:
            return
        self.replication.enter_copies(_attributes(modules))
        if has_threads and not _may_compile():
            self._caller = recorder.sites.here(frame)
            self.modules = [functools.partial(self._run, *numbered) for numbered in enumerate(modules)]

    def _run(self, position: int, module: Function, /, *args: Any, **kwargs: Any) -> Any:
        """In the replica's thread, which ends with it."""
        mode = self.guard.guarded(self._watch, position)
        try:
            return module(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = relay.without_our_frames(error.__traceback__)
            if mode is not None:
                self.guard.guarded(self._note_error, position, mode, error)
            raise
        finally:
            private.set_modes([mode for mode in private.modes() if type(mode) is not ReplicaMode])
            self._recorder.sites.continue_from(None)

    def _watch(self, position: int) -> ReplicaMode:
        self._recorder.sites.continue_from(self._caller)
        mode = ReplicaMode(self.replication, position)
        mode.wanted = True
        mode.sync()
        return mode

    def _note_error(self, position: int, mode: ReplicaMode, error: BaseException) -> None:
        mode.wanted = False
        inner = self._recorder.sites.raised_at(error.__traceback__)
        with self.replication.lock, private.unobserved():
            self._errors[position] = Site(inner.spots + self._caller.spots), mode.operands.operands_of(error)

    def end(self) -> None:
        self.modules = ()  # they refer back to this object, and the circle would keep the replicas alive
        self.replication.forget_copies()

    def failed(self, error: BaseException) -> None:
        """torch raises a copy of the first replica's error, whose traceback ends in the caller."""
        if self._errors:
            site, operands = self._errors[min(self._errors)]
            self._recorder.copied_error = CopiedError((id(error), text_of(error)), site, operands)


def _attributes(replicas: Sequence[Any]) -> Iterator[Tensor]:
    """A replica holds the copies of parameters as plain attributes."""
    for replica in replicas:
        for module in torch.nn.Module.modules(replica):
            yield from filter(tensors.is_tensor, list(vars(module).values()))


def _may_compile() -> bool:
    """Compiled code would trace our mode, and only a thread with a recorder takes that off the stack in time."""
    compiler = sys.modules.get(private.COMPILER_MODULE)
    return compiler is not None and private.has_compiled(compiler)


private.hide_from_compiler(_own_recorder.__code__)
