"""Reduce a tensor to a few numbers on its own device, by which it can later be told from another. Nothing waits."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gradsan._torch import private
from gradsan._watch import tensors

_MOST_VALUES = 512
_STRIDE = 1_000_003  # A prime, so that the values are spread over all rows and columns.
# Kernels that add in no fixed order give results that differ by less than these shares.
_TOLERANCE = 1e-3
_HALF_TOLERANCE = 3e-2
_LARGEST = 1e15  # Masks hold numbers whose squares would overflow.


class Sample(NamedTuple):
    shape: tuple[int, ...]
    values: Tensor  # some of them, and then the root of the mean square of all
    tolerance: float


def sample_of(tensor: Tensor) -> Sample | None:
    """None for a tensor that cannot be looked at unnoticed, or has no plain real numbers."""
    with private.unobserved():
        if not tensors.is_readable(tensor) or tensor.layout is not torch.strided or not tensor.numel():
            return None
        is_float = tensor.dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
        if not is_float and tensor.dtype not in (torch.bool, torch.int64, torch.int32):
            return None
        is_half = tensor.dtype.itemsize == 2 or torch.is_autocast_enabled(tensor.device.type)
        whole = tensor.detach()
        count = whole.numel()
        positions = torch.arange(min(count, _MOST_VALUES), device=whole.device) * _STRIDE % count
        values = whole.take(positions).float()
        size = torch.linalg.vector_norm(whole).float() / math.sqrt(count) if is_float else values.new_zeros(())
        values = torch.cat([values, size.reshape(1)]).nan_to_num(0, 0, 0).clamp(-_LARGEST, _LARGEST)
        return Sample(tuple(whole.shape), values, _HALF_TOLERANCE if is_half else _TOLERANCE)


def difference(first: Sample, second: Sample) -> Tensor:
    """How far apart the tensors are, as a share of their size; 0 where rounding may explain it."""
    with private.unobserved():
        if first.shape != second.shape or first.values.device != second.values.device:
            return first.values.new_ones(())
        apart = first.values - second.values
        larger = torch.maximum(first.values.abs(), second.values.abs())
        of_values = apart[:-1].square().sum().sqrt() / larger[:-1].square().sum().sqrt()
        of_sizes = apart[-1].abs() / larger[-1]
        share = torch.maximum(of_values.nan_to_num(0), of_sizes.nan_to_num(0))
        return share * (share > max(first.tolerance, second.tolerance))
