"""One thread's record of backward passes and updates. It is always kept.

Between watched turns, `hooks` defers a pass or update that is like the last one. It is entered later with
many others, which is several times cheaper. Whoever reads the ledger must `catch_up` first.
"""

from __future__ import annotations

from collections import deque
from types import FrameType
from typing import Any, NamedTuple

from gradsan._model.events import BackwardPass, BackwardSite, OptimizerRecord, Update
from gradsan._model.schedule import NEW_TURNS, Schedule
from gradsan._model.sites import Site
from gradsan._ownership.code import is_hidden, is_ours
from gradsan._watch import tensors
from gradsan._watch.clock import Clock
from gradsan._watch.known_calls import KnownCall, KnownStep, marks_of
from gradsan._watch.sites import Sites

_MOST_CALLS = 2000  # recursion makes calls of backward without end
_PASSES_KEPT = 512  # enough to date a graph from before the last window
_UPDATES_KEPT = 64
_STEADY = 30  # iterations with the same number of nodes, after which another number is news
# The functions of torch's that lie between the program's own call and the engine.
_ENTRY_POINTS = frozenset({"backward", "grad", "vjp", "handle_torch_function", "__torch_function__", "wrapped"})
MOST_DEFERRED = 2000  # a program that steps without backward must not fill the memory with them


class News(NamedTuple):
    """A reason to open a window at the next pass."""

    occasion: object
    free: int  # how many of its like are all watched, before they count as routine
    turns: int


# A pass with its node number, flags and whether its loss is finite; the node number at its end; or an update.
Deferred = tuple[BackwardSite, int, bool, bool, bool, bool] | int | tuple[KnownStep, int]


class Ledger:
    def __init__(self, sites: Sites, schedule: Schedule) -> None:
        self.sites, self.schedule = sites, schedule
        self.clock = Clock()
        self.passes: deque[BackwardPass] = deque(maxlen=_PASSES_KEPT)
        self.updates: deque[Update] = deque(maxlen=_UPDATES_KEPT)
        self.calls: dict[Site, BackwardSite] = {}
        self.optimizers: dict[int, OptimizerRecord] = {}
        self.pass_count = 0
        self.update_count = 0
        self.turn = 0
        self.moment = 0
        self.tick = 0
        self.awaits_forward = False  # whether no node has been built since the last watched update
        self.has_compiled = False  # if so, an optimizer may be stepping where no hook of ours runs
        self.boundary = 0  # nodes numbered below this were there when a pass last closed
        self.depth = 0  # how many passes are running
        self.watching = False  # whether a window of close watch is open
        self.news: News | None = None
        self.finite_loss_in = 0  # the last unwatched turn whose loss is known to be finite
        self.closings = 0  # updates, and passes that end an iteration
        self.calls_seen = 0  # calls of backward in this turn
        self.calls_expected = 0  # and in the one before
        self.deferred: deque[Deferred] = deque()
        self.deferrals_left = 0  # how many more passes may be deferred before anything can be due
        self._known_calls: dict[BackwardSite, KnownCall] = {}
        self.known: KnownCall | None = None  # of the latest pass
        self.expected: KnownCall | None = None  # what followed that last time
        self.known_steps: dict[int, KnownStep] = {}  # by the optimizer's id

    def catch_up(self) -> None:
        deferred = self.deferred
        while deferred:  # one at a time, so that an interruption loses no more than one
            entry = deferred.popleft()
            if isinstance(entry, int):
                self.passes[-1].end = entry
            elif len(entry) == 2:
                known, seq = entry
                known.optimizer.last = self._enter_update(known.site, known.optimizer, seq, False)
            else:
                call, seq, retains, creates, fills_grad, finite = entry
                self.clock.latest = max(self.clock.latest, seq)
                if self._enter_pass(call, seq, retains, creates, fills_grad) and finite:
                    self.finite_loss_in = self.turn

    def expect_pass(self, run: BackwardPass, frame: FrameType, turns: int) -> None:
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
        self.deferrals_left = turns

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
        if self.depth and self.passes:
            self.moment += 1
            self.pass_count += 1
            call = self.passes[-1].call
            moment, updates = self.moment, self.update_count
            return BackwardPass(
                call, call.iteration, seq, seq, moment, updates, retains, creates, fills_grad, call.internal, True
            )
        site = self.sites.here(frame)
        call = self.calls.get(site) or self._new_call(site, frame)
        closes = self._enter_pass(call, seq, retains, creates, fills_grad)
        # On the CPU a loss can be read for nothing, so the first NaN is met in its own iteration.
        if closes and not self.watching and (loss := tensors.free_number(outputs[0])) is not None:
            if loss - loss == 0:
                self.finite_loss_in = self.turn
            else:
                self.news = News("not finite", free=2, turns=1)
        return self.passes[-1]

    def note_update(self, site: Site, optimizer: OptimizerRecord | None) -> Update:
        self.catch_up()
        return self._enter_update(site, optimizer, self.clock.now(), self.depth > 0)

    def _enter_pass(self, call: BackwardSite, seq: int, retains: bool, creates: bool, fills_grad: bool) -> bool:
        """Returns whether the pass closes an iteration."""
        self.moment += 1
        self.pass_count += 1
        # Derivatives taken one after another for one loss belong to one iteration.
        partial = (creates and not fills_grad) or (retains and call.internal)
        if not partial or call.closings != self.closings:
            self._next_iteration(call, seq)
        if not partial:
            self.closings += 1
            self.boundary = seq
        moment, updates = self.moment, self.update_count
        run = BackwardPass(call, call.iteration, seq, seq, moment, updates, retains, creates, fills_grad, call.internal)
        call.closings = self.closings
        call.first = call.first or run
        call.history.append(run)
        self.passes.append(run)
        return not partial

    def _enter_update(self, site: Site, optimizer: OptimizerRecord | None, seq: int, nested: bool) -> Update:
        self.moment += 1
        self.update_count += 1
        self.closings += 1
        iteration = self.passes[-1].iteration if self.passes else None
        update = Update(site, seq, self.moment, optimizer, iteration, nested)
        self.updates.append(update)
        return update

    def _new_call(self, site: Site, frame: FrameType) -> BackwardSite:
        if len(self.calls) >= _MOST_CALLS:
            self.calls.popitem()
            self.forget_known_calls()
        self.news = News("new call", free=64, turns=NEW_TURNS)
        call = self.calls[site] = BackwardSite(site, _is_internal(frame))
        return call

    def _next_iteration(self, call: BackwardSite, seq: int) -> None:
        call.iteration += 1
        if call.turn == self.turn or not self.turn:
            self.turn += 1
            self.calls_expected = self.calls_seen
            self.calls_seen = 1
        else:
            self.calls_seen += 1
        call.turn = self.turn
        if call.history:
            built = seq - call.history[-1].end
            if built == call.built:
                call.steady += 1
            else:
                if call.steady >= _STEADY:  # a graph that never varied has changed, so a new branch has begun
                    self.news = News((call.site, "changed"), free=4, turns=2)
                call.built = built
                call.steady = 0


def _is_internal(frame: FrameType | None) -> bool:
    """Whether the pass was asked for by a function of torch's or ours, and not by the program."""
    while frame is not None:
        code = frame.f_code
        if is_ours(code):
            if "_primitives" in code.co_filename or "_inspect" in code.co_filename:
                return True
        elif code.co_name not in _ENTRY_POINTS or not is_hidden(code):
            return is_hidden(code)
        frame = frame.f_back
    return False
