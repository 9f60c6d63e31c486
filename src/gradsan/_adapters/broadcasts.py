"""DDP's broadcast of buffers as an in-place writer.

Some releases of torch count it as a write, and backward raises. Others hide it, and backward uses rank 0's values.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

import torch
from torch import Tensor

from gradsan._adapters import private
from gradsan._adapters.adapter import Adapter
from gradsan._findings import Finding, Fix
from gradsan._model.events import Op, Write
from gradsan._rules.finding_store import FindingStore
from gradsan._rules.overwrites import parse_complaint
from gradsan._source.naming import events, in_iteration, line_of
from gradsan._torch.private import overwritten, version
from gradsan._watch import tensors
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.recorder import Recorder
from gradsan._words import quoted


@dataclass(frozen=True)
class _Broadcast:
    name: str
    write: Write
    counted: bool  # whether it raised the buffer's version


class Broadcasts(Adapter):
    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        super().__init__(recorder, finding_store)
        self._recent: deque[_Broadcast] = deque(maxlen=4096)
        self._synced: dict[int, int] = {}  # by the module's id, the count of passes at its last broadcast
        self._pending: Finding | None = None

    def before_broadcast(self, module: torch.nn.Module, frame: FrameType) -> Callable[[], None] | None:
        """Returns what to call afterwards. Between watched turns, only a second forward before backward is noted."""
        recorder = self.recorder
        again, self._synced[id(module)] = self._synced.get(id(module)) == recorder.pass_count, recorder.pass_count
        if not (recorder.watching or again):
            return None
        site, measured = recorder.sites.here(frame), recorder.watching
        before = [
            (name, buffer, version(buffer), _checksum(buffer) if measured else None)
            for name, buffer in module.named_buffers()
            if tensors.address(buffer)
        ]

        def after() -> None:
            op = self.tape.new_op("broadcast", site)
            for name, buffer, earlier, checksum in before:
                counted = version(buffer) != earlier
                if counted or (measured and checksum != _checksum(buffer)):
                    write = Write(op, tensors.address(buffer), version(buffer), tuple(buffer.shape))
                    self._recent.append(_Broadcast(name, write, counted))
                    if counted:
                        self.tape.writes.append(write)

        return after

    def pass_starts(self, view: BackwardView) -> None:
        self._pending = None
        if not self._recent:
            return
        graph, hidden = view.graph, {one.write.address: one for one in self._recent if not one.counted}
        if not hidden:
            return
        newest = max(one.write.op.seq for one in hidden.values())
        for node in graph.inner:
            if graph.seq[node] >= newest or node not in view.ran or private.ignores_running_statistics(graph.raw[node]):
                continue
            for saved in graph.saved(node):
                if (one := hidden.get(tensors.address(saved))) and graph.seq[node] < one.write.op.seq:
                    self._pending = self._finding(view, node, [one], raised=False)
                    return

    def pass_ended(self, view: BackwardView) -> None:
        finding, self._pending = self._pending, None
        if finding is not None:
            self.finding_store.add(finding)

    def window_closed(self) -> None:
        self._recent = deque((one for one in self._recent if one.counted), self._recent.maxlen)

    def pass_failed(self, view: BackwardView, error: RuntimeError) -> None:
        self._pending = None
        if not self._recent or (complaint := _complaint(str(error))) is None:
            return
        graph = view.graph
        for node in sorted(view.ran - graph.leaves.keys(), key=graph.seq.__getitem__, reverse=True):
            for tensor, text in overwritten(graph.raw[node]):
                if _complaint(text) != complaint:
                    continue
                writers = [
                    one
                    for one in self._recent
                    if one.counted
                    and graph.seq[node] < one.write.op.seq
                    and (math.prod(one.write.shape), one.write.version - 1) == complaint
                    and (tensor is None or tensors.address(tensor) == one.write.address)
                ]
                self._pending = self._finding(view, node, writers, raised=True) if writers else None
                return

    def reword(self, findings: list[Finding], raised: bool) -> list[Finding]:
        """A graph from an earlier iteration is the cause whoever overwrote it, so only two kinds give way."""
        ours, self._pending = (self._pending, None) if raised else (None, self._pending)
        if ours is None or any(one.kind not in ("inplace-overwrite", "unexplained-error") for one in findings):
            return findings
        return [ours]

    def _finding(self, view: BackwardView, node: int, writers: list[_Broadcast], raised: bool) -> Finding:
        run, op, saver = view.run, writers[0].write.op, view.origin(node)
        names = list(dict.fromkeys(one.name for one in writers))
        location, built = self.names.place(op.site), self.names.place(saver.site if saver else None)
        subject = f"the buffer `{names[0]}`" if len(names) == 1 else f"one of the buffers {quoted(names)}"
        notes = ["DistributedDataParallel copies rank 0's buffers over every rank's as each forward call starts"]
        if not raised:
            notes.append("nothing raises: backward uses rank 0's values, and this rank's forward pass used others")
        return Finding(
            kind="inplace-overwrite",
            severity="error" if raised else "warning",
            message=f"DDP's broadcast overwrites {subject}, but backward needs its earlier value",
            name=names[0] if len(names) == 1 else None,
            location=location,
            names=tuple(names),
            events=events(
                ("built", built, run.iteration, "saved for backward by an earlier forward call"),
                ("overwritten", location, run.iteration, "overwritten by the broadcast that starts this call"),
                ("needed", self.names.place(run.call.site), run.iteration, "needed" + in_iteration(run.iteration)),
            ),
            notes=tuple(notes),
            fix=_fix(saver, line_of(built, location) if built else "the forward pass"),
            alternatives=(
                Fix("manual", "", "if each rank may keep buffers of its own, give DDP `broadcast_buffers=False`"),
                Fix("manual", "", "if the inputs can share a batch, `torch.cat` them and call the model once"),
            ),
        )


def _fix(saver: Op | None, line: str) -> Fix:
    if saver is not None and saver.name == "batch_norm":
        action = "to leave the statistics alone, run the later calls of an iteration through `model.module`"
        return Fix("manual", "only DDP's own call broadcasts, and one such call prepares the averaging", action)
    why = "the forward pass computes the same values, and the buffers stay in step across ranks"
    return Fix("copy", why, f"to keep the saved value, use a `.clone()` of the buffer in {line}")


def _complaint(text: str) -> tuple[int, int] | None:
    """The size of the tensor that PyTorch complains of, and the version that it expected."""
    complaint = parse_complaint(text)
    return None if complaint is None else (math.prod(complaint.shape), complaint.expected)


def _checksum(buffer: Tensor) -> int | None:
    if not tensors.is_readable(buffer) or buffer.is_complex() or buffer.is_quantized:
        return None
    return tensors.checksum(buffer.detach())
