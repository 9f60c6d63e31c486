"""Read numbers from many tensors, with one wait for each device.

A tensor is reduced where it lies, at once, since its values may soon be gone. The few numbers that remain are read
together when somebody needs one of them. On the CPU there is nothing to wait for, and every answer is there at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import torch
from torch import Tensor, strided

from gradsan._model.magnitudes import is_bad
from gradsan._torch import private
from gradsan._watch import tensors

_SUMMABLE = (torch.float32, torch.float64)
# CUDA gives each of these small tensors 512 bytes, so that is 32 MB at most.
_MOST_WAITING = 65_536


class Reading:
    """Some numbers of a tensor's. They are None until they have been read, and for good where they cannot be."""

    __slots__ = ("is_shard", "numbers")

    def __init__(self, numbers: list[float] | None = None) -> None:
        self.numbers = numbers
        self.is_shard = False

    @property
    def magnitude(self) -> float | None:
        """Of the tensor whose extremes these are."""
        if self.numbers is None:
            return None
        size = max(map(abs, self.numbers), default=0.0)
        return None if self.is_shard and not is_bad(size) else size  # one rank's share proves a NaN, but no zero


class Readings:
    def __init__(self) -> None:
        self._waiting: list[tuple[Reading, Sequence[Tensor]]] = []
        self._parts = 0  # how many tensors those are
        self._actions: list[Callable[[], None]] = []

    def ask(self, parts: Sequence[Tensor]) -> Reading:
        """For single numbers on one device, or one short vector. Nobody may write to them until they are read."""
        if parts[0].is_cpu:
            return Reading(parts[0].tolist() if parts[0].dim() else list(map(Tensor.item, parts)))
        if self._parts >= _MOST_WAITING:
            self.settle()
        reading = Reading()
        self._waiting.append((reading, parts))
        self._parts += len(parts)
        return reading

    def extremes(self, tensor: Tensor | None) -> Reading:
        """Ask for the least and the greatest value. Both are NaN if any value is."""
        values = None if tensor is None else tensors.values_of(tensor)
        if values is not None:
            return self.ask(tensors.extremes(values)) if values.numel() else Reading([])
        shard = private.local_shard(tensor)
        if shard is None:
            return Reading()
        reading = self.extremes(shard)
        reading.is_shard = True
        return reading

    def then(self, action: Callable[[], None]) -> None:
        """Do this once all that has been asked for so far is read."""
        if self._waiting:
            self._actions.append(action)
        else:
            action()

    def settle(self) -> None:
        """Read all that is waiting, unless the program has forbidden a wait just now."""
        if not self._waiting:
            return
        by_device: dict[torch.device, list[tuple[Reading, Sequence[Tensor]]]] = {}
        for reading, parts in self._waiting:
            by_device.setdefault(parts[0].device, []).append((reading, parts))
        if not all(tensors.is_readable(parts[0]) for (_, parts), *_ in by_device.values()):
            return
        actions = self._actions
        self._waiting, self._parts, self._actions = [], 0, []
        for asked in by_device.values():
            # Types are promoted to the widest among them, which is exact.
            numbers = iter(torch.hstack([part for _, parts in asked for part in parts]).tolist())
            for reading, parts in asked:
                reading.numbers = list(islice(numbers, sum(map(Tensor.numel, parts))))
        for action in actions:
            action()

    def magnitudes(self, given: Iterable[Tensor | None]) -> list[float | None]:
        asked = list(map(self.extremes, given))
        self.settle()
        return [reading.magnitude for reading in asked]

    def gradient_sizes(self, gradients: Sequence[Tensor | None]) -> list[float | None]:
        """Like `magnitudes`, in one operation where it can be. An ordinary result may be the 2-norm instead."""
        alike = _if_alike(gradients)
        if not alike:
            return self.magnitudes(gradients)
        is_summable = alike[0].dtype in _SUMMABLE
        if alike[0].is_cpu and not is_summable:
            return self.magnitudes(alike)
        # Squares may overflow or vanish. A device is asked for both, which costs less than a second wait.
        norms = self.ask(private.norms(alike, 2)) if is_summable else Reading()
        largest = Reading() if alike[0].is_cpu else self.ask(private.norms(alike, math.inf))
        self.settle()
        sizes: list[float | None] = [*norms.numbers] if norms.numbers else [None] * len(alike)
        for index, size in enumerate(sizes):
            if size is None or not 0 < size < math.inf:
                sizes[index] = largest.numbers[index] if largest.numbers else tensors.magnitude(alike[index])
        return sizes


def _if_alike(gradients: Sequence[Tensor | None]) -> list[Tensor]:
    """The gradients, if they are ordinary ones of one real type on one device, and otherwise none."""
    first = gradients[0] if gradients else None
    if first is None or first.dtype not in tensors.REAL_TYPES or not tensors.is_readable(first):
        return []
    dtype, device = first.dtype, first.get_device()
    alike = [
        gradient
        for gradient in gradients
        if type(gradient) is Tensor
        and gradient.dtype is dtype
        and gradient.layout is strided
        and not (gradient.requires_grad or gradient.is_nested or gradient.is_meta)
        and gradient.get_device() == device
        and gradient.data_ptr()  # it has no values if it is empty, or if FSDP has freed its memory
    ]
    return alike if len(alike) == len(gradients) else []
