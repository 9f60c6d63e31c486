"""Recognise a call of backward, or a step, that the program keeps making, without reading its whole stack."""

from __future__ import annotations

from dataclasses import dataclass
from types import CodeType, FrameType

from gradsan._model.events import BackwardSite, OptimizerRecord
from gradsan._model.sites import Site

# Each mark is checked in every step, and costs more the further up its frame is.
_MOST_MARKS = 3
_DEEPEST = 14

Marks = tuple[tuple[int, CodeType, int], ...]  # how many frames up, the code there, and its instruction


@dataclass(eq=False, slots=True)
class KnownCall:
    """A pass is taken for this loop's if it bears the marks and, where `built` is set, has as many new nodes."""

    call: BackwardSite
    marks: Marks
    built: int | None = None
    end: int = 0  # of the latest pass
    next: KnownCall | None = None  # what came after it last time

    @property
    def whole(self) -> bool:
        """Whether the marks are the whole site, and so need no count of nodes to back them."""
        return len(self.marks) == len(self.call.site.spots)


@dataclass(eq=False, slots=True)
class KnownStep:
    """An optimizer's step is taken to be at this site if it bears the marks."""

    optimizer: OptimizerRecord
    site: Site
    marks: Marks


def marks_of(site: Site, frame: FrameType) -> Marks:
    """`frame` is running at the site, and has called the function in which the marks will be checked."""
    spots, depth = site.spots, 1
    wanted = [spot for spot in spots if not spot.library][:_MOST_MARKS]
    marks: list[tuple[int, CodeType, int]] = []
    innermost: list[tuple[int, CodeType, int]] = []
    current: FrameType | None = frame
    while current is not None and depth <= _DEEPEST and (len(marks) < len(wanted) or not innermost):
        mark = depth, current.f_code, current.f_lasti
        if not innermost and spots and current.f_code is spots[0].code:
            innermost.append(mark)
        if len(marks) < len(wanted) and current.f_code is wanted[len(marks)].code:
            marks.append(mark)
        current, depth = current.f_back, depth + 1
    return tuple(marks or innermost)
