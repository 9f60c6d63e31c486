"""What the primitives ask of a graph: where it ends, and which tensors lead to each of its parts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from gradsan import _deep
from gradsan._model.edges import parents_of, reachable
from gradsan._torch import engine
from gradsan._torch.walk import walk


class Reach(NamedTuple):
    """What lies upstream of some tensors. Bit `i` of each value is set if tensor `i` leads there."""

    nodes: dict[Node, int]
    ends: dict[GradientEdge, int]


def edge_of(tensor: Tensor) -> GradientEdge:
    """The edge into `tensor`, in a form that compares equal to those of `next_functions`."""
    return GradientEdge(tensor.grad_fn or get_gradient_edge(tensor).node, tensor.output_nr)


def leaf_of(node: Node) -> Tensor | None:
    return node.variable if type(node).__name__ == "AccumulateGrad" else None  # type: ignore[attr-defined]


def reach(roots: Sequence[Tensor], stop: Callable[[GradientEdge], bool] = lambda edge: False) -> Reach:
    """Walk from `roots` to the ends: leaves, and edges at which to `stop`.

    Unlike `walk`, this tells the results of one node apart, and never looks behind an end, where `keep` may have left
    any amount of older history.
    """
    nodes: dict[Node, int] = defaultdict(int)
    ends: dict[GradientEdge, int] = defaultdict(int)
    for index, root in enumerate(roots):
        if root.grad_fn is None:
            ends[edge_of(root)] |= 1 << index
        else:
            nodes[root.grad_fn] |= 1 << index

    # First find each node's children, and count its parents.
    onward: dict[Node, tuple[list[Node], list[GradientEdge]]] = {}
    waiting: dict[Node, int] = defaultdict(int)
    stack = list(nodes)
    while stack:
        node = stack.pop()
        if node in onward:
            continue
        inner: list[Node] = []
        last: list[GradientEdge] = []
        onward[node] = inner, last
        for child, slot in node.next_functions:
            if child is None:
                continue
            edge = GradientEdge(child, slot)
            if leaf_of(child) is not None or stop(edge):
                last.append(edge)
            else:
                inner.append(child)
                waiting[child] += 1
        stack += inner
    _deep.walked(onward)

    # Then pass the bits on, from each node once all its parents have given it theirs.
    stack = [node for node in nodes if not waiting[node]]
    while stack:
        node = stack.pop()
        inner, last = onward[node]
        for edge in last:
            ends[edge] |= nodes[node]
        for child in inner:
            nodes[child] |= nodes[node]
            waiting[child] -= 1
            if not waiting[child]:
                stack.append(child)
    return Reach(dict(nodes), dict(ends))


def nodes_of(roots: Sequence[Tensor]) -> set[Node]:
    """All the nodes upstream of `roots`."""
    return set(walk(root.grad_fn for root in roots).nodes)


def leading_to(leaf: Tensor, roots: Sequence[Tensor]) -> set[Node]:
    """The nodes upstream of `roots` from which a path leads to `leaf`."""
    graph = walk(root.grad_fn for root in roots)
    start = graph.numbers.get(edge_of(leaf).node)
    if start is None:
        return set()
    return {graph.nodes[node] for node in reachable([start], parents_of(graph.children))}


def bits(mask: int) -> Iterator[int]:
    """The positions of the bits that are set in `mask`."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def refuse_batched(primitive: str, gradients: Iterable[Tensor]) -> None:
    """A custom Function applied to a batched gradient loses its history without a word."""
    if any(map(engine.is_batched, gradients)):
        raise RuntimeError(
            f"gradsan.{primitive} cannot build the graph of a batched gradient: with create_graph=True, leave out "
            "vmap, is_grads_batched and vectorize"
        )


def is_once_differentiable(gradients: Sequence[Tensor]) -> bool:
    """Whether part of `gradients` came from a backward marked `once_differentiable`.

    Its mark is a node that raises when run, but a pass with targets goes round it and loses the term.
    """
    return any(node.name() == "torch::autograd::Error" for node in nodes_of(gradients))
