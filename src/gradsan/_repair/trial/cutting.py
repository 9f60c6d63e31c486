"""Stop a pass where it would enter an earlier iteration's graph, as a detach between iterations does."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradsan._model.events import BackwardPass
from gradsan._watch.graph import LiveGraph

_FREED_IN = "gradsan.freed"  # our key in a node's `metadata`: the iteration in which the program meant to free it


@contextlib.contextmanager
def at_boundary(graph: LiveGraph, entered: BackwardPass, iteration: int) -> Iterator[None]:
    """Cut the graph for the pass that runs inside the block."""

    def is_old(node: int) -> bool:
        if graph.raw[node].metadata.get(_FREED_IN, iteration) < iteration:
            return True
        return entered.closes and entered.previous is not None and graph.seq[node] < entered.previous.seq

    def stop(gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        # `autograd.grad` raises if one of its inputs gets nothing at all, so it gets zeros.
        return tuple(None if one is None or entered.fills_grad else torch.zeros_like(one) for one in gradients)

    hooks = [graph.raw[node].register_prehook(stop) for node in graph.inner if is_old(node)]
    if not entered.retains:
        for node in graph.inner:
            graph.raw[node].metadata.setdefault(_FREED_IN, iteration)
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
