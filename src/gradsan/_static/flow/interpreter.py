"""The state of the interpreter while it follows one entry point, and the operations on that state.

Any construct of Python can contain any other, so the modules that model them need each other. They call
back through this base class, and wiring.py supplies the subclass that connects them all.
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
    Condition,
    Guard,
    Literal,
    Phi,
    Truth,
    Value,
    arms,
    either,
    resolved,
    where_all,
)
from gradsan._static.flow.values import Call, Seq, Tensor, Unknown, all_tensors_or_constants, histories
from gradsan._static.graph import CHOICE, MAYBE, OPAQUE, OUTSIDE, Node, choice_requires_grad
from gradsan._static.moments import Iteration, Moment
from gradsan._static.project import ProjectFiles
from gradsan._static.record import ExecutionRecord
from gradsan._static.sources import SourceFile

# Each alternative multiplies the work of what is done with a value, so one with more is widened to an unknown.
_MOST_ALTERNATIVES = 8
_UNUSABLE = (None, ABSENT)


class Interpreter(abc.ABC):
    # What each type of syntax node does.
    expression_handlers: ClassVar[dict[type, Callable[[Interpreter, Any], Value]]]
    statement_handlers: ClassVar[dict[type, Callable[[Interpreter, Any], bool | None]]]

    def __init__(self, project: ProjectFiles, source: SourceFile, lines: int) -> None:
        """`lines` is the length of the entry point. A longer one is allowed more work."""
        self.project = project
        self._steps = 0
        self._most_steps = limits.STEPS + limits.STEPS_PER_LINE * lines
        self._values = 0
        self._most_values = limits.VALUES + limits.VALUES_PER_LINE * lines
        self.time = 0
        self.guard = ALWAYS
        self.iterations: tuple[Iteration, ...] = ()
        self.frame = Frame(source, None, ALWAYS, None, None)
        self.modules: dict[str, Frame] = {source.path: self.frame}
        self.record = ExecutionRecord()
        self.grad: Truth = True  # This says whether gradients are on.
        self.grad_cause: Moment | None = None  # This is what last turned them on or off.
        self.repeating = False  # Some loop is in a later iteration, in which inner loops run only once.
        self.first_iteration_tests = 0  # This counts the tests that asked whether a loop is in its first iteration.
        self.catching: int | None = None  # Errors are being caught, since a time when this many loops were under way.
        self.exits: list[str] = []  # This has each break, continue and return that was met under a condition.
        self.active: list[ast.AST] = []  # These functions are being called.
        self.followed: dict[ast.AST, SourceFile] = {}  # These functions have been called.
        self.memo: dict[tuple[Value, ...], Value] = {}  # Equal computations on unknown values give the same value.

    @abc.abstractmethod
    def call(self, callee: Value, call: Call, /) -> Value:
        """Call any value, and give the result."""

    @abc.abstractmethod
    def call_method(self, receiver: Value, name: str, call: Call, /) -> Value:
        """Call a method of any value, and give the result."""

    @abc.abstractmethod
    def library_name(self, node: ast.AST, /) -> str:
        """The dotted name of what an expression such as `nn.Module` means. It is empty unless that is a library's."""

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
        # This is the interpreter's innermost loop, where `any` with a generator would be slower.
        for statement in body:  # noqa: SIM110
            if self.statement_handlers[type(statement)](self, statement):
                return True
        return False

    def eval_in(self, frame: Frame, node: ast.AST) -> Value:
        """Evaluate an expression with the variables of another frame."""
        current = self.frame
        self.frame = frame
        value = self.eval(node)
        self.frame = current
        return value

    def go_to_top_level(self, frame: Frame) -> None:
        """Leave all conditions and loops, to work out a definition that really ran before them.

        The caller restores `frame`, `guard` and `iterations` afterwards.
        """
        self.frame = frame
        self.guard = ALWAYS
        self.iterations = ()

    def new_sequence(self, items: list[Value], kind: str = "list", *, exact: bool = True) -> Seq:
        """A sequence that knows where it was made, so that later changes to it can depend on later conditions."""
        return Seq(items, kind, exact, self.guard, self.iterations)

    def after_write(self, since: Guard, new: Value, old: Value) -> Value:
        """What a place holds after a write, which happens only if the guards entered `since` it was made hold."""
        if since is self.guard:
            return new
        return self.widened(where_all(self.guard.since(since), new, old))

    def widened(self, value: Value) -> Value:
        """The value, widened to an unknown one if it has too many alternatives."""
        if type(value) is not Phi or value.size <= _MOST_ALTERNATIVES:
            return value
        at = self.frame.source.tree
        if all_tensors_or_constants(value):
            return Unknown(self.merged(value, at).node or OUTSIDE)
        return self.opaque(at, [value])

    def map_arms(self, value: Phi, action: Callable[[Value], Value]) -> Value:
        """Apply the action to each alternative. One that is unset or None would raise, and is left out."""
        value = resolved(value, self.guard.facts)
        if type(value) is not Phi:
            return Unknown() if value is ABSENT else action(value)
        self.count_values(value.size)
        before = self.guard
        results = []
        options = [(outcome, arm) for outcome, arm in ((True, value.yes), (False, value.no)) if arm not in _UNUSABLE]
        for outcome, arm in options:
            self.guard = before.also((value.cond, outcome)) if len(options) == 2 else before
            results.append(self.map_arms(arm, action) if type(arm) is Phi else action(arm))
        self.guard = before
        if not results:
            return Unknown()
        if len(results) == 1:
            return results[0]
        return self.widened(either((value.cond, True), *results))

    def under(self, literal: Literal, action: Callable[[], Value]) -> Value:
        """Do the action on the path where the literal holds."""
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
        # An operation in place may have given one of the arms another node since the last time.
        if value.merged is None or value.merged[0] != _nodes_of_arms(value):
            node = self.choice(value.cond, self.merged(value.yes, at).node, self.merged(value.no, at).node, at)
            kind = Tensor if all(type(arm) is Tensor for arm in arms(value)) else Unknown
            value.merged = _nodes_of_arms(value), kind(node)
        result: Tensor = value.merged[1]
        return result

    def choice(self, cond: Condition, yes: Node | None, no: Node | None, at: ast.AST) -> Node | None:
        """The history that is `yes` if the condition holds, and else `no`."""
        if yes is no:
            return yes
        inputs = [arm for arm in (yes, no) if arm]
        newest = max(inputs, key=lambda arm: arm.time)
        if newest is OUTSIDE:
            return OUTSIDE
        node = Node(self, at, CHOICE, "", inputs, MAYBE)
        # A finding should point to where the value was computed, and not to where the alternatives met.
        node.at = newest.at
        node.frame = newest.frame
        node.iterations = newest.iterations
        node.choice = cond, yes, no
        node.requires_grad = choice_requires_grad(node)
        node.saves = bool(yes and no and _saves(yes) and _saves(no))
        node.bindings = newest.bindings
        return node

    def rewrite(self, tensor: Tensor, node: Node | None, at: ast.AST) -> None:
        """Give a tensor another history, as an operation in place does."""
        old = tensor.node
        made = old.guard if old and old is not OUTSIDE else tensor.made_under
        for cond, outcome in reversed(self.guard.since(made)):
            node = self.choice(cond, node, old, at) if outcome else self.choice(cond, old, node, at)
        tensor.node = node

    def opaque(self, at: ast.AST, values: list[Value]) -> Unknown:
        """Something unknown, which may hold the history of these values."""
        nodes = []
        for value in values:
            nodes += histories(value)
        return Unknown(Node(self, at, OPAQUE, "", nodes, MAYBE) if nodes else OUTSIDE)


def _nodes_of_arms(value: Phi) -> list[Node | None]:
    return [arm.node for arm in arms(value) if isinstance(arm, Tensor)]


def _saves(node: Node) -> bool:
    """Whether the node saves values. One of an operation's several results stands for that operation."""
    return node.saves or (node.op == "part" and len(node.inputs) == 1 and _saves(node.inputs[0]))
