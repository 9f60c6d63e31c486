"""The record of one followed program: its passes, updates and stores, and the faults met on the way."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING, NamedTuple

from gradsan._static.graph import Moment, Node, Storage, Walk, Weight, Write

if TYPE_CHECKING:
    from gradsan._static.flow.guards import Value
    from gradsan._static.flow.machine import Machine
    from gradsan._static.flow.values import Frame, Optimizer, Seq


class Binding(Moment):
    """A tensor gets a name. `how` is name, attribute, item, append or entry (of a dict being built)."""

    scope: Frame | None = None  # of a plain name
    replaced: Weight | None = None  # the leaf that had the name before
    container: Seq | None = None  # what was appended to

    def __init__(self, m: Machine, at: ast.AST, target: ast.AST, how: str, nodes: list[Node]) -> None:
        super().__init__(m, at)
        self.target = target
        self.how = how
        self.nodes = nodes


class Pass(Moment):
    """A call of backward or autograd.grad. `frees` is None where retain_graph is not known."""

    walk: Walk
    frees: bool | None = True
    retain: ast.AST | None = None  # the retain_graph argument, if the program chose to retain
    targets: list[Node] | None = None  # what it differentiates for, if not for everything
    strict = False  # it raises if a target is not part of the graph
    accumulates = True  # it adds to .grad
    framework = ""  # who makes the call, if not the program
    caught = False  # the program catches what it raises
    subject: ast.AST | None = None  # the expression that is differentiated

    def __init__(self, m: Machine, at: ast.AST, roots: list[Node]) -> None:
        super().__init__(m, at)
        self.roots = roots


class Fault(NamedTuple):
    """A pass needs `node`, which an `earlier` pass has crossed, or whose values a `write` has changed.

    `symptom` is freed, changed (a saved value) or outdated (nothing raises).
    """

    symptom: str
    needed: Pass
    walk: Walk
    node: Node
    spoiled: list[Node]  # `node`, and all others with the same symptom
    earlier: Pass | None
    write: Write | None = None
    storage: Storage | None = None
    condition: ast.AST | None = None  # a setting that chooses between two graphs, of which one has the fault


class NonLeaf(NamedTuple):
    """A tensor that is not a leaf is treated as one. `use` is grad, optimizer or parameter."""

    use: str
    moment: Moment
    node: Node
    expression: ast.AST | None


class Alias(NamedTuple):
    """What was `taken` from a weight without a copy is `used` after a `write` to that weight."""

    taken: Moment
    write: Write
    used: Moment
    use: str


class Uncleared(NamedTuple):
    weight: Weight
    first: Write
    added: Pass
    second: Write


class Tape:
    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self.updates: list[Moment] = []  # also the steps of optimizers whose weights are not known
        self.bindings: list[Binding] = []
        self.named: list[tuple[Moment, ast.AST, Value]] = []  # assignments of modules, leaves and aliases
        self.optimizers: list[Optimizer] = []
        self.holding: set[Weight] = set()  # those whose gradient has not been cleared
        self.escaped: list[Node] = []  # handed to code that was not seen, and that may call backward
        self.faults: list[Fault] = []
        self.non_leaves: list[NonLeaf] = []
        self.aliases: list[Alias] = []
        self.uncleared: list[Uncleared] = []
        self.complete = True  # nothing was passed over, so what was not seen to happen does not happen
        self.whole = False  # the entry point is the program's own start
        self.unseen_update = False  # something may be updated that is in none of `optimizers`
