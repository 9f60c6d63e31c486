"""One thread's record of backward passes and updates. It is always kept.

Between watched turns, a pass or update like the last one is only jotted down, and entered later with many
others. Code that runs once in a training step finds the processor's caches cold, and costs several times
what it does in a loop. Whoever reads the ledger must `catch_up` first.
"""

from __future__ import annotations

import sys
from collections import deque
from types import FrameType
from typing import Any

from gradsan._watch import habits, tensors
from gradsan._watch.evidence import Loop, Pass, Trainer, Update
from gradsan._watch.habits import Habit
from gradsan._watch.private import sequence_nr
from gradsan._watch.schedule import NEW_TURNS, Schedule
from gradsan._watch.sites import Site, Sites, is_hidden, is_ours

_MOST_LOOPS = 2000
_STEADY = 30  # iterations with the same number of nodes, after which another number is news
_DOORS = frozenset({"backward", "grad", "vjp", "handle_torch_function", "__torch_function__", "wrapped"})

_MOST_JOTS = 2000

# An occasion for watching closely, how many of its like are free, and for how many turns.
News = tuple[object, int, int]
# A pass with its node number, flags and whether its loss is finite; the node number at its end; or an update.
Jot = tuple[Loop, int, bool, bool, bool, bool] | int | tuple[Trainer, Site, int]


class Ledger:
    def __init__(self, sites: Sites, schedule: Schedule) -> None:
        self.sites, self.schedule = sites, schedule
        self.passes: deque[Pass] = deque(maxlen=512)
        self.updates: deque[Update] = deque(maxlen=64)
        self.loops: dict[Site, Loop] = {}
        self.trainers: dict[int, Trainer] = {}
        self.pass_count = self.update_count = self.turn = self.moment = 0
        self.boundary = 0  # nodes numbered below this were there when a pass last closed
        self.depth = 0  # how many passes are running
        self.watching = False  # whether a window of close watch is open
        self.news: News | None = None
        self.finite_loss_in = 0  # the last unwatched turn whose loss is known to be finite
        self.closings = 0  # updates, and passes that end an iteration
        self.loops_seen = self.loops_expected = 0  # in this turn, and in the one before
        self.jots: list[Jot] = []
        self.leeway = 0  # how many more passes may be jotted down before anything can be due
        self._habits: dict[Loop, Habit] = {}
        self._habit: Habit | None = None  # of the latest pass

    def jot_pass(self, outputs: Any, retains: bool, creates: bool, fills_grad: bool) -> Habit | None:
        """Called by the engine's wrapper itself. None if the pass is not the one expected, and must be noted."""
        habit = self._habit and self._habit.next
        seq = sequence_nr()
        if habit is None or self.depth or habit.built not in (None, seq - habit.end):
            return None
        try:
            for depth, code, offset in habit.marks:
                frame = sys._getframe(depth)
                if frame.f_code is not code or frame.f_lasti != offset:
                    return None
        except ValueError:  # the stack is not that deep
            return None
        loss = tensors.free_number(outputs[0])
        if loss is not None and loss - loss != 0:
            return None
        self.jots.append((habit.loop, seq, retains, creates, fills_grad, loss is not None))
        self.leeway -= 1
        self._habit = habit
        return habit

    def jot_update(self, trainer: Trainer, site: Site) -> None:
        self.jots.append((trainer, site, sequence_nr()))
        if len(self.jots) > _MOST_JOTS:
            self.catch_up()

    def catch_up(self) -> None:
        jots, self.jots = self.jots, []
        for jot in jots:
            if isinstance(jot, int):
                self.passes[-1].end = jot
            elif len(jot) == 3:
                jot[0].last = self._enter_update(jot[1], jot[0], jot[2], False)
            elif self._enter_pass(*jot[:5]) and jot[5]:
                self.finite_loss_in = self.turn

    def expect_more(self, run: Pass, frame: FrameType, turns: int) -> None:
        """After an unwatched pass: prepare to jot down its like. `frame` called the engine's wrapper."""
        loop, habit = run.loop, self._habits.get(run.loop)
        if habit is None:
            habit = self._habits[loop] = habits.learn(loop, frame, 2)
        habit.end, habit.built = run.end, None if habit.whole and not loop.steady else loop.built
        if self._habit is not None:
            self._habit.next = habit if habit.marks else None
        self._habit, self.leeway = habit, turns

    def forget_habits(self) -> None:
        """The interpreter moves a call's instruction as it specialises the code, so habits are learnt afresh."""
        self._habits.clear()
        self._habit, self.leeway = None, 0

    def note_pass(self, frame: FrameType, outputs: Any, retains: bool, creates: bool, fills_grad: bool) -> Pass:
        self.catch_up()
        seq = sequence_nr()
        if self.depth and self.passes:
            self.moment += 1
            self.pass_count += 1
            loop = self.passes[-1].loop
            return Pass(
                loop, loop.iteration, seq, seq, self.moment, self.update_count, retains, creates, fills_grad, True
            )
        site = self.sites.here(frame)
        loop = self.loops.get(site) or self._new_loop(site, frame)
        closes = self._enter_pass(loop, seq, retains, creates, fills_grad)
        # On the CPU a loss can be read for nothing, so the first NaN is met in its own iteration.
        if closes and not self.watching and (loss := tensors.free_number(outputs[0])) is not None:
            if loss - loss == 0:
                self.finite_loss_in = self.turn
            else:
                self.news = "not finite", 2, 1
        return self.passes[-1]

    def note_update(self, site: Site, trainer: Trainer | None) -> Update:
        self.catch_up()
        return self._enter_update(site, trainer, sequence_nr(), self.depth > 0)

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
        run = Pass(loop, loop.iteration, seq, seq, self.moment, self.update_count, retains, creates, fills_grad)
        loop.closings, loop.first = self.closings, loop.first or run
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
        self.news = "new call", 64, NEW_TURNS
        loop = self.loops[site] = Loop(site, _is_internal(frame))
        return loop

    def _next_iteration(self, loop: Loop, seq: int) -> None:
        loop.iteration += 1
        if loop.turn == self.turn or not self.turn:
            self.turn += 1
            self.loops_expected, self.loops_seen = self.loops_seen, 1
        else:
            self.loops_seen += 1
        loop.turn = self.turn
        if loop.history:
            built = seq - loop.history[-1].end
            if built == loop.built:
                loop.steady += 1
            else:
                if loop.steady >= _STEADY:  # a graph that never varied has changed, so a new branch has begun
                    self.news = (loop.site, "changed"), 4, 2
                loop.built, loop.steady = built, 0


def _is_internal(frame: FrameType | None) -> bool:
    """Whether the pass was asked for by a function of torch's or ours, and not by the program."""
    while frame is not None:
        code = frame.f_code
        if is_ours(code):
            if "_primitives" in code.co_filename or "_inspect" in code.co_filename:
                return True
        elif code.co_name not in _DOORS or not is_hidden(code):
            return is_hidden(code)
        frame = frame.f_back
    return False
