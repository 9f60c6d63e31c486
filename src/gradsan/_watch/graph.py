"""A graph, walked once without recursion. Nodes are indices into its lists."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, ClassVar

from torch import Tensor

from gradsan import _deep
from gradsan._model.events import BackwardPass, Stamp
from gradsan._model.lazy import lazy
from gradsan._model.paths import Holders, Path, paths_of
from gradsan._torch import private
from gradsan._torch.private import AccumulateGrad, RawNode
from gradsan._watch import tensors

# Our keys in a node's `metadata`.
_STAMP = "gradsan.stamp"
_NAMES = "gradsan.names"
_TARGET = "gradsan.target"

# Operations whose result is a window on their argument, and so follows its changes.
VIEWS = frozenset(
    [
        "Alias",
        "AsStrided",
        "Diagonal",
        "Expand",
        "Permute",
        "ReshapeAlias",
        "Select",
        "Slice",
        "Split",
        "SplitWithSizes",
        "Squeeze",
        "T",
        "Transpose",
        "Unbind",
        "Unfold",
        "Unsqueeze",
        "View",
    ]
)
_MOST_ASKED = 500  # nodes in each part of a sample, which keeps asking within some milliseconds
_MOST_NAMED = 8  # tensors of one node whose names are kept; `unbind` may make thousands
_NEWEST = 2**64 - 1  # what PyTorch gives the nodes of leaves, which have no date
_operations: dict[str, str] = {}
_metadata = operator.attrgetter("metadata")


def operation(node: RawNode) -> str:
    """`Mul` for a MulBackward0."""
    kind = type(node).__name__
    if kind not in _operations:
        _operations[kind] = kind.rstrip("0123456789").removesuffix("Backward")
    return _operations[kind]


def remember_name(node: RawNode, holders: Holders, tensor: Tensor) -> None:
    """Note, for as long as the node lives, who held one of its tensors during a search."""
    names, key = node.metadata.setdefault(_NAMES, {}), (id(tensor), tensor.output_nr)
    if key in names or len(names) < _MOST_NAMED:
        names[key] = [*names.get(key, ())[:1], holders]


def node_paths(node: RawNode, output: int | None = None) -> list[Path]:
    """The names that the node's tensors, or that one of its outputs, had whenever a search met them."""
    names: dict[tuple[int, int], list[Holders]] = node.metadata.get(_NAMES, {})
    sightings = []
    for (key, position), searches in names.items():
        if output in (None, position):
            sightings += [(holders, key) for holders in searches]
    return paths_of(sightings)


def is_stamped(node: RawNode) -> bool:
    return _STAMP in node.metadata


def has_names(node: RawNode) -> bool:
    return _NAMES in node.metadata


class Tripwire:
    """Tells whether any pass, watched or not, has run some nodes, and whether they still exist."""

    _armed: ClassVar[weakref.WeakSet[Tripwire]] = weakref.WeakSet()

    def __init__(self, nodes: Iterable[RawNode]) -> None:
        def trip(gradients: object) -> None:
            self.tripped = True

        private.hide_from_compiler(trip.__code__)
        self.tripped = False
        self._hook = weakref.ref(trip)
        self._handles = [node.register_prehook(trip) for node in nodes]
        self._armed.add(self)

    @property
    def alive(self) -> bool:
        return self._hook() is not None

    @classmethod
    def remove_all(cls) -> None:
        """Take the hooks away before a pass that would compile them. That pass may then run any of their nodes."""
        for wire in list(cls._armed):
            wire.tripped = True
            for handle in wire._handles:
                handle.remove()
        cls._armed.clear()


