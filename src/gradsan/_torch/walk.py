"""Walking PyTorch's graph, without recursion: unrolled graphs are deep."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from gradsan import _deep
from gradsan._torch.private import AccumulateGrad, RawNode


class Walked(NamedTuple):
    """A graph whose nodes are numbered in the order in which they were met. It keeps them alive."""

    roots: list[int]
    nodes: list[RawNode]  # PyTorch's own nodes
    numbers: dict[RawNode, int]  # the index into `nodes`; a tuple already has a method called `index`
    children: list[Sequence[int]]  # the nodes that made each one's arguments
    leaves: dict[int, Tensor]
    inner: list[int]  # the nodes of operations: all but the leaves'


def walk(roots: Iterable[RawNode | None], ends_at: Callable[[RawNode], bool] | None = None) -> Walked:
    """Everything that the roots were made from. A node at which the walk `ends_at` is given no children.

    This runs in each watched pass, so its loop calls no helper of its own.
    """
    numbers: dict[RawNode, int] = {}
    root_numbers = [numbers.setdefault(root, len(numbers)) for root in roots if root is not None]
    nodes = list(numbers)
    children: list[Sequence[int]] = []
    leaves: dict[int, Tensor] = {}
    inner: list[int] = []
    count = len(nodes)
    for index, node in enumerate(nodes):  # The list grows as it is read.
        found = []
        if type(node) is AccumulateGrad:
            leaves[index] = node.variable
        else:
            inner.append(index)
            for child, _ in () if ends_at is not None and ends_at(node) else node.next_functions:
                if child is not None:
                    number = numbers.setdefault(child, count)
                    if number == count:
                        nodes.append(child)
                        count += 1
                    found.append(number)
        children.append(tuple(found))  # unlike a list, the garbage collector soon stops tracking it
    _deep.walked(nodes, is_whole=ends_at is None)
    return Walked(root_numbers, nodes, numbers, children, leaves, inner)
