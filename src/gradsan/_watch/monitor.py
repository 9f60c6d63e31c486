"""One watch over the process, with a recorder for each thread."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, cast

from gradsan._engine.engine import Engine
from gradsan._model.errors import Error, error_in
from gradsan._model.observer import Observer
from gradsan._model.schedule import Schedule
from gradsan._ownership.code import is_hidden
from gradsan._source.files import Source
from gradsan._torch import private
from gradsan._watch import relay
from gradsan._watch.guard import Guard
from gradsan._watch.operands import first_of_torchs, text_of
from gradsan._watch.recorder import Recorder
from gradsan._watch.sites import Sites
from gradsan._watch.threads import Threads

# A program may start a thread for every step. Of more recorders than this, the oldest but the first is dropped.
_MOST_THREADS = 64
monitors: list[Monitor] = []  # the last one watches; those before it wait


class _Local(threading.local):
    recorder: Recorder | None = None


class Monitor(Guard):
    def __init__(
        self,
        sites: Sites,
        source: Source,
        engine_for: Callable[[Recorder], Engine],
        every_step: bool,
        steps: range,
    ) -> None:
        super().__init__()
        self.sites = sites
        self.source = source
        self.every_step = every_step
        self.steps = steps
        self.namespaces: list[dict[str, Any]] = []  # globals to search even when no frame runs in them
        self.threads = Threads(self.retire_observers)
        self.recorders = cast("list[Recorder]", self.threads.records)
        self.in_backward: Recorder | None = None  # of the thread whose pass is running
        self.local = _Local()
        self._engine_for = engine_for

    def recorder(self) -> Recorder:
        """The recorder for what this thread is doing, with its ledger up to date."""
        recorder = self.local.recorder
        if recorder is None:
            if self.in_backward is not None and private.inside_backward():
                recorder = self.in_backward  # a device's thread, running part of another thread's pass
            else:
                recorder = self._new_recorder()
        if recorder.deferred:
            recorder.catch_up()
        return recorder

    def _new_recorder(self) -> Recorder:
        schedule = Schedule(self.every_step, self.steps)
        recorder = Recorder(self.sites, self.source, schedule, self.namespaces, self, self.threads)
        recorder.engine = self._engine_for(recorder)
        recorder.engine.keep_only(self._is_fit)
        self.local.recorder = recorder
        self.recorders.append(recorder)
        if len(self.recorders) > _MOST_THREADS:
            del self.recorders[1]
        return recorder

    def local_recorder(self) -> Recorder | None:
        if (recorder := self.local.recorder) is not None:
            recorder.catch_up()
        return recorder

    def counted(self) -> list[Recorder]:
        """All recorders, for their counts. Those of other threads that still train may lag by a period."""
        self.local_recorder()
        return self.recorders

    def retire_observers(self) -> None:
        for recorder in list(self.recorders):
            recorder.engine.keep_only(self._is_fit)

    def _is_fit(self, observer: Observer) -> bool:
        if self.threads.is_split and observer.needs_whole_iteration:
            return False
        return type(observer) not in self.broken_observers

    def interrupted(self) -> None:
        if (recorder := self.local.recorder) is not None:
            recorder.interrupted()

    def conclude(self, error: BaseException | None, frames: list[FrameType]) -> None:
        """Let the rules draw their last conclusions. `frames` are those that still run."""
        if error is not None:
            self.explain(error, frames)
        own = self.local_recorder()
        for recorder in list(self.recorders):
            try:
                recorder.final_frames = _last_frames(error, frames) if recorder is own else []
                self.guarded(self._conclude, recorder, error is not None and recorder is own)
            finally:
                recorder.final_frames = []

    def explain(self, error: BaseException, frames: list[FrameType]) -> None:
        """The exception has ended the watched code, or this thread."""
        recorder = self.local_recorder()
        if recorder is None:
            return
        error = first_of_torchs(error)
        try:
            recorder.final_frames = _last_frames(error, frames)
            self.guarded(self._explain, recorder, error)
        finally:
            recorder.final_frames = []

    def _explain(self, recorder: Recorder, error: BaseException) -> None:
        if error_in(text_of(error)) is Error.NON_FINITE_NORM:
            recorder.read_losses()
        recorder.tell_failure("program_failed", error, self.sites.raised_at(error.__traceback__))

    def _conclude(self, recorder: Recorder, has_failed: bool) -> None:
        recorder.read_losses()
        recorder.look_at_parameters()
        recorder.tell("concluded", has_failed)

    def stop(self) -> None:
        """Other threads drop their modes at their next operation."""
        self.active = False
        for recorder in self.recorders:
            recorder.watching = False
            recorder.mode.wanted = False
            recorder.forget_known_calls()
        if (own := self.local_recorder()) is not None:
            own.mode.sync_without_waiting()
            own.mode.sync()
        relay.forget()


def _last_frames(error: BaseException | None, running: list[FrameType]) -> list[FrameType]:
    """The program's own frames, the innermost first, with those that the exception has unwound."""
    unwound = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error else []
    return [frame for frame in [*reversed(unwound), *running] if not is_hidden(frame.f_code)]
