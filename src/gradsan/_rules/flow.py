"""The sizes of the gradient along a probed pass."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from gradsan._watch.backward_view import BackwardView, Sizes


class Flow:
    """Magnitudes by node, in the order that the nodes ran. A missing gradient counts as 0."""

    def __init__(self, view: BackwardView, nodes: Collection[int]) -> None:
        self.entering: dict[int, float] = {}
        self.leaving: dict[int, list[float]] = {}
        if nodes:
            view.probe(nodes, self._note)

    def _note(self, node: int, entering: Sizes, leaving: Sizes) -> None:
        self.entering[node] = largest(size or 0.0 for size in entering)
        self.leaving[node] = [size or 0.0 for size in leaving]


def largest(sizes: Iterable[float]) -> float:
    """NaN if any is."""
    return max(sizes, key=lambda size: (size != size, size), default=0.0)
