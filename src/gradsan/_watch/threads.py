"""Notice when threads share the parts of one iteration, so that no thread's record tells the whole story."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Leaf
from gradsan._watch.record import Record


class Threads:
    def __init__(self, on_split: Callable[[], None]) -> None:
        self.records: list[Record] = []
        self.is_split = False
        self._on_split = on_split

    def twins(self, record: Record, leaves: Iterable[Leaf]) -> list[Leaf]:
        """What the other threads know of the same tensors."""
        tapes = [other.tape for other in self.records if other is not record]
        if not tapes:
            return []
        keys = [id(leaf.handle()) for leaf in leaves]
        found = (tape.leaves.get(key) for tape in tapes for key in keys)
        return [twin for twin in found if twin is not None]

    def check_pass(self, record: Record, view: BackwardView) -> None:
        """The pass may go through a graph whose loss, or whose forward pass, another thread's record holds."""
        graph = view.graph
        if not graph.foreign or view.run.nested:
            return
        record.timeline.has_foreign_nodes = True
        loss_is_foreign = not graph.foreign.isdisjoint(graph.roots)
        used_elsewhere = any(twin.used >= 0 for twin in self.twins(record, view.leaves.values()))
        if loss_is_foreign or used_elsewhere:
            self._split()

    def check_update(self, record: Record, leaves: Iterable[Leaf]) -> None:
        """The update may be applying gradients that only another thread's passes have computed."""
        if len(self.records) > 1:
            unreached = [leaf for leaf in leaves if leaf.reached < 0 and leaf.handle.grad() is not None]
            if any(twin.reached >= 0 for twin in self.twins(record, unreached)):
                self._split()

    def _split(self) -> None:
        if not self.is_split:
            self.is_split = True
            for record in list(self.records):
                record.timeline.is_split = True
            self._on_split()
