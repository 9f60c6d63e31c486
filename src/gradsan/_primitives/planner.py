"""Finding out how to cut a chunk that holds more than tensors.

Only `step` knows whether a list has an entry for each step, or whether a number is the time at which the chunk
starts. So it is asked: a plan is right if the two parts give what the whole chunk gives.
"""

from __future__ import annotations

import math
import warnings
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from gradsan._primitives import chunks, nests, replay
from gradsan._primitives.chunks import Cut, Plan
from gradsan._primitives.replay import Step
from gradsan._primitives.snapshots import Frozen, Snapshot

_CANNOT_CUT = (
    "gradsan.tbptt must run this chunk in two parts, of {cut.head} and {cut.tail} steps, and that changes what `step` "
    "computes. If the chunk holds a value that refers to its start, such as a time, an index or a flag, give that an "
    "entry for each step; if it holds a list with a tensor for each step, stack those. Or give all chunks one "
    "length, and make k2 a multiple of it"
)
_CANNOT_CHECK = (
    "gradsan.tbptt must run each chunk in two parts, and cannot check how to cut what is not a tensor, since `step` "
    "does not give the same result twice. It cuts what has as many entries as the chunk has steps, and gives the rest "
    "to both parts. To be sure, put what belongs to single steps in tensors, and keep the rest out of the chunk"
)

_PLACEHOLDER = torch.empty(0, device="cpu")  # Stands for each tensor when the rest of two chunks is compared.


class _Choice(NamedTuple):
    cut: Cut
    data: Frozen  # The chunk without its tensors.
    plan: Plan


class Planner:
    """Chooses plans for one `step`."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._last: _Choice | None = None
        self._has_warned = False

    def plan(self, chunk: Snapshot, state: Snapshot, cut: Cut) -> Plan:
        nest = chunk.restored()
        if not chunks.needs_plan(nest, cut):
            return chunks.TENSORS_ONLY
        data = Frozen(nests.mapped(nest, lambda tensor: _PLACEHOLDER))
        if self._last is not None and self._last.cut == cut and self._last.data.equals(data):
            return self._last.plan
        plans = chunks.plans(nest, cut)
        if self._last is not None and self._last.plan in plans and self._last.cut == cut:
            plans.remove(self._last.plan)
            plans.insert(0, self._last.plan)
        plan = self._chosen(_Trial(self._step, chunk, state, cut), plans)
        self._last = _Choice(cut, data, plan)
        return plan

    def _chosen(self, trial: _Trial, plans: list[Plan]) -> Plan:
        whole = trial.whole()
        runnable = []
        for plan in plans:
            parts = trial.in_parts(plan)
            if parts is None:
                continue
            if whole is not None and _reproduces(parts, whole, trial.cut):
                return plan
            runnable.append(plan)
        if whole is not None and trial.is_repeatable():
            raise ValueError(_CANNOT_CUT.format(cut=trial.cut))

        # With no axis to choose and no sign yet that the data varies, there is nothing to doubt.
        is_doubtful = len(plans) > 1 or (self._last is not None and self._last.cut == trial.cut)
        if runnable and is_doubtful and not self._has_warned:
            self._has_warned = True
            warnings.warn(_CANNOT_CHECK, RuntimeWarning, stacklevel=2)
        # If `step` raises under every plan, the real run shows why.
        return runnable[0] if runnable else plans[0]


class _Result(NamedTuple):
    outputs: list[Tensor]
    state: list[Tensor]


class _Trial:
    """Runs `step` on copies of one chunk and state, and leaves no trace. A run that raises gives None."""

    def __init__(self, step: Step, chunk: Snapshot, state: Snapshot, cut: Cut) -> None:
        chunk.require_repeatable()
        state.require_repeatable()
        self.cut = cut
        self._step = step
        self._chunk = chunk
        self._state = state

    def whole(self) -> _Result | None:
        try:
            with self._rehearsal():
                return self._run_whole()
        except Exception:
            return None

    def in_parts(self, plan: Plan) -> tuple[_Result, _Result] | None:
        try:
            with self._rehearsal():
                chunk = self._chunk.copied()
                state = nests.cloned(self._state.copied())
                outputs, state = replay.run(self._step, nests.cloned(chunks.head(chunk, self.cut, plan)), state)
                first = _Result(nests.cloned(nests.tensors(outputs)), [])
                outputs, state = replay.run(self._step, nests.cloned(chunks.tail(chunk, self.cut, plan)), state)
                return first, _Result(nests.tensors(outputs), nests.tensors(state))
        except Exception:  # A constant that was cut short, for one, can make `step` fail in any way.
            return None

    def is_repeatable(self) -> bool:
        """Whether `step` gives the same result twice in a row, which it does not if it draws random numbers."""
        try:
            with self._rehearsal():
                first, second = self._run_whole(), self._run_whole()
            return all(map(torch.equal, first.outputs + first.state, second.outputs + second.state))
        except Exception:  # Under vmap, values cannot be compared.
            return False

    def _rehearsal(self) -> AbstractContextManager[None]:
        devices = [tensor.device for tensor in self._chunk.tensors() + self._state.tensors()]
        return replay.rehearsal(self._step, devices, evaluate_layers=True)

    def _run_whole(self) -> _Result:
        outputs, state = replay.run(self._step, nests.cloned(self._chunk.copied()), nests.cloned(self._state.copied()))
        return _Result(nests.tensors(outputs), nests.tensors(state))


def _reproduces(parts: tuple[_Result, _Result], whole: _Result, cut: Cut) -> bool:
    """Compares the outputs that have an entry for each step, and the tensors of the state that keep their shape."""
    first, second = parts
    pairs = []
    if len(second.state) == len(whole.state):
        pairs += [pair for pair in zip(second.state, whole.state, strict=True) if pair[0].shape == pair[1].shape]
    try:
        if len(first.outputs) == len(second.outputs) == len(whole.outputs):
            for head, tail, expected in zip(first.outputs, second.outputs, whole.outputs, strict=True):
                if head.shape != expected.shape:
                    pairs.append((torch.cat([head, tail], cut.dim), expected))
        return all(_is_close(found, expected) for found, expected in pairs)
    except (RuntimeError, IndexError):  # The shapes do not fit, or the values are hidden by vmap.
        return False


def _is_close(found: Tensor, expected: Tensor) -> bool:
    """Equal in half of their digits. Kernels round differently for other lengths, and a recurrence amplifies that."""
    if found.shape != expected.shape:
        return False
    if not expected.numel() or not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(found, expected)
    eps = torch.finfo(expected.dtype).eps
    device = expected.device.type
    if torch.is_autocast_enabled(device):
        eps = max(eps, torch.finfo(torch.get_autocast_dtype(device)).eps)
    size = float(expected.abs().nan_to_num(nan=0, posinf=0).max())
    return torch.allclose(found, expected, rtol=0, atol=math.sqrt(eps) * size, equal_nan=True)
