"""What runs in every training step: the wrapper round the engine's entry, and the optimizers' hooks.

Between watched iterations this is gradsan's whole cost. Code that runs once in a step finds the processor's caches
cold, so each further function or object that it touches costs about a microsecond. The way of a known pass or update is
therefore written out in one piece, and calls no other function of ours, but for the one that keeps a device's loss.
"""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe
from types import FrameType
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim import Optimizer

from gradsan._model.events import BackwardPass
from gradsan._ownership import blame
from gradsan._torch import private
from gradsan._torch.private import dispatch_modes, mode_count, sequence_nr, tracing, transforming
from gradsan._watch import relay
from gradsan._watch.late_losses import Slot
from gradsan._watch.ledger import MOST_DEFERRED
from gradsan._watch.monitor import Monitor, monitors
from gradsan._watch.passes import LivePass
from gradsan._watch.recorder import Recorder

Function = Callable[..., Any]


def engine(original: Function) -> Function:
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not monitors:
            return original(outputs, *args, **kwargs)
        monitor = monitors[-1]
        recorder = monitor.local.recorder
        # `args` are the gradients, retain_graph, create_graph and the inputs.
        known = run = live = None
        if recorder is not None and recorder.deferrals_left > 0 and not recorder.depth:
            try:
                known = recorder.expected
                loss = outputs[0]
                finite: bool | Slot | None = False
                seq = sequence_nr() + recorder.clock.offset
                if known is not None and (known.built is None or known.built == seq - known.end):
                    for depth, code, offset in known.marks:
                        frame = _getframe(depth)
                        if frame.f_lasti != offset or frame.f_code is not code:
                            known = None
                else:
                    known = None
                # A single number is read on the CPU and copied on a device, unless someone would see that.
                if (
                    known is not None
                    and type(loss) is Tensor
                    and not (mode_count() or dispatch_modes() or tracing() or transforming())
                    and (not loss.dim() or loss.shape == (1,))
                ):
                    if loss.is_cpu:
                        number = loss.item()
                        finite = number - number == 0.0  # `math.isfinite` would refuse a complex number
                    else:
                        finite = recorder.late_losses.keep(loss)
                    if not finite:
                        known = None
                if known is not None:
                    recorder.deferred.append((known.call, seq, args[1], args[2], kwargs["accumulate_grad"], finite))
                    recorder.deferrals_left -= 1
                    recorder.known = known
                    recorder.expected = known.next
            except Exception as error:  # the stack is not as deep as the marks, or the loss is batched
                if blame.is_the_programs(error):
                    raise
                known = None
        if known is None or recorder is None:
            if is_compiling():  # the compiler is tracing a backward pass, with made-up tensors
                return original(outputs, *args, **kwargs)
            begun = monitor.guarded(_pass_starts, monitor, _getframe(1), outputs, args, kwargs)
            if begun is None:
                return original(outputs, *args, **kwargs)
            recorder, run, live = begun
        outer = monitor.in_backward
        monitor.in_backward = recorder
        recorder.depth += 1
        try:
            results = original(outputs, *args, **kwargs)
        except BaseException as error:
            monitor.guarded(recorder.fail_pass, run, live, outputs, args[3], error)
            error.__traceback__ = relay.without_our_frames(error.__traceback__)
            raise
        finally:
            recorder.depth -= 1
            monitor.in_backward = outer
        if args[2]:  # create_graph
            monitor.guarded(recorder.derivatives_built, live, outputs, results, kwargs["accumulate_grad"])
        if known is not None:
            known.end = end = sequence_nr() + recorder.clock.offset
            recorder.deferred.append(end)
        elif run is not None:
            run.end = recorder.clock.now()
            monitor.guarded(recorder.end_pass, run, live, results, _getframe(1))
        return results

    return run_backward


def _pass_starts(
    monitor: Monitor, frame: FrameType, outputs: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Recorder, BackwardPass, LivePass | None]:
    recorder = monitor.local.recorder or monitor.recorder()
    run = recorder.note_pass(frame, outputs, args[1], args[2], kwargs["accumulate_grad"])
    if not recorder.clock.is_local():
        recorder.tape.dates.recomputed(outputs)
    return recorder, run, recorder.begin_pass(run, outputs, args[3])


def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if is_dynamo_compiling() or not monitors:
        return
    recorder = monitors[-1].local.recorder
    if recorder is not None and (
        recorder.watching or recorder.deferrals_left <= 0
    ):  # a window may open inside a closure
        if (len(args) > 1 or kwargs) and any(map(callable, (*args[1:], *kwargs.values()))):
            monitors[-1].guarded(recorder.closure_step_starts, optimizer)
        elif recorder.watching:
            monitors[-1].guarded(recorder.step_starts, optimizer)


def after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if is_dynamo_compiling() or not monitors:
        return
    recorder = monitors[-1].local.recorder
    if recorder is not None and not recorder.depth and len(recorder.deferred) < MOST_DEFERRED:
        known = recorder.known_steps.get(id(optimizer))
        if known is not None:
            try:
                for depth, code, offset in known.marks:
                    frame = _getframe(depth)
                    if frame.f_lasti != offset or frame.f_code is not code:
                        break
                else:
                    recorder.deferred.append((known, sequence_nr() + recorder.clock.offset))
                    return
            except ValueError as error:  # the stack is not as deep as the marks
                if blame.is_the_programs(error):
                    raise
    monitors[-1].guarded(_stepped, monitors[-1], optimizer, _getframe(1))


def _stepped(monitor: Monitor, optimizer: Optimizer, frame: FrameType) -> None:
    monitor.recorder().stepped(optimizer, frame)


def off_tape(original: Function) -> Function:
    """For `zero_grad()` and the profiler's marks, which tell the tape nothing and would each meet the mode many times.

    A false argument asks `zero_grad` to write zeros, which the tape must see. So must it see a clearing that follows a
    backward pass, and so may throw a gradient away.
    """

    def method(*args: Any, **kwargs: Any) -> Any:
        mode = None
        if not is_dynamo_compiling() and monitors:
            recorder = monitors[-1].local.recorder
            may_write_zeros = (bool(kwargs) or len(args) == 2) and kwargs.get("set_to_none") is not True
            if recorder is not None and recorder.mode.wanted and not may_write_zeros and recorder.has_just_updated():
                mode = recorder.mode
        lifted = False
        try:
            lifted = mode is not None and mode.lift()
            return original(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = relay.without_our_frames(error.__traceback__)
            raise
        finally:
            if mode is not None and lifted:
                mode.put_back()

    return method


for _hook in (before_step, after_step):
    private.hide_from_compiler(_hook.__code__)
