"""Overwrites that torch does not notice: through `.data`, or by NumPy in memory that a tensor shares."""

from __future__ import annotations

from typing import NamedTuple

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._kinds.inplace_overwrite import UnmarkedWrite
from gradsan._kinds.stepped_weights import UnmarkedUpdate
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Op
from gradsan._model.inspector import Extent, TensorId
from gradsan._rules import subjects

# Each tensor is read twice for its checksum, so their number and their elements are limited.
_MOST_TENSORS = 64
_MOST_ELEMENTS = 1 << 22


class _Exposure(NamedTuple):
    op: Op
    checksum: int


class UnmarkedWrites(Rule):
    needs_whole_iteration = True

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._exposures: dict[Extent, _Exposure] = {}  # the first of each tensor since the last pass

    def exposed(self, op: Op, tensor: TensorId) -> None:
        if len(self._exposures) >= _MOST_TENSORS or self._is_update(op):
            return
        extent = self.inspector.extent(tensor)
        if extent is None or extent.numel > _MOST_ELEMENTS or extent in self._exposures:
            return
        (checksum,) = self.inspector.checksums([tensor])
        if checksum is not None:
            self._exposures[extent] = _Exposure(op, checksum)

    def _is_update(self, op: Op) -> bool:
        """Whether it is a write after backward, when no graph is waiting."""
        passes = self.timeline.passes
        if op.leaves or op.cuts_history:
            return False
        return self.timeline.awaits_forward or (bool(passes) and passes[-1].end == op.seq)

    def pass_starts(self, view: BackwardView) -> None:
        if not self._exposures:
            return
        exposures, self._exposures = self._exposures, {}
        if view.run.call.internal:
            return
        for node in filter(view.ran.__contains__, view.graph.inner):
            for tensor in self.inspector.saved(view.graph, node):
                extent = self.inspector.extent(tensor)
                exposure = exposures.get(extent) if extent else None
                if exposure is not None and self._has_changed(view.graph.seq[node], tensor, exposure):
                    self.engine.report(Diagnosis(self._facts(view, node, exposure.op, tensor), subjects.of_pass(view)))
                    return

    def _has_changed(self, saved_on: int, tensor: TensorId, exposure: _Exposure) -> bool:
        inspector, op = self.inspector, exposure.op
        if op.live:
            is_exposed = op.seq <= saved_on < op.end
        else:
            # Changing an activation behind autograd's back is how straight-through estimators were once written.
            is_activation = inspector.describe(tensor).requires_grad and inspector.leaf_sharing(tensor) is None
            is_exposed = saved_on < op.seq and not is_activation
        return is_exposed and inspector.checksums([tensor])[0] not in (None, exposure.checksum)

    def window_closed(self) -> None:
        self._exposures.clear()

    def _facts(self, view: BackwardView, node: int, op: Op, tensor: TensorId) -> UnmarkedWrite:
        leaf = self.inspector.leaf_sharing(tensor)
        if leaf is not None:
            name = self.names.leaf(leaf)
        elif op.live:
            name = self.names.argument(op.site)
        else:
            name = self.names.assigned(op.site).name
        facts = UnmarkedUpdate if leaf is not None and leaf.parameter else UnmarkedWrite
        return facts(
            name=name,
            by_numpy=op.live,
            location=self.names.place(op.site),
            saved=self.names.place(view.site_of(node)),
            needed=self.names.place(view.site),
            iteration=view.run.iteration,
        )
