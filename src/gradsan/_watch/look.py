"""One backward pass as the rules see it: its graph, its leaves, and where each node came from."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gradsan._watch import private, tensors
from gradsan._watch.evidence import Leaf, Op, Pass, Stamp
from gradsan._watch.graph import Graph
from gradsan._watch.lazy import lazy

if TYPE_CHECKING:
    from gradsan._watch.recorder import Recorder

Sizes = Sequence[float | None]


class Look:
    """It holds what the call of backward holds anyway, and ends with that call."""

    def __init__(self, recorder: Recorder, run: Pass, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        self.recorder, self.run = recorder, run
        self.outputs: list[Tensor] = [output for output in outputs if tensors.is_tensor(output)]
        self.inputs = inputs
        self.graph = Graph(map(_node, outputs))
        self.results: Sequence[Tensor | None] = ()  # what `grad` returned
        self.stamp: Stamp | None = None
        self.freed_before: set[int] | None = None  # by passes that left no stamp; None if this one is unwatched
        self.inferred: set[int] = set()  # nodes whose origin was not seen, but matched to a watched iteration
        self._handles: list[Any] = []

    @lazy
    def leaves(self) -> dict[int, Leaf]:
        return {node: self.recorder.tape.leaf(tensor) for node, tensor in self.graph.leaves.items()}

    @lazy
    def targets(self) -> list[int | None]:
        """The node of each tensor that the pass differentiates for, or None where the graph lacks it."""
        by_id = {id(tensor): node for node, tensor in self.graph.leaves.items()}
        return [by_id.get(id(wanted), self.graph.index.get(_node(wanted))) for wanted in self.inputs]

    @lazy
    def ran(self) -> set[int]:
        """The nodes that the pass runs: with targets, only those on the way to them."""
        graph = self.graph
        if not self.inputs:
            return set(range(len(graph)))
        targets = [node for node in self.targets if node is not None]
        above = graph.above(parent for node in targets for parent in graph.parents[node])
        return above | {node for node in targets if node in graph.leaves}

    @lazy
    def reached(self) -> dict[int, Leaf]:
        return {node: leaf for node, leaf in self.leaves.items() if node in self.ran}

    @lazy
    def loss_ops(self) -> list[Op]:
        return [op for op in map(self.recorder.tape.op_of, self.outputs) if op is not None]

    @lazy
    def loss_size(self) -> float | None:
        sizes = [size for size in map(tensors.magnitude, self.outputs) if size is not None]
        return next(filter(tensors.is_bad, sizes), max(sizes, default=None))

    @lazy
    def gradient_sizes(self) -> dict[int, float | None]:
        """After the pass: the magnitude of each gradient that it delivered, by the receiver's node."""
        if self.run.fills_grad:
            sizes = tensors.magnitudes([self.graph.leaves[node].grad for node in self.reached])
            return dict(zip(self.reached, sizes, strict=True))
        pairs = zip(self.targets, self.results, strict=False)
        return {node: tensors.magnitude(result) for node, result in pairs if node is not None}

    @lazy
    def previous(self) -> Pass | None:
        """The same call's last pass in an earlier iteration."""
        return next((run for run in reversed(self.run.loop.history) if run.iteration < self.run.iteration), None)

    def seen_origin(self, node: int) -> Op | None:
        seq = self.graph.seq[node]
        op = self.recorder.tape.origins.find(seq)
        if op is not None and seq == op.end - 1 and op.node_kind not in (None, type(self.graph.raw[node])):
            return op if op.end - op.seq > 1 else None  # another thread's node, whose number means nothing here
        return op

    def origin(self, node: int) -> Op | None:
        """The operation that built the node, or its like in a watched iteration."""
        op = self.seen_origin(node)
        if op is None and (op := self._inferred_origin(node)) is not None:
            self.inferred.add(node)
        return op

    def interval(self, seq: int) -> tuple[Pass | None, Pass | None]:
        """The passes of this call just before and after a node was built, as far as the ledger goes back."""
        history, ends = self._history
        position = bisect_right(ends, seq)
        if position == 0:
            first = self.run.loop.first
            return None, first if first is not None and seq < max(first.end, first.seq) else None
        return history[position - 1], history[position] if position < len(history) else None

    @lazy
    def _history(self) -> tuple[list[Pass], list[int]]:
        history = list(self.run.loop.history)
        return history, [run.end for run in history]

    def _inferred_origin(self, node: int) -> Op | None:
        model, seq, kind = self.run.loop.model, self.graph.seq[node], type(self.graph.raw[node])
        before, after = self.interval(seq)
        if model is None or after is None or seq >= after.seq:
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

        Those that leave are in the order of the node's children.
        """
        guarded = self.recorder.monitor.guarded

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
