"""One thread's record of backward passes and updates. It is always kept.

Between watched turns, `hooks` only jots down a pass or update that is like the last one. It is entered later with
many others, which is several times cheaper. Whoever reads the ledger must `catch_up` first.
"""

from __future__ import annotations

from collections import deque
from types import FrameType
from typing import Any, NamedTuple

from gradsan._watch import tensors
from gradsan._watch.clock import Clock
from gradsan._watch.evidence import Loop, Pass, Trainer, Update
from gradsan._watch.habits import Habit, StepHabit, marks_of
from gradsan._watch.schedule import NEW_TURNS, Schedule
from gradsan._watch.sites import Site, Sites, is_hidden, is_ours

_MOST_LOOPS = 2000  # recursion makes calls of backward without end
_PASSES_KEPT = 512  # enough to date a graph from before the last window
_UPDATES_KEPT = 64
_STEADY = 30  # iterations with the same number of nodes, after which another number is news
# The functions of torch's that lie between the program's own call and the engine.
_ENTRY_POINTS = frozenset({"backward", "grad", "vjp", "handle_torch_function", "__torch_function__", "wrapped"})
MOST_JOTS = 2000  # a program that steps without backward must not fill the memory with them


class News(NamedTuple):
    """A reason to open a window at the next pass."""

    occasion: object
    free: int  # how many of its like are all watched, before they count as routine
    turns: int


# A pass with its node number, flags and whether its loss is finite; the node number at its end; or an update.
Jot = tuple[Loop, int, bool, bool, bool, bool] | int | tuple[StepHabit, int]


class Ledger:
    def __init__(self, sites: Sites, schedule: Schedule) -> None:
        self.sites, self.schedule = sites, schedule
        self.clock = Clock()
        self.passes: deque[Pass] = deque(maxlen=_PASSES_KEPT)
        self.updates: deque[Update] = deque(maxlen=_UPDATES_KEPT)
        self.loops: dict[Site, Loop] = {}
        self.trainers: dict[int, Trainer] = {}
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
        self.loops_seen = 0  # calls of backward in this turn
        self.loops_expected = 0  # and in the one before
        self.jots: deque[Jot] = deque()
        self.leeway = 0  # how many more passes may be jotted down before anything can be due
        self._habits: dict[Loop, Habit] = {}
        self.habit: Habit | None = None  # of the latest pass
        self.expected: Habit | None = None  # what followed that last time
        self.step_habits: dict[int, StepHabit] = {}  # by the optimizer's id

    def catch_up(self) -> None:
        jots = self.jots
        while jots:  # one at a time, so that an interruption loses no more than one
            jot = jots.popleft()
            if isinstance(jot, int):
                self.passes[-1].end = jot
            elif len(jot) == 2:
                habit, seq = jot
                habit.trainer.last = self._enter_update(habit.site, habit.trainer, seq, False)
            else:
                loop, seq, retains, creates, fills_grad, finite = jot
                self.clock.latest = max(self.clock.latest, seq)
                if self._enter_pass(loop, seq, retains, creates, fills_grad) and finite:
                    self.finite_loss_in = self.turn

    def expect_pass(self, run: Pass, frame: FrameType, turns: int) -> None:
        """After an unwatched pass: prepare to jot down its like. `frame` called the engine's wrapper."""
        loop, habit = run.loop, self._habits.get(run.loop)
        if habit is None:
            habit = self._habits[loop] = Habit(loop, marks_of(loop.site, frame))
        habit.end = run.end
        habit.built = None if habit.whole and not loop.steady else loop.built
        if self.habit is not None:
            self.habit.next = habit if habit.marks else None
        self.habit = habit
        self.expected = habit.next
        self.leeway = turns

    def expect_step(self, key: int, trainer: Trainer, site: Site, frame: FrameType) -> None:
        """Likewise after an unwatched step. `frame` called the hook."""
        if marks := marks_of(site, frame):
            self.step_habits[key] = StepHabit(trainer, site, marks)

    def forget_habits(self) -> None:
        """The interpreter moves a call's instruction as it specialises the code, so habits are learnt afresh."""
        self._habits.clear()
        self.step_habits.clear()
        self.habit = None
        self.expected = None
        self.leeway = 0

    def note_pass(self, frame: FrameType, outputs: Any, retains: bool, creates: bool, fills_grad: bool) -> Pass:
        if self.jots:
            self.catch_up()
        seq = self.clock.now()
        if self.depth and self.passes:
            self.moment += 1
            self.pass_count += 1
            loop = self.passes[-1].loop
            moment, updates = self.moment, self.update_count
            return Pass(
                loop, loop.iteration, seq, seq, moment, updates, retains, creates, fills_grad, loop.internal, True
            )
        site = self.sites.here(frame)
        loop = self.loops.get(site) or self._new_loop(site, frame)
        closes = self._enter_pass(loop, seq, retains, creates, fills_grad)
        # On the CPU a loss can be read for nothing, so the first NaN is met in its own iteration.
        if closes and not self.watching and (loss := tensors.free_number(outputs[0])) is not None:
            if loss - loss == 0:
                self.finite_loss_in = self.turn
            else:
                self.news = News("not finite", free=2, turns=1)
        return self.passes[-1]

    def note_update(self, site: Site, trainer: Trainer | None) -> Update:
        self.catch_up()
        return self._enter_update(site, trainer, self.clock.now(), self.depth > 0)

    def _enter_pass(self, loop: Loop, seq: int, retains: bool, creates: bool, fills_grad: bool) -> bool:
        """Returns whether the pass closes an iteration."""
        self.moment += 1
        self.pass_count += 1
        # Derivatives taken one after another for one loss belong to one iteration.
        partial = (creates and not fills_grad) or (retains and loop.internal)
        if not partial or loop.closings != self.closings:
            self._next_iteration(loop, seq)
        if not partial:
            self.closings += 1
            self.boundary = seq
        moment, updates = self.moment, self.update_count
        run = Pass(loop, loop.iteration, seq, seq, moment, updates, retains, creates, fills_grad, loop.internal)
        loop.closings = self.closings
        loop.first = loop.first or run
        loop.history.append(run)
        self.passes.append(run)
        return not partial

    def _enter_update(self, site: Site, trainer: Trainer | None, seq: int, nested: bool) -> Update:
        self.moment += 1
        self.update_count += 1
        self.closings += 1
        iteration = self.passes[-1].iteration if self.passes else None
        update = Update(site, seq, self.moment, trainer, iteration, nested)
        self.updates.append(update)
        return update

    def _new_loop(self, site: Site, frame: FrameType) -> Loop:
        if len(self.loops) >= _MOST_LOOPS:
            self.loops.popitem()
            self.forget_habits()
        self.news = News("new call", free=64, turns=NEW_TURNS)
        loop = self.loops[site] = Loop(site, _is_internal(frame))
        return loop

    def _next_iteration(self, loop: Loop, seq: int) -> None:
        loop.iteration += 1
        if loop.turn == self.turn or not self.turn:
            self.turn += 1
            self.loops_expected = self.loops_seen
            self.loops_seen = 1
        else:
            self.loops_seen += 1
        loop.turn = self.turn
        if loop.history:
            built = seq - loop.history[-1].end
            if built == loop.built:
                loop.steady += 1
            else:
                if loop.steady >= _STEADY:  # a graph that never varied has changed, so a new branch has begun
                    self.news = News((loop.site, "changed"), free=4, turns=2)
                loop.built = built
                loop.steady = 0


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
