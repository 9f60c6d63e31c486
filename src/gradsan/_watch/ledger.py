"""Enter one thread's backward passes and updates in its timeline. That is done in every iteration.

Between watched iterations, `hooks` defers a pass or update that is like the last one. It is entered later with
many others, which is several times cheaper. Whoever reads the timeline must `catch_up` first.
"""

from __future__ import annotations

import math
from collections import deque
from types import FrameType
from typing import Any, NamedTuple

from gradsan._model.events import BackwardPass, BackwardSite, OptimizerRecord, Update
from gradsan._model.schedule import NEW_ITERATIONS, Schedule
from gradsan._model.sites import Site
from gradsan._model.spoilage import LateLoss
from gradsan._model.timeline import Timeline
from gradsan._ownership.code import is_hidden, is_in_package, is_ours
from gradsan._watch import tensors
from gradsan._watch.clock import Clock
from gradsan._watch.known_calls import KnownCall, KnownStep, marks_of
from gradsan._watch.late_losses import LateLosses, Slot
from gradsan._watch.sites import Sites

_MOST_CALLS = 2000  # recursion makes calls of backward without end
_STEADY = 30  # iterations with the same number of nodes, after which another number is news
# The functions of torch's that lie between the program's own call and the engine.
_ENTRY_POINTS = frozenset({"backward", "grad", "vjp", "handle_torch_function", "__torch_function__", "wrapped"})
# So many losses that are not finite have their graphs examined. A program may skip bad batches all the time.
_FREE_BAD_LOSSES = 8
MOST_DEFERRED = 2000  # a program that steps without backward must not fill the memory with them


class News(NamedTuple):
    """A reason to open a window at the next pass."""

    occasion: object
    free: int  # how many of its like are all watched, before they count as routine
    iterations: int


# A pass with its node number, its flags, and whether its loss is finite or else where that is kept; the node number at
# its end; or an update.
Deferred = tuple[BackwardSite, int, bool, bool, bool, bool | Slot | None] | int | tuple[KnownStep, int]


