"""Fill one thread's record as the program runs: open and close windows of close watch, and tell the observers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from traceback import walk_tb
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from gradsan._engine.engine import Engine
from gradsan._model import parameters, schedule
from gradsan._model.backward_view import BackwardView
from gradsan._model.errors import Error, error_in
from gradsan._model.events import BackwardPass, Failure, Leaf, Op, OptimizerRecord, Update
from gradsan._model.magnitudes import is_bad, largest
from gradsan._model.sites import Site
from gradsan._ownership import blame
from gradsan._ownership.code import is_hidden
from gradsan._source.files import Source
from gradsan._torch import private
from gradsan._watch import gradients, graph, motions, relay, replicas, tensors
from gradsan._watch.guard import Guard
from gradsan._watch.inspector import LiveInspector
from gradsan._watch.mode import Mode
from gradsan._watch.operands import OperandReader, text_of
from gradsan._watch.passes import LivePass
from gradsan._watch.record import Record
from gradsan._watch.sites import Sites
from gradsan._watch.threads import Threads

# A window of more iterations than this starts a phase of training, whose operations are kept for good.
_SHORT_WINDOW = 2
# A program that catches an error of backward has the next iterations watched, unless it does that all the time.
_FREE_FAILURES = 2


class Recorder(Record):
    engine: Engine  # the monitor gives it one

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
        operands = OperandReader(self)
        self.mode = Mode(self, guard, self.close_window, operands)
        self.inspector = LiveInspector(self, operands)
        self.timeline.is_split = threads.is_split
        self._telling = False
        self.compiled_by: int | None = None  # the id of the frame that entered compiled code, while it runs
        self._compiled_from = 0  # the date on which it did
        self._pauses: set[str] = set()  # the reasons for which an open window tapes nothing just now
        # A step with a closure, and the count of passes before it.
        self._stepping: tuple[OptimizerRecord, int] | None = None
        self._measured: list[Leaf] = []  # the leaves that were sampled before the running step
        self._keep_window = True  # whether this window's operations are to be kept for good
        self._closed_in: int | None = None  # the iteration of the last window's end, until `window_passed` is told
        self._failed_inside = -1  # the count of passes when one inside another raised, and was explained
        self.has_replicas = False  # whether `nn.DataParallel` has run

    def tell(self, event: str, *details: object) -> None:
        if self.deferred:
            self.catch_up()
        is_outermost = not self._telling  # a collection of garbage may end an optimizer during another event
        try:
            self._telling = True
            self.engine.tell(event, details)
        finally:
            if is_outermost:
                self._telling = False
                self.end_loans()

    def tell_failure(self, event: str, error: BaseException, site: Site, *details: object) -> None:
        if self.copied_error is not None and self.copied_error.key == (id(error), text_of(error)):
            site = self.copied_error.site
        self.tell(event, _failure(error, site), *details)

    def read_losses(self) -> None:
        """Call this only where a device is waited for anyway."""
        self.readings.settle()
        spoiled = self.spoiled_losses()
        self.schedule.unread_losses = self.late_losses.unread()
        for loss in spoiled:
            self.schedule.note_bad_loss(loss.iteration)
        if spoiled:
            self.tell("losses_spoiled", spoiled)

    def twins(self, leaves: Iterable[Leaf]) -> list[Leaf]:
        return self.threads.twins(self, leaves)

    def guarded(self, function: Callable[..., object], *args: Any) -> object:
        return self.guard.guarded(function, *args)

    # Windows of close watch

    def open_window(self) -> None:
        if not self.watching:
            self.watching = True
            self.forget_known_calls()
            self.timeline.tick += 1
            self.tape.open()
        self._sync_mode()

    def close_window(self) -> None:
        if self.watching:
            self.watching = False
            self.forget_known_calls()
            self._stepping = None
            self._closed_in = self.timeline.iteration
            self.tell_window_closed()
            self.tape.close()
            relay.forget()
            if self._keep_window:
                self.tape.origins.pin()
            self._keep_window = False
        self._sync_mode()

    def tell_window_closed(self) -> None:
        self.look_at_parameters()
        self.tell("window_closed")

    def look_at_parameters(self) -> None:
        motions.look_again(self.readings, list(self.timeline.parameters))

    def notice(self, occasion: object, free: int, iterations: int, stretch_ops: int = schedule.STRETCH_OPS) -> None:
        """Something new is starting: watch it, unless the program does this all the time."""
        if not self.schedule.is_rare(occasion, free):
            return
        if self.watching:
            stretch_ops = max(stretch_ops, self.schedule.stretch_ops)
        self.schedule.open(self.timeline.iteration + 1, iterations, stretch_ops)
        if iterations > _SHORT_WINDOW:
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
        self.end_loans()
        self.mode.overdue = True
        self.resume("step")

    # Backward passes

    def begin_pass(self, run: BackwardPass, outputs: Any, inputs: Any) -> LivePass | None:
        """Returns None for a pass that is not watched closely."""
        if private.compiles_backward():
            graph.remove_tripwires()
        if self.news is not None:
            news, self.news = self.news, None
            self.notice(*news)
        if not self.watching or private.transforming():
            return None
        history = run.call.history
        if not run.nested and len(history) > 1 and history[-2].iteration < run.iteration:
            self.schedule.stretch_ops = schedule.STRETCH_OPS
            if self.timeline.seen_from <= history[-2].end:
                run.call.model = history[-2].end, run.seq
        self.schedule.note_watched(self.timeline.iteration)
        live = self._look_at(run, outputs, inputs)
        if not run.nested:
            self.read_losses()
            run.seq = run.end = self.clock.now()  # a date may have been reserved for another thread's graph
        live.starts()
        self.tell("pass_starts", live.view)
        return live

    def _look_at(self, run: BackwardPass, outputs: Any, inputs: Any) -> LivePass:
        live = LivePass(self, run, outputs, inputs)
        if self.has_replicas:
            replicas.leave_out_unused(live.graph, live.view)
        self.threads.check_pass(self, live.view)
        return live

    def derivatives_built(self, live: LivePass | None, outputs: Any, results: Any, fills_grad: bool) -> None:
        """A pass with `create_graph=True` has run."""
        if fills_grad:
            leaves = self.tape.leaves if live is None else live.view.leaves
            results = [leaf.handle.grad() for leaf in list(leaves.values())]
        differentiated = None if live is None else live.graph
        self.tape.dates.derivatives_built(outputs, tensors.tensors_in(results), differentiated)

    def end_pass(self, run: BackwardPass, live: LivePass | None, results: Any, frame: FrameType) -> None:
        if live is not None:
            live.ended(results)
            if is_bad(live.view.loss_size) and live.view.has_single_losses:
                self.schedule.note_bad_loss(self.timeline.iteration)
            self.tell("pass_ended", live.view)
        if run.nested:
            return
        if self.watching:
            self._after_watched_pass(run)
        else:
            self._after_unwatched_pass(run, frame)

    def _after_watched_pass(self, run: BackwardPass) -> None:
        plan = self.schedule
        opens_iteration = self.timeline.calls_seen == 1
        if opens_iteration and not run.creates:
            self.tell("ticked", False)
            self.timeline.tick += 1
        self._pause_after_closure()
        if plan.every_step and opens_iteration and self.timeline.iteration % schedule.FIRST_ITERATIONS == 0:
            self.tell_window_closed()  # this window never closes, and some rules report only then
        if plan.wants(self.timeline.iteration + 1) or plan.wants(self.timeline.iteration):
            self.open_window()
        else:
            self.close_window()

    def _after_unwatched_pass(self, run: BackwardPass, frame: FrameType) -> None:
        plan = self.schedule
        # The first pass of this iteration is never deferred, since it takes two iterations to learn a call.
        if self._closed_in is not None and self.timeline.iteration >= self._closed_in + 2:
            self._closed_in = None
            self.tell("window_passed")
        if plan.wants(self.timeline.iteration + 1):
            plan.stretch_ops = schedule.STRETCH_OPS
            self._pause_after_closure()
            self.open_window()
            self.tape.pass_ended()
        else:
            # The window must open at the end of the iteration before the one that is due.
            self.expect_pass(run, frame, plan.next_due(self.timeline.iteration + 1) - self.timeline.iteration - 2)

    def fail_pass(
        self, run: BackwardPass | None, live: LivePass | None, outputs: Any, inputs: Any, error: BaseException
    ) -> None:
        """`run` is None for a pass that was deferred."""
        self.catch_up()
        self.deferrals_left = 0
        run = run or self.timeline.passes[-1]
        run.end = self.clock.now()
        if live is not None:
            live.graph.remove_probes()
        explained = self._failed_inside == self.timeline.pass_count
        self._failed_inside = self.timeline.pass_count if run.nested else -1
        is_torchs = type(error) is RuntimeError or error_in(text_of(error)) is not None
        if explained or not (is_torchs or _comes_from_a_backward(error)):
            return
        if blame.is_below_autograd(error) or blame.was_raised_by_a_handler(error):
            return
        live = live or self._look_at(run, outputs, inputs)
        if error_in(text_of(error)) is Error.ANOMALY:
            self.read_losses()
            _read_loss(live.view, tensors.tensors_in(outputs))
        live.failed()
        failure = _failure(error, run.call.site)
        failure.inner = self.sites.raised_at(error.__traceback__)
        self.tell("pass_failed", live.view, failure)
        self.notice((run.call.site, "failed"), _FREE_FAILURES, _SHORT_WINDOW)

    # Updates

    def step_starts(self, optimizer: Optimizer) -> None:
        """An optimizer's own operations are many and tell nothing."""
        if self.mode.lift():  # quicker than `sync`, which must search the frames
            self.mode.wanted = False
        self.pause("step")
        optimizer_record = self.optimizer_record(optimizer, refresh=False)
        gradients.offer(self.readings, optimizer_record.leaves)
        self._measured = motions.before_step(self.readings, optimizer_record)
        self.tell("update_starts", optimizer_record)

    def closure_step_starts(self, optimizer: Optimizer) -> None:
        """A closure runs the program's forward pass, so taping goes on until it is done."""
        self.catch_up()
        optimizer_record = self.optimizer_record(optimizer, refresh=False)
        optimizer_record.has_closure = True
        self._stepping = optimizer_record, self.timeline.pass_count

    def _pause_after_closure(self) -> None:
        """Once a closure has run as many passes as last time, the rest of the step is the optimizer's own."""
        self._pauses.discard("step")
        if self._stepping is not None:
            optimizer_record, passes_before = self._stepping
            if self.timeline.pass_count - passes_before == optimizer_record.passes:
                self._pauses.add("step")

    def stepped(self, optimizer: Optimizer, frame: FrameType) -> None:
        optimizer_record = self.optimizer_record(optimizer, refresh=self.watching)
        self.steps_on_overflow = self.steps_on_overflow or private.skipped_by_scaler(optimizer)
        update = self.note_update(self.sites.here(frame), optimizer_record)
        if self.watching or not self.timeline.pass_count:
            self.threads.check_update(self, optimizer_record.leaves)
        stepping, self._stepping = self._stepping, None
        measured, self._measured = self._measured, []
        self._pauses.discard("step")
        if not self.watching:
            if not update.nested:
                self.expect_step(id(optimizer), optimizer_record, update.site, frame)
            return
        if stepping is not None and not isinstance(optimizer, LBFGS):  # which calls its closure as often as it likes
            _, passes_before = stepping
            optimizer_record.passes = self.timeline.pass_count - passes_before
        if stepping is not None:  # the closure's pass has taken the first samples
            _, passes_before = stepping
            # The optimizer reads the gradient of each of its closure's passes, as L-BFGS does.
            for run in islice(reversed(self.timeline.passes), self.timeline.pass_count - passes_before):
                run.is_applied = True
            gradients.offer(self.readings, optimizer_record.leaves)
            measured = [leaf for leaf in optimizer_record.leaves if leaf.pending and not parameters.has_moved(leaf)]
        if measured:
            motions.look(self.readings, measured, after_update=True)
        self._apply(update, optimizer_record.leaves)
        if self.schedule.is_costly and parameters.has_settled(self.timeline.optimizers.values()):
            self.schedule.settle()
        iteration_is_over = self.timeline.calls_seen >= self.timeline.calls_expected
        if iteration_is_over and not self.schedule.wants(self.timeline.iteration + 1):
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
        is_update = self._has_gradient_in_hand(leaf)
        if leaf.motion is not None and not leaf.motion.has_moved:
            motions.look_at_written(self.readings, leaf, after_update=is_update)
        if not is_update:
            leaf.written = self.timeline.moment
            return
        last_pass = self.timeline.passes[-1]
        if leaf.update is not None and leaf.update.moment >= last_pass.moment:
            return  # a further write of the same update
        latest = self.timeline.updates[-1] if self.timeline.updates else None
        if latest is not None and latest.optimizer is None and latest.moment > last_pass.moment:
            update = replace(latest, site=op.site)  # one update goes round the leaves
        else:
            update = self.note_update(op.site, None)
        gradients.offer(self.readings, [leaf])
        self._apply(update, [leaf])
        leaf.update = update

    def _has_gradient_in_hand(self, leaf: Leaf) -> bool:
        """Whether the program has read the leaf's `.grad` since it was filled, or has just had it from `grad`."""
        if not self.timeline.passes:
            return False
        last = self.timeline.passes[-1]
        if not last.fills_grad and leaf in (last.leaves or ()):
            return True
        return leaf.grad_read >= max(leaf.reached, 0)

    def _apply(self, update: Update, leaves: list[Leaf]) -> None:
        """Tell of a watched update, and note whose gradients it has used."""
        self.timeline.awaits_forward = True
        self.tell("updated", update, leaves)
        with_gradient = []
        for leaf in leaves:
            grad = leaf.handle.grad()
            self.timeline.parameters[leaf] = None
            if grad is None:
                parameters.note_cleared(leaf)
            else:
                with_gradient.append(leaf)
                leaf.grad_mark = id(grad), private.version(grad)
        parameters.note_applied(with_gradient, update)

    def optimizer_died(self, key: int, ref: object) -> None:
        self.known_steps.pop(key, None)
        optimizer_record = self.timeline.optimizers.pop(key, None)
        if optimizer_record is None:
            return
        optimizer_record.alive = False
        if optimizer_record.last is not None and not self.watching:
            self.guard.guarded(self._optimizer_ended, optimizer_record)

    def _optimizer_ended(self, optimizer_record: OptimizerRecord) -> None:
        self.read_losses()
        motions.look_again(self.readings, optimizer_record.leaves)
        self.tell("optimizer_ended", optimizer_record)

    # Compiled code

    def compiler_switched(self, entering: bool, frame: FrameType) -> None:
        """Compiled code never meets our mode, so it is traced, guarded and cached just as without us."""
        if entering and self.compiled_by is None:
            self.compiled_by = id(frame)
            self._compiled_from = self.clock.now()
            self.timeline.has_compiled = True
            self.pause("compiled")
            self.mode.sync_without_waiting()
        elif not entering and self.compiled_by == id(frame):
            self.compiled_by = None
            if self.watching:
                self.tape.credit("compiled", frame, self._compiled_from)
            self.resume("compiled")


def _read_loss(view: BackwardView, losses: list[Tensor]) -> None:
    """For a pass that has not run to its end."""
    view.loss_size = largest(size for size in map(tensors.magnitude, losses) if size is not None)
    view.has_single_losses = all(loss.numel() == 1 for loss in losses)


def _comes_from_a_backward(error: BaseException) -> bool:
    """Whether it has passed through what may be the `backward` of a custom Function."""
    codes = (frame.f_code for frame, _ in walk_tb(error.__traceback__))
    shown = [code.co_name for code in codes if not is_hidden(code)]
    return isinstance(error, Exception) and "backward" in shown


def _failure(error: BaseException, site: Site) -> Failure:
    return Failure(error, type(error).__name__, text_of(error), site)


private.hide_from_compiler(Recorder.optimizer_died.__code__)
private.hide_from_compiler(Recorder.guarded.__code__)
