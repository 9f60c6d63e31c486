"""All that is known about one thread's training: its ledger, its tape, and the program's names for its tensors."""

from __future__ import annotations

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradsan._model.events import Leaf, Op, OptimizerRecord
from gradsan._model.schedule import Schedule
from gradsan._model.sites import Site
from gradsan._source.files import Source
from gradsan._watch import graph, tensors
from gradsan._watch.heap_search import HeapSearch
from gradsan._watch.ledger import Ledger
from gradsan._watch.sites import Sites
from gradsan._watch.tape import Tape

# How many objects a search for names may visit. The quick one takes some tens of milliseconds, and may be routine.
QUICK_SEARCH = 30_000
FULL_SEARCH = 200_000
# How often one line's use of an old graph, or one rule's wish for another look, is followed up before it is routine.
_FREE_SEARCHES = 3
_FREE_LOOKS = 4


class Record(Ledger, ABC):
    def __init__(self, sites: Sites, source: Source, schedule: Schedule, namespaces: list[dict[str, Any]]) -> None:
        """`namespaces` are globals to search even when no frame runs in them."""
        super().__init__(sites, schedule)
        self.source = source
        self.tape = Tape(self)
        self.final_frames: list[FrameType] | None = None  # stand in for the running ones once the program has ended
        self._namespaces = namespaces
        self._searched_at = -1

    @abstractmethod
    def tell(self, event: str, *details: object) -> None:
        """Call the method of that name on each observer."""

    @abstractmethod
    def guarded(self, function: Callable[..., object], *args: Any) -> object:
        """Run our code from a hook of ours, so that no fault in it reaches the program."""

    @abstractmethod
    def leaf_written(self, leaf: Leaf, op: Op) -> None:
        """A taped operation has changed a leaf's values."""

    @abstractmethod
    def optimizer_died(self, key: int, ref: object) -> None:
        """The optimizer with that id is being destroyed."""

    def watch_on(self) -> None:
        """A rule has a suspicion, and needs the next turn too."""
        self.schedule.extend(self.turn)

    def watch_again(self, occasion: object) -> None:
        """After a window: a rule needs one more turn, unless it asks for that all the time."""
        if self.schedule.is_rare(occasion, _FREE_LOOKS):
            self.schedule.open(self.turn + 1, 1)

    def optimizer_record(self, optimizer: Optimizer, refresh: bool = True) -> OptimizerRecord:
        """The record of an optimizer. With `refresh`, its parameters are read again."""
        record = self.optimizers.get(id(optimizer))
        if record is None:
            ref = weakref.ref(optimizer, partial(self.optimizer_died, id(optimizer)))
            record = self.optimizers[id(optimizer)] = OptimizerRecord(ref)
        if refresh or not record.leaves:
            self._read_parameters(optimizer, record)
        return record

    def _read_parameters(self, optimizer: Optimizer, record: OptimizerRecord) -> None:
        groups = vars(optimizer).get("param_groups", ())
        given = tensors.tensors_in([group.get("params") for group in groups])
        leaves = self.tape.leaves_of(list(filter(tensors.requires_grad, given)))
        if leaves == record.leaves:
            return
        for leaf in leaves:
            if record not in leaf.optimizers:
                alive = [other for other in leaf.optimizers if other.ref() is not None]
                leaf.optimizers = [*alive, record]
        record.leaves = leaves

    def old_graph_used(self, site: Site) -> None:
        """A graph from before the last pass is being used. Learn its names now, before they are rebound."""
        if self._searched_at != self.moment and self.schedule.is_rare((site, "carried"), _FREE_SEARCHES):
            self._searched_at = self.moment
            self.search(QUICK_SEARCH)

    def search(self, budget: int = FULL_SEARCH, gentle: bool = False) -> HeapSearch:
        """Find the live tensors, and leave their names with their nodes and leaves."""
        frames = self.final_frames
        if frames is None:
            frames = self.sites.frames(sys._getframe())
        heap = HeapSearch(frames, budget, self._namespaces, gentle)
        holders = heap.holders
        for tensor in heap.tensors:
            if (node := self.tape.node_of(tensor)) is not None:
                graph.remember_name(node, holders, tensor)
            elif (tensor.requires_grad or id(tensor) in self.tape.leaves) and tensors.is_leaf(tensor):
                leaf = self.tape.leaf(tensor)
                leaf.sightings = [*leaf.sightings[:1], (holders, id(tensor))]
        for optimizer in heap.optimizers:
            record = self.optimizer_record(optimizer)
            record.sightings = [*record.sightings[:1], (holders, id(optimizer))]
        return heap

    def live_results(self) -> list[tuple[Tensor, Op]]:
        """The live tensors that taped operations gave a graph."""
        results = []
        for value in list(self.tape.values.values()):
            if value.op.live:
                tensor = value.get()
                if tensor is not None and tensor.requires_grad:
                    results.append((tensor, value.op))
        return results
