"""The record of one followed program: its passes, updates and stores, and the faults met on the way."""

from __future__ import annotations

import ast
from collections.abc import Collection
from typing import Literal, NamedTuple

from gradsan._static.flow.guards import Value
from gradsan._static.flow.values import Optimizer
from gradsan._static.graph import BackwardCall, Binding, GraphWalk, InPlaceWrite, Node, Storage, Weight
from gradsan._static.moments import Moment
from gradsan._static.sources import SourceFile


class Fault(NamedTuple):
    """The pass `needed` needs `node`, which an `earlier` pass has crossed, or whose values a `write` has changed.

    `symptom` is "freed", "changed" for a saved value that was overwritten, or "outdated" for a value that
    was computed from weights which have been updated since. The last of these raises no error.
    """

    symptom: str
    needed: BackwardCall
    walk: GraphWalk
    node: Node
    affected: list[Node]  # These are `node` and all others with the same symptom.
    earlier: BackwardCall | None
    write: InPlaceWrite | None = None
    storage: Storage | None = None
    condition: ast.AST | None = None  # A setting that chooses between two graphs, of which one has the fault.


class NonLeaf(NamedTuple):
    """A tensor that is not a leaf is treated as one. `use` is "grad", "optimizer" or "parameter"."""

    use: str
    moment: Moment
    node: Node
    expression: ast.AST | None


class Alias(NamedTuple):
    """What was `taken` from a weight without a copy is `used` after a `write` to that weight."""

    taken: Moment
    write: InPlaceWrite
    used: Moment
    use: Literal["compared", "loaded", "saved"]


class Uncleared(NamedTuple):
    """Between the updates `first` and `second`, a pass `added` to a gradient that nothing had cleared."""

    weight: Weight
    first: InPlaceWrite
    added: BackwardCall
    second: InPlaceWrite


class Unfollowed(NamedTuple):
    """A function or a loop of the program's, which may run at this `moment` without being followed."""

    moment: Moment
    node: ast.AST
    source: SourceFile
    is_kept: bool  # It may run at any later time too, as a hook does.


class ExecutionRecord:
    """What the interpreter saw happen, in order. The rules read nothing else."""

    def __init__(self) -> None:
        self.passes: list[BackwardCall] = []
        self.updates: list[Moment] = []  # This includes the steps of optimizers whose weights are not known.
        self.bindings: list[Binding] = []
        self.named: list[tuple[Moment, ast.AST, Value]] = []  # The assignments of modules, leaves and aliases.
        self.optimizers: list[Optimizer] = []
        self.weights_with_grad: set[Weight] = set()  # The weights whose gradient has not been cleared.
        self.escaped: list[Node] = []  # These were handed to code that was not seen, and that may call backward.
        self.unfollowed: list[Unfollowed] = []
        # Objects that unseen code was given and may have kept, each as the names of its attributes.
        self.lent: list[tuple[Moment, Collection[str]]] = []
        # Methods that were called, and attributes that were set, on objects that are not known.
        self.unresolved: list[tuple[Moment, str]] = []
        self.faults: list[Fault] = []
        self.non_leaves: list[NonLeaf] = []
        self.aliases: list[Alias] = []
        self.uncleared: list[Uncleared] = []
        self.complete = True  # Nothing was passed over, so what was not seen to happen does not happen.
        self.whole_program = False  # The entry point is the whole program, so no caller goes on with its results.
        self.unseen_update = False  # Something may be updated that is in none of `optimizers`.
