"""Choosing what to show of something long. The makers of pictures share this with those who draw them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

VERSION = 1  # of a finding's `picture`


def runs(count: int, kept: Iterable[int], most: int) -> list[range]:
    """Split `range(count)` into at most `most` runs. The `kept` stand alone, and then their neighbours."""
    alone: set[int] = set()
    centres = [index for index in kept if 0 <= index < count] or [0]

    def split(chosen: set[int]) -> list[range]:
        cuts = sorted({0, count, *chosen, *(index + 1 for index in chosen)})
        return [range(start, stop) for start, stop in pairwise(cuts)]

    if count <= most:
        return split(set(range(count)))
    for reach in range(most):
        for index in (index for centre in centres for index in (centre - reach, centre + reach)):
            if 0 <= index < count and len(split(alone | {index})) <= most:
                alone.add(index)
    return split(alone)


def sample(count: int, turn: int | None, most: int) -> list[int]:
    """Which of `count` steps to show: both ends, those around the turn, and others evenly spread."""
    if count <= most:
        return list(range(count))
    near = () if turn is None else (turn - 1, turn, turn + 1)
    chosen = {index for index in (0, 1, count - 2, count - 1, *near) if 0 <= index < count}
    spread = max(0, most * 3 // 4 - len(chosen))
    return sorted(chosen | {(count - 1) * share // (spread + 1) for share in range(1, spread + 1)})
