"""The tangents of forward-mode differentiation, which `detach` and custom Functions do not pass on by themselves."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor
from torch.autograd import forward_ad

from gradsan._torch import engine


def of(tensor: Tensor) -> Tensor | None:
    """The tangent of `tensor`, if it has one."""
    if not engine.in_forward_mode() or engine.is_batched(tensor):
        return None
    tangent: Tensor | None = forward_ad.unpack_dual(tensor).tangent
    return tangent


def on_any(tensors: Iterable[Tensor | None]) -> bool:
    if not engine.in_forward_mode():
        return False
    return any(tensor is not None and of(tensor) is not None for tensor in tensors)
