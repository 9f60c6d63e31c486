"""One thread's record of backward passes and updates. It is always kept, so every line here is on the hot path."""

from __future__ import annotations

from collections import deque
from types import FrameType
from typing import Any

from gradsan._watch import tensors
from gradsan._watch.evidence import Loop, Pass, Trainer, Update
from gradsan._watch.private import sequence_nr
from gradsan._watch.schedule import NEW_TURNS, Schedule
from gradsan._watch.sites import Site, Sites, is_hidden, is_ours

_MOST_LOOPS = 2000
_STEADY = 30  # iterations with the same number of nodes, after which another number is news
_DOORS = frozenset({"backward", "grad", "vjp", "handle_torch_function", "__torch_function__", "wrapped"})

News = tuple[
    object, int, int
]  # an occasion for watching closely, how many of its like are free, and for how many turns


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

    def note_pass(self, frame: FrameType, outputs: Any, retains: bool, creates: bool, fills_grad: bool) -> Pass:
        seq = sequence_nr()
        self.moment += 1
        self.pass_count += 1
        if self.depth and self.passes:
            loop = self.passes[-1].loop
            return Pass(
                loop, loop.iteration, seq, seq, self.moment, self.update_count, retains, creates, fills_grad, True
            )
        site = self.sites.here(frame)
        loop = self.loops.get(site) or self._new_loop(site, frame)
        # Derivatives taken one after another for one loss belong to one iteration.
        partial = (creates and not fills_grad) or (retains and loop.internal)
        if not partial or loop.closings != self.closings:
            self._next_iteration(loop, seq)
        if not partial:
            self.closings += 1
            self.boundary = seq
            # On the CPU a loss can be read for nothing, so the first NaN is met in its own iteration.
            if not self.watching and (loss := tensors.free_number(outputs[0])) is not None:
                if loss - loss == 0:
                    self.finite_loss_in = self.turn
                else:
                    self.news = "not finite", 2, 1
        run = Pass(loop, loop.iteration, seq, seq, self.moment, self.update_count, retains, creates, fills_grad)
        loop.closings, loop.first = self.closings, loop.first or run
        loop.history.append(run)
        self.passes.append(run)
        return run

    def note_update(self, site: Site, trainer: Trainer | None) -> Update:
        self.moment += 1
        self.update_count += 1
        self.closings += 1
        iteration = self.passes[-1].iteration if self.passes else None
        update = Update(site, sequence_nr(), self.moment, trainer, iteration, self.depth > 0)
        self.updates.append(update)
        return update

    def _new_loop(self, site: Site, frame: FrameType) -> Loop:
        if len(self.loops) >= _MOST_LOOPS:
            self.loops.popitem()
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
