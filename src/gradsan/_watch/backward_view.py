"""One backward pass as the rules see it: its graph, its leaves, and where each node came from."""

from __future__ import annotations

import math
import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from gradsan._model.events import BackwardPass, Leaf, Op, Stamp
from gradsan._model.lazy import lazy
from gradsan._torch import private
from gradsan._watch import tensors
from gradsan._watch.record import Record

Sizes = Sequence[float | None]
_grad = operator.attrgetter("grad")


class BackwardView:
    """It holds what the call of backward holds anyway, and ends with that call."""

    def __init__(self, recorder: Record, run: BackwardPass, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        self.recorder, self.run = recorder, run
        self.inputs = inputs
        self.outputs: list[Tensor] = []
        self.loss_ops: list[Op] = []
        tape, roots = recorder.tape, []
        for output in outputs:
            if tensors.is_tensor(output):
                self.outputs.append(output)
                if (op := tape.op_of(output)) is not None:
                    self.loss_ops.append(op)
                elif (root := _node(output)) is not None:
                    tape.met_unknown(output, root)
            roots.append(_node(output))
        self.graph = graph = tape.dates.graph(roots)
        self.leaves: dict[int, Leaf] = dict(zip(graph.leaves, tape.leaves_of(graph.leaves.values()), strict=True))
        self.targets: list[int | None] = []  # the node of each of the inputs, or None where the graph lacks it
        self.ran = set(range(len(graph.raw)))  # the nodes that the pass runs
        self.reached = self.leaves
        if inputs:
            self._keep_to_targets()
        self.previous: BackwardPass | None = None  # the same call's last pass in an earlier iteration
        for earlier in reversed(run.call.history):
            if earlier.iteration < run.iteration:
                self.previous = earlier
                break
        if self.previous is None:
            tape.dates.mend(graph)
        elif graph.oldest < self.previous.end:
            opened_late = recorder.watching and tape.seen_from > self.previous.end
            tape.dates.mend(graph, self.previous.end if opened_late else 0)
        self.freed_before: set[int] | None = None  # by passes that left no stamp; None if this one is unwatched
        self.inferred: set[int] = set()  # nodes whose origin was not seen, but matched to a watched iteration
        self._handles: list[Any] = []
        # These are known once the pass has ended.
        self.results: Sequence[Tensor | None] = ()  # what `grad` returned
        self.stamp: Stamp | None = None
        self.gradient_sizes: dict[int, float | None] = {}  # the magnitude of each that it delivered, by the receiver
        self.flows = False  # whether each of those is known to be finite, and not all zeros

    def _keep_to_targets(self) -> None:
        graph = self.graph
        by_id = {id(tensor): node for node, tensor in graph.leaves.items()}
        self.targets = [by_id.get(id(wanted), graph.index.get(_node(wanted))) for wanted in self.inputs]
        found = [node for node in self.targets if node is not None]
        above = graph.above(parent for node in found for parent in graph.parents[node])
        self.ran = above | {node for node in found if node in graph.leaves}
        self.reached = {node: leaf for node, leaf in self.leaves.items() if node in self.ran}

    def ended(self, results: object) -> None:
        if self._handles:
            self.release()
        self.stamp = self.graph.stamp(self.ran, self.run)
        if self.run.fills_grad:
            sizes = tensors.magnitudes(list(map(_grad, map(self.graph.leaves.__getitem__, self.reached))))
            self.gradient_sizes = dict(zip(self.reached, sizes, strict=True))
            self.flows = all(sizes) and math.isfinite(sum(sizes))  # type: ignore[arg-type]
        elif isinstance(results, tuple):
            self.results = results
            pairs = zip(self.targets, results, strict=False)
            self.gradient_sizes = {node: tensors.magnitude(result) for node, result in pairs if node is not None}

    @lazy
    def loss_size(self) -> float | None:
        if len(self.outputs) == 1:
            return tensors.result_size(self.outputs[0])
        sizes = [size for size in map(tensors.magnitude, self.outputs) if size is not None]
        return next(filter(tensors.is_bad, sizes), max(sizes, default=None))

    def seen_origin(self, node: int) -> Op | None:
        if node in self.graph.foreign:
            return None
        seq = self.graph.seq[node]
        op = self.recorder.tape.origins.find(seq)
        if op is not None and seq == op.end - 1 and op.node_kind not in (None, type(self.graph.raw[node])):
            return op if op.end - op.seq > 1 else None  # another thread's node, whose number means nothing here
        return op

    def origin(self, node: int) -> Op | None:
        """The operation that built the node, or the one in the same position in a watched iteration."""
        op = self.seen_origin(node)
        if op is None and (op := self._inferred_origin(node)) is not None:
            self.inferred.add(node)
        return op

    def interval(self, seq: int) -> tuple[BackwardPass | None, BackwardPass | None]:
        """The passes of this call just before and after a node was built, as far as the ledger goes back."""
        history, ends = self._history
        position = bisect_right(ends, seq)
        if position == 0:
            first = self.run.call.first
            return None, first if first is not None and seq < max(first.end, first.seq) else None
        return history[position - 1], history[position] if position < len(history) else None

    @lazy
    def _history(self) -> tuple[list[BackwardPass], list[int]]:
        history = list(self.run.call.history)
        return history, [run.end for run in history]

    def _inferred_origin(self, node: int) -> Op | None:
        model, seq, kind = self.run.call.model, self.graph.seq[node], type(self.graph.raw[node])
        before, after = self.interval(seq)
        if model is None or after is None or seq >= after.seq or node in self.graph.foreign:
            return None
        alike = before is not None and after.seq - before.end == model[1] - model[0]
        guesses = [model[1] - (after.seq - seq)] + ([model[0] + seq - before.end] if before else [])
        matches = {}
        for guess in guesses:
            op = self.recorder.tape.origins.find(guess) if model[0] <= guess < model[1] else None
            if op is not None and (op.node_kind is kind if op.node_kind and guess == op.end - 1 else alike):
                matches[op.site] = op
        return next(iter(matches.values())) if len(matches) == 1 else None

    def probe(self, nodes: Iterable[int], listener: Callable[[int, Sizes, Sizes], None]) -> None:
        """Have the pass report, as it runs each node, the magnitudes of the gradients that enter and leave it.

        Those that leave are in the order of the node's children. A pass under compiled autograd reports nothing.
        """
        if private.compiles_backward():
            return
        guarded = self.recorder.guarded

        def measure(node: int, wired: list[bool], leaving: Sequence[Any], entering: Sequence[Any]) -> None:
            used = [grad for grad, is_wired in zip(leaving, wired, strict=False) if is_wired]
            listener(node, [tensors.magnitude(grad) for grad in entering], [tensors.magnitude(grad) for grad in used])

        for node in nodes:
            raw = self.graph.raw[node]
            wired = [child is not None for child, _ in raw.next_functions]
            self._handles.append(raw.register_hook(partial(guarded, measure, node, wired)))

    def release(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def _node(value: Any) -> private.RawNode | None:
    """The node of a tensor or gradient edge that the engine is about to read anyway."""
    return value.grad_fn if tensors.is_tensor(value) else getattr(value, "node", None)
