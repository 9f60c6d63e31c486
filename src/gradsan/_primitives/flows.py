"""Recording the gradients that flow through a graph in one backward pass.

At the inputs, a small path is lost in the rounding of a large one. Inside the graph each still has its own size.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from gradsan._primitives import graphs


class Place(NamedTuple):
    """Where a gradient was seen. A tensor's hooks run between one node's sending and the next one's receiving."""

    node: Node
    side: Literal["sent", "received"]
    slot: int

    def edge(self) -> GradientEdge:
        """The edge that the gradient travels on."""
        if self.side == "received":
            return GradientEdge(self.node, self.slot)
        child, slot = self.node.next_functions[self.slot]
        assert child is not None
        return GradientEdge(child, slot)


Flows = dict[Place, Tensor]


class Recorder:
    """Runs backward from `output` to `inputs`, which are leaves, and records what passes the given `nodes`."""

    def __init__(self, output: Tensor, inputs: Sequence[Tensor], nodes: Collection[Node]) -> None:
        self.output = output
        self.inputs = inputs
        self._nodes = nodes

    def record(self, seed: Tensor, create_graph: bool = False) -> Flows:
        """Copies of the gradients that arise if `seed` is the gradient of the output."""
        flows: Flows = {}
        with contextlib.ExitStack() as undo:
            for node in self._nodes:
                handle = node.register_hook(functools.partial(_note_node, flows, node))
                undo.callback(handle.remove)
            results = torch.autograd.grad(
                self.output, self.inputs, seed.clone(), retain_graph=True, create_graph=create_graph, allow_unused=True
            )
        # autograd.grad stops short of running the node of a leaf, so its hook has not fired.
        for leaf, gradient in zip(self.inputs, results, strict=True):
            node = graphs.edge_of(leaf).node
            if node in self._nodes:
                _note(flows, Place(node, "received", 0), gradient)
        return flows

    def are_differentiable(self, seed: Tensor) -> bool:
        """Whether each of the gradients has a graph that leads back to `seed`.

        A backward that goes through NumPy or `detach` gives the right values without one.
        """
        seed = seed.detach().requires_grad_()
        gradients = list(self.record(seed, create_graph=True).values())
        connected = graphs.leading_to(seed, gradients)
        return all(gradient.grad_fn in connected or not gradient.any() for gradient in gradients)


def _note_node(flows: Flows, node: Node, sent: Sequence[Tensor | None], received: Sequence[Tensor | None]) -> None:
    for slot, gradient in enumerate(received):
        _note(flows, Place(node, "received", slot), gradient)
    for slot, (child, _) in enumerate(node.next_functions):
        if child is not None:
            _note(flows, Place(node, "sent", slot), sent[slot])


def _note(flows: Flows, place: Place, gradient: Tensor | None) -> None:
    if gradient is not None and not gradient.is_nested:
        flows[place] = gradient.to_dense().clone()  # A later hook may overwrite the original.
