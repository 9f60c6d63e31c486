"""Learn of every loss that is not finite, without waiting for the device between watched iterations.

Each loss is copied to a slot on its own device, and all slots are read together when the device is next waited for.
Holding the loss itself would spare the copy, but it would keep its memory alive, and the program may overwrite it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradsan._model.spoilage import LateLoss
from gradsan._torch import private
from gradsan._watch import tensors

# Slots are allocated so many at a time, which is enough for one loss in each iteration from window to window.
_BLOCK = 256
# A program that forbids every wait is never read. Its later losses are not kept.
_MOST_SLOTS = 64 * _BLOCK


@dataclass(eq=False, slots=True)
class _Slots:
    """For the losses of one type on one device."""

    is_capturing: Callable[[], bool]
    blocks: list[Tensor] = field(default_factory=list)
    views: list[Tensor] = field(default_factory=list)  # of each number in the blocks
    used: int = 0
    losses: dict[int, LateLoss] = field(default_factory=dict)  # by position


Slot = tuple[_Slots, int]


class LateLosses:
    def __init__(self) -> None:
        self._slots: dict[tuple[torch.device, torch.dtype], _Slots] = {}
        self._known: list[LateLoss] = []

    def prepare(self, loss: Tensor) -> None:
        """Make room for the loss, if it is of a sort that can be kept."""
        device, key = loss.device, (loss.device, loss.dtype)
        if device.type not in tensors.EAGER_DEVICES or not loss.is_floating_point():
            return
        if key not in self._slots:
            self._slots[key] = _Slots(getattr(torch.get_device_module(device), "is_current_stream_capturing", bool))
        slots = self._slots[key]
        is_full = slots.used == len(slots.views)
        if is_full and slots.used < _MOST_SLOTS and not slots.is_capturing() and not torch.is_inference_mode_enabled():
            block = torch.zeros(_BLOCK, dtype=loss.dtype, device=device)
            slots.blocks.append(block)
            slots.views += block.split(1)

    def keep(self, loss: Tensor) -> Slot | None:
        """This runs in every step. Under capture the copy would become a part of the program's graph of kernels."""
        slots = self._slots.get((loss.device, loss.dtype))
        if slots is None or slots.used == len(slots.views) or slots.is_capturing():
            return None
        position = slots.used
        slots.views[position].copy_(loss.detach())
        slots.used = position + 1
        return slots, position

    def label(self, slot: Slot, loss: LateLoss) -> None:
        slots, position = slot
        slots.losses[position] = loss

    def add_known(self, loss: LateLoss) -> None:
        """One that has been read on the CPU."""
        if len(self._known) < _MOST_SLOTS:
            self._known.append(loss)

    def unread(self) -> int:
        return sum(len(slots.losses) for slots in self._slots.values())

    def read(self) -> list[LateLoss]:
        """All that may be read now, in the order of their passes. Each device is waited for."""
        found, self._known = self._known, []
        for slots in self._slots.values():
            if not slots.used or not tensors.is_readable(slots.blocks[0]):
                continue
            numbers = torch.cat(slots.blocks).tolist()
            if not all(map(math.isfinite, numbers)):
                for block in slots.blocks:  # a copy on another stream may be late, and must not leave an old NaN
                    block.zero_()
            for position, loss in slots.losses.items():
                loss.size = abs(numbers[position])
                found.append(loss)
            slots.losses = {}
            slots.used = 0
        return sorted(found, key=lambda loss: loss.run.moment)


private.hide_from_compiler(LateLosses.keep.__code__)
