"""Hear from DistributedDataParallel. The wrappers add no collective, and change nothing that it does."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradsan._adapters import data_parallel
from gradsan._adapters.reduction import Reductions
from gradsan._model import errors
from gradsan._model.events import AwaitedParameter, Broadcast, Write
from gradsan._torch import distributed, private
from gradsan._watch import patches, relay, tensors
from gradsan._watch.monitor import Monitor
from gradsan._watch.recorder import Recorder

Function = Callable[..., Any]
_monitors: list[Monitor] = []  # the last one watches
_synced_after: dict[int, int] = {}  # by the module's id, the count of passes at its last broadcast
_undo = contextlib.ExitStack()
_is_compiling = torch.compiler.is_compiling


def attach(monitor: Monitor) -> None:
    if not _monitors:
        patches.patch(DistributedDataParallel, "__init__", _construct, _undo)
        patches.patch(DistributedDataParallel, distributed.DDP_PREPARE, _prepare, _undo)
        patches.patch(DistributedDataParallel, distributed.DDP_SYNC, _sync, _undo)
        data_parallel.install(_undo)
    _monitors.append(monitor)


def detach(monitor: Monitor) -> None:
    _monitors.remove(monitor)
    if not _monitors:
        _undo.close()
        _synced_after.clear()


def _construct(original: Function) -> Function:
    def construct(ddp: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> None:
        try:
            relay.relay(sys._getframe(1))(original, (ddp, *args), kwargs)
        except BaseException as error:
            error.__traceback__ = relay.without_our_frames(error.__traceback__)
            raise
        if _monitors:
            _monitors[-1].guarded(_wrapped, _monitors[-1], ddp, sys._getframe(1))

    return construct


def _reductions(recorder: Recorder) -> list[Reductions]:
    """One, unless it has been switched off."""
    return [observer for observer in recorder.engine.observers if isinstance(observer, Reductions)]


def _wrapped(monitor: Monitor, ddp: DistributedDataParallel, frame: FrameType) -> None:
    for reductions in _reductions(monitor.recorder()):
        reductions.wrapped(ddp, frame)


def _called(recorder: Recorder, ddp: DistributedDataParallel) -> None:
    for reductions in _reductions(recorder):
        reductions.called(ddp)


def _prepare(original: Function) -> Function:
    def prepare(ddp: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or not _monitors:
            return original(ddp, *args, **kwargs)
        monitor = _monitors[-1]
        recorder = monitor.local.recorder
        if recorder is not None and recorder.watching and torch.is_grad_enabled():
            monitor.guarded(_called, recorder, ddp)
        try:
            return original(ddp, *args, **kwargs)
        except BaseException as error:
            error.__traceback__ = relay.without_our_frames(error.__traceback__)
            if type(error) is RuntimeError:
                monitor.guarded(_refused, monitor, ddp, error, sys._getframe(1))
            raise

    return prepare


def _refused(monitor: Monitor, ddp: DistributedDataParallel, error: RuntimeError, frame: FrameType) -> None:
    text = str(error)
    if errors.error_in(text) is not errors.Error.DDP_UNFINISHED:
        return
    recorder = monitor.recorder()
    awaited = [
        AwaitedParameter(name, recorder.tape.leaf(tensor), list(_constructors(ddp.module, name)))
        for name, tensor in _awaited(recorder, ddp, text)
    ]
    recorder.tell_failure("replica_refused", error, monitor.sites.here(frame), awaited, ddp.find_unused_parameters)


def _awaited(recorder: Recorder, ddp: DistributedDataParallel, text: str) -> list[tuple[str, Tensor]]:
    """The parameters that DDP's message lists, or else those that the last pass is known to have left out."""
    parameters = distributed.reduced_parameters(ddp)
    if (indices := errors.unreduced_indices_in(text)) is not None:
        return [parameters[index] for index in indices if index < len(parameters)]
    last = next((run for run in reversed(recorder.timeline.passes) if run.fills_grad), None)
    if last is None or not last.leaves:
        return []
    reached = set(last.leaves)
    return [(name, tensor) for name, tensor in parameters if recorder.tape.leaf(tensor) not in reached]


def _constructors(model: torch.nn.Module, name: str) -> Iterator[tuple[CodeType, str]]:
    parts = name.split(".")
    for depth in reversed(range(len(parts))):
        owner = model.get_submodule(".".join(parts[:depth]))
        for kind in type(owner).__mro__:
            method = vars(kind).get("__init__")
            if isinstance(method, FunctionType):
                yield method.__code__, parts[depth]


def _sync(original: Function) -> Function:
    def sync(ddp: DistributedDataParallel) -> Any:
        if _is_compiling() or not _monitors:
            return original(ddp)
        monitor = _monitors[-1]
        after = monitor.guarded(_before_broadcast, monitor, ddp, sys._getframe(1))
        result = original(ddp)
        if after is not None:
            monitor.guarded(after)
        return result

    return sync


def _before_broadcast(monitor: Monitor, ddp: DistributedDataParallel, frame: FrameType) -> Callable[[], None] | None:
    """Returns what to call afterwards. Between watched iterations, only a second forward before backward is noted."""
    recorder, module = monitor.recorder(), ddp.module
    passes = recorder.timeline.pass_count
    is_second_forward = _synced_after.get(id(module)) == passes
    _synced_after[id(module)] = passes
    reads_values = recorder.watching
    if not (reads_values or is_second_forward):
        return None
    site = recorder.sites.here(frame)
    buffers = {name: buffer for name, buffer in module.named_buffers() if tensors.address(buffer)}
    versions = {name: private.version(buffer) for name, buffer in buffers.items()}
    checksums = _checksums(buffers) if reads_values else {}

    def after() -> None:
        op = recorder.tape.new_op("broadcast", site)
        new_checksums = _checksums(buffers) if reads_values else {}
        changed = []
        for name, buffer in buffers.items():
            counted = private.version(buffer) != versions[name]
            if counted or checksums.get(name) != new_checksums.get(name):
                write = Write(op, tensors.address(buffer), private.version(buffer), tuple(buffer.shape))
                changed.append(Broadcast(name, write, counted))
        recorder.timeline.writes.extend(one.write for one in changed if one.counted)
        recorder.tell("broadcast", changed)

    return after


def _checksums(buffers: dict[str, Tensor]) -> dict[str, int | None]:
    plain = {
        name: buffer.detach()
        for name, buffer in buffers.items()
        if tensors.is_readable(buffer) and not (buffer.is_complex() or buffer.is_quantized)
    }
    return dict(zip(plain, tensors.checksums(list(plain.values())), strict=True))
