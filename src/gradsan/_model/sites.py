"""Where in the program something happened."""

from __future__ import annotations

from dataclasses import dataclass
from types import CodeType


@dataclass(frozen=True, eq=False, slots=True)
class Spot:
    """One expression in one function. Columns are UTF-8 offsets, as in `ast`."""

    code: CodeType
    offset: int  # of its instruction, which orders the spots of a function as they run
    line: int
    end_line: int | None
    column: int | None
    end_column: int | None
    library: bool
    is_forward: bool  # whether the function is the `forward` of a module


@dataclass(frozen=True, eq=False, slots=True)
class Site:
    """A call stack, the innermost spot first. Equal stacks are the same object."""

    spots: tuple[Spot, ...]

    def parting(self, other: Site) -> tuple[Spot | None, Spot | None]:
        """Each stack's first spot, from the outside, that the other does not share."""
        for mine, theirs in zip(reversed(self.spots), reversed(other.spots), strict=False):
            if mine is not theirs:
                return mine, theirs
        return None, None

    def comes_after(self, other: Site) -> bool:
        """Whether, within one round of a loop around both, this site runs later than the other."""
        mine, theirs = self.parting(other)
        return mine is not None and theirs is not None and mine.code is theirs.code and mine.offset > theirs.offset
