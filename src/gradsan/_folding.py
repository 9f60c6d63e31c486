"""Choose which items of a long sequence to show, both when a picture's data is collected and when it is drawn."""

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
    for distance in range(most):
        for centre in centres:
            for index in (centre - distance, centre + distance):
                if 0 <= index < count and len(split(alone | {index})) <= most:
                    alone.add(index)
    return split(alone)


def sample(count: int, focus: int | None, most: int) -> list[int]:
    """Which of `count` steps to show: both ends, those around the step `focus`, and others evenly spread."""
    if count <= most:
        return list(range(count))
    near = () if focus is None else (focus - 1, focus, focus + 1)
    chosen = {index for index in (0, 1, count - 2, count - 1, *near) if 0 <= index < count}
    # A quarter of the room is left for the notes that say how many steps are skipped.
    spread = max(0, most * 3 // 4 - len(chosen))
    return sorted(chosen | {(count - 1) * share // (spread + 1) for share in range(1, spread + 1)})
