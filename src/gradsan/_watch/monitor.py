"""One watch over the process: a recorder for each thread, and what happens when we are at fault."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, TypeVar

from gradsan._watch import blame, private, relay
from gradsan._watch.observer import Observer
from gradsan._watch.recorder import Recorder
from gradsan._watch.sites import Sites, is_hidden
from gradsan._watch.source import Source

Result = TypeVar("Result")
_MOST_THREADS = 64
monitors: list[Monitor] = []  # the last one watches; those before it wait


class _Local(threading.local):
    recorder: Recorder | None = None


class Monitor:
    def __init__(
        self,
        sites: Sites,
        source: Source,
        observers_for: Callable[[Recorder], Sequence[Observer]],
        every_step: bool,
        steps: range,
    ) -> None:
        self.sites, self.source = sites, source
        self.every_step, self.steps = every_step, steps
        self.namespaces: list[dict[str, Any]] = []  # globals to search even when no frame runs in them
        self.recorders: list[Recorder] = []
        self.in_backward: Recorder | None = None
        self.fault: str | None = None
        self.broken_observers: dict[type, str] = {}  # what the report says of each that has raised
        self.active = True
        self.is_split = False  # whether threads have been seen to share the parts of one iteration
        self._observers_for = observers_for
        self.local = _Local()

    def recorder(self) -> Recorder:
        recorder = self.local.recorder
        if recorder is None:
            if self.in_backward is not None and private.inside_backward():
                self.in_backward.catch_up()
                return self.in_backward  # a device's thread, running part of another thread's pass
            recorder = self.local.recorder = Recorder(self)
            recorder.observers = list(filter(self._is_fit, self._observers_for(recorder)))
            self.recorders.append(recorder)
            if len(self.recorders) > _MOST_THREADS:
                del self.recorders[1]
        if recorder.jots:
            recorder.catch_up()
        return recorder

    def local_recorder(self) -> Recorder | None:
        if (recorder := self.local.recorder) is not None:
            recorder.catch_up()
        return recorder

    def counted(self) -> list[Recorder]:
        """All recorders, for their counts. Those of other threads that still train may lag by a period."""
        self.local_recorder()
        return self.recorders

    def note_split(self) -> None:
        """No thread's record tells the whole story of an iteration. Retire the observers that rely on that."""
        if not self.is_split:
            self.is_split = True
            self._retire_observers()

    def _retire_observers(self) -> None:
        for recorder in list(self.recorders):
            recorder.observers = list(filter(self._is_fit, recorder.observers))

    def _is_fit(self, observer: Observer) -> bool:
        if self.is_split and observer.needs_whole_iteration:
            return False
        return type(observer) not in self.broken_observers

    def others(self, recorder: Recorder) -> list[Recorder]:
        return [other for other in self.recorders if other is not recorder]

    def guarded(self, function: Callable[..., Result], *args: Any) -> Result | None:
        """Run our own code where neither the compiler nor a mode sees it, and where its faults stop."""
        if not self.active:
            return None
        compiler = private.set_frame_compiler(None)
        try:
            with private.unobserved():
                return function(*args)
        except BaseException as error:
            if not self.absorbs(error):
                raise
            return None
        finally:
            private.set_frame_compiler(compiler)

    def absorbs(self, error: BaseException) -> bool:
        """An exception has cut our code short. One of ours ends the watch; the program's must be raised on."""
        if not blame.is_the_programs(error):
            self.step_aside(error)
            return True
        if (recorder := self.local.recorder) is not None:
            recorder.interrupted()
        return False

    def step_aside(self, fault: BaseException) -> None:
        if os.environ.get("GRADSAN_RAISE"):
            raise fault
        if self.active:
            self.fault = _describe(fault)
            self.stop()
            _warn(f"a fault in gradsan ({self.fault}); the program goes on unwatched")

    def switch_off(self, observer: object, fault: Exception) -> None:
        """One rule has raised. The record is unharmed, so the others go on."""
        if os.environ.get("GRADSAN_RAISE"):
            raise fault
        kind = type(observer)
        if kind not in self.broken_observers:
            remark = f"a fault in gradsan ({_describe(fault)}) switched off the rule {kind.__name__}"
            self.broken_observers[kind] = remark
            self._retire_observers()
            _warn(f"{remark}; the others go on")

    def conclude(self, error: BaseException | None, frames: list[FrameType]) -> None:
        """Let the rules draw their last conclusions. `frames` are those that still run."""
        traceback_frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error else []
        frames = [frame for frame in (*reversed(traceback_frames), *frames) if not is_hidden(frame.f_code)]
        for recorder in list(self.recorders):
            own = recorder is self.local_recorder()
            recorder.final_frames = frames if own else []
            self.guarded(recorder.tell, "concluded", error if own else None)
            recorder.final_frames = []

    def stop(self) -> None:
        """Other threads drop their modes at their next operation."""
        self.active = False
        for recorder in self.recorders:
            recorder.watching = recorder.mode.wanted = False
            recorder.forget_habits()
        if (own := self.local_recorder()) is not None:
            own.mode.sync_without_waiting()
            own.mode.sync()
        relay.forget()


def _describe(fault: BaseException) -> str:
    where = traceback.extract_tb(fault.__traceback__)[-1]
    return f"{type(fault).__name__}: {fault}, at {os.path.basename(where.filename)}:{where.lineno}"


def _warn(message: str) -> None:
    """This is no `warnings.warn`, which the program may have made an error."""
    try:
        print(f"gradsan: warning: {message}", file=sys.stderr)
    except Exception as error:
        if blame.is_the_programs(error):
            raise


private.hide_from_compiler(Monitor.guarded.__code__)
