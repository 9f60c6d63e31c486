"""What runs in every training step: the wrapper round the engine's entry, and the optimizers' hooks.

Between watched turns this is gradsan's whole cost. Code that runs once in a step finds the processor's caches cold, so
each further function or object that it touches costs about a microsecond. The way of a habitual pass or update is
therefore written out in one piece, and calls no other function of ours.
"""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe
from types import FrameType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from gradsan._watch import blame, private, relay
from gradsan._watch.evidence import Pass
from gradsan._watch.ledger import MOST_JOTS
from gradsan._watch.look import Look
from gradsan._watch.monitor import Monitor, monitors
from gradsan._watch.private import dispatch_modes, is_batched, mode_count, sequence_nr, tracing, transforming
from gradsan._watch.recorder import Recorder

Function = Callable[..., Any]


def engine(original: Function) -> Function:
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not monitors:
            return original(outputs, *args, **kwargs)
        monitor = monitors[-1]
        recorder = monitor.local.recorder
        # `args` are the gradients, retain_graph, create_graph and the inputs.
        habit = run = look = None
        if recorder is not None and recorder.leeway > 0 and not recorder.depth:
            try:
                habit = recorder.expected
                loss = outputs[0]
                finite = False
                seq = sequence_nr() + recorder.clock.offset
                if habit is not None and (habit.built is None or habit.built == seq - habit.end):
                    for depth, code, offset in habit.marks:
                        frame = _getframe(depth)
                        if frame.f_lasti != offset or frame.f_code is not code:
                            habit = None
                else:
                    habit = None
                # A single number on the CPU can be read for nothing, unless someone would see the read.
                if (
                    type(loss) is Tensor
                    and not (mode_count() or dispatch_modes() or tracing() or transforming())
                    and loss.is_cpu
                    and not loss.dim()
                    and not is_batched(loss)
                ):
                    number = loss.item()
                    finite = number - number == 0.0  # `math.isfinite` would refuse a complex number
                    if not finite:
                        habit = None
                if habit is not None:
                    recorder.jots.append((habit.loop, seq, args[1], args[2], kwargs["accumulate_grad"], finite))
                    recorder.leeway -= 1
                    recorder.habit = habit
                    recorder.expected = habit.next
            except Exception as error:  # the stack is not as deep as the marks, say
                if blame.is_the_programs(error):
                    raise
                habit = None
        if habit is None or recorder is None:
            begun = monitor.guarded(_pass_starts, monitor, _getframe(1), outputs, args, kwargs)
            if begun is None:
                return original(outputs, *args, **kwargs)
            recorder, run, look = begun
        outer = monitor.in_backward
        monitor.in_backward = recorder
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
        if args[2]:  # create_graph
            monitor.guarded(recorder.derivatives_built, look, outputs, results, kwargs["accumulate_grad"])
        if habit is not None:
            habit.end = end = sequence_nr() + recorder.clock.offset
            recorder.jots.append(end)
        elif run is not None:
            run.end = recorder.clock.now()
            monitor.guarded(recorder.end_pass, run, look, results, _getframe(1))
        return results

    return run_backward


def _pass_starts(
    monitor: Monitor, frame: FrameType, outputs: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Recorder, Pass, Look | None]:
    recorder = monitor.local.recorder or monitor.recorder()
    run = recorder.note_pass(frame, outputs, args[1], args[2], kwargs["accumulate_grad"])
    if not recorder.clock.is_local():
        recorder.tape.dates.recomputed(outputs)
    return recorder, run, recorder.begin_pass(run, outputs, args[3])


def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if is_dynamo_compiling() or not monitors:
        return
    recorder = monitors[-1].local.recorder
    if recorder is not None and (recorder.watching or recorder.leeway <= 0):  # a window may open inside a closure
        if (len(args) > 1 or kwargs) and any(map(callable, (*args[1:], *kwargs.values()))):
            monitors[-1].guarded(recorder.closure_step_starts, optimizer)
        elif recorder.watching:
            monitors[-1].guarded(recorder.step_starts, optimizer)


def after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if is_dynamo_compiling() or not monitors:
        return
    recorder = monitors[-1].local.recorder
    if recorder is not None and not recorder.depth and len(recorder.jots) < MOST_JOTS:
        habit = recorder.step_habits.get(id(optimizer))
        if habit is not None:
            try:
                for depth, code, offset in habit.marks:
                    frame = _getframe(depth)
                    if frame.f_lasti != offset or frame.f_code is not code:
                        break
                else:
                    recorder.jots.append((habit, sequence_nr() + recorder.clock.offset))
                    return
            except ValueError as error:  # the stack is not as deep as the marks
                if blame.is_the_programs(error):
                    raise
    monitors[-1].guarded(_stepped, monitors[-1], optimizer, _getframe(1))


def _stepped(monitor: Monitor, optimizer: Optimizer, frame: FrameType) -> None:
    monitor.recorder().stepped(optimizer, frame)


def off_tape(original: Function) -> Function:
    """For `zero_grad()` and the profiler's marks, which tell the tape nothing and would each meet the mode many times.

    A false argument asks `zero_grad` to write zeros, which the tape must see.
    """

    def method(*args: Any, **kwargs: Any) -> Any:
        mode = None
        if not is_dynamo_compiling() and monitors:
            recorder = monitors[-1].local.recorder
            may_write_zeros = (bool(kwargs) or len(args) == 2) and kwargs.get("set_to_none") is not True
            if recorder is not None and recorder.mode.wanted and not may_write_zeros:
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
