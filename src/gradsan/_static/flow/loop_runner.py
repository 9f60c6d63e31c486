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
from gradsan._static.flow.interpreter import Interpreter
from gradsan._static.graph import YES
from gradsan._static.moments import Iteration, LoopExecution, Moment
from gradsan._static.record import Unfollowed

# The first iteration, and one that stands for all later ones.
_USUAL_ITERATIONS = 2


class Surroundings(NamedTuple):
    """The interpreter's state around a loop, to which it returns after each iteration."""

    guard: Guard
    iterations: tuple[Iteration, ...]
    repeating: bool
    exit_count: int


class LoopRunner:
    """Follows the iterations of one loop, and keeps track of the paths that leave it."""

    def __init__(self, interp: Interpreter, at: ast.AST, *, exact: bool = False, implied: bool = False) -> None:
        self.interp = interp
        self.loop = LoopExecution(at, interp.frame, exact=exact, implied=implied)
        self.outside = Surroundings(interp.guard, interp.iterations, interp.repeating, len(interp.exits))
        self._passes_before = len(interp.record.passes)
        self._bindings_before = len(interp.record.bindings)
        self._tests_before = interp.first_iteration_tests
        self._grad_before = interp.grad
        self.once = interp.repeating or interp.grad is False  # A second iteration would show nothing new.
        self.count = 0
        self.broken = False  # Some path leaves by a `break`.
        self.over = False  # No path gets to another iteration.

    def planned(self) -> int:
        """How many iterations to follow, if their number is not known."""
        if self.once:
            return 1
        return _USUAL_ITERATIONS + 1 if self.loop.needs_third_iteration else _USUAL_ITERATIONS

    def _inner_iteration(self, moment: Moment) -> Iteration | None:
        """The iteration, of a loop directly within this one, in which the moment lies."""
        depth = len(self.outside.iterations) + 1
        return moment.iterations[depth] if len(moment.iterations) > depth else None

    def _only_repeats_training(self) -> bool:
        """Whether all that the first iteration did with graphs was a training loop, which has been seen to repeat."""
        interp = self.interp
        if self._tests_before != interp.first_iteration_tests or self._grad_before is not interp.grad:
            return False
        passes = interp.record.passes[self._passes_before :]
        inner = {self._inner_iteration(backward) for backward in passes}
        if any(iteration is None or iteration.loop.exact for iteration in inner):
            return False
        inner_loops = {iteration.loop for iteration in inner if iteration}
        if len(inner) < _USUAL_ITERATIONS or len(inner_loops) > 1:
            return False
        for binding in interp.record.bindings[self._bindings_before :]:
            outlasts = self._inner_iteration(binding) not in inner or binding.how == "append"
            if outlasts and any(node.requires_grad == YES for node in binding.nodes):
                return False
        crossed = (node for backward in passes for node in backward.walk.edges)
        return all(node.weight or self._inner_iteration(node) in inner for node in crossed)

    def run(self, body: Callable[[], bool]) -> None:
        """Follow one iteration. `body` gives True if no path comes out at its end."""
        interp = self.interp
        self.count += 1
        interp.count_steps(1)
        interp.iterations = (*self.outside.iterations, Iteration(self.loop, self.count))
        interp.repeating = self.outside.repeating or (self.count > 1 and not self.loop.exact)
        start = interp.guard
        exit_count = len(interp.exits)
        self.over = body()
        exits = set(interp.exits[exit_count:])
        del interp.exits[exit_count:]
        if "return" in exits:  # Unlike a break or a continue, this also concerns the code around the loop.
            interp.exits.append("return")
        if "break" in exits:
            self.broken = True
        if "continue" in exits:
            self.over = False
            interp.guard = start if exits == {"continue"} else remainder(start, self.loop.at)
        interp.iterations = self.outside.iterations
        interp.repeating = self.outside.repeating
        if self.count == 1 and not self.once and len(interp.record.passes) > self._passes_before + 1:
            self.once = self._only_repeats_training()

    def finish(self) -> bool:
        """Leave the loop. True if no path gets past it."""
        if not self.loop.exact and not self.over:
            moment = Moment(self.interp, self.loop.at)
            self.interp.record.unfollowed.append(Unfollowed(moment, self.loop.at, moment.frame.source, is_kept=False))
        returned = len(self.interp.exits) > self.outside.exit_count
        guard = self.outside.guard
        self.interp.guard = remainder(guard, self.loop.at) if returned else guard
        return returned and self.over and not self.broken


def repeat(interp: Interpreter, at: ast.AST, body: Callable[[], bool]) -> None:
    """Follow a loop that is not in the source, such as a framework's."""
    runner = LoopRunner(interp, at)
    while runner.count < runner.planned():
        runner.run(body)
    runner.finish()
