"""The live nodes behind a graph's snapshot, and the notes that we leave in them."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, compress
from typing import Any

from torch import Tensor

from gradsan._model.events import BackwardPass, Stamp
from gradsan._model.graph import Flow, Graph, LossUse, Tripwire
from gradsan._model.lazy import lazy
from gradsan._model.magnitudes import largest
from gradsan._model.operations.nodes import SLICE_ASSIGNMENT_NODE
from gradsan._model.paths import Holders, Path, paths_of
from gradsan._torch import private
from gradsan._torch.private import RawNode
from gradsan._torch.walk import walk
from gradsan._watch.readings import Reading, Readings

# Our keys in a node's `metadata`.
_STAMP = "gradsan.stamp"
_NAMES = "gradsan.names"
_TARGET = "gradsan.target"
_LOSS = "gradsan.loss"

_MOST_NAMED = 8  # tensors of one node whose names are kept; `unbind` may make thousands
_NEWEST = 2**64 - 1  # what PyTorch gives the nodes of leaves, which have no date
_operations: dict[str, str] = {}
# The handles of each tripwire's hooks.
_armed: weakref.WeakKeyDictionary[Tripwire, list[Any]] = weakref.WeakKeyDictionary()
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


def remove_tripwires() -> None:
    """Take the hooks away before a pass that would compile them. That pass may then run any of their nodes."""
    for wire, handles in list(_armed.items()):
        wire.tripped = True
        for handle in handles:
            handle.remove()
    _armed.clear()


class LiveGraph(Graph):
    def __init__(self, roots: Iterable[RawNode | None], ends_at: Callable[[RawNode], bool] | None = None) -> None:
        walked = walk(roots, ends_at)
        self.raw = raw = walked.nodes  # PyTorch's own nodes
        self.index = walked.numbers
        self.roots = walked.roots
        self.children = walked.children
        self.tensors = walked.leaves  # by node
        self.leaves = walked.leaves.keys()
        self.inner = walked.inner
        self.seq = list(map(private.node_sequence_nr, raw))  # `Dates.graph` turns these numbers into dates
        self.foreign = set()
        self.oldest = min(self.seq) if raw else _NEWEST
        self.new_stamp: Stamp | None = None  # on the nodes that no pass had run before this one
        self._probes: list[Any] = []

    @lazy
    def _notes(self) -> dict[int, dict[str, Any]]:
        return dict(zip(self.inner, map(_metadata, map(self.raw.__getitem__, self.inner)), strict=True))

    def read_stamps(self) -> dict[int, Stamp]:
        return {node: notes[_STAMP] for node, notes in self._notes.items() if _STAMP in notes}

    def read_kinds(self) -> list[type]:
        return list(map(type, self.raw))

    def operation(self, node: int) -> str:
        return operation(self.raw[node])

    def shapes(self, node: int) -> list[tuple[int, ...]]:
        return private.output_shapes(self.raw[node])

    def paths(self, node: int, output: int | None = None) -> list[Path]:
        return node_paths(self.raw[node], output)

    def has_names(self, node: int) -> bool:
        return has_names(self.raw[node])

    def outputs_used(self, node: int, users: list[int]) -> set[int]:
        edges = chain.from_iterable(self.raw[user].next_functions for user in users)
        return {output for child, output in edges if child is self.raw[node]}

    def is_target(self, node: int) -> bool:
        return _TARGET in self.raw[node].metadata

    def as_loss(self, node: int) -> LossUse | None:
        use: LossUse | None = self.raw[node].metadata.get(_LOSS)
        return use

    def custom_module(self, node: int) -> str | None:
        function = private.function_of(self.raw[node])
        return None if function is None else function.__module__

    def softmax_width(self, node: int) -> int | None:
        return private.softmax_width(self.raw[node])

    def ignores_buffers(self, node: int) -> bool:
        return private.ignores_running_statistics(self.raw[node])

    def saves(self, node: int) -> bool:
        return any(True for _ in private.saved(self.raw[node])) or self.operation(node) == SLICE_ASSIGNMENT_NODE

    def is_freed(self, node: int) -> bool:
        return any(state == "freed" for state, _ in private.saved(self.raw[node]))

    def saved(self, node: int) -> Iterator[Tensor]:
        return (tensor for _, tensor in private.saved(self.raw[node]) if tensor is not None)

    def stamp(self, nodes: set[int], run: BackwardPass) -> None:
        """Record that `run` ran these nodes."""
        freed_by = None if run.retains else run
        fresh = self.new_stamp = Stamp(run, run, freed_by)
        notes, stamps = self._notes, self.stamps
        for node in nodes:
            if node in notes:
                notes[node][_STAMP] = fresh
        if (loss := self.loss()) is not None:
            notes[loss][_LOSS] = LossUse(run, is_scaled=loss not in self.roots)
        if stamps:
            renewed = {old: Stamp(old.first, run, old.freed_by or freed_by) for old in set(stamps.values())}
            for node in stamps.keys() & nodes:
                notes[node][_STAMP] = renewed[stamps[node]]

    def mark_target(self, node: int) -> None:
        self.raw[node].metadata[_TARGET] = True

    def arm(self, nodes: Iterable[int]) -> Tripwire:
        wire = Tripwire()

        def trip(gradients: object) -> None:
            wire.tripped = True

        private.hide_from_compiler(trip.__code__)
        wire.handle = weakref.ref(trip)
        _armed[wire] = [self.raw[node].register_prehook(trip) for node in nodes]
        return wire

    def add_probes(self, nodes: Iterable[int], flow: Flow, readings: Readings, guarded: Callable[..., object]) -> None:
        """The flow is complete once the readings have been settled."""

        def note(node: int, leaving: list[Reading], entering: list[Reading]) -> None:
            flow.entering[node] = largest([reading.magnitude or 0.0 for reading in entering])
            flow.leaving[node] = [reading.magnitude or 0.0 for reading in leaving]

        def measure(node: int, wired: list[bool], leaving: Sequence[Any], entering: Sequence[Any]) -> None:
            used = list(map(readings.extremes, compress(leaving, wired)))
            readings.then(partial(note, node, used, list(map(readings.extremes, entering))))

        for node in nodes:
            raw = self.raw[node]
            wired = [child is not None for child, _ in raw.next_functions]
            self._probes.append(raw.register_hook(partial(guarded, measure, node, wired)))

    def remove_probes(self) -> None:
        while self._probes:
            self._probes.pop().remove()
