"""Call stacks, less the frames by which a framework would make one line of the program look like several."""

from __future__ import annotations

import os
from itertools import takewhile
from types import CodeType, FrameType, TracebackType

from gradsan._model.sites import Site, Spot
from gradsan._watch.sites import Sites

_LIGHTNING_STEP = os.path.join("loops", "optimization", "automatic.py")


class Stacks(Sites):
    def __init__(self, floor: FrameType | None, hosts: tuple[str, ...] = ()) -> None:
        """`hosts` are the folders of packages that call the program, such as pytest: stacks end above them."""
        super().__init__(floor)
        self._hosts = hosts

    def raised_at(self, traceback: TracebackType | None) -> Site:
        spots = super().raised_at(traceback).spots
        return Site(tuple(spot for spot in spots if self._is_guest(spot.code)))

    def frames(self, frame: FrameType | None) -> list[FrameType]:
        return list(takewhile(lambda frame: self._is_guest(frame.f_code), super().frames(frame)))

    def _is_guest(self, code: CodeType) -> bool:
        return not code.co_filename.startswith(self._hosts)

    def _trimmed(self, spots: tuple[Spot, ...]) -> tuple[Spot, ...]:
        return _without_detour(tuple(takewhile(lambda spot: self._is_guest(spot.code), spots)))


def _without_detour(spots: tuple[Spot, ...]) -> tuple[Spot, ...]:
    """Lightning calls its closure itself while it accumulates, and else through the optimizer. It is one loop."""
    steps = {
        spot.code.co_name: index for index, spot in enumerate(spots) if spot.code.co_filename.endswith(_LIGHTNING_STEP)
    }
    if "closure" in steps and "run" in steps:
        return spots[: steps["closure"] + 1] + spots[steps["run"] + 1 :]
    return spots
