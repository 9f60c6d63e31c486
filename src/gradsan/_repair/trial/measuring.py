"""Reduce a tensor to the few numbers by which two runs are compared."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from gradsan._repair.trial.record import Gradient
from gradsan._watch import tensors

# At most this many values of a gradient go into its projection, which keeps large models cheap to measure.
_SAMPLE = 4096
# Types with a larger epsilon than this are half precision, in which a norm would overflow or be rounded badly.
_HALF_PRECISION = 1e-4


def measure(tensor: Tensor | None, passes: int) -> Gradient | None:
    """The norm, and the product with a fixed direction, which also tells signs and places apart."""
    if tensor is None:
        return None
    values = tensors.values_of(tensor.to_dense() if tensor.is_sparse else tensor)
    if values is None or not values.is_floating_point():
        return Gradient(passes, math.nan, math.nan, 0.0)
    precision = torch.finfo(values.dtype).eps
    flat = values.reshape(-1)
    norm = float(torch.linalg.vector_norm(flat if precision < _HALF_PRECISION else flat.float()))
    stride = len(flat) // _SAMPLE + 1
    sample = flat[::stride].cpu().double()
    return Gradient(passes, norm, float(sample @ _direction(len(sample))), precision)


@functools.lru_cache(maxsize=512)
def _direction(length: int) -> Tensor:
    """Numbers that look random, and are made without touching the program's random state."""
    with torch.inference_mode(False):
        return torch.arange(1, length + 1, dtype=torch.float64, device="cpu").square().cos()
