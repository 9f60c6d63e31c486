"""One backward pass as the rules see it: its graph, its leaves, and where each node came from."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable

from gradsan._model.events import BackwardPass, Leaf, Op
from gradsan._model.graph import Graph
from gradsan._model.inspector import TensorId
from gradsan._model.lazy import lazy
from gradsan._model.sites import Site
from gradsan._model.timeline import Timeline


class BackwardView:
    """It holds the graph, so it must not outlive its pass."""

    def __init__(
        self, timeline: Timeline, run: BackwardPass, graph: Graph, leaves: dict[int, Leaf], loss_ops: list[Op]
    ) -> None:
        self.timeline = timeline
        self.run = run
        self.graph = graph
        self.leaves = leaves  # by node
        self.loss_ops = loss_ops  # what made the tensors that are differentiated, where that was watched
        self.targets: list[int | None] = []  # the node of each of the `inputs`, or None where the graph lacks it
        self.ran = set(range(len(graph.children)))  # the nodes that the pass runs
        self.reached = leaves  # the leaves among them
        self.previous = run.previous or timeline.by_another_route(run)
        self.is_watched = False
        self.freed_before: set[int] = set()  # by passes that left no stamp; known only if this one is watched
        self.inferred: set[int] = set()  # nodes whose origin was not seen, but matched to a watched iteration
        self.has_single_losses = True  # whether each tensor that is differentiated holds one number
        self.loss_size: float | None = None  # known at the end; at the start, only if `loss_ops` is empty
        # These are known once the pass has ended.
        self.gradient_sizes: dict[int, float | None] = {}  # the magnitude of each that it delivered, by the receiver
        self.withheld: dict[int, Leaf] = {}  # by node: those that compiled code has taken, and given no gradient
        self.flows = False  # whether each of those is known to be finite, and not all zeros
        # This is known once it has failed, or has returned None for them.
        self.unused_inputs: list[TensorId] = []

    def keep_to(self, targets: list[int | None]) -> None:
        """The pass differentiates for these nodes only, and so runs only those on the way to them."""
        graph = self.graph
        self.targets = targets
        found = [node for node in targets if node is not None]
        above = graph.above(parent for node in found for parent in graph.parents[node])
        self.ran = above | {node for node in found if node in graph.leaves}
        self.reached = {node: leaf for node, leaf in self.leaves.items() if node in self.ran}

    @property
    def site(self) -> Site:
        return self.run.call.site

    @property
    def previous_end(self) -> int:
        """The date on which the same call's last iteration ended, and 0 in its first."""
        return self.previous.end if self.previous else 0

    def was_watched_since(self, date: int) -> bool:
        return self.is_watched and self.timeline.seen_from <= date

    def leaves_among(self, nodes: Iterable[int]) -> list[Leaf]:
        return [self.leaves[node] for node in sorted(nodes) if node in self.leaves]

    def seen_origin(self, node: int) -> Op | None:
        """The watched operation that built the node."""
        graph = self.graph
        if node in graph.foreign:
            return None
        op = self.timeline.origins.find(graph.seq[node])
        if op is None or op.end - op.seq > 1:
            return op
        # A node of another class is another thread's, whose number means nothing here.
        return op if op.node_kind in (None, graph.kinds[node]) else None

    def origin(self, node: int) -> Op | None:
        """The operation that built the node, or the one in the same position in a watched iteration."""
        op = self.seen_origin(node)
        if op is None:
            op = self._inferred_origin(node)
            if op is not None:
                self.inferred.add(node)
        return op

    def site_of(self, node: int) -> Site | None:
        op = self.origin(node)
        return op.site if op else None

    def interval(self, seq: int) -> tuple[BackwardPass | None, BackwardPass | None]:
        """The passes of this call just before and after a node was built, as far as the timeline goes back."""
        history, ends = self._history
        position = bisect_right(ends, seq)
        if position == 0:
            first = self.run.call.first
            precedes_first = first is not None and seq < max(first.end, first.seq)
            return None, first if precedes_first else None
        return history[position - 1], history[position] if position < len(history) else None

    @lazy
    def _history(self) -> tuple[list[BackwardPass], list[int]]:
        history = list(self.run.call.history)
        return history, [run.end for run in history]

    def _inferred_origin(self, node: int) -> Op | None:
        """Count from each end of the node's iteration, and look that far into the watched one."""
        model, seq = self.run.call.model, self.graph.seq[node]
        before, after = self.interval(seq)
        if model is None or after is None or seq >= after.seq or node in self.graph.foreign:
            return None
        start, stop = model
        guesses = [stop - (after.seq - seq)]
        if before is not None:
            guesses.append(start + (seq - before.end))
        same_size = before is not None and after.seq - before.end == stop - start
        matches = {}
        for guess in guesses:
            op = self.timeline.origins.find(guess) if start <= guess < stop else None
            if op is None:
                continue
            kind_is_known = op.node_kind is not None and guess == op.end - 1
            fits = op.node_kind is self.graph.kinds[node] if kind_is_known else same_size
            if fits:
                matches[op.site] = op
        return next(iter(matches.values())) if len(matches) == 1 else None
