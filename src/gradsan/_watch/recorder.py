"""Fill one thread's record as the program runs: open and close windows of close watch, and tell the observers."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FrameType, MethodType
from typing import Any

from torch.optim import LBFGS, Optimizer

from gradsan._model import schedule
from gradsan._model.events import BackwardPass, Leaf, Op, OptimizerRecord, Update
from gradsan._model.observer import Observer
from gradsan._ownership import blame
from gradsan._source.files import Source
from gradsan._torch import private
from gradsan._watch import graph, passes, relay, tensors
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.guard import Guard
from gradsan._watch.mode import Mode
from gradsan._watch.record import Record
from gradsan._watch.sites import Sites
from gradsan._watch.threads import Threads

# A window of more turns than this starts a phase of training, whose operations are kept for good.
_SHORT_WINDOW = 2
# A call of backward forgets the optimizers that have died once it has served this many.
_MOST_OPTIMIZERS = 16


class Recorder(Record):
    def __init__(
        self,
        sites: Sites,
        source: Source,
        plan: schedule.Schedule,
        namespaces: list[dict[str, Any]],
        guard: Guard,
        threads: Threads,
    ) -> None:
        super().__init__(sites, source, plan, namespaces)
        self.guard = guard
        self.threads = threads
        self.mode = Mode(self, guard, self.close_window)
        self.observers = ()
        self.compiled_by: int | None = None  # the id of the frame that entered compiled code, while it runs
        self._compiled_from = 0  # the date on which it did
        self._pauses: set[str] = set()  # the reasons for which an open window tapes nothing just now
        self._stepping: tuple[OptimizerRecord, int] | None = (
            None  # a step with a closure, and the count of passes before it
        )
        self._keep_window = True  # whether this window's operations are to be kept for good
        self._closed_in: int | None = None  # the turn of the last window's end, until `window_passed` is told
        self._failed_inside = -1  # the count of passes when one inside another raised, and was explained

    @property
    def observers(self) -> Sequence[Observer]:
        return self._observers

    @observers.setter
    def observers(self, observers: Sequence[Observer]) -> None:
        self._observers = observers
        self._listeners: dict[str, list[MethodType]] = {}

    def tell(self, event: str, *details: object) -> None:
        if self.deferred:
            self.catch_up()
        listeners = self._listeners.get(event)
        if listeners is None:
            listeners = self._listeners[event] = self._listeners_to(event)
        for listener in listeners:
            try:
                listener(*details)
            except Exception as fault:
                if blame.is_the_programs(fault):
                    raise
                self.guard.switch_off(listener.__self__, fault)

    def _listeners_to(self, event: str) -> list[MethodType]:
        ignoring = getattr(Observer, event)
        methods = [getattr(observer, event) for observer in self._observers]
        return [method for method in methods if method.__func__ is not ignoring]

    def guarded(self, function: Callable[..., object], *args: Any) -> object:
        return self.guard.guarded(function, *args)

    # Windows of close watch

    def open_window(self) -> None:
        if not self.watching:
            self.watching = True
            self.forget_known_calls()
            self.tick += 1
            self.tape.open()
        self._sync_mode()

    def close_window(self) -> None:
        if self.watching:
            self.watching = False
            self.forget_known_calls()
            self._stepping = None
            self._closed_in = self.turn
            self.tell("window_closed")
            self.tape.close()
            relay.forget()
            if self._keep_window:
                self.tape.origins.pin()
            self._keep_window = False
        self._sync_mode()

    def notice(self, occasion: object, free: int, turns: int, stretch_ops: int = schedule.STRETCH_OPS) -> None:
        """Something new is starting: watch it, unless the program does this all the time."""
        if not self.schedule.is_rare(occasion, free):
            return
        if self.watching:
            stretch_ops = max(stretch_ops, self.schedule.stretch_ops)
        self.schedule.open(self.turn + 1, turns, stretch_ops)
        if turns > _SHORT_WINDOW:
            self._keep_window = True
        self.open_window()

    def pause(self, reason: str) -> None:
        """Leave operations untaped for a while: an optimizer's own, or compiled ones."""
        self._pauses.add(reason)
        self._sync_mode()

    def resume(self, reason: str) -> None:
        self._pauses.discard(reason)
        self._sync_mode()

    def _sync_mode(self) -> None:
        taping = self.watching and not self._pauses and private.OPERATIONS not in private.absent()
        if taping != self.mode.wanted or self.mode.overdue:
            self.mode.wanted = taping
            self.mode.sync()

    def interrupted(self) -> None:
        """An exception of the program's has cut our code short, at any point."""
        self.forget_known_calls()
        self.tape.forget_gradients()
        self.mode.overdue = True
        self.resume("step")

    # Backward passes

    def begin_pass(self, run: BackwardPass, outputs: Any, inputs: Any) -> BackwardView | None:
        """Returns None for a pass that is not watched closely."""
        if private.compiles_backward():
            graph.Tripwire.remove_all()
        if self.news is not None:
            news, self.news = self.news, None
            self.notice(*news)
        if not self.watching or private.transforming():
            return None
        history = run.call.history
        if not run.nested and len(history) > 1 and history[-2].iteration < run.iteration:
            self.schedule.stretch_ops = schedule.STRETCH_OPS
            if self.tape.seen_from <= history[-2].end:
                run.call.model = history[-2].end, run.seq
        self.schedule.note_watched(self.turn)
        view = self._view_of(run, outputs, inputs)
        if not run.nested:
            run.seq = run.end = self.clock.now()  # a date may have been reserved for another thread's graph
        passes.before(view)
        self.tell("pass_starts", view)
        return view

    def _view_of(self, run: BackwardPass, outputs: Any, inputs: Any) -> BackwardView:
        view = BackwardView(self, run, outputs, inputs)
        self.threads.check_pass(view)
        return view

    def derivatives_built(self, view: BackwardView | None, outputs: Any, results: Any, fills_grad: bool) -> None:
        """A pass with `create_graph=True` has run."""
        if fills_grad:
            leaves = self.tape.leaves if view is None else view.leaves
            results = [leaf.ref.grad() for leaf in list(leaves.values())]
        differentiated = None if view is None else view.graph
        self.tape.dates.derivatives_built(outputs, tensors.tensors_in(results), differentiated)

    def end_pass(self, run: BackwardPass, view: BackwardView | None, results: Any, frame: FrameType) -> None:
        if view is not None:
            view.ended(results)
            passes.after(view)
            self.tell("pass_ended", view)
        if run.nested:
            return
        if self.watching:
            self._after_watched_pass(run)
        else:
            self._after_unwatched_pass(run, frame)

    def _after_watched_pass(self, run: BackwardPass) -> None:
        plan = self.schedule
        opens_turn = self.calls_seen == 1
        if opens_turn and not run.creates:
            self.tell("ticked", False)
            self.tick += 1
        self._pause_after_closure()
        if plan.every_step and opens_turn and self.turn % schedule.FIRST_TURNS == 0:
            self.tell("window_closed")  # this window never closes, and some rules report only then
        if plan.wants(self.turn + 1) or plan.wants(self.turn):
            self.open_window()
        else:
            self.close_window()

    def _after_unwatched_pass(self, run: BackwardPass, frame: FrameType) -> None:
        plan = self.schedule
        # The first pass of this turn is never deferred, since it takes two turns to learn a call.
        if self._closed_in is not None and self.turn >= self._closed_in + 2:
            self._closed_in = None
            self.tell("window_passed")
        if plan.wants(self.turn + 1):
            plan.stretch_ops = schedule.STRETCH_OPS
            self._pause_after_closure()
            self.open_window()
            self.tape.pass_ended()
        else:
            # The window must open at the end of the turn before the one that is due.
            self.expect_pass(run, frame, plan.next_due(self.turn + 1) - self.turn - 2)

    def fail_pass(
        self, run: BackwardPass | None, view: BackwardView | None, outputs: Any, inputs: Any, error: BaseException
    ) -> None:
        """`run` is None for a pass that was deferred."""
        self.catch_up()
        self.deferrals_left = 0
        run = run or self.passes[-1]
        run.end = self.clock.now()
        if view is not None:
            view.release()
        explained = self._failed_inside == self.pass_count
        self._failed_inside = self.pass_count if run.nested else -1
        if type(error) is not RuntimeError or explained:
            return
        if blame.is_below_autograd(error) or blame.was_raised_by_a_handler(error):
            return
        # Walking a large graph makes enough objects to set off several collections of the program's whole heap.
        collecting = gc.isenabled()
        try:
            gc.disable()
            self.tell("pass_failed", view or self._view_of(run, outputs, inputs), error)
        finally:
            if collecting:
                gc.enable()

    # Updates

    def step_starts(self, optimizer: Optimizer) -> None:
        """An optimizer's own operations are many and tell nothing."""
        if self.mode.lift():  # quicker than `sync`, which must search the frames
            self.mode.wanted = False
        self.pause("step")
        self.tell("update_starts", self.optimizer_record(optimizer, refresh=False))

    def closure_step_starts(self, optimizer: Optimizer) -> None:
        """A closure runs the program's forward pass, so taping goes on until it is done."""
        self.catch_up()
        self._stepping = self.optimizer_record(optimizer, refresh=False), self.pass_count

    def _pause_after_closure(self) -> None:
        """Once a closure has run as many passes as last time, the rest of the step is the optimizer's own."""
        self._pauses.discard("step")
        if self._stepping is not None:
            optimizer_record, passes_before = self._stepping
            if self.pass_count - passes_before == optimizer_record.passes:
                self._pauses.add("step")

    def stepped(self, optimizer: Optimizer, frame: FrameType) -> None:
        optimizer_record = self.optimizer_record(optimizer, refresh=self.watching)
        update = self.note_update(self.sites.here(frame), optimizer_record)
        optimizer_record.last = update
        if self.watching or not self.pass_count:
            self.threads.check_update(self, optimizer_record.leaves)
        stepping, self._stepping = self._stepping, None
        self._pauses.discard("step")
        if not self.watching:
            if not update.nested:
                self.expect_step(id(optimizer), optimizer_record, update.site, frame)
            return
        if stepping is not None and not isinstance(optimizer, LBFGS):  # which calls its closure as often as it likes
            _, passes_before = stepping
            optimizer_record.passes = self.pass_count - passes_before
        self._apply(update, optimizer_record.leaves)
        turn_is_over = self.calls_seen >= self.calls_expected
        if turn_is_over and not self.schedule.wants(self.turn + 1):
            self.close_window()
        elif self.mode.lifted and not self._pauses and not update.nested:
            self.mode.wanted = True
            self.mode.put_back()
        else:
            self.open_window()

    def leaf_written(self, leaf: Leaf, op: Op) -> None:
        """A write that follows a read of the leaf's gradient is a hand-written update."""
        if leaf.grad_read >= 0:
            self.threads.check_update(self, [leaf])
        if not self._has_gradient_in_hand(leaf):
            leaf.written = self.moment
            return
        last_pass = self.passes[-1]
        if leaf.update is not None and leaf.update.moment >= last_pass.moment:
            return  # a further write of the same update
        latest = self.updates[-1] if self.updates else None
        if latest is not None and latest.optimizer is None and latest.moment > last_pass.moment:
            update = replace(latest, site=op.site)  # one update goes round the leaves
        else:
            update = self.note_update(op.site, None)
        self._apply(update, [leaf])
        leaf.update = update

    def _has_gradient_in_hand(self, leaf: Leaf) -> bool:
        """Whether the program has read the leaf's `.grad` since it was filled, or has just had it from `grad`."""
        if not self.passes:
            return False
        last = self.passes[-1]
        if not last.fills_grad and leaf in (last.leaves or ()):
            return True
        return leaf.grad_read >= max(leaf.reached, 0)

    def _apply(self, update: Update, leaves: list[Leaf]) -> None:
        """Tell of a watched update, and note whose gradients it has used."""
        self.awaits_forward = True
        self.tell("updated", update, leaves)
        applied: list[BackwardPass] = []
        for leaf in leaves:
            grad = leaf.ref.grad()
            if grad is None:
                leaf.applied = None
            else:
                applied += leaf.pending
                leaf.update = leaf.applied = update
                leaf.grad_mark = id(grad), private.version(grad)
            leaf.pending = []
        if update.optimizer is None:
            return
        for run in set(applied):
            run.call.trains.add(update.optimizer)
            if len(run.call.trains) > _MOST_OPTIMIZERS:
                run.call.trains = {
                    optimizer_record for optimizer_record in run.call.trains if optimizer_record.ref() is not None
                }

    def optimizer_died(self, key: int, ref: object) -> None:
        self.known_steps.pop(key, None)
        optimizer_record = self.optimizers.pop(key, None)
        if optimizer_record is not None and optimizer_record.last is not None and not self.watching:
            self.guard.guarded(self.tell, "optimizer_ended", optimizer_record)

    # Compiled code

    def compiler_switched(self, entering: bool, frame: FrameType) -> None:
        """Compiled code never meets our mode, so it is traced, guarded and cached just as without us."""
        if entering and self.compiled_by is None:
            self.compiled_by = id(frame)
            self._compiled_from = self.clock.now()
            self.has_compiled = True
            self.pause("compiled")
            self.mode.sync_without_waiting()
        elif not entering and self.compiled_by == id(frame):
            self.compiled_by = None
            if self.watching:
                self.tape.credit("compiled", frame, self._compiled_from)
            self.resume("compiled")


private.hide_from_compiler(Recorder.optimizer_died.__code__)
private.hide_from_compiler(Recorder.guarded.__code__)
