"""Following the iterations of one loop.

A loop over a short, known collection is followed to its end. Any other is followed for its first
iteration and for one that stands for all later ones. Within a later iteration inner loops run once,
so that nesting adds to the cost and does not multiply it.
"""

from __future__ import annotations

import ast
from collections.abc import Callable

from gradsan._static.flow import guards
from gradsan._static.flow.machine import Machine
from gradsan._static.graph import YES
from gradsan._static.moments import Loop, Turn


class Iterations:
    """Follows the iterations of one loop, and keeps track of the paths that leave it."""

    def __init__(self, m: Machine, at: ast.AST, *, exact: bool = False, implied: bool = False) -> None:
        self.m = m
        self.loop = Loop(at, m.frame, exact=exact, implied=implied)
        self.before = m.guard, m.turns, m.repeating, len(m.exits)
        self.start = len(m.tape.passes), len(m.tape.bindings), m.first_turn_tests, m.grad
        self.once = m.repeating or m.grad is False
        self.count = 0
        self.broken = False
        self.over = False  # no path gets to another iteration

    def wanted(self) -> int:
        """How many iterations to follow, if their number is not known."""
        return 1 if self.once else 3 if self.loop.again else 2

    def _only_repeats_training(self) -> bool:
        """Whether all that the first iteration did with graphs was a training loop, which has been seen to repeat."""
        m, depth = self.m, len(self.before[1]) + 1
        passes, bindings, tests, grad = self.start
        inner = {done.turns[depth] if len(done.turns) > depth else None for done in m.tape.passes[passes:]}
        loops = {turn and turn.loop for turn in inner}
        if len(inner) < 2 or len(loops) > 1 or tests != m.first_turn_tests or grad is not m.grad:
            return False
        if any(turn is None or turn.loop.exact for turn in inner):
            return False
        for binding in m.tape.bindings[bindings:]:
            within = len(binding.turns) > depth and binding.turns[depth] in inner
            if (not within or binding.how == "append") and any(node.live == YES for node in binding.nodes):
                return False
        crossed = (node for done in m.tape.passes[passes:] for node in done.walk.edges)
        return all(node.weight or (len(node.turns) > depth and node.turns[depth] in inner) for node in crossed)

    def run(self, body: Callable[[], bool]) -> None:
        m = self.m
        self.count += 1
        m.count_steps(1)
        m.turns = (*self.before[1], Turn(self.loop, self.count))
        m.repeating = self.before[2] or (self.count > 1 and not self.loop.exact)
        start, mark = m.guard, len(m.exits)
        ends = body()
        if len(m.exits) > mark:
            exits = m.exits[mark:]
            m.exits[mark:] = ["return"] * ("return" in exits)
            self.broken |= "break" in exits
            if "continue" in exits:
                ends = False
                m.guard = start if set(exits) == {"continue"} else guards.remainder(start, self.loop.at)
        self.over = ends
        m.turns, m.repeating = self.before[1:3]
        if self.count == 1 and not self.once and len(m.tape.passes) > self.start[0] + 1:
            self.once = self._only_repeats_training()

    def finish(self) -> bool:
        """True if no path gets past the loop."""
        m, (guard, _, _, mark) = self.m, self.before
        returned = len(m.exits) > mark
        m.guard = guards.remainder(guard, self.loop.at) if returned else guard
        return returned and self.over and not self.broken


def repeat(m: Machine, at: ast.AST, body: Callable[[], bool], *, implied: bool = False) -> None:
    """A loop that is not in the source: a framework's, or that of a caller who was not seen."""
    turns = Iterations(m, at, implied=implied)
    while turns.count < turns.wanted():
        turns.run(body)
    turns.finish()
