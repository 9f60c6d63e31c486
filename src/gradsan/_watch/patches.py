"""Everything that we change in torch. The changes are made for the first monitor and undone after the last."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradsan import _deep
from gradsan._watch import imports, private, relay, schedule, tensors
from gradsan._watch.mode import only_ours_override
from gradsan._watch.monitor import Monitor

Function = Callable[..., Any]

_monitors: list[Monitor] = []  # the last one watches; those before it wait
_undo = contextlib.ExitStack()
_is_compiling, _is_tracing = torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling  # the second is cheaper
_sequence_nr, _set_frame_compiler = private.sequence_nr, private.set_frame_compiler


def attach(monitor: Monitor) -> None:
    if _monitors:
        _suspend(_monitors[-1], True)
    else:
        _install()
    _monitors.append(monitor)
    monitor.guarded(lambda: monitor.recorder().set_watching(True))


def detach(monitor: Monitor) -> None:
    monitor.stop()
    if monitor in _monitors:
        _monitors.remove(monitor)
        if _monitors:
            _suspend(_monitors[-1], False)
        else:
            _undo.close()


def _suspend(monitor: Monitor, suspended: bool) -> None:
    if (recorder := monitor.local_recorder()) is not None:
        monitor.guarded(recorder.pause, "another watch", suspended)


def _leave_child() -> None:
    """A forked child, such as a DataLoader's worker, is not watched and must not touch the reports."""
    for monitor in list(_monitors):
        detach(monitor)


os.register_at_fork(after_in_child=_leave_child)


def patch(owner: object, name: str, make: Callable[[Any], Any], undo: contextlib.ExitStack = _undo) -> None:
    original = getattr(owner, name, None)
    if original is None:
        return
    replacement = make(original)
    if callable(original):
        functools.update_wrapper(replacement, original)
        private.hide_from_compiler(replacement.__code__)
    setattr(owner, name, replacement)

    def restore() -> None:
        if getattr(owner, name) is replacement:  # if someone has wrapped ours since, it stays, and only forwards
            setattr(owner, name, original)

    undo.callback(restore)


def _install() -> None:
    patch(torch.autograd, private.ENGINE_DOOR, _engine)
    patch(torch.overrides, "has_torch_function", _has_torch_function)
    patch(torch.utils, "weakref", _weakref_module)
    patch(Optimizer, "add_param_group", _add_param_group)
    patch(torch.nn.Module, "eval", functools.partial(_announced, _evaluating))
    patch(torch.nn.Module, "load_state_dict", functools.partial(_announced, _restoring))
    patch(torch.nn.Module, "state_dict", _state_dict)
    if not private.SHOWS_SAVED:
        patch(torch.autograd.graph.saved_tensors_hooks, "__enter__", _packing)
    _undo.callback(register_optimizer_step_pre_hook(_before_step).remove)
    _undo.callback(register_optimizer_step_post_hook(_after_step).remove)
    _undo.callback(imports.when_imported(private.COMPILER_MODULE, _patch_compiler))


