"""Tape what the threads of `nn.DataParallel` compute, on the tape of the thread that waits for them.

The replicas keep their threads and run side by side; only our notes are taken in turn. Each thread numbers its nodes
from 0, so each is given a block of dates. That is done in unwatched iterations too, so that a node has the same
position in every iteration.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor

from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Leaf, Op
from gradsan._model.sites import Site
from gradsan._torch import private
from gradsan._watch import tensors
from gradsan._watch.graph import LiveGraph
from gradsan._watch.guard import Guard
from gradsan._watch.mode import Mode
from gradsan._watch.operands import OperandReader
from gradsan._watch.record import Record
from gradsan._watch.roles import Role
from gradsan._watch.tape_writer import TapeWriter

# More nodes than one forward pass can build.
_BLOCK = 1 << 32


class Replication:
    """One forward pass of all replicas."""

    def __init__(self, record: Record, guard: Guard, replicas: int) -> None:
        self.record = record
        self.guard = guard
        self.lock = threading.RLock()
        first = record.clock.reserve(replicas * _BLOCK)
        self.starts = range(first, first + replicas * _BLOCK, _BLOCK)
        self._copies: list[Tensor] = []

    def enter_copies(self, held: Iterable[Tensor]) -> None:
        """For the time of the forward pass, a parameter's copies count as the parameter itself."""
        tape = self.record.tape
        originals: dict[private.RawNode, list[Tensor | None]] = {}
        for copy in held:
            node = tensors.node_of(copy, current=True)
            if node is None or not private.is_replication(node) or id(copy) in tape.leaves:
                continue
            if node not in originals:
                originals[node] = [getattr(child, "variable", None) for child, _ in node.next_functions]
            original = originals[node][copy.output_nr % len(originals[node])]
            if original is not None:
                self._copies.append(copy)
                tape.values.pop(id(copy), None)
                tape.leaves[id(copy)] = tape.leaf(original)

    def forget_copies(self) -> None:
        while self._copies:
            self.record.tape.leaves.pop(id(self._copies.pop()), None)

    def date_outputs(self, outputs: Iterable[object]) -> None:
        for start, output in zip(self.starts, outputs, strict=False):
            parts = dict.values(output) if issubclass(type(output), dict) else [output]  # type: ignore[arg-type]
            for tensor in tensors.tensors_in(parts):
                self.record.tape.dates.replica_returned(tensors.node_of(tensor), start)


class ReplicaMode(Mode):
    """Make it in the replica's thread."""

    def __init__(self, replication: Replication, position: int) -> None:
        record = replication.record
        self.operands = OperandReader(record)
        super().__init__(record, replication.guard, _leave_window_open, self.operands)
        self._writer = _ReplicaWriter(replication, position)


def _leave_window_open() -> None:
    """Only the thread that has opened a window closes it."""


class _ReplicaWriter(TapeWriter):
    def __init__(self, replication: Replication, position: int) -> None:
        super().__init__(replication.record)
        self._lock = replication.lock
        self._start = self._last_end = replication.starts[position]
        # One line meets one leaf once in each replica, and only the first may take that for a round of a loop.
        self._uses: dict[tuple[Site, Leaf], tuple[int, int]] = self._tape.uses if position == 0 else {}

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Have the record to this thread alone, with this thread's dates."""
        tape = self._tape
        with self._lock, self._clock.counting_from(self._start):
            last_end, uses = tape.last_end, tape.uses
            try:
                tape.last_end, tape.uses = self._last_end, self._uses
                yield
            finally:
                self._last_end = tape.last_end
                tape.last_end, tape.uses = last_end, uses

    def note_setting(self, role: Role, args: tuple[Any, ...], frame: FrameType) -> None:
        with self._turn():
            super().note_setting(role, args, frame)

    def begin(self, role: Role, arguments: tuple[Any, ...], frame: FrameType) -> tuple[Op, list[Tensor]]:
        with self._turn():
            self._date(tensors.tensors_in(arguments), are_new=False)  # a custom Function's node shows only now
            op, given = super().begin(role, arguments, frame)
            op.seq = op.end = self._start + private.sequence_nr()
            return op, given

    def finish(
        self, op: Op, role: Role, given: list[Tensor], args: Any, kwargs: Any, result: Any, frame: FrameType
    ) -> None:
        with self._turn():
            if self._start + private.sequence_nr() > op.seq:
                arguments = set(map(id, given))
                self._date([one for one in tensors.tensors_in([result]) if id(one) not in arguments], are_new=True)
                self._date(given[:1], are_new=False)
            super().finish(op, role, given, args, kwargs, result, frame)

    def _date(self, made: list[Tensor], are_new: bool) -> None:
        nodes = [tensors.node_of(tensor, current=are_new) for tensor in made]
        self._tape.dates.replica_built(nodes, self._start, private.sequence_nr())


def leave_out_unused(graph: LiveGraph, view: BackwardView) -> None:
    """One node copies all parameters, and gives zeros to those whose copies the loss does not depend on."""
    unused: set[int] = set()
    used: set[int] = set()
    copying = {node for node in graph.inner if private.is_replication(graph.raw[node])}
    for node in copying:
        edges = graph.raw[node].next_functions
        positions = {output % len(edges) for output in graph.outputs_used(node, list(set(graph.parents[node])))}
        for position, (child, _) in enumerate(edges):
            if child is not None:
                (used if position in positions else unused).add(graph.index[child])
    unreached = {node for node in unused - used if node in graph.leaves and copying.issuperset(graph.parents[node])}
    if unreached:
        view.ran = view.ran - unreached
        view.reached = {node: leaf for node, leaf in view.reached.items() if node not in unreached}