class Ledger:
    def __init__(self, sites: Sites, timeline: Timeline, schedule: Schedule) -> None:
        self.sites = sites
        self.timeline = timeline
        self.schedule = schedule
        self.clock = Clock()
        self.calls: dict[Site, BackwardSite] = {}
        self.depth = 0  # how many passes are running
        self.watching = False  # whether a window of close watch is open
        self.news: News | None = None
        self.deferred: deque[Deferred] = deque()
        self.deferrals_left = 0  # how many more passes may be deferred before anything can be due
        self._known_calls: dict[BackwardSite, KnownCall] = {}
        self.known: KnownCall | None = None  # of the latest pass
        self.expected: KnownCall | None = None  # what followed that last time
        self.known_steps: dict[int, KnownStep] = {}  # by the optimizer's id
        self.late_losses = LateLosses()
        self.steps_on_overflow = False  # whether a GradScaler calls an optimizer's step even to have it skipped
        self._last_loss: LateLoss | None = None  # of the latest pass

    def catch_up(self) -> None:
        deferred, timeline = self.deferred, self.timeline
        while deferred:  # one at a time, so that an interruption loses no more than one
            entry = deferred.popleft()
            if isinstance(entry, int):
                timeline.passes[-1].end = entry
            elif len(entry) == 2:
                known, seq = entry
                timeline.add_update(known.site, known.optimizer, seq, False)
                if self._last_loss is not None:
                    self._last_loss.is_applied = not self.steps_on_overflow
            else:
                call, seq, retains, creates, fills_grad, loss = entry
                self.clock.latest = max(self.clock.latest, seq)
                run = self._enter_pass(call, seq, retains, creates, fills_grad)
                if loss is True and run.closes:
                    timeline.finite_loss_in = timeline.iteration
                elif isinstance(loss, tuple) and run.closes:
                    self.late_losses.label(loss, self._late_loss(run))

    def expect_pass(self, run: BackwardPass, frame: FrameType, iterations: int) -> None:
        """After an unwatched pass: prepare to defer its like. `frame` called the engine's wrapper."""
        call, known = run.call, self._known_calls.get(run.call)
        if known is None:
            known = self._known_calls[call] = KnownCall(call, marks_of(call.site, frame))
        known.end = run.end
        known.built = None if known.whole and not call.steady else call.built
        if self.known is not None:
            self.known.next = known if known.marks else None
        self.known = known
        self.expected = known.next
        self.deferrals_left = iterations

    def expect_step(self, key: int, optimizer: OptimizerRecord, site: Site, frame: FrameType) -> None:
        """Likewise after an unwatched step. `frame` called the hook."""
        if marks := marks_of(site, frame):
            self.known_steps[key] = KnownStep(optimizer, site, marks)

    def forget_known_calls(self) -> None:
        """The interpreter moves a call's instruction as it specialises the code, so calls are learnt afresh."""
        self._known_calls.clear()
        self.known_steps.clear()
        self.known = None
        self.expected = None
        self.deferrals_left = 0

    def note_pass(self, frame: FrameType, outputs: Any, retains: bool, creates: bool, fills_grad: bool) -> BackwardPass:
        if self.deferred:
            self.catch_up()
        seq = self.clock.now()
        timeline = self.timeline
        if self.depth and timeline.passes:
            inner_call = BackwardSite(self.sites.here(frame), is_internal(frame))
            return timeline.add_nested_pass(seq, retains, creates, fills_grad, inner_call)
        site = self.sites.here(frame)
        call = self.calls.get(site) or self._new_call(site, frame)
        run = self._enter_pass(call, seq, retains, creates, fills_grad)
        if outputs:
            self._note_loss(run, outputs[0])
        return run

    def _note_loss(self, run: BackwardPass, loss: Any) -> None:
        """On the CPU a loss can be read for nothing, so the first NaN is met in its own iteration."""
        if not run.closes or self.watching or not tensors.is_plain_number(loss) or not loss.is_floating_point():
            return
        if not loss.is_cpu:
            self.late_losses.prepare(loss)
            if (slot := self.late_losses.keep(loss)) is not None:
                self.late_losses.label(slot, self._late_loss(run))
        elif math.isfinite(number := loss.item()):
            self.timeline.finite_loss_in = self.timeline.iteration
        else:
            self.news = self.news or News("not finite", free=_FREE_BAD_LOSSES, iterations=1)
            self.late_losses.add_known(self._late_loss(run, abs(number)))

    def _late_loss(self, run: BackwardPass, size: float = 0.0) -> LateLoss:
        self._last_loss = LateLoss(run, self.timeline.iteration, size)
        return self._last_loss

    def spoiled_losses(self) -> list[LateLoss]:
        """Those of unwatched passes that were not finite, and have not been asked for yet. A device is waited for."""
        self.catch_up()
        spoiled = []
        for loss in self.late_losses.read():
            if math.isfinite(loss.size):
                self.timeline.finite_loss_in = max(self.timeline.finite_loss_in, loss.iteration)
            elif loss.run.is_the_programs:
                spoiled.append(loss)
        return spoiled

    def has_just_updated(self) -> bool:
        """Whether no pass has run since the last update."""
        updates = self.timeline.updates
        return bool(updates) and updates[-1].moment == self.timeline.moment

    def note_update(self, site: Site, optimizer: OptimizerRecord | None) -> Update:
        self.catch_up()
        if self._last_loss is not None:
            self._last_loss.is_applied = not self.steps_on_overflow
        return self.timeline.add_update(site, optimizer, self.clock.now(), self.depth > 0)

    def _enter_pass(self, call: BackwardSite, seq: int, retains: bool, creates: bool, fills_grad: bool) -> BackwardPass:
        """Also notice when a graph that never varied changes its size, since a new branch has then begun."""
        previous = call.history[-1] if call.history else None
        self._last_loss = None
        run = self.timeline.add_pass(call, seq, retains, creates, fills_grad)
        if previous is None or previous.iteration == run.iteration:
            return run
        built = seq - previous.end
        if built == call.built:
            call.steady += 1
            return run
        if call.steady >= _STEADY:
            self.news = News((call.site, "changed"), free=4, iterations=2)
        call.built = built
        call.steady = 0
        return run

    def _new_call(self, site: Site, frame: FrameType) -> BackwardSite:
        if len(self.calls) >= _MOST_CALLS:
            self.calls.popitem()
            self.forget_known_calls()
        self.news = News("new call", free=64, iterations=NEW_ITERATIONS)
        call = self.calls[site] = BackwardSite(site, is_internal(frame))
        return call


def is_internal(frame: FrameType | None) -> bool:
    """Whether the pass was asked for by a function of torch's or ours, and not by the program."""
    while frame is not None:
        code = frame.f_code
        if is_ours(code):
            if is_in_package(code, "_primitives") or is_in_package(code, "_inspect"):
                return True
        elif code.co_name not in _ENTRY_POINTS or not is_hidden(code):
            return is_hidden(code)
        frame = frame.f_back
    return False
