"""What the watcher remembers. None of it keeps a tensor, a node or a frame alive.

Three counters date things, each per thread. `seq` is a date: PyTorch's count of nodes, as `clock.py` adjusts it. A
`moment` passes with every backward pass and update. A `tick` passes with every turn of a loop, whether it calls
backward or not.
"""

from __future__ import annotations

import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from gradsan._model.sites import Site
from gradsan._watch.tensors import Ref

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from gradsan._model.paths import Sighting

# How an operation leaves the graph behind.
Cut = Literal["no-grad", "detach", "escape", "discrete", "rebuilt", "assigned", "rewrapped", "first-order"]


@dataclass(eq=False, slots=True)
class Op:
    """One call of a torch function, seen under close watch. It built the nodes numbered `seq` to before `end`."""

    name: str
    site: Site
    seq: int
    end: int
    moment: int
    tick: int
    inputs: tuple[Op, ...] = ()  # what made its arguments; emptied when the operation grows old
    since: int = 0  # the tick of the oldest operation in its result's graph
    position: int = 0  # on the tape; operations that build no node share their `seq` with the next
    leaves: tuple[Leaf, ...] = ()
    live: bool = False  # whether its result has a graph
    scalar: bool = False  # whether its result is a single number
    node_kind: type | None = None
    cut: Cut | None = None
    cuts_history: bool = False  # whether the cut dropped a graph, not just a leaf
    switch: Site | None = None  # where gradients were turned off, for a "no-grad" cut
    in_sample: bool = False  # whether a distribution's `sample` turned them off, and it has an `rsample` too
    checked: bool = False  # whether its result was tested for being finite
    trouble: Trouble | None = None
    alias: Op | None = None  # for a write into a second name for a leaf's memory: what made that name
    result: Value | None = None
    source: BackwardPass | None = None  # the pass whose gradient it returned or read


@dataclass(frozen=True, slots=True)
class Trouble:
    """An operation's result is not finite."""

    nan: bool
    reason: str
    inherited: bool  # whether an argument was already as bad
    from_infinity: bool = False  # whether it made NaN out of an infinite argument


class Value(Ref):
    """A live tensor, with the operation that last gave it its contents."""

    __slots__ = ("op", "version")
    op: Op
    version: int


@dataclass(eq=False, slots=True)
class Write:
    """An in-place operation, which left the memory at `address` at `version`."""

    op: Op
    address: int | None
    version: int
    shape: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Leaf:
    """A tensor that requires a gradient and has no graph. The numbers are moments."""

    ref: Ref
    parameter: bool
    order: int  # leaves are listed in the order in which they were first seen
    made: Op | None = None
    sightings: list[Sighting] = field(default_factory=list)  # in the first search that met it, and the latest
    used: int = -1
    reached: int = -1  # by a pass that fills .grad
    grad_read: int = -1
    written: int = -1  # in place, other than by an optimizer
    target: bool = False  # whether a pass has differentiated for it by name
    optimizers: list[OptimizerRecord] = field(default_factory=list)
    update: Update | None = None  # the latest watched one that changed it
    pending: list[BackwardPass] = field(default_factory=list)  # the watched passes whose gradients .grad holds
    applied: Update | None = None  # an update that has already used some of what .grad holds
    grad_mark: tuple[int, int] = (0, 0)  # the id and version of .grad at that update

    def updates(self) -> list[Update]:
        """The latest updates that are known to change it, watched or not."""
        if self.update is None:
            return []
        return [self.update, *(optimizer.last for optimizer in self.optimizers if optimizer.last is not None)]


@dataclass(eq=False, slots=True)
class OptimizerRecord:
    """An optimizer."""

    ref: weakref.ref[Optimizer]
    leaves: list[Leaf] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)
    made: Site | None = None
    last: Update | None = None
    passes: int = 0  # how many backward passes the closure of its last watched step ran


@dataclass(eq=False, slots=True)
class Update:
    """An optimizer's step, or a write to a leaf whose gradient has just been read."""

    site: Site
    seq: int
    moment: int
    optimizer: OptimizerRecord | None
    iteration: int | None
    nested: bool = False  # made by a hook, during a backward pass


@dataclass(eq=False, slots=True)
class BackwardSite:
    """One call of backward or grad in the program. An iteration is one turn of the loop that repeats it."""

    site: Site
    internal: bool  # made by torch's or gradsan's own functions, such as gradcheck, and not by the program
    iteration: int = 0
    turn: int = -1  # the recorder's turn when it last ran
    closings: int = -1  # how many updates and closing passes the thread had made by then
    first: BackwardPass | None = None
    history: deque[BackwardPass] = field(default_factory=lambda: deque(maxlen=512))
    model: tuple[int, int] | None = None  # the node numbers of its latest iteration that was watched whole
    trains: set[OptimizerRecord] = field(default_factory=set)  # the optimizers seen to apply its gradients
    built: int = -1  # nodes built in its latest iteration
    steady: int = 0  # for how many iterations that has been so


@dataclass(eq=False, slots=True)
class BackwardPass:
    """One run of the autograd engine. Nodes that it built itself are numbered `seq` to before `end`."""

    call: BackwardSite
    iteration: int
    seq: int
    end: int
    moment: int
    updates: int  # how many came before it
    retains: bool
    creates: bool
    fills_grad: bool  # backward, not grad
    internal: bool  # as its loop is
    nested: bool = False
    leaves: tuple[Leaf, ...] | None = None  # those that it reached, if it was watched


@dataclass(eq=False, slots=True, weakref_slot=True)
class Stamp:
    """Left in the metadata of the nodes that a watched pass ran, so it lives exactly as long as they do."""

    first: BackwardPass
    last: BackwardPass
    freed_by: BackwardPass | None