class Graph:
    """It holds the nodes, so it must not outlive the call that looks at them."""

    def __init__(self, roots: Iterable[RawNode | None]) -> None:
        index: dict[RawNode, int] = {}
        self.roots = [index.setdefault(root, len(index)) for root in roots if root is not None]
        raw = list(index)
        children: list[list[int]] = []
        leaves: dict[int, Tensor] = {}
        inner: list[int] = []
        for node in raw:  # grows as it is read
            found = []
            if type(node) is AccumulateGrad:
                leaves[len(children)] = node.variable
            else:
                inner.append(len(children))
                for child, _ in node.next_functions:
                    if child is not None:
                        position = index.setdefault(child, len(raw))
                        if position == len(raw):
                            raw.append(child)
                        found.append(position)
            children.append(found)
        _deep.walked(raw)
        self._last_below: tuple[frozenset[int], set[int]] | None = None
        self.raw = raw  # PyTorch's own nodes
        self.index = index
        self.children = children  # the nodes that made each one's arguments
        self.leaves = leaves
        self.inner = inner  # the nodes of operations: all but the leaves'
        # PyTorch's numbers, which `Dates.graph` turns into dates. A leaf's node has none, and counts as the newest.
        self.seq = list(map(private.node_sequence_nr, raw))
        self.foreign: set[int] = set()  # the nodes that a thread of the program's is known to have built for this one
        self.oldest = min(self.seq) if raw else _NEWEST

    def __len__(self) -> int:
        return len(self.raw)

    @lazy
    def parents(self) -> list[list[int]]:
        parents: list[list[int]] = [[] for _ in self.raw]
        for node, children in enumerate(self.children):
            for child in children:
                parents[child].append(node)
        return parents

    @lazy
    def stamps(self) -> dict[int, Stamp]:
        """What earlier watched passes left on the nodes."""
        return {node: notes[_STAMP] for node, notes in self._notes.items() if _STAMP in notes}

    @lazy
    def _notes(self) -> dict[int, dict[str, Any]]:
        return dict(zip(self.inner, map(_metadata, map(self.raw.__getitem__, self.inner)), strict=True))

    def operation(self, node: int) -> str:
        return operation(self.raw[node])

    def shapes(self, node: int) -> list[tuple[int, ...]]:
        return private.output_shapes(self.raw[node])

    def below(self, starts: Iterable[int], stop: Collection[int] = ()) -> set[int]:
        """The nodes that `starts` were made from, and `starts` themselves, never entering `stop`."""
        if stop:
            return _reach(starts, self.children, stop)
        key = frozenset(starts)
        if self._last_below is None or key != self._last_below[0]:  # a diagnosis asks for one history several times
            self._last_below = key, _reach(key, self.children, ())
        return set(self._last_below[1])

    def above(self, starts: Iterable[int], stop: Collection[int] = ()) -> set[int]:
        return _reach(starts, self.parents, stop)

    def frontier(self, inside: set[int], among: set[int]) -> list[int]:
        """The nodes `inside` at which a pass over `among` enters, the newest first."""
        reached = chain(self.roots, chain.from_iterable(map(self.children.__getitem__, among - inside)))
        entries = (among & inside).intersection(reached)
        return sorted(entries, key=self.seq.__getitem__, reverse=True)

    def stamp(self, nodes: set[int], run: BackwardPass) -> Stamp:
        """Record that `run` ran these nodes."""
        freed_by = None if run.retains else run
        fresh = Stamp(run, run, freed_by)
        notes, stamps = self._notes, self.stamps
        for node in nodes:
            if node in notes:
                notes[node][_STAMP] = fresh
        if stamps:
            renewed = {old: Stamp(old.first, run, old.freed_by or freed_by) for old in set(stamps.values())}
            for node in stamps.keys() & nodes:
                notes[node][_STAMP] = renewed[stamps[node]]
        return fresh

    def paths(self, node: int) -> list[Path]:
        return node_paths(self.raw[node])

    def outputs_used(self, node: int, users: Iterable[int]) -> set[int]:
        """Which of the node's results these parents were given."""
        edges = chain.from_iterable(self.raw[user].next_functions for user in users)
        return {output for child, output in edges if child is self.raw[node]}

    def mark_target(self, node: int) -> None:
        self.raw[node].metadata[_TARGET] = True

    def is_target(self, node: int) -> bool:
        """Whether a watched pass has differentiated for the node's tensor."""
        return _TARGET in self.raw[node].metadata

    def is_custom(self, node: int) -> bool:
        return private.function_of(self.raw[node]) is not None

    def is_reusable(self, node: int) -> bool:
        """Whether the node is a view, or one of our primitives: neither goes stale."""
        function = private.function_of(self.raw[node])
        return self.operation(node) in VIEWS if function is None else function.__module__.startswith("gradsan.")

    def is_freed(self, node: int) -> bool:
        return any(state == "freed" for state, _ in private.saved(self.raw[node]))

    def freed(self, nodes: Sequence[int]) -> set[int]:
        """Those of the nodes that are freed; of very many, a sample."""
        return _sampled(self.is_freed, nodes)

    def saving(self, nodes: Sequence[int]) -> set[int]:
        return _sampled(self.saves, nodes)

    def saves(self, node: int) -> bool:
        """Whether the node has, or had, values for a backward to free."""
        return any(True for _ in private.saved(self.raw[node])) or self.operation(node) == "CopySlices"

    def saved(self, node: int) -> Iterator[Tensor]:
        return (tensor for _, tensor in private.saved(self.raw[node]) if tensor is not None)

    def saved_bytes(self, nodes: Iterable[int], also: Iterable[Tensor] = ()) -> int:
        """The memory that these nodes keep for backward, less the leaves', which live anyway."""
        seen = {None, *map(tensors.address, self.leaves.values())}
        total = 0
        for tensor in chain(also, chain.from_iterable(map(self.saved, nodes))):
            if (address := tensors.address(tensor)) not in seen:
                seen.add(address)
                total += tensors.stored_bytes(tensor)
        return total

    def shares_history(self) -> bool:
        """Whether the first root and the last have an operation in common."""
        first, last = (self.below([root]) for root in (self.roots[0], self.roots[-1]))
        return bool((first & last) - self.leaves.keys())

    def tripwire(self, nodes: Iterable[int]) -> Tripwire:
        return Tripwire(self.raw[node] for node in nodes)


def _sampled(test: Callable[[int], bool], nodes: Sequence[int]) -> set[int]:
    """Reading what a node saved is slow. Both ends and a spread are enough to find a cause, if any of them passes."""
    stride = len(nodes) // _MOST_ASKED
    if stride > 2:
        odd_stride = stride | 1  # an even one would meet the same operation in each turn of many loops
        sample = [*nodes[:_MOST_ASKED], *nodes[::odd_stride], *nodes[-_MOST_ASKED // 5 :]]
        if found := set(filter(test, sample)):
            return found
    return set(filter(test, nodes))


def _reach(starts: Iterable[int], edges: list[list[int]], stop: Collection[int]) -> set[int]:
    found = {node for node in starts if node not in stop}
    queue = list(found)
    for node in queue:  # grows as it is read
        for other in edges[node]:
            if other not in found and other not in stop:
                found.add(other)
                queue.append(other)
    return found
