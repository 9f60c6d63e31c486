"""Hear from DistributedDataParallel. The wrappers add no collective, and change nothing that it does."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gradsan._adapters import private
from gradsan._adapters.broadcasts import Broadcasts
from gradsan._adapters.unused_parameters import UnusedParameters
from gradsan._watch import patches, relay
from gradsan._watch.monitor import Monitor

Function = Callable[..., Any]
_monitors: list[Monitor] = []  # the last one watches
_undo = contextlib.ExitStack()
_is_compiling = torch.compiler.is_compiling


def attach(monitor: Monitor) -> None:
    if not _monitors:
        patches.patch(DistributedDataParallel, private.DDP_PREPARE, _prepare, _undo)
        patches.patch(DistributedDataParallel, private.DDP_SYNC, _sync, _undo)
    _monitors.append(monitor)


def detach(monitor: Monitor) -> None:
    _monitors.remove(monitor)
    if not _monitors:
        _undo.close()


def _prepare(original: Function) -> Function:
    def prepare(ddp: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or not _monitors:
            return original(ddp, *args, **kwargs)
        monitor = _monitors[-1]
        try:
            return original(ddp, *args, **kwargs)
        except BaseException as error:
            error.__traceback__ = relay.without_our_frames(error.__traceback__)
            if type(error) is RuntimeError:
                monitor.guarded(_refused, monitor, ddp, error, sys._getframe(1))
            raise

    return prepare


def _refused(monitor: Monitor, ddp: DistributedDataParallel, error: RuntimeError, frame: FrameType) -> None:
    for observer in monitor.recorder().observers:
        if isinstance(observer, UnusedParameters):
            observer.forward_refused(ddp, error, monitor.sites.here(frame))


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
    for observer in monitor.recorder().observers:
        if isinstance(observer, Broadcasts):
            return observer.before_broadcast(ddp.module, frame)
    return None
