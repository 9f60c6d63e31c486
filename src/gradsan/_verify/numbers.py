"""Arithmetic on tensors of any type and size."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    """Real numbers of at least 32 bits."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real if real.dtype is torch.float64 else real.float()


def narrowed(real: Tensor, like: Tensor) -> Tensor:
    """The reverse of `widened`, laid out in memory as the original is."""
    if real.dtype is like.dtype and real.stride() == like.stride():
        return real
    return torch.empty_like(like).copy_(torch.view_as_complex(real.contiguous()) if like.is_complex() else real)


def length(tensor: Tensor) -> float:
    """The norm, also of values whose squares are too small or too large for their type."""
    plain = float(torch.linalg.vector_norm(tensor))
    if 1e-12 < plain < math.inf:
        return plain
    largest = float(tensor.abs().max()) if tensor.numel() else 0.0
    return largest * float(torch.linalg.vector_norm(tensor / largest)) if largest else 0.0


def apart(first: Tensor | None, second: Tensor | None) -> float:
    """How far two tensors are from each other, as a share of the larger. None counts as zeros."""
    one, two = (None if tensor is None else widened(tensor).nan_to_num(0, 0, 0) for tensor in (first, second))
    if one is None or two is None:
        return float(any(bool(tensor.any()) for tensor in (one, two) if tensor is not None))
    return length(one - two) / (max(length(one), length(two)) or 1)
