"""Whether a parameter's values move, judged from a sample of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# In 16 bits, rounding spares the few values that lie near zero, so a tensor has moved only if this share of it has.
_MOVED_SHARE = 0.05


@dataclass(eq=False, slots=True)
class Motion:
    """Sets of positions in the sample are kept as numbers, with a byte for each position that is 0 or 1."""

    first: Sequence[float]
    latest: Sequence[float]
    is_whole: bool  # whether the sample is the whole tensor
    is_coarse: bool  # whether its type has 16 bits
    changed: int = 0  # the positions that have ever differed from the first sample
    driven: int = 0  # those that have been seen to get a gradient
    checksum: int | None = None  # of all values, taken once the sample has shown nothing
    has_same_checksum: bool = False  # whether a later one has been the same
    has_moved: bool = False
    is_spoiled: bool = False  # whether a value that was finite no longer is
    measured: int = 0  # how many updates it has been sampled around
    change: float | None = None  # of the latest of them: the norm of the step over the norm of the values

    def note_gradient(self, sample: Sequence[float]) -> None:
        self.driven |= _positions(map(bool, sample))

    def note_values(self, sample: Sequence[float], after_update: bool) -> None:
        if len(sample) != len(self.first):  # the tensor was given other values, of another size
            self.first = self.latest = sample
            self.has_moved = True
            return
        if not math.isfinite(sum(sample)):
            pairs = zip(sample, self.first, strict=True)
            self.is_spoiled = any(math.isfinite(then) and not math.isfinite(now) for now, then in pairs)
        else:
            self.is_spoiled = False
        if after_update:
            self.measured += 1
            size = max(math.hypot(*self.latest), math.hypot(*sample))
            self.change = (
                math.dist(self.latest, sample) / size if 0 < size < math.inf and math.isfinite(sum(sample)) else None
            )
        self.latest = sample
        if not self.has_moved:
            self.changed |= _positions(map(operator.ne, sample, self.first))
            needed = _MOVED_SHARE * self.could_change if self.is_coarse else 1
            self.has_moved = self.changed.bit_count() >= needed

    def note_checksum(self, checksum: int | None) -> None:
        if self.checksum is None:
            self.checksum = checksum
        elif checksum is not None:
            self.has_same_checksum = checksum == self.checksum
            self.has_moved = not self.has_same_checksum

    @property
    def could_change(self) -> int:
        """How many of the sampled values had reason to. The rows of an embedding that no batch has used had none."""
        return self.driven.bit_count() or len(self.first)

    @property
    def needs_checksum(self) -> bool:
        """Whether the sample may have missed the only values that are trained."""
        return not (self.has_moved or self.is_whole or (self.is_coarse and self.driven))

    @property
    def is_still(self) -> bool:
        """Whether it is known not to have moved."""
        return not self.has_moved and (not self.needs_checksum or self.has_same_checksum)

    @property
    def typical_value(self) -> float:
        """The median of the absolute values."""
        return sorted(map(abs, self.latest))[len(self.latest) // 2]


def _positions(flags: Iterable[bool]) -> int:
    return int.from_bytes(bytes(flags), "little")
