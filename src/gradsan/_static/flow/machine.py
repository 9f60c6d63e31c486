"""The state of the interpreter while it follows one entry point, and the operations on that state.

Any construct of Python can contain any other, so the modules that model them need each other. They call
back through this base class, and `wiring.py` supplies the subclass that connects them all.
"""

from __future__ import annotations

import abc
import ast
from collections.abc import Callable
from typing import Any, ClassVar

from gradsan._static.flow import limits
from gradsan._static.flow.frames import Frame
from gradsan._static.flow.guards import (
    ABSENT,
    ALWAYS,
    Cond,
    Guard,
    Literal,
    Phi,
    Truth,
    Value,
    arms,
    chosen,
    either,
    settled,
)
from gradsan._static.flow.values import Call, Tensor, Unknown, histories, is_constant
from gradsan._static.graph import CHOICE, MAYBE, OPAQUE, OUTSIDE, Node, choice_liveness
from gradsan._static.moments import Moment, Turn
from gradsan._static.project import Project
from gradsan._static.sources import Source
from gradsan._static.tape import Tape

_MOST_ALTERNATIVES = 8
_UNUSABLE = (None, ABSENT)


class Machine(abc.ABC):
    # What each type of syntax node does.
    expression_handlers: ClassVar[dict[type, Callable[[Machine, Any], Value]]]
    statement_handlers: ClassVar[dict[type, Callable[[Machine, Any], bool | None]]]

    def __init__(self, project: Project, source: Source, lines: int) -> None:
        """`lines` is the length of the entry point. A longer one is allowed more work."""
        self.project = project
        self._steps, self._most_steps = 0, limits.STEPS + limits.STEPS_PER_LINE * lines
        self._values, self._most_values = 0, limits.VALUES + limits.VALUES_PER_LINE * lines
        self.time = 0
        self.guard = ALWAYS
        self.turns: tuple[Turn, ...] = ()
        self.frame = Frame(source, None, ALWAYS, None, None)
        self.modules: dict[str, Frame] = {source.path: self.frame}
        self.tape = Tape()
        self.grad: Truth = True
        self.grad_cause: Moment | None = None
        self.repeating = False  # in a later iteration of some loop, where inner loops run once
        self.first_turn_tests = 0  # how often a test has been decided by a loop's being in its first iteration
        self.catching: int | None = None  # how many loops were under way where errors began to be caught
        self.exits: list[str] = []  # each break, continue and return that was met under a condition
        self.active: list[ast.AST] = []  # the functions being called
        self.followed: dict[ast.AST, Source] = {}  # the functions that have been called
        self.known: dict[tuple[Value, ...], Value] = {}  # so that equal computations on unknowns are one value

    @abc.abstractmethod
    def call(self, callee: Value, call: Call, /) -> Value:
        """Call any value, and give the result."""

    @abc.abstractmethod
    def call_method(self, receiver: Value, name: str, call: Call, /) -> Value:
        """Call a method of any value, and give the result."""

    def count_steps(self, count: int) -> None:
        self._steps += count
        if self._steps > self._most_steps:
            raise limits.LimitReached("calls too much code", self._most_steps, "steps")

    def count_values(self, count: int) -> None:
        """Call this before making or visiting values whose number the length of one statement does not bound."""
        self._values += count
        if self._values > self._most_values:
            raise limits.LimitReached("makes too many values", self._most_values, "values")

    def eval(self, node: ast.AST) -> Value:
        return self.expression_handlers[type(node)](self, node)

    def run(self, body: list[ast.stmt]) -> bool:
        """Follow the statements. True if no path comes out at their end."""
        self.count_steps(len(body))
        for statement in body:  # noqa: SIM110  a generator costs more, here where it counts
            if self.statement_handlers[type(statement)](self, statement):
                return True
        return False

    def written(self, since: Guard, new: Value, old: Value) -> Value:
        """What a place holds after a write, which happens only if the guards entered `since` it was made hold."""
        if since is self.guard:
            return new
        return self.bounded(chosen(self.guard.since(since), new, old))

    def bounded(self, value: Value) -> Value:
        if type(value) is not Phi or value.size <= _MOST_ALTERNATIVES:
            return value
        at = self.frame.source.tree
        if all(isinstance(arm, Tensor) or is_constant(arm) for arm in arms(value)):
            return Unknown(self.merged(value, at).node or OUTSIDE)
        return self.opaque(at, [value])

    def spread(self, value: Phi, action: Callable[[Value], Value]) -> Value:
        """Apply the action to each alternative. One that is unset or None would raise, and is left out."""
        value = settled(value, self.guard.facts)
        if type(value) is not Phi:
            return Unknown() if value is ABSENT else action(value)
        self.count_values(value.size)
        before, results = self.guard, []
        options = [(outcome, arm) for outcome, arm in ((True, value.yes), (False, value.no)) if arm not in _UNUSABLE]
        for outcome, arm in options:
            self.guard = before.also((value.cond, outcome)) if len(options) == 2 else before
            results.append(self.spread(arm, action) if type(arm) is Phi else action(arm))
        self.guard = before
        if len(results) < 2:
            return results[0] if results else Unknown()
        return self.bounded(either((value.cond, True), *results))

    def under(self, literal: Literal, action: Callable[[], Value]) -> Value:
        before = self.guard
        self.guard = before.also(literal)
        result = action()
        self.guard = before
        return result

    def merged(self, value: Value, at: ast.AST) -> Tensor:
        """The value as one operand, whose history records the alternatives."""
        if isinstance(value, Tensor):
            return value
        if type(value) is not Phi:
            nodes = histories(value)
            return Unknown(Node(self, at, OPAQUE, "", nodes, MAYBE) if nodes else None)
        if value.merged is None or value.merged[0] != [arm.node for arm in arms(value) if isinstance(arm, Tensor)]:
            node = self.choice(value.cond, self.merged(value.yes, at).node, self.merged(value.no, at).node, at)
            kind = Tensor if all(type(arm) is Tensor for arm in arms(value)) else Unknown
            value.merged = [arm.node for arm in arms(value) if isinstance(arm, Tensor)], kind(node)
        result: Tensor = value.merged[1]
        return result

    def choice(self, cond: Cond, yes: Node | None, no: Node | None, at: ast.AST) -> Node | None:
        if yes is no:
            return yes
        inputs = [arm for arm in (yes, no) if arm]
        newest = max(inputs, key=lambda arm: arm.time)
        if newest is OUTSIDE:
            return OUTSIDE
        node = Node(self, at, CHOICE, "", inputs, MAYBE)
        node.at, node.frame, node.turns = newest.at, newest.frame, newest.turns
        node.choice = cond, yes, no
        node.live = choice_liveness(node)
        node.saves = bool(yes and no and _saves(yes) and _saves(no))
        node.bindings = newest.bindings
        return node

    def rewrite(self, tensor: Tensor, node: Node | None, at: ast.AST) -> None:
        """Give a tensor another history, as an operation in place does."""
        old = tensor.node
        made = old.guard if old and old is not OUTSIDE else ALWAYS
        for cond, outcome in reversed(self.guard.since(made)):
            node = self.choice(cond, node, old, at) if outcome else self.choice(cond, old, node, at)
        tensor.node = node

    def opaque(self, at: ast.AST, values: list[Value]) -> Unknown:
        """Something unknown, which may hold the history of these values."""
        nodes = [node for value in values if not is_constant(value) for node in histories(value)]
        return Unknown(Node(self, at, OPAQUE, "", nodes, MAYBE) if nodes else OUTSIDE)


def _saves(node: Node) -> bool:
    """One of an operation's several results stands for that operation."""
    return node.saves or (node.op == "part" and len(node.inputs) == 1 and _saves(node.inputs[0]))
