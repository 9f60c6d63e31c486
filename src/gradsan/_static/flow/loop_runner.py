"""Following the iterations of one loop.

A loop over a short, known collection is followed to its end. Any other is followed for its first
iteration and for one that stands for all later ones. Within a later iteration inner loops run once,
so that nesting adds to the cost and does not multiply it.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import NamedTuple

from gradsan._static.flow.guards import Guard, remainder
from gradsan._static.flow.machine import Machine
from gradsan._static.graph import YES
from gradsan._static.moments import Loop, Moment, Turn

# The first iteration, and one that stands for all later ones.
_USUAL_ITERATIONS = 2


class Surroundings(NamedTuple):
    """The interpreter's state around a loop, to which it returns after each iteration."""

    guard: Guard
    turns: tuple[Turn, ...]
    repeating: bool
    exit_count: int


class Iterations:
    """Follows the iterations of one loop, and keeps track of the paths that leave it."""

    def __init__(self, m: Machine, at: ast.AST, *, exact: bool = False, implied: bool = False) -> None:
        self.m = m
        self.loop = Loop(at, m.frame, exact=exact, implied=implied)
        self.outside = Surroundings(m.guard, m.turns, m.repeating, len(m.exits))
        self._passes_before = len(m.tape.passes)
        self._bindings_before = len(m.tape.bindings)
        self._tests_before = m.first_turn_tests
        self._grad_before = m.grad
        self.once = m.repeating or m.grad is False  # A second iteration would show nothing new.
        self.count = 0
        self.broken = False  # Some path leaves by a `break`.
        self.over = False  # No path gets to another iteration.

    def planned(self) -> int:
        """How many iterations to follow, if their number is not known."""
        if self.once:
            return 1
        return _USUAL_ITERATIONS + 1 if self.loop.again else _USUAL_ITERATIONS

    def _inner_turn(self, moment: Moment) -> Turn | None:
        """The iteration, of a loop directly within this one, in which the moment lies."""
        depth = len(self.outside.turns) + 1
        return moment.turns[depth] if len(moment.turns) > depth else None

    def _only_repeats_training(self) -> bool:
        """Whether all that the first iteration did with graphs was a training loop, which has been seen to repeat."""
        m = self.m
        if self._tests_before != m.first_turn_tests or self._grad_before is not m.grad:
            return False
        passes = m.tape.passes[self._passes_before :]
        inner = {self._inner_turn(done) for done in passes}
        if any(turn is None or turn.loop.exact for turn in inner):
            return False
        inner_loops = {turn.loop for turn in inner if turn}
        if len(inner) < _USUAL_ITERATIONS or len(inner_loops) > 1:
            return False
        for binding in m.tape.bindings[self._bindings_before :]:
            outlasts = self._inner_turn(binding) not in inner or binding.how == "append"
            if outlasts and any(node.live == YES for node in binding.nodes):
                return False
        crossed = (node for done in passes for node in done.walk.edges)
        return all(node.weight or self._inner_turn(node) in inner for node in crossed)

    def run(self, body: Callable[[], bool]) -> None:
        """Follow one iteration. `body` gives True if no path comes out at its end."""
        m = self.m
        self.count += 1
        m.count_steps(1)
        m.turns = (*self.outside.turns, Turn(self.loop, self.count))
        m.repeating = self.outside.repeating or (self.count > 1 and not self.loop.exact)
        start = m.guard
        exit_count = len(m.exits)
        self.over = body()
        exits = set(m.exits[exit_count:])
        del m.exits[exit_count:]
        if "return" in exits:  # Unlike a break or a continue, this also concerns the code around the loop.
            m.exits.append("return")
        if "break" in exits:
            self.broken = True
        if "continue" in exits:
            self.over = False
            m.guard = start if exits == {"continue"} else remainder(start, self.loop.at)
        m.turns = self.outside.turns
        m.repeating = self.outside.repeating
        if self.count == 1 and not self.once and len(m.tape.passes) > self._passes_before + 1:
            self.once = self._only_repeats_training()

    def finish(self) -> bool:
        """Leave the loop. True if no path gets past it."""
        returned = len(self.m.exits) > self.outside.exit_count
        guard = self.outside.guard
        self.m.guard = remainder(guard, self.loop.at) if returned else guard
        return returned and self.over and not self.broken


def repeat(m: Machine, at: ast.AST, body: Callable[[], bool]) -> None:
    """Follow a loop that is not in the source, such as a framework's."""
    runner = Iterations(m, at)
    while runner.count < runner.planned():
        runner.run(body)
    runner.finish()
