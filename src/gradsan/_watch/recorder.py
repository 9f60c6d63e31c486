"""One thread's evidence: the ledger of passes and updates, which is always kept, and the close watch."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from gradsan._watch import graph, private, relay, schedule, tensors
from gradsan._watch.census import Census
from gradsan._watch.evidence import Leaf, Loop, Op, Pass, Trainer, Update
from gradsan._watch.look import Look
from gradsan._watch.mode import Mode
from gradsan._watch.observer import Observer
from gradsan._watch.sites import Site
from gradsan._watch.tape import Tape

if TYPE_CHECKING:
    from gradsan._watch.monitor import Monitor

QUICK_SEARCH, FULL_SEARCH = 30_000, 200_000  # objects
_MOST_LOOPS = 2000


class Recorder:
    def __init__(self, monitor: Monitor) -> None:
        self.monitor, self.sites, self.source = monitor, monitor.sites, monitor.source
        self.schedule = schedule.Schedule(monitor.every_step, monitor.steps)
        self.tape, self.mode = Tape(self), Mode(self)
        self.observers: Sequence[Observer] = ()
        self.passes: deque[Pass] = deque(maxlen=512)
        self.updates: deque[Update] = deque(maxlen=64)
        self.loops: dict[Site, Loop] = {}
        self.trainers: dict[int, Trainer] = {}
        self.pass_count = self.update_count = self.turn = self.tick = self.moment = 0
        self.boundary = 0  # nodes numbered below this were there when a pass last closed
        self.depth = 0
        self.finite_loss_in = 0  # the last unwatched turn whose loss is known to be finite
        self.watching = False  # whether a window is open
        self.observing = False  # whether, in that window, operations are being taped
        self.awaits_forward = False
        self.compiled_by: int | None = None  # the id of the frame that entered compiled code, while it runs
        self.final_frames: list[FrameType] | None = None  # stand in for the running ones once the program has ended
        self._pauses: set[str] = set()
        self._closings = self._loops_seen = self._loops_expected = 0
        self._searched_at = -1
        self._pin = True
        self._failed_inside = False  # a pass inside the running one has raised, and has been explained

    def tell(self, event: str, *details: object) -> None:
        for observer in self.observers:
            getattr(observer, event)(*details)

    def set_watching(self, watching: bool) -> None:
        if watching != self.watching:
            self.watching = watching
            if watching:
                self.tape.open()
            else:
                self.tell("window_closed")
                self.tape.close()
                relay.forget()
                if self._pin:
                    self.tape.origins.pin()
                self._pin = False
        self._resume()

    def pause(self, reason: str, paused: bool) -> None:
        """Leave operations untaped for a while: an optimizer's own, or compiled ones."""
        (self._pauses.add if paused else self._pauses.discard)(reason)
        self._resume()

    def _resume(self) -> None:
        observing = self.watching and not self._pauses and not private.absent().get(private.OPERATIONS)
        if observing != self.observing:
            self.observing = observing
            self.mode.sync()

    def spend(self) -> None:
        plan = self.schedule
        plan.window_ops -= 1
        plan.stretch_ops -= 1
        if plan.stretch_ops <= 0 and not plan.every_step:
            self.set_watching(False)

    def watch_on(self) -> None:
        """A rule has a suspicion, and needs the next turn too."""
        self.schedule.extend(self.turn)

    def notice(self, occasion: object, free: int, turns: int, stretch_ops: int = schedule.STRETCH_OPS) -> None:
        """Something new is starting: watch it, unless the program does this all the time."""
        if self.schedule.is_rare(occasion, free):
            stretch_ops = max(stretch_ops, self.schedule.stretch_ops * self.watching)
            self.schedule.open(self.turn + 1, turns, stretch_ops)
            self._pin = self._pin or turns > 2
            self.set_watching(True)

    def begin_pass(
        self,
        frame: FrameType,
        outputs: Any,
        inputs: Any,
        retains: bool,
        creates: bool,
        fills_grad: bool,
        internal: bool,
    ) -> tuple[Pass, Look | None]:
        site, seq, nested = self.sites.here(frame), private.sequence_nr(), self.depth > 0
        self.moment += 1
        self.pass_count += 1
        loop = self.loops.get(site)
        if nested and self.passes:
            loop = self.passes[-1].loop
        elif loop is None:
            if len(self.loops) >= _MOST_LOOPS:
                del self.loops[next(reversed(self.loops))]
            loop = self.loops[site] = Loop(site)
            self.notice("new call", 64, schedule.NEW_TURNS)
        # Derivatives taken one after another for one loss belong to one iteration.
        partial_pass = (creates and not fills_grad) or (internal and retains)
        if not nested and not (partial_pass and loop.closings == self._closings):
            self._next_iteration(loop, seq)
        run = Pass(loop, loop.iteration, seq, seq, self.moment, self.update_count, retains, creates, fills_grad)
        run.nested, run.internal = nested, internal
        if not nested:
            if not partial_pass:
                self._closings += 1
                self.boundary = seq
            loop.closings, loop.first = self._closings, loop.first or run
            loop.history.append(run)
            self.passes.append(run)
        if not self.watching and not nested:
            self._glance_at_loss(outputs)
        if not self.watching or private.transforming():
            return run, None
        self.schedule.note_watched(self.turn)
        look = Look(self, run, outputs, inputs)
        self._inspect(look)
        return run, look

    def _glance_at_loss(self, outputs: Any) -> None:
        """On the CPU a loss can be read for nothing, so the first NaN is met in its own iteration."""
        loss = tensors.free_number(outputs[0])
        if loss is not None and loss - loss == 0:
            self.finite_loss_in = self.turn
        elif loss is not None:
            self.notice("not finite", 2, 1)

    def _next_iteration(self, loop: Loop, seq: int) -> None:
        loop.iteration += 1
        if loop.turn == self.turn or not self.turn:
            self.turn += 1
            self._loops_expected, self._loops_seen = self._loops_seen, 0
            self.schedule.stretch_ops = schedule.STRETCH_OPS
        loop.turn = self.turn
        self._loops_seen += 1
        if loop.history:
            start = loop.history[-1].end
            if self.watching and self.tape.seen_from <= start:
                loop.model = start, seq
            if seq - start == loop.built:
                loop.steady += 1
            else:
                if loop.steady >= 30:  # a graph that never varied has changed, so a new branch has begun
                    self.notice((loop.site, "changed"), 4, 2)
                loop.built, loop.steady = seq - start, 0

    def _inspect(self, look: Look) -> None:
        run, tape = look.run, self.tape
        _ = look.graph.stamps  # read before this pass adds its own
        run.leaves = tuple(look.reached.values())
        if run.loop.first is run or (run.iteration <= 3 and any(not leaf.sightings for leaf in run.leaves)):
            self.search(QUICK_SEARCH)
        if run.iteration <= 4 and len(tape.crossed) < 50_000:
            ops = (tape.origins.find(look.graph.seq[node]) for node in look.ran - look.leaves.keys())
            tape.crossed.update(op.site for op in ops if op is not None)
        for node, leaf in look.reached.items():
            tensor = look.graph.leaves[node]
            tape.locate(leaf, tensor)
            if not run.fills_grad:
                leaf.target = True
            elif leaf.pending or leaf.applied:
                grad = tensor.grad
                if grad is None or tensors.magnitude(grad) == 0:
                    leaf.pending, leaf.applied = [], None
                elif leaf.grad_mark != (id(grad), private.version(grad)):
                    leaf.applied = None  # the program has done something of its own with the gradient
        for target in look.targets:
            if target is not None and target not in look.graph.leaves:
                look.graph.mark_target(target)
        walked, boundary = look.graph, self.passes[-2].seq if len(self.passes) > 1 else 0
        unknown = (node for node in walked.inner if walked.seq[node] < boundary and node not in walked.stamps)
        look.freed_before = {node for node in unknown if walked.is_freed(node)}
        self.tell("pass_starts", look)

    def end_pass(self, run: Pass, look: Look | None, results: Any) -> None:
        run.end, self._failed_inside = private.sequence_nr(), False
        if look is not None:
            look.release()
            look.results = results if not run.fills_grad and isinstance(results, tuple) else ()
            self._record_results(look)
            look.stamp = look.graph.stamp(look.ran, run)
            self.tell("pass_ended", look)
        if run.nested:
            return
        if self._loops_seen == 1 and run.loop.closings == self._closings and run.loop.turn == self.turn:
            if self.watching and not run.creates:
                self.tell("ticked", False)
            self.tick += not run.creates
        plan = self.schedule
        if self.watching:
            self._pauses.discard("step")
            if plan.every_step and self.turn % schedule.FIRST_TURNS == 0:
                self.tell("window_closed")
            self.set_watching(plan.wants(self.turn + 1) or plan.wants(self.turn))
        elif plan.wants(self.turn + 1) and plan.stretch_ops > 0:
            self.set_watching(True)

    def _record_results(self, look: Look) -> None:
        run, tape = look.run, self.tape
        tape.pass_ended()
        if run.fills_grad:
            for node, leaf in look.reached.items():
                leaf.reached, leaf.pending = run.moment, [*leaf.pending[-7:], run]
                if leaf.applied and (grad := look.graph.leaves[node].grad) is not None:
                    leaf.grad_mark = id(grad), private.version(grad)
        if look.results or run.end > run.seq:
            op = tape.new_op("autograd.grad" if look.results else "backward", run.loop.site, tuple(look.loss_ops))
            op.seq, op.source, op.live, op.cuts_history = run.seq, run, run.creates, True
            op.cut = None if run.creates else "first-order"
            if run.end > run.seq and not run.nested and tape.origins.find(run.end - 1) is None:
                tape.origins.add(op)
            for result in tensors.tensors_in(look.results):
                tape.name_result(result, op)

    def fail_pass(self, run: Pass, look: Look | None, outputs: Any, inputs: Any, error: BaseException) -> None:
        run.end = private.sequence_nr()
        if look is not None:
            look.release()
        explained, self._failed_inside = self._failed_inside, run.nested
        if type(error) is RuntimeError and not explained:
            self.tell("pass_failed", look or Look(self, run, outputs, inputs), error)

    def trainer(self, optimizer: Optimizer, refresh: bool = True) -> Trainer:
        trainer = self.trainers.get(id(optimizer))
        if trainer is None:
            ref = weakref.ref(optimizer, partial(self._trainer_ended, id(optimizer)))
            trainer = self.trainers[id(optimizer)] = Trainer(ref)
        if refresh or not trainer.leaves:
            given = tensors.tensors_in([group.get("params") for group in vars(optimizer).get("param_groups", ())])
            trainer.leaves = [self.tape.leaf(tensor) for tensor in given if tensor.requires_grad]
            for leaf in trainer.leaves:
                if trainer not in leaf.trainers:
                    leaf.trainers = [*(other for other in leaf.trainers if other.ref() is not None), trainer]
        return trainer

    def _trainer_ended(self, key: int, ref: object) -> None:
        trainer = self.trainers.pop(key, None)
        if trainer is not None and trainer.last is not None and not self.watching:
            self.monitor.guarded(self.tell, "trainer_ended", trainer)

    def stepped(self, optimizer: Optimizer, frame: FrameType) -> None:
        trainer = self.trainer(optimizer, refresh=self.watching)
        update = trainer.last = self._update(self.sites.here(frame), trainer)
        if not self.watching:
            return
        self.tell("updated", update, trainer.leaves)
        for leaf in trainer.leaves:
            self._apply(update, leaf)
        self._pauses.discard("step")
        turn_is_over = self._loops_seen >= self._loops_expected
        self.set_watching(not turn_is_over or self.schedule.wants(self.turn + 1))

    def leaf_written(self, leaf: Leaf, op: Op) -> None:
        """A write that follows a read of the leaf's gradient is a hand-written update."""
        last = self.passes[-1] if self.passes else None
        by_grad = last is not None and not last.fills_grad and leaf in (last.leaves or ())
        if last is None or not (by_grad or leaf.grad_read >= max(leaf.reached, 0)):
            leaf.written = self.moment
        elif leaf.update is None or leaf.update.moment < last.moment:
            going_on = self.updates and self.updates[-1].trainer is None and self.updates[-1].moment > last.moment
            update = self.updates[-1] if going_on else self._update(op.site, None)
            self.tell("updated", update, [leaf])
            self._apply(update, leaf)
            leaf.update = update

    def _update(self, site: Site, trainer: Trainer | None) -> Update:
        self.moment += 1
        self.update_count += 1
        self._closings += 1
        self.awaits_forward = True
        iteration = self.passes[-1].iteration if self.passes else None
        update = Update(site, private.sequence_nr(), self.moment, trainer, iteration, self.depth > 0)
        self.updates.append(update)
        return update

    def _apply(self, update: Update, leaf: Leaf) -> None:
        tensor = leaf.ref.get()
        grad = None if tensor is None or not tensors.is_leaf(tensor) else tensor.grad
        if grad is None:
            leaf.pending, leaf.applied = [], None
            return
        if update.trainer is not None:
            for run in leaf.pending:
                run.loop.trains.add(update.trainer)
                if len(run.loop.trains) > 16:
                    run.loop.trains = {trainer for trainer in run.loop.trains if trainer.ref() is not None}
        leaf.update = leaf.applied = update
        leaf.pending, leaf.grad_mark = [], (id(grad), private.version(grad))

    def name_carriers(self, site: Site) -> None:
        """A graph from before the last pass is being used. Learn its names now, before they are rebound."""
        if self._searched_at != self.moment and self.schedule.is_rare((site, "carried"), 3):
            self._searched_at = self.moment
            self.search(QUICK_SEARCH)

    def search(self, budget: int = FULL_SEARCH) -> Census:
        """Find the live tensors, and leave their names with their nodes and leaves."""
        frames = self.sites.frames(sys._getframe()) if self.final_frames is None else self.final_frames
        census = Census(frames, budget, self.monitor.namespaces)
        holders = census.holders
        for tensor in census.tensors:
            if (node := self.tape.node_of(tensor)) is not None:
                graph.remember_name(node, holders, id(tensor))
            elif (tensor.requires_grad or id(tensor) in self.tape.leaves) and tensors.is_leaf(tensor):
                leaf = self.tape.leaf(tensor)
                leaf.sightings = [*leaf.sightings[:1], (holders, id(tensor))]
        for optimizer in census.optimizers:
            trainer = self.trainer(optimizer)
            trainer.sightings = [*trainer.sightings[:1], (holders, id(optimizer))]
        return census

    def live_results(self) -> list[tuple[Tensor, Op]]:
        """The live tensors that taped operations gave a graph."""
        values = [value for value in list(self.tape.values.values()) if value.op.live]
        return [(tensor, value.op) for value in values if (tensor := value.get()) is not None and tensor.requires_grad]