def _call(original: Function, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """Call what we wrap, as the caller of our wrapper."""
    return relay.relay(sys._getframe(2))(original, args, kwargs)


def _engine(original: Function) -> Function:
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        monitor = _monitors[-1] if _monitors else None
        if monitor is None or not monitor.active:
            return original(outputs, *args, **kwargs)
        recorder, habit, run, look = monitor.local.recorder or monitor.guarded(monitor.recorder), None, None, None
        if recorder is None:
            return original(outputs, *args, **kwargs)
        compiler = _set_frame_compiler(None)
        try:
            if recorder.leeway > 0:
                habit = recorder.jot_pass(outputs, args[1], args[2], kwargs["accumulate_grad"])
            if habit is None:
                run = recorder.note_pass(sys._getframe(1), outputs, args[1], args[2], kwargs["accumulate_grad"])
                if recorder.watching or recorder.news:
                    look = monitor.guarded(recorder.begin_pass, run, outputs, args[3])
        except Exception as fault:
            monitor.step_aside(fault)
        finally:
            _set_frame_compiler(compiler)
        outer, monitor.in_backward = monitor.in_backward, recorder
        recorder.depth += 1
        try:
            results = original(outputs, *args, **kwargs)
        except BaseException as error:
            monitor.guarded(recorder.fail_pass, run, look, outputs, args[3], error)
            error.__traceback__ = relay.without_our_frames(error.__traceback__)
            raise
        finally:
            recorder.depth -= 1
            monitor.in_backward = outer
        if habit is not None:
            habit.end = end = _sequence_nr()
            recorder.jots.append(end)
        elif run is not None:
            run.end = _sequence_nr()
            monitor.guarded(recorder.end_pass, run, look, results, sys._getframe(1))
        return results

    return run_backward


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if _is_tracing() or not _monitors:
        return
    recorder = _monitors[-1].local.recorder
    if recorder is not None and recorder.watching:
        _monitors[-1].guarded(recorder.step_starts, optimizer, any(map(callable, (*args[1:], *kwargs.values()))))


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if _is_tracing() or not _monitors:
        return
    monitor, frame = _monitors[-1], sys._getframe(1)
    recorder, inner = monitor.local.recorder, frame.f_back or frame
    caller = id(inner.f_code), inner.f_lasti, (inner.f_back or inner).f_lasti
    if recorder is not None and not (recorder.watching or recorder.depth) and recorder.compiled_by is None:
        trainer = recorder.trainers.get(id(optimizer))
        if trainer is not None and trainer.caller == caller and trainer.last is not None:
            recorder.jot_update(trainer, trainer.last.site)
            return
    monitor.guarded(_stepped, monitor, optimizer, frame, caller)


def _stepped(monitor: Monitor, optimizer: Optimizer, frame: FrameType, caller: tuple[int, int, int]) -> None:
    monitor.recorder().stepped(optimizer, frame, caller)


def _add_param_group(original: Function) -> Function:
    def add_param_group(optimizer: Optimizer, param_group: Any) -> Any:
        monitor, frame = _monitors[-1] if _monitors else None, sys._getframe(1)
        try:
            result = _call(original, (optimizer, param_group), {})
        except BaseException as error:
            error.__traceback__ = relay.without_our_frames(error.__traceback__)
            if monitor is not None and type(error) is ValueError and type(param_group) is dict:
                monitor.guarded(_refused, monitor, param_group.get("params"), frame, error)
            raise
        if monitor is not None:
            monitor.guarded(_new_group, monitor, optimizer, frame)
        return result

    return add_param_group


def _refused(monitor: Monitor, given: object, frame: FrameType, error: ValueError) -> None:
    monitor.recorder().tell("optimizer_refused", tensors.tensors_in([given]), monitor.sites.here(frame), error)


def _new_group(monitor: Monitor, optimizer: Optimizer, frame: FrameType) -> None:
    recorder = monitor.recorder()
    trainer, site = recorder.trainer(optimizer), monitor.sites.here(frame)
    trainer.made = trainer.made or site
    recorder.notice((site, "optimizer"), 2, schedule.NEW_TURNS)


def _announced(listener: Function, original: Function) -> Function:
    def method(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or not _monitors:
            return original(*args, **kwargs)
        _monitors[-1].guarded(listener, _monitors[-1], sys._getframe(1), (*args, *kwargs.values()))
        try:
            return _call(original, args, kwargs)
        except BaseException as error:
            error.__traceback__ = relay.without_our_frames(error.__traceback__)
            raise

    return method


def _evaluating(monitor: Monitor, frame: FrameType, arguments: tuple[Any, ...]) -> None:
    """A loop without backward often follows `eval()`, and nothing else would announce it."""
    if (recorder := monitor.local_recorder()) is not None and not recorder.watching:
        recorder.notice((monitor.sites.here(frame), "eval"), 1, 0, schedule.GLANCE_OPS)


def _restoring(monitor: Monitor, frame: FrameType, arguments: tuple[Any, ...]) -> None:
    if len(arguments) > 1 and issubclass(type(state := arguments[1]), dict):
        parameters = torch.nn.Module.named_parameters(arguments[0])
        pairs = [(parameter, dict.get(state, name)) for name, parameter in parameters]
        pairs = [pair for pair in pairs if tensors.is_tensor(pair[1])]
        monitor.recorder().tell("restoring", monitor.sites.here(frame), pairs)


def _state_dict(original: Function) -> Function:
    def state_dict(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or not _monitors or kwargs.get("destination") is not None:
            return original(*args, **kwargs)
        state = _call(original, args, kwargs)
        if _monitors:
            _monitors[-1].guarded(_exported, _monitors[-1], sys._getframe(1), state)
        return state

    return state_dict


def _exported(monitor: Monitor, frame: FrameType, state: object) -> None:
    """Date the tensors of a state dict, which may be taken between watched turns and loaded much later."""
    recorder = monitor.local_recorder()
    if recorder is not None and not recorder.observing and issubclass(type(state), dict):
        op = recorder.tape.new_op("state_dict", monitor.sites.here(frame))
        op.cut = "detach"
        recorder.tape.recent.pop()
        for tensor in tensors.tensors_in(dict.values(state)):  # type: ignore[arg-type]
            if not tensor.requires_grad:
                recorder.tape.name_result(tensor, op)


def _has_torch_function(original: Function) -> Function:
    """Transformer layers leave their inference path, and give other numbers, if they see any mode."""
    variadic = torch.overrides.has_torch_function_variadic

    def has_torch_function(arguments: Any) -> bool:
        if _is_compiling():
            return variadic(*arguments)
        return original(arguments) and not only_ours_override(arguments)

    private.script_as(has_torch_function, "aten::has_torch_function")
    _scripted.append(has_torch_function)
    return has_torch_function


_scripted: list[Function] = []  # TorchScript knows them by id, so they must stay alive


def _weakref_module(original: ModuleType) -> object:
    """`swap_tensors` refuses a tensor that has weak references. Ours follow the Python object, so they do no harm."""

    def getweakrefs(target: object) -> list[Any]:
        return [ref for ref in weakref.getweakrefs(target) if not isinstance(ref, tensors.Ref)]

    return SimpleNamespace(**{**vars(original), "getweakrefs": getweakrefs})


def _packing(original: Function) -> Function:
    def enter(self: object) -> Any:
        private.packing_seen = True
        return original(self)

    return enter


def _patch_compiler(module: ModuleType) -> None:
    def wrap(original: Function) -> Function:
        def set_compiler(callback: Any) -> Any:
            recorder = _monitors[-1].local.recorder if _monitors else None
            if recorder is not None and (callback is not None or recorder.compiled_by is not None):
                recorder.monitor.guarded(recorder.compiler_switched, callback is not None, sys._getframe(1))
            return original(callback)

        return set_compiler

    def patch_door() -> None:
        if not patched and _monitors:
            patched.append(True)
            patch(module, private.COMPILER_DOOR, wrap)

    def await_order(original: Function) -> Function:
        def order(*args: Any, **kwargs: Any) -> None:
            patch_door()
            original(*args, **kwargs)

        return order

    # Every `zero_grad` passes the door too, so it is left alone until the program compiles something.
    patched: list[bool] = []
    if private.has_compiled(module) or not hasattr(module, private.COMPILER_ORDER):
        patch(module, private.COMPILER_DOOR, wrap)
    else:
        patch(getattr(module, private.COMPILER_ORDER), "__init__", await_order)


for _hook in (_before_step, _after_step, _call, _deep.Stop.__del__):
    private.hide_from_compiler(_hook.__code__)
