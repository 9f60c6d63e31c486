"""Where and when something happens in the interpreted program."""

from __future__ import annotations

import ast
from typing import Protocol

from gradsan._static.flow.frames import Frame
from gradsan._static.flow.guards import Guard


class Loop:
    """One execution of a loop."""

    __slots__ = ("again", "at", "exact", "frame", "implied")

    def __init__(self, at: ast.AST, frame: Frame, *, exact: bool = False, implied: bool = False) -> None:
        self.at = at
        self.frame = frame
        self.exact = exact  # Every iteration is followed.
        self.implied = implied  # The loop is assumed to be in a caller whose source was not seen.
        self.again = False  # A fault would first show in a third iteration, so one is followed.


class Turn:
    """One iteration of a loop. Their numbers count from 1."""

    __slots__ = ("loop", "number")

    def __init__(self, loop: Loop, number: int) -> None:
        self.loop = loop
        self.number = number


class ProgramPoint(Protocol):
    """The part of the interpreter's state that says where and when it is."""

    frame: Frame
    guard: Guard
    turns: tuple[Turn, ...]
    time: int


class Moment:
    """Where and when something happens. Making one advances the interpreter's clock, so no two have the same time."""

    time: int
    turns: tuple[Turn, ...]  # The iterations under way, outermost first.

    def __init__(self, point: ProgramPoint, at: ast.AST) -> None:
        self.at = at
        self.frame = point.frame
        self.guard = point.guard
        self.turns = point.turns
        self.time = point.time = point.time + 1

    def turn_of(self, loop: Loop) -> Turn | None:
        """The iteration of this loop in which the moment lies, if any."""
        for turn in self.turns:
            if turn.loop is loop:
                return turn
        return None
