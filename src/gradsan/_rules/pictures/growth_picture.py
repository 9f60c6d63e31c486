"""The measurements of a leak."""

from __future__ import annotations

from collections.abc import Sequence

from gradsan._folding import sample
from gradsan._rules.pictures.parts import Picture, picture

# More would not fit one screen.
_MOST_SAMPLES = 8


def draw(samples: Sequence[tuple[int, int, int]]) -> Picture:
    """Each sample has a tick, a count of nodes and a count of bytes."""
    first_tick, _, _ = samples[0]
    shown = [samples[index] for index in sample(len(samples), None, _MOST_SAMPLES)]
    return picture("growth", {"samples": [[tick - first_tick, nodes, nbytes] for tick, nodes, nbytes in shown]})
