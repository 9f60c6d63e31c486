"""DDP's broadcast of buffers as an in-place writer.

Some releases of torch count it as a write, and backward raises. Others hide it, and backward uses rank 0's values.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Evidence
from gradsan._kinds.inplace_overwrite import BufferBroadcast
from gradsan._model.backward_view import BackwardView
from gradsan._model.errors import Complaint
from gradsan._model.events import Broadcast

# Enough for a few forward calls of a model with a thousand buffers.
_MOST_KEPT = 4096


class Broadcasts:
    def __init__(self, evidence: Evidence) -> None:
        self._inspector = evidence.inspector
        self._names = evidence.names
        self.counted: deque[Broadcast] = deque(maxlen=_MOST_KEPT)
        self.hidden: dict[int | None, Broadcast] = {}  # the latest of each buffer in this window, by its address

    def add(self, changed: Sequence[Broadcast]) -> None:
        for one in changed:
            if one.counted:
                self.counted.append(one)
            else:
                self.hidden[one.write.address] = one

    def silent_overwrite(self, view: BackwardView) -> Diagnosis | None:
        """Look before a pass."""
        graph = view.graph
        newest = max(one.write.op.seq for one in self.hidden.values())
        for node in graph.older_than(newest):
            if node not in view.ran or graph.ignores_buffers(node):
                continue
            for saved in self._inspector.saved(graph, node):
                one = self.hidden.get(self._inspector.address(saved))
                if one is not None and graph.seq[node] < one.write.op.seq:
                    return self._diagnosis(view, node, [one], raises=False)
        return None

    def explain(self, view: BackwardView, complaint: Complaint) -> Diagnosis | None:
        graph = view.graph
        if not self.counted:
            return None
        for node in reversed(graph.by_age(graph.without_leaves(view.ran))):
            for tensor, other in self._inspector.overwritten(graph, node):
                if other != complaint:
                    continue
                writers = [one for one in self.counted if graph.seq[node] < one.write.op.seq and _fits(one, complaint)]
                if tensor is not None:
                    writers = [one for one in writers if one.write.address == self._inspector.address(tensor)]
                return self._diagnosis(view, node, writers, raises=True) if writers else None
        return None

    def _diagnosis(self, view: BackwardView, node: int, writers: list[Broadcast], raises: bool) -> Diagnosis:
        saver = view.origin(node)
        facts = BufferBroadcast(
            buffers=list(dict.fromkeys(one.buffer for one in writers)),
            saved=self._names.place(view.site_of(node)),
            by_batch_norm=saver is not None and saver.name == "batch_norm",
            written=self._names.place(writers[0].write.op.site),
            needed=self._names.place(view.site),
            iteration=view.run.iteration,
            raises=raises,
        )
        return Diagnosis(facts)


def _fits(broadcast: Broadcast, complaint: Complaint) -> bool:
    """Whether it was the first write to a tensor of that size after the version that was saved."""
    write = broadcast.write
    return math.prod(write.shape) == math.prod(complaint.shape) and write.version == complaint.expected + 1
