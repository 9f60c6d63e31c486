"""Date the nodes that other threads have built.

Each thread numbers its nodes from 0, and a node does not say which thread built it. Three sorts of thread build nodes
for the one that trains:

- The engine runs a pass on a thread of the device's. The nodes of a derivative (`create_graph=True`) are built there,
  and so is the graph that a reentrant checkpoint recomputes. They are dated by the pass that built them.
- Each thread of `nn.DataParallel` has a block of dates, in which its nodes keep their order.
- The program may run a forward pass in threads of its own. Such nodes give themselves away by numbers that cannot be
  this thread's, and are dated by when this thread first met them.

In each case the date is left in the node's `metadata`. Renumbering is no option: the engine orders its work by number.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradsan import _deep
from gradsan._model.operations.nodes import VIEW_NODES
from gradsan._model.origins import Origins
from gradsan._torch import private
from gradsan._torch.private import AccumulateGrad, RawNode, node_sequence_nr
from gradsan._watch import tensors
from gradsan._watch.clock import Clock
from gradsan._watch.graph import LiveGraph, is_stamped

_serial_numbers = itertools.count()


@dataclass(frozen=True, slots=True)
class _Mark:
    date: int
    is_known: bool  # whether a pass or a replica built the node; otherwise no operation is known to have
    # If set, nodes beneath this one that bear such a number were built along with it, and are not marked yet.
    numbers: range | None = None
    is_block: bool = False  # whether `date` is that of number 0, and the others follow

    def covers(self, node: RawNode) -> bool:
        if self.is_block and private.is_parallel_copy(node):
            return False  # the caller has built it, and its number may be as low as a replica's
        return self.numbers is not None and node_sequence_nr(node) in self.numbers

    def date_of(self, node: RawNode) -> int:
        return self.date + node_sequence_nr(node) if self.is_block else self.date


class Dates:
    def __init__(self, clock: Clock, origins: Origins) -> None:
        self._clock, self._origins = clock, origins
        self._key = f"gradsan.date.{next(_serial_numbers)}"  # a date means something on one clock only
        self._has_met_others = False  # whether a thread of the program's has built nodes for this one
        self._next_numbers: dict[torch.device, int] = {}  # the least number that each device's thread can give next

    @property
    def _marked(self) -> bool:
        """Whether any node may bear a mark. Until then every date is simply the node's number."""
        return self._clock.offset > 0 or self._has_met_others

    @property
    def are_in_order(self) -> bool:
        """Whether no node can be dated before those that it was made from."""
        return not self._has_met_others

    def graph(self, roots: Iterable[RawNode | None], since: int | None = None) -> LiveGraph:
        """The graph beneath the roots, with dates in place of numbers. It ends at the nodes from before `since`."""
        graph = LiveGraph(roots, None if since is None else lambda node: self.of(node) < since)
        if self._marked:
            self._apply_marks(graph)
        return graph

    def of(self, node: RawNode) -> int:
        if not self._marked:
            return node_sequence_nr(node)
        mark: _Mark | None = node.metadata.get(self._key)
        return self._clock.date_of(node_sequence_nr(node)) if mark is None else mark.date_of(node)

    def derivatives_built(
        self, outputs: Iterable[object], results: list[Tensor], differentiated: LiveGraph | None
    ) -> None:
        """A pass with `create_graph=True` has run, perhaps on a device's thread. Call this before its end is dated.

        Where the graph that was `differentiated` has been walked, the new nodes are known exactly. Otherwise only the
        results are marked, and the nodes beneath them are told by their numbers, if anyone ever asks.
        """
        involved = [*tensors.tensors_in(outputs), *results]
        if differentiated is not None:
            involved += differentiated.tensors.values()
        if all(tensor.is_cpu or tensor.is_meta for tensor in involved) or not private.uses_device_threads():
            return
        date = self._clock.reserve()
        roots: dict[torch.device, list[RawNode]] = {}
        for result in map(private.unwrapped, results):
            if (node := tensors.node_of(result)) is not None:
                roots.setdefault(result.device, []).append(node)
        for device, nodes in roots.items():
            numbers = range(self._next_numbers.get(device, 0), max(map(node_sequence_nr, nodes)) + 1)
            self._next_numbers[device] = numbers.stop
            if differentiated is not None:
                self._spread(nodes, _Mark(date, True), lambda node: node not in differentiated.index)
                continue
            for node in nodes:
                node.metadata.setdefault(self._key, _Mark(date, True, numbers))

    def recomputed(self, outputs: Iterable[object]) -> None:
        """On a device's thread: a pass is starting inside another, perhaps through a graph that was just built here."""
        date, count = self._clock.reserve(), private.sequence_nr()
        given = tensors.tensors_in(outputs)
        for output in given:
            node, numbers = tensors.node_of(output), range(self._next_numbers.get(output.device, 0), count)
            if node is not None and node_sequence_nr(node) in numbers and not self._is_local(node):
                node.metadata.setdefault(self._key, _Mark(date, True, numbers))
        for output in given:
            self._next_numbers[output.device] = count

    def replica_built(self, nodes: list[RawNode], start: int, count: int) -> None:
        """In a replica's thread, which has built `count` nodes so far: these may be among them."""
        mark = _Mark(start, True, range(count), is_block=True)
        self._spread(nodes, replace(mark, numbers=None), mark.covers)

    def replica_returned(self, node: RawNode | None, start: int) -> None:
        """Only the result is marked. The nodes beneath it are told by their numbers, if anyone ever asks."""
        if node is not None and not private.is_parallel_copy(node) and not self._is_dated(node):
            node.metadata[self._key] = _Mark(start, True, range(node_sequence_nr(node) + 1), is_block=True)

    def met(self, node: RawNode, watched_since: int = 0) -> None:
        """This thread is using a tensor that no watched operation has returned. It may be another thread's.

        `watched_since` is the end of the last pass, if every operation since then has been watched.
        """
        if self._marked and self._key in node.metadata:
            return
        date = self._clock.date_of(node_sequence_nr(node))
        op = self._origins.find(date)
        not_yet_given = date >= self._clock.now()
        given_to_another = op is not None and op.node_kind is not None  # whose result would be known
        # Once other threads are known to take part, they are the likelier source of an old number out of nowhere.
        likely = self._has_met_others and date < watched_since
        if (not_yet_given or given_to_another or likely) and not self._is_local(node):
            self._has_met_others = True
            mark = _Mark(self._clock.reserve(), False)
            self._spread([node], mark, lambda other: other is node or not self._fits_the_tape(other, watched_since))

    def mend(self, graph: LiveGraph, unwatched_since: int = 0) -> None:
        """Find the nodes whose dates contradict the graph itself, and give each the date of its first use.

        `unwatched_since` is the start of the current iteration, if a window has opened too late to see all of it.
        """
        seq, now = graph.seq, self._clock.now()
        foreign = {node for node in graph.inner if seq[node] >= now}
        if self._has_met_others:  # `met` has had no chance to mark what they built for this iteration
            old = (node for node in graph.inner if seq[node] < unwatched_since)
            foreign |= {node for node in old if not self._is_dated(graph.raw[node])}
        foreign |= self._older_than_their_arguments(graph, foreign)
        if not foreign:
            return
        first_uses = [
            (seq[parent], node) for node in foreign for parent in graph.parents[node] if parent not in foreign
        ]
        first_uses += [(now - 1, root) for root in graph.roots if root in foreign]
        self._has_met_others = True
        for date, top in sorted(first_uses):
            stack, mark = [top], _Mark(date, False)
            while stack:
                node = stack.pop()
                if node in foreign:
                    foreign.remove(node)
                    graph.raw[node].metadata[self._key] = mark
                    stack += graph.children[node]
        self._apply_marks(graph)

    def _older_than_their_arguments(self, graph: LiveGraph, undated: set[int]) -> set[int]:
        """A view's node is left out as an argument, since it is rebuilt on use once its base has changed."""
        seq, leaves = graph.seq, graph.leaves
        stack = [
            (node, seq[child])
            for node in graph.inner
            for child in graph.children[node]
            if seq[child] > seq[node] and child not in leaves and child not in undated
            if graph.operation(child) not in VIEW_NODES
        ]
        found: set[int] = set()
        while stack:
            node, earliest = stack.pop()
            if seq[node] < earliest and node not in found and self._key not in graph.raw[node].metadata:
                found.add(node)
                stack += [(parent, earliest) for parent in graph.parents[node]]
        return found

    def _apply_marks(self, graph: LiveGraph) -> None:
        for node in graph.inner:  # a node comes before those that can only be reached through it
            raw = graph.raw[node]
            mark = raw.metadata.get(self._key)
            if mark is not None and mark.numbers is not None:
                del raw.metadata[self._key]
                self._spread([raw], replace(mark, numbers=None), mark.covers)
        for node in graph.inner:
            raw = graph.raw[node]
            mark = raw.metadata.get(self._key)
            if mark is None:
                graph.seq[node] = self._clock.date_of(node_sequence_nr(raw))
            else:
                graph.seq[node] = mark.date_of(raw)
                if not mark.is_known:
                    graph.foreign.add(node)
        graph.oldest = min(graph.seq, default=graph.oldest)

    def _spread(self, roots: list[RawNode], mark: _Mark, belongs: Callable[[RawNode], bool]) -> None:
        """Mark the roots, and the nodes beneath them for as long as they may have been built along with them."""
        stack = list(roots)
        while stack:
            node = stack.pop()
            if node is None or type(node) is AccumulateGrad or self._key in node.metadata:
                continue
            if belongs(node) and not self._is_local(node):
                node.metadata[self._key] = mark
                stack += [child for child, _ in _deep.seen(node).next_functions]

    def _fits_the_tape(self, node: RawNode, since: int) -> bool:
        """Whether an operation since that date has built a node with this number, and perhaps of this kind."""
        date = self._clock.date_of(node_sequence_nr(node))
        op = self._origins.find(date) if date >= since else None
        return op is not None and (date < op.end - 1 or op.node_kind in (None, type(node)))

    def _is_dated(self, node: RawNode) -> bool:
        return self._key in node.metadata or self._is_local(node)

    def _is_local(self, node: RawNode) -> bool:
        """Whether an unmarked node is known to be this thread's: a watched pass ran it, or an operation returned it."""
        if is_stamped(node):
            return True
        op = self._origins.find(self._clock.date_of(node_sequence_nr(node)))
        result = op.handle.get() if op is not None and op.handle is not None else None
        return result is not None and tensors.node_of(result) is node
