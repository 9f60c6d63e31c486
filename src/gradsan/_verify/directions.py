"""The directions in which an input is moved."""

from __future__ import annotations

import math
from statistics import median
from typing import Literal

import torch
from torch import Tensor

from gradsan._verify.numbers import length

_PERIOD = 65_521  # A direction repeats after so many values, which is a prime and so fits no tensor's rows.
LARGEST = 1e30  # Such a value stands for infinity, as in a mask.
Constraint = Literal["symmetric", "unit", "distribution"] | None


def sizes_of(real: Tensor) -> Tensor:
    """What a step is a share of. Zeros often sit on a kink or at the edge of a domain, and move only if all are 0."""
    sizes = real.abs()
    largest = float(sizes.max())
    if not largest < LARGEST:
        sizes = torch.where(sizes < LARGEST, sizes, 0)
    return sizes if largest else torch.full_like(sizes, 0.1)


def typical(sizes: Tensor) -> float:
    some = sizes.flatten()[:: sizes.numel() // 1000 + 1].tolist()
    return float(median([size for size in some if size] or [float(sizes.max())]))


def random_like(like: Tensor, seed: int) -> Tensor:
    """Between 0.5 and 1.5, with either sign. The program's generators are not touched."""
    count = like.numel()
    uniform = torch.rand(min(count, _PERIOD), generator=torch.Generator("cpu").manual_seed(seed), device="cpu")
    numbers = torch.where(uniform < 0.5, -0.5 - 2 * uniform, 2 * uniform - 0.5).to(like)
    return numbers.repeat(math.ceil(count / _PERIOD))[:count].view(like.shape)


def constraint_of(value: Tensor) -> Constraint:
    """A backward may rely on its input being symmetric, of unit length or a distribution."""
    if value.dim() == 0 or value.shape[-1] < 2:
        return None
    if value.dim() > 1 and value.shape[-1] == value.shape[-2] and length(value - value.mT) < 1e-5 * length(value):
        return "symmetric"
    if bool(((value.square().sum(-1) - 1).abs() < 1e-4).all()):
        return "unit"
    return "distribution" if bool(((value.sum(-1) - 1).abs() < 1e-4).all()) else None


def kept(constraint: Constraint, value: Tensor, change: Tensor) -> Tensor:
    """The part of a change that keeps the constraint."""
    if constraint == "symmetric":
        return change.triu() + change.triu(1).mT
    if constraint == "unit":
        return change - value * (change * value).sum(-1, keepdim=True)
    if constraint == "distribution":
        return change - value * change.sum(-1, keepdim=True)
    return change
