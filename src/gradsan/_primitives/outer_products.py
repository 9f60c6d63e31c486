"""Speeding up the outer products in a graph that is about to be run a hundred times. No value changes.

Descriptors are full of `a[:, :, None] * b[:, None, :]`. With short axes, the CPU kernel spends its time in
stepping through the broadcast, and is several times faster on factors written out in full.
"""

from __future__ import annotations

import torch
from torch import Tensor

from gradsan._primitives import graphs
from gradsan._torch import engine

_SHORT = 64  # With more elements in the last two axes, the kernel is fast as it is.
_WORTHWHILE = range(2**15, 2**22)  # Smaller products take little time, and for larger ones memory matters more.


def _written_out(tangents: tuple[Tensor | None, ...]) -> tuple[Tensor] | None:
    """A pre-hook that writes out a gradient that is broadcast along its last axis but one."""
    (tangent,) = tangents
    if tangent is None or tangent.stride(-2) != 0 or tangent.stride(-1) == 0:
        return None
    return (torch.cat([tangent[..., :1, :]] * tangent.shape[-2], -2),)


def speed_up(gradient: Tensor, output: Tensor) -> None:
    """Prepare the graph of `gradient` for passes that stop short of the graph of `output`, which it came from."""
    for node in graphs.nodes_of([gradient]) - graphs.nodes_of([output]):
        if found := engine.factors(node):
            full, factor = found
            if (
                full.is_cpu
                and full.numel() in _WORTHWHILE
                and full.dim() == factor.dim() >= 3
                and full.shape[-2] * full.shape[-1] <= _SHORT
                and full.shape != factor.shape
                and full.shape == torch.broadcast_shapes(full.shape, factor.shape)
            ):
                engine.replace_second_factor(node, factor.detach().expand_as(full).contiguous())
                node.register_prehook(_written_out)
