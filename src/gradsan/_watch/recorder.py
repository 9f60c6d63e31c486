"""One thread's close watch, on top of its ledger: windows, watched passes and updates, and searches for names."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from types import FrameType, MethodType
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from gradsan._watch import blame, graph, private, relay, schedule, tensors
from gradsan._watch.census import Census
from gradsan._watch.evidence import Leaf, Op, Pass, Trainer, Update
from gradsan._watch.ledger import Ledger
from gradsan._watch.look import Look
from gradsan._watch.mode import Mode
from gradsan._watch.observer import Observer
from gradsan._watch.sites import Site
from gradsan._watch.tape import Tape

if TYPE_CHECKING:
    from gradsan._watch.monitor import Monitor

QUICK_SEARCH, FULL_SEARCH = 30_000, 200_000  # objects


class Recorder(Ledger):
    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor.sites, schedule.Schedule(monitor.every_step, monitor.steps))
        self.monitor, self.source = monitor, monitor.source
        self.tape, self.mode = Tape(self), Mode(self)
        self.observers = ()
        self.tick = 0
        self.awaits_forward = False
        self.compiled_by: int | None = None  # the id of the frame that entered compiled code, while it runs
        self.final_frames: list[FrameType] | None = None  # stand in for the running ones once the program has ended
        self._pauses: set[str] = set()
        self._stepping: tuple[Trainer, int] | None = None  # a step with a closure, and the count of passes before it
        self.has_compiled = False  # if so, an optimizer may be stepping where no hook of ours runs
        self._compiled_from = 0
        self._searched_at = -1
        self._pin = True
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
        if self.jots:
            self.catch_up()
        listeners = self._listeners.get(event)
        if listeners is None:
            methods = (getattr(observer, event) for observer in self._observers)
            idle = getattr(Observer, event)
            listeners = self._listeners[event] = [
                method for method in methods if getattr(method, "__func__", None) is not idle
            ]
        for listener in listeners:
            try:
                listener(*details)
            except Exception as fault:
                if blame.is_the_programs(fault):
                    raise
                self.monitor.switch_off(listener.__self__, fault)

    def set_watching(self, watching: bool) -> None:
        if watching != self.watching:
            self.watching = watching
            self.forget_habits()
            if watching:
                self.tick += 1
                self.tape.open()
            else:
                self._stepping, self._closed_in = None, self.turn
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
        taping = self.watching and not self._pauses and not private.absent().get(private.OPERATIONS)
        if taping != self.mode.wanted or self.mode.overdue:
            self.mode.wanted = taping
            self.mode.sync()

    def watch_on(self) -> None:
        """A rule has a suspicion, and needs the next turn too."""
        self.schedule.extend(self.turn)

    def watch_again(self, occasion: object) -> None:
        """After a window: a rule needs one more turn, unless it asks for that all the time."""
        if self.schedule.is_rare(occasion, 4):
            self.schedule.open(self.turn + 1, 1)

    def notice(self, occasion: object, free: int, turns: int, stretch_ops: int = schedule.STRETCH_OPS) -> None:
        """Something new is starting: watch it, unless the program does this all the time."""
        if self.schedule.is_rare(occasion, free):
            stretch_ops = max(stretch_ops, self.schedule.stretch_ops * self.watching)
            self.schedule.open(self.turn + 1, turns, stretch_ops)
            self._pin = self._pin or turns > 2
            self.set_watching(True)

    def begin_pass(self, run: Pass, outputs: Any, inputs: Any) -> Look | None:
        if private.compiles_backward():
            graph.Tripwire.remove_all()
        if self.news is not None:
            news, self.news = self.news, None
            self.notice(*news)
        if not self.watching or private.transforming():
            return None
        history = run.loop.history
        if not run.nested and len(history) > 1 and history[-2].iteration < run.iteration:
            self.schedule.stretch_ops = schedule.STRETCH_OPS
            if self.tape.seen_from <= history[-2].end:
                run.loop.model = history[-2].end, run.seq
        self.schedule.note_watched(self.turn)
        look = self._look(run, outputs, inputs)
        if not run.nested:
            run.seq = run.end = self.clock.now()  # a date may have been reserved for another thread's graph
        self._inspect(look)
        return look

    def _look(self, run: Pass, outputs: Any, inputs: Any) -> Look:
        look = Look(self, run, outputs, inputs)
        walked = look.graph
        if walked.foreign and not run.nested:
            loss_is_foreign = not walked.foreign.isdisjoint(walked.roots)
            used_elsewhere = any(leaf.used >= 0 for leaf in self.twins(look.leaves.values()))
            if loss_is_foreign or used_elsewhere:
                self.monitor.note_split()
        return look

    def twins(self, leaves: Iterable[Leaf]) -> list[Leaf]:
        """What other threads know of the same tensors."""
        tapes = [other.tape for other in self.monitor.others(self)]
        keys = [id(leaf.ref()) for leaf in leaves] if tapes else []
        return [twin for tape in tapes for key in keys if (twin := tape.leaves.get(key)) is not None]

    def _check_for_split(self, updated: Iterable[Leaf]) -> None:
        """An update may be applying gradients that only another thread's passes have computed."""
        if len(self.monitor.recorders) > 1:
            unreached = [leaf for leaf in updated if leaf.reached < 0 and leaf.ref.grad() is not None]
            if any(twin.reached >= 0 for twin in self.twins(unreached)):
                self.monitor.note_split()

    def _inspect(self, look: Look) -> None:
        run, tape = look.run, self.tape
        _ = look.graph.stamps  # read before this pass adds its own
        run.leaves = tuple(look.reached.values())
        if run.loop.first is run:
            self.search(QUICK_SEARCH, gentle=True)
        if run.iteration <= 3 and any(not leaf.sightings for leaf in run.leaves):
            self.search(QUICK_SEARCH)
        if run.iteration <= 4 and len(tape.crossed) < 50_000:
            ops = (tape.origins.find(look.graph.seq[node]) for node in look.ran - look.leaves.keys())
            tape.crossed.update(op.site for op in ops if op is not None)
        tape.locate(look.graph.leaves.values(), look.leaves.values())
        for node, leaf in look.reached.items():
            if not run.fills_grad:
                leaf.target = True
            elif leaf.pending or leaf.applied:
                grad = look.graph.leaves[node].grad
                if grad is None or tensors.is_zero(grad):
                    leaf.pending, leaf.applied = [], None
                elif leaf.grad_mark != (id(grad), private.version(grad)):
                    leaf.applied = None  # the program has done something of its own with the gradient
        for target in look.targets:
            if target is not None and target not in look.graph.leaves:
                look.graph.mark_target(target)
        walked, boundary = look.graph, self.passes[-2].seq if len(self.passes) > 1 else 0
        look.freed_before = set()
        if walked.oldest < boundary:
            unstamped = [node for node in walked.inner if walked.seq[node] < boundary and node not in walked.stamps]
            look.freed_before = walked.freed(unstamped)
        self.tell("pass_starts", look)

    def derivatives_built(self, look: Look | None, outputs: Any, results: Any, fills_grad: bool) -> None:
        if fills_grad:
            leaves = look.leaves if look is not None else self.tape.leaves
            results = [leaf.ref.grad() for leaf in list(leaves.values())]
        differentiated = look.graph if look is not None else None
        self.tape.dates.derivatives_built(outputs, tensors.tensors_in(results), differentiated)

    def end_pass(self, run: Pass, look: Look | None, results: Any, frame: FrameType) -> None:
        if look is not None:
            look.ended(results)
            self._record_results(look)
            self.tell("pass_ended", look)
        if run.nested:
            return
        plan = self.schedule
        if not self.watching:
            # That turn's first pass is never jotted down, since a habit takes two turns to learn.
            if self._closed_in is not None and self.turn >= self._closed_in + 2:
                self._closed_in = None
                self.tell("window_passed")
            if plan.wants(self.turn + 1):
                plan.stretch_ops = schedule.STRETCH_OPS
                self._pause_after_closure()
                self.set_watching(True)
                self.tape.pass_ended()
            else:
                self.expect_pass(run, frame, plan.next_due(self.turn + 1) - self.turn - 2)
            return
        if self.loops_seen == 1 and not run.creates:
            self.tell("ticked", False)
            self.tick += 1
        self._pause_after_closure()
        if plan.every_step and self.turn % schedule.FIRST_TURNS == 0 and self.loops_seen == 1:
            self.tell("window_closed")
        self.set_watching(plan.wants(self.turn + 1) or plan.wants(self.turn))

    def _record_results(self, look: Look) -> None:
        run, tape = look.run, self.tape
        tape.pass_ended()
        if run.fills_grad:
            for node, leaf in look.reached.items():
                leaf.reached, leaf.pending = run.moment, [*leaf.pending[-7:], run] if leaf.pending else [run]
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

    def fail_pass(self, run: Pass | None, look: Look | None, outputs: Any, inputs: Any, error: BaseException) -> None:
        """`run` is None for a pass that was only jotted down."""
        self.catch_up()
        run, self.leeway = run or self.passes[-1], 0
        run.end = self.clock.now()
        if look is not None:
            look.release()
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
            self.tell("pass_failed", look or self._look(run, outputs, inputs), error)
        finally:
            if collecting:
                gc.enable()

    def interrupted(self) -> None:
        """An exception of the program's has cut our code short, at any point."""
        self.forget_habits()
        self.tape.forget_gradients()
        self.mode.overdue = True
        self.pause("step", False)

    def trainer(self, optimizer: Optimizer, refresh: bool = True) -> Trainer:
        trainer = self.trainers.get(id(optimizer))
        if trainer is None:
            ref = weakref.ref(optimizer, partial(self._trainer_ended, id(optimizer)))
            trainer = self.trainers[id(optimizer)] = Trainer(ref)
        if refresh or not trainer.leaves:
            given = tensors.tensors_in([group.get("params") for group in vars(optimizer).get("param_groups", ())])
            leaves = self.tape.leaves_of(list(filter(tensors.requires_grad, given)))
            for leaf in leaves if leaves != trainer.leaves else ():
                if trainer not in leaf.trainers:
                    leaf.trainers = [*(other for other in leaf.trainers if other.ref() is not None), trainer]
            trainer.leaves = leaves
        return trainer

    def _trainer_ended(self, key: int, ref: object) -> None:
        self.step_habits.pop(key, None)
        trainer = self.trainers.pop(key, None)
        if trainer is not None and trainer.last is not None and not self.watching:
            self.monitor.guarded(self.tell, "trainer_ended", trainer)

    def step_starts(self, optimizer: Optimizer) -> None:
        """An optimizer's own operations are many and tell nothing."""
        if self.mode.lift():  # quicker than `sync`, which must search the frames
            self.mode.wanted = False
        self.pause("step", True)
        self.tell("update_starts", self.trainer(optimizer, refresh=False))

    def closure_step_starts(self, optimizer: Optimizer) -> None:
        """A closure runs the program's forward pass, so taping goes on until it is done."""
        self.catch_up()
        self._stepping = self.trainer(optimizer, refresh=False), self.pass_count

    def _pause_after_closure(self) -> None:
        self._pauses.discard("step")
        if self._stepping is not None and self.pass_count - self._stepping[1] == self._stepping[0].passes:
            self._pauses.add("step")  # the rest of the step is the optimizer's own

    def stepped(self, optimizer: Optimizer, frame: FrameType) -> None:
        trainer = self.trainer(optimizer, refresh=self.watching)
        update = trainer.last = self.note_update(self.sites.here(frame), trainer)
        if self.watching or not self.pass_count:
            self._check_for_split(trainer.leaves)
        stepping, self._stepping = self._stepping, None
        self._pauses.discard("step")
        if not self.watching:
            if not update.nested:
                self.expect_step(id(optimizer), trainer, update.site, frame)
            return
        self.awaits_forward = True
        if stepping is not None and not isinstance(optimizer, LBFGS):
            trainer.passes = self.pass_count - stepping[1]
        self.tell("updated", update, trainer.leaves)
        self._apply(update, trainer.leaves)
        turn_is_over = self.loops_seen >= self.loops_expected
        watching = not turn_is_over or self.schedule.wants(self.turn + 1)
        if watching and self.mode.lifted and not self._pauses and not update.nested:
            self.mode.wanted = True
            self.mode.put_back()
        else:
            self.set_watching(watching)

    def leaf_written(self, leaf: Leaf, op: Op) -> None:
        """A write that follows a read of the leaf's gradient is a hand-written update."""
        if leaf.grad_read >= 0:
            self._check_for_split([leaf])
        last = self.passes[-1] if self.passes else None
        by_grad = last is not None and not last.fills_grad and leaf in (last.leaves or ())
        if last is None or not (by_grad or leaf.grad_read >= max(leaf.reached, 0)):
            leaf.written = self.moment
        elif leaf.update is None or leaf.update.moment < last.moment:
            going_on = self.updates and self.updates[-1].trainer is None and self.updates[-1].moment > last.moment
            update = replace(self.updates[-1], site=op.site) if going_on else self.note_update(op.site, None)
            self.awaits_forward = True
            self.tell("updated", update, [leaf])
            self._apply(update, [leaf])
            leaf.update = update

    def _apply(self, update: Update, leaves: list[Leaf]) -> None:
        applied: list[Pass] = []
        for leaf in leaves:
            grad = leaf.ref.grad()
            if grad is None:
                leaf.pending, leaf.applied = [], None
            else:
                applied += leaf.pending
                leaf.update = leaf.applied = update
                leaf.pending, leaf.grad_mark = [], (id(grad), private.version(grad))
        if update.trainer is not None:
            for run in set(applied):
                run.loop.trains.add(update.trainer)
                if len(run.loop.trains) > 16:
                    run.loop.trains = {trainer for trainer in run.loop.trains if trainer.ref() is not None}

    def credit(self, name: str, frame: FrameType | None, seq: int) -> None:
        self.tape.credit(name, self.sites.here(frame), seq)

    def compiler_switched(self, entering: bool, frame: FrameType) -> None:
        """Compiled code never meets our mode, so it is traced, guarded and cached just as without us."""
        if entering and self.compiled_by is None:
            self.compiled_by, self._compiled_from = id(frame), self.clock.now()
            self.has_compiled = True
            self.pause("compiled", True)
            self.mode.sync_without_waiting()
        elif not entering and self.compiled_by == id(frame):
            self.compiled_by = None
            if self.watching:
                self.credit("compiled", frame, self._compiled_from)
            self.pause("compiled", False)

    def name_carriers(self, site: Site) -> None:
        """A graph from before the last pass is being used. Learn its names now, before they are rebound."""
        if self._searched_at != self.moment and self.schedule.is_rare((site, "carried"), 3):
            self._searched_at = self.moment
            self.search(QUICK_SEARCH)

    def search(self, budget: int = FULL_SEARCH, gentle: bool = False) -> Census:
        """Find the live tensors, and leave their names with their nodes and leaves."""
        frames = self.sites.frames(sys._getframe()) if self.final_frames is None else self.final_frames
        census = Census(frames, budget, self.monitor.namespaces, gentle)
        holders = census.holders
        for tensor in census.tensors:
            if (node := self.tape.node_of(tensor)) is not None:
                graph.remember_name(node, holders, tensor)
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


private.hide_from_compiler(Recorder._trainer_ended.__code__)
