"""Make the view of a backward pass, and enter what a watched one shows in the two accounts."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradsan._model import parameters
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import BackwardPass, Leaf
from gradsan._model.magnitudes import is_bad
from gradsan._model.operations.nodes import COMPILED_NODE
from gradsan._torch import private
from gradsan._watch import motions, tensors
from gradsan._watch.record import QUICK_SEARCH, Record

# A loop has shown all its usual operations and tensors after so many iterations, so later ones are spared the work.
_NAMING_ITERATIONS = 3
_CROSSING_ITERATIONS = 4
# So many derivatives of one call in one iteration have their whole graph walked. No rule needs more to be sure.
_WHOLE_DERIVATIVES = 16
# Recursion makes sites without end.
_MOST_CROSSED = 50_000
_grad = operator.attrgetter("grad")


class LivePass:
    """It holds what the call of backward holds anyway, and ends with that call."""

    def __init__(self, record: Record, run: BackwardPass, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        self._record = record
        self._inputs = inputs
        self._outputs: list[Tensor] = []
        tape = record.tape
        roots = []
        loss_ops = []
        for output in outputs:
            if tensors.is_tensor(output):
                self._outputs.append(output)
                if (op := tape.op_of(output)) is not None:
                    loss_ops.append(op)
                elif (root := _node(output)) is not None:
                    tape.met_unknown(output, root)
            roots.append(_node(output))
        since = self._oldest_needed(run)
        self.graph = graph = tape.dates.graph(roots, since)
        self._is_partial = since is not None and all(_node(wanted) in graph.index for wanted in inputs)
        if since is not None and not self._is_partial:
            self.graph = graph = tape.dates.graph(roots)
        self.view = view = BackwardView(record.timeline, run, graph, self._leaves(), loss_ops)
        if inputs:
            by_id = {id(tensor): node for node, tensor in graph.tensors.items()}
            view.keep_to([by_id.get(id(wanted), graph.index.get(_node(wanted))) for wanted in inputs])
        if view.previous is None:
            tape.dates.mend(graph)
        elif graph.oldest < view.previous.end:
            opened_late = record.watching and record.timeline.seen_from > view.previous.end
            tape.dates.mend(graph, view.previous.end if opened_late else 0)

    def _leaves(self) -> dict[int, Leaf]:
        return dict(zip(self.graph.leaves, self._record.tape.leaves_of(self.graph.tensors.values()), strict=True))

    def _oldest_needed(self, run: BackwardPass) -> int | None:
        """In a long series of derivatives: the date of the oldest node that this pass can run.

        Each has all the earlier ones beneath it, so walking them whole would take quadratic time.
        """
        history, record = run.call.history, self._record
        if run.closes or run.nested or len(history) <= _WHOLE_DERIVATIVES or not self._inputs:
            return None
        earlier = history[-_WHOLE_DERIVATIVES - 1]
        if earlier.iteration != run.iteration or earlier.leaves is None or not record.tape.dates.are_in_order:
            return None
        dates = []
        for wanted in self._inputs:
            if not tensors.is_tensor(wanted) or wanted.is_leaf:
                return None  # a leaf has no date
            if private.base(wanted) is not None and private.version(wanted):
                return None  # a view's node may have been rebuilt, after that of its user
            dates.append(record.tape.dates.of(wanted.grad_fn))
        return min(dates) if min(dates) >= record.timeline.boundary else None

    def _walk_the_rest(self) -> None:
        """There is something to explain. The nodes that are known keep their numbers."""
        part, self._is_partial = self.graph, False
        self.graph = self.view.graph = self._record.tape.dates.graph(part.raw)
        self.graph.roots = part.roots
        self.view.leaves = self._leaves()

    def starts(self) -> None:
        view, graph, record = self.view, self.graph, self._record
        run, timeline = view.run, record.timeline
        _ = graph.stamps  # they are read now, before this pass adds its own
        view.is_watched = True
        run.leaves = tuple(view.reached.values())
        if run.call.first is run:
            record.search(QUICK_SEARCH, gentle=True)
        if run.iteration <= _NAMING_ITERATIONS and any(not leaf.sightings for leaf in run.leaves):
            record.search(QUICK_SEARCH)
        if run.iteration <= _CROSSING_ITERATIONS and len(timeline.crossed) < _MOST_CROSSED:
            ops = (timeline.origins.find(graph.seq[node]) for node in graph.without_leaves(view.ran))
            timeline.crossed.update(op.site for op in ops if op is not None)
        record.tape.locate(graph.tensors.values(), view.leaves.values())
        if run.fills_grad:
            self._notice_cleared_gradients()
        else:
            for leaf in run.leaves:
                leaf.target = True
        for target in view.targets:
            if target is not None and target not in graph.leaves:
                graph.mark_target(target)
        view.freed_before = self._freed_unwatched()
        if not view.loss_ops and run.is_the_programs:
            self._ask_for_loss()
            record.readings.settle()

    def _notice_cleared_gradients(self) -> None:
        kept = {}
        for node, leaf in self.view.reached.items():
            if leaf.pending or leaf.applied:
                grad = self.graph.tensors[node].grad
                if grad is None:
                    parameters.note_cleared(leaf)
                else:
                    kept[leaf] = grad
        if not kept:
            return
        sizes = self._record.readings.gradient_sizes(list(kept.values()))
        for (leaf, grad), size in zip(kept.items(), sizes, strict=True):
            if size == 0:
                parameters.note_cleared(leaf)
            elif leaf.grad_mark != (id(grad), private.version(grad)):
                leaf.applied = None  # the program has done something of its own with the gradient

    def _freed_unwatched(self) -> set[int]:
        """The nodes that earlier passes have freed without leaving a stamp."""
        graph, timeline = self.graph, self._record.timeline
        last_chance = timeline.passes[-2].seq if len(timeline.passes) > 1 else 0
        if not timeline.is_split:
            last_chance = min(last_chance, max(timeline.last_freeing, timeline.seen_from))
        if timeline.cell_runs:  # an earlier cell may have run before the watch began
            last_chance = max(last_chance, timeline.cell_runs[-1].seq)
        if graph.oldest >= last_chance:
            return set()
        return graph.freed([node for node in graph.older_than(last_chance) if node not in graph.stamps])

    def _ask_for_loss(self) -> None:
        view, readings = self.view, self._record.readings
        if len(self._outputs) == 1 and (number := tensors.free_number(self._outputs[0])) is not None:
            view.loss_size = abs(number)
            return
        view.has_single_losses = all(output.numel() == 1 for output in self._outputs)
        asked = list(map(readings.extremes, self._outputs))
        known = weakref.ref(view)  # a reading that is put off must not keep the graph alive

        def note() -> None:
            sizes = [size for reading in asked if (size := reading.magnitude) is not None]
            if (view := known()) is not None:
                view.loss_size = next(filter(is_bad, sizes), max(sizes, default=None))

        readings.then(note)

    def ended(self, results: object) -> None:
        view = self.view
        run = view.run
        self.graph.remove_probes()
        if view.loss_ops and run.is_the_programs:
            self._ask_for_loss()
        returned: Sequence[Tensor | None] = ()
        if run.fills_grad:
            self._note_gradients()
        elif isinstance(results, tuple):
            returned = results
            pairs = zip(view.targets, self._record.readings.magnitudes(results), strict=False)
            view.gradient_sizes = {node: size for node, size in pairs if node is not None}
            self._note_unused_inputs()
        if self._is_partial and self._has_symptom() and self._record.schedule.is_rare(run.call, _WHOLE_DERIVATIVES):
            self._walk_the_rest()
        self.graph.stamp(view.ran, run)
        self._note_sizes()
        self._record.tape.pass_ended()
        if returned or run.end > run.seq:
            self._tape_as_operation(returned)

    def _has_symptom(self) -> bool:
        view = self.view
        return is_bad(view.loss_size) or any(size == 0 or is_bad(size) for size in view.gradient_sizes.values())

    def _note_withheld(self) -> None:
        """All that compiled code takes is in the graph, whether a gradient comes back for it or not."""
        view, graph = self.view, self.graph
        for node, leaf in view.reached.items():
            users = map(graph.operation, graph.parents[node])
            if graph.tensors[node].grad is None and set(users) == {COMPILED_NODE}:
                view.withheld[node] = leaf
                leaf.computed_with = view.run.moment
        if view.withheld:
            view.reached = {node: leaf for node, leaf in view.reached.items() if node not in view.withheld}
            view.run.leaves = tuple(view.reached.values())

    def _note_gradients(self) -> None:
        view = self.view
        if self._record.timeline.has_compiled:
            self._note_withheld()
        grads = list(map(_grad, map(self.graph.tensors.__getitem__, view.reached)))
        sizes = self._record.readings.gradient_sizes(grads)
        view.gradient_sizes = dict(zip(view.reached, sizes, strict=True))
        view.flows = all(sizes) and math.isfinite(sum(sizes))  # type: ignore[arg-type]
        parameters.note_reached(view.reached.values(), view.run)
        for leaf, grad in zip(view.reached.values(), grads, strict=True):
            if leaf.applied and grad is not None:
                leaf.grad_mark = id(grad), private.version(grad)

    def _note_sizes(self) -> None:
        """Enter each gradient's size, and take a first sample of the values of whatever may be trained."""
        view = self.view
        unsampled = []
        for node, size in view.gradient_sizes.items():
            if (leaf := view.leaves.get(node)) is not None:
                parameters.note_gradient(leaf, size)
                # An input that is made afresh in each iteration is spared the work.
                if leaf.motion is None and (leaf.parameter or leaf.optimizers or view.run.iteration == 1):
                    unsampled.append(leaf)
        if unsampled:
            motions.look(self._record.readings, unsampled)
            motions.look_at_gradients(self._record.readings, [leaf for leaf in unsampled if not leaf.optimizers])

    def _tape_as_operation(self, returned: Sequence[Tensor | None]) -> None:
        """A pass that has returned gradients, or built nodes, is also an operation that made them."""
        run, tape = self.view.run, self._record.tape
        op = tape.new_op("autograd.grad" if returned else "backward", run.call.site, tuple(self.view.loss_ops))
        op.seq = run.seq
        op.source = run
        op.live = run.creates
        op.cuts_history = True
        op.cut = None if run.creates else "first-order"
        if run.end > run.seq and not run.nested and tape.origins.find(run.end - 1) is None:
            tape.origins.add(op)
        for result in tensors.tensors_in(returned):
            tape.name_result(result, op)

    def failed(self) -> None:
        view, record = self.view, self._record
        if self._is_partial:
            self._walk_the_rest()
        record.tape.locate(self.graph.tensors.values(), view.leaves.values())
        self._note_unused_inputs()

    def _note_unused_inputs(self) -> None:
        view, record = self.view, self._record
        unused = [wanted for wanted, node in zip(self._inputs, view.targets, strict=True) if node is None]
        view.unused_inputs = record.lend_all(tensors.tensors_in(unused))


def _node(value: Any) -> private.RawNode | None:
    """The node of a tensor or gradient edge that the engine is about to read anyway."""
    return value.grad_fn if tensors.is_tensor(value) else getattr(value, "node", None)
