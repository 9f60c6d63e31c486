"""Overwrites that torch does not notice: through `.data`, or by NumPy in memory that a tensor shares."""

from __future__ import annotations

from torch import Tensor

from gradsan._findings import Finding, Fix
from gradsan._model.events import Op
from gradsan._rules import subjects
from gradsan._rules.finding_store import FindingStore
from gradsan._rules.rule import Rule
from gradsan._source.naming import events
from gradsan._watch import tensors
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.recorder import Recorder

_MOST = 64  # tensors whose values are remembered from one pass to the next
_LARGEST = 1 << 22  # elements


class UnmarkedWrites(Rule):
    needs_whole_iteration = True

    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        super().__init__(recorder, finding_store)
        self._before: dict[tuple[int | None, int, int], tuple[Op, int]] = {}  # the first exposure, and a checksum

    def exposed(self, op: Op, tensor: Tensor) -> None:
        values, passes = tensors.values_of(tensor), self.recorder.passes
        is_write = not op.leaves and not op.cuts_history
        if values is None or values.numel() > _LARGEST or len(self._before) >= _MOST:
            return
        if is_write and (self.recorder.awaits_forward or (passes and passes[-1].end == op.seq)):
            return  # an update after backward: no graph is waiting
        if _key(tensor) not in self._before:
            self._before[_key(tensor)] = op, tensors.checksum(values)

    def pass_starts(self, view: BackwardView) -> None:
        if not self._before:
            return
        before, self._before = self._before, {}
        graph = view.graph
        if view.run.internal:
            return
        for node in graph.inner:
            if node not in view.ran:
                continue
            for tensor in graph.saved(node):
                op, checksum = before.get(_key(tensor), (None, 0))
                if op is None or (values := tensors.values_of(tensor)) is None:
                    continue
                borrowed = op.live and op.seq <= graph.seq[node] < op.end
                # Changing an activation behind autograd's back is how straight-through estimators were once written.
                written = (
                    not op.live
                    and graph.seq[node] < op.seq
                    and (not tensor.requires_grad or self.tape.leaf_sharing(tensor))
                )
                if (borrowed or written) and tensors.checksum(values) != checksum:
                    self.finding_store.add(self._finding(view, node, op, tensor), subjects.of_pass(view))
                    return

    def window_closed(self) -> None:
        self._before.clear()

    def _finding(self, view: BackwardView, node: int, op: Op, tensor: Tensor) -> Finding:
        leaf, origin, run = self.tape.leaf_sharing(tensor), view.origin(node), view.run
        location = self.names.place(op.site)
        if leaf is not None:
            name = self.names.leaf(leaf)
        else:
            name = self.names.argument(op.site) if op.live else self.names.assigned(op.site).name
        subject = f"`{name}`" if name else "a tensor"
        if op.live:
            message = f"{subject} shares memory with an array that is changed before backward"
            fix = Fix(
                "copy",
                "`from_numpy` and `as_tensor` do not copy",
                "to keep its values, make it with `torch.tensor(array)`",
            )
        else:
            message = f"{subject} is changed through `.data`, but backward needs its earlier value"
            fix = Fix(
                "reorder",
                "`.data` only hides the write from autograd",
                "to finish with the graph first, write after backward",
            )
        return Finding(
            kind="stepped-weights" if leaf is not None and leaf.parameter else "inplace-overwrite",
            severity="warning",
            message=message,
            name=name,
            location=location,
            names=(name,) if name else (),
            events=events(
                ("built", self.names.place(origin.site) if origin else None, run.iteration, "saved for backward"),
                ("overwritten", None if op.live else location, run.iteration, "overwritten"),
                ("needed", self.names.place(run.call.site), run.iteration, "finds other values"),
            ),
            notes=(
                "nothing raises, because torch does not see this write; the gradient is computed from the new values",
            ),
            fix=fix,
        )


def _key(tensor: Tensor) -> tuple[int | None, int, int]:
    address = tensors.address(tensor)
    return (address, int(tensor.storage_offset()), tensor.numel()) if address and not tensor.is_nested else (None, 0, 0)
