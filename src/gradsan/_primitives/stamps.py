"""Noticing that a tensor has changed since something was computed from it."""

from __future__ import annotations

import functools
import weakref

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradsan._torch import private

_SAMPLE = 256  # About this many values are compared, to notice writes through `.data` at little cost.


class _Steps:
    """The optimizer steps that one tensor has had. Fused optimizers leave its version as it was."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor  # Holding it keeps any other tensor from getting its id.
        self.count = 0
        self.optimizer = ""


# The keys are ids, since a weak reference to a parameter would make `swap_tensors` raise.
_steps: weakref.WeakValueDictionary[int, _Steps] = weakref.WeakValueDictionary()


def _count_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    if _steps:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                steps = _steps.get(id(parameter))
                if steps is not None and parameter.grad is not None:
                    steps.count += 1
                    steps.optimizer = type(optimizer).__name__


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_count_step)


class Stamp:
    """The state of a tensor at one moment."""

    def __init__(self, tensor: Tensor) -> None:
        _watch_optimizers()
        self.tensor = tensor
        self._version = private.version(tensor)
        self._steps = _steps.setdefault(id(tensor), _Steps(tensor))
        self._count = self._steps.count
        self._alias = self._sample = None
        if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested:
            self._alias = tensor.detach()
            # On another device a comparison would stall every pass.
            if tensor.is_cpu and tensor.is_contiguous():
                # An odd stride does not keep to the same few columns when the rows have a length such as 64.
                stride = (tensor.numel() // _SAMPLE) | 1
                live = self._alias.view(-1)[::stride]
                self._sample = live, live.clone()

    def change(self) -> str | None:
        """What has happened to the tensor since, as words that follow `was`."""
        if self._steps.count != self._count:
            return f"updated by {self._steps.optimizer}.step()"
        if private.version(self.tensor) != self._version:
            return "changed in place"
        if self._alias is not None and self._alias.data_ptr() != self.tensor.data_ptr():
            return "given new data"
        if self._sample is not None and not _identical(*self._sample):
            return "changed through .data or NumPy"
        return None


def _identical(first: Tensor, second: Tensor) -> bool:
    # The first test is much quicker, but takes NaN to differ from itself.
    return torch.equal(first, second) or torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
