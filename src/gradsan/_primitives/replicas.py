"""Refusing a pass through a kept graph that DistributedDataParallel would not average.

It averages one backward pass for each forward. A second pass leaves each rank with its own gradient,
and says nothing.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradsan._torch import private

KEPT_OUTPUT = (
    "gradsan.keep: the kept graph runs through a DistributedDataParallel model, which averages the gradients of "
    "one backward pass for each forward. Call the model before each backward, or add the losses and call "
    "backward once"
)

_forwards: weakref.WeakKeyDictionary[DistributedDataParallel, int] = weakref.WeakKeyDictionary()


def _count_forward(model: DistributedDataParallel, args: object) -> None:
    if model in _forwards and torch.is_grad_enabled() and model.require_backward_grad_sync:
        _forwards[model] += 1


class Replica:
    """A DistributedDataParallel model, some of whose parameters are upstream of a kept tensor."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self._model = weakref.ref(model)
        self._last: tuple[int, int] | None = None  # The last pass, and the count of forwards at that time.
        weakref.finalize(self, model.register_forward_pre_hook(_count_forward).remove)

    def admit(self) -> None:
        """Note that the running pass adds to the model's `.grad`."""
        model = self._model()
        if model is None or not model.require_backward_grad_sync:
            return
        this_pass, forwards = private.current_pass(), _forwards[model]
        if self._last is not None:
            last_pass, forwards_then = self._last
            if last_pass != this_pass and forwards_then == forwards:
                raise RuntimeError(KEPT_OUTPUT)
        self._last = this_pass, forwards


def replicas_of(leaves: Iterable[Tensor]) -> dict[int, Replica]:
    """The replica, by id, of each leaf that has one."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return {}
    wanted = {id(leaf) for leaf in leaves if isinstance(leaf, torch.nn.Parameter)}
    if wanted - {id(parameter) for model in _forwards for parameter in model.parameters()}:
        # Nothing leads from a parameter to its model, so the heap is searched.
        for thing in gc.get_objects():
            if issubclass(type(thing), DistributedDataParallel) and "reducer" in vars(thing):
                _forwards.setdefault(thing, 0)
    found: dict[int, Replica] = {}
    for model in _forwards:
        if owned := wanted.intersection(map(id, model.parameters())):
            found |= dict.fromkeys(owned, Replica(model))
    return found
