"""What happens in a run, as plain data. None of it keeps a tensor, a node or a frame alive.

Times are those of timeline.py: `seq` and `end` are dates, and the other whole numbers are moments unless they say so.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from types import CodeType
from typing import Any, Literal

from gradsan._model.paths import Sighting
from gradsan._model.sites import Site

# The watcher's way back to a live object, most often a weak reference. Only the watcher may follow it.
Handle = Any
# How an operation leaves the graph behind.
Cut = Literal["no-grad", "detach", "escape", "discrete", "rebuilt", "assigned", "rewrapped", "first-order"]
# So many passes of each call, and of all calls together, are kept: enough to date a graph from before the last window.
PASSES_KEPT = 512


@dataclass(eq=False, slots=True)
class Op:
    """One call of a torch function, seen under close watch. It built the nodes dated `seq` to before `end`."""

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
    cuts_history: bool = False  # whether an argument had a graph, and was not just a leaf
    switch: Site | None = None  # where gradients were turned off, for a "no-grad" cut
    in_sample: bool = False  # whether a distribution's `sample` turned them off, and it has an `rsample` too
    checked: bool = False  # whether its result was tested for being finite
    trouble: Trouble | None = None
    alias: Op | None = None  # for a write into a second name for a leaf's memory: what made that name
    handle: Handle = None  # to its first result
    source: BackwardPass | None = None  # the pass whose gradient it returned or read


class Reason(Enum):
    """Why an operation made a value that is not finite out of usable ones."""

    MASKED_ROW = auto()
    INFINITY_TIMES_ZERO = auto()
    INFINITIES = auto()
    EMPTY = auto()
    NOT_POSITIVE = auto()
    ZERO_DIVISOR = auto()
    OUTSIDE_UNIT_RANGE = auto()
    POWER = auto()
    SINGLE_VALUE = auto()
    NO_TARGET = auto()
    OVERFLOW = auto()


@dataclass(frozen=True, slots=True)
class Trouble:
    """An operation's result is not finite."""

    nan: bool
    inherited: bool = False  # whether an argument was already as bad
    reason: Reason | None = None
    value: float = 0.0  # the argument's extreme, where the reason is about that
    shape: tuple[int, ...] = ()  # of an empty argument
    dtype: str = ""  # that has overflowed

    @property
    def from_infinity(self) -> bool:
        """Whether it made NaN out of an infinite argument."""
        return self.reason in (Reason.MASKED_ROW, Reason.INFINITY_TIMES_ZERO, Reason.INFINITIES)


@dataclass(eq=False, slots=True)
class Write:
    """An in-place operation, which left the memory at `address` at `version`."""

    op: Op
    address: int | None
    version: int
    shape: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Broadcast:
    """DistributedDataParallel has copied rank 0's buffer over this rank's."""

    buffer: str
    write: Write
    counted: bool  # whether that raised the buffer's version, as it does in some releases of torch


@dataclass(eq=False, slots=True)
class Leaf:
    """The account of a tensor that requires a gradient and has no graph. parameters.py keeps and reads it."""

    handle: Handle
    parameter: bool
    order: int  # leaves are listed in the order in which they were first seen
    made: Op | None = None
    sightings: list[Sighting] = field(default_factory=list)  # in the first search that met it, and the latest
    used: int = -1
    reached: int = -1  # by a pass that fills .grad
    grad_read: int = -1
    written: int = -1  # in place, other than by an update
    target: bool = False  # whether a pass has differentiated for it by name
    optimizers: list[OptimizerRecord] = field(default_factory=list)
    update: Update | None = None  # the latest watched one that changed it
    pending: list[BackwardPass] = field(default_factory=list)  # the watched passes whose gradients .grad holds
    applied: Update | None = None  # an update that has already used some of what .grad holds
    grad_mark: tuple[int, int] = (0, 0)  # the id and version of .grad at that update


@dataclass(eq=False, slots=True)
class OptimizerRecord:
    handle: Handle
    alive: bool = True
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
    """One call of backward or grad in the program."""

    site: Site
    internal: bool  # made by torch's or gradsan's own functions, such as gradcheck, and not by the program
    iteration: int = 0  # in how many iterations it has run
    run_iteration: int = -1  # the latest of them, numbered as in the whole run
    closings: int = -1  # how many updates and closing passes the thread had made by then
    first: BackwardPass | None = None
    history: deque[BackwardPass] = field(default_factory=lambda: deque(maxlen=PASSES_KEPT))
    model: tuple[int, int] | None = None  # the dates of its latest iteration that was watched whole
    trains: set[OptimizerRecord] = field(default_factory=set)  # the optimizers seen to apply its gradients
    built: int = -1  # nodes built in its latest iteration
    steady: int = 0  # for how many iterations that has been so


@dataclass(eq=False, slots=True)
class BackwardPass:
    """One run of the autograd engine. Nodes that it built itself are dated `seq` to before `end`."""

    call: BackwardSite
    iteration: int  # as its call counts
    seq: int
    end: int
    moment: int
    updates: int  # how many came before it
    retains: bool
    creates: bool
    fills_grad: bool  # backward, not grad
    closes: bool  # false for one of several derivatives that are taken for one loss
    nested: bool = False  # inside another pass
    leaves: tuple[Leaf, ...] | None = None  # those that it reached, if it was watched

    @property
    def previous(self) -> BackwardPass | None:
        """The same call's last pass in an earlier iteration."""
        for earlier in reversed(self.call.history):
            if earlier.iteration < self.iteration:
                return earlier
        return None

    @property
    def is_the_programs(self) -> bool:
        """Whether the program asked for it, and not a function of torch's such as a checkpoint or gradcheck."""
        return not (self.nested or self.call.internal)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Stamp:
    """Left in the metadata of the nodes that a watched pass ran, so it lives exactly as long as they do."""

    first: BackwardPass
    last: BackwardPass
    freed_by: BackwardPass | None


@dataclass(eq=False, slots=True)
class CellRun:
    """One run of a notebook's cell, with the date and the moment of its start."""

    key: str  # the same for all runs of one cell
    has_id: bool  # whether the key is the front end's id for the cell, which survives an edit, or just its text
    seq: int = 0
    moment: int = 0
    number: int | None = None  # as the notebook shows it


@dataclass(eq=False, slots=True)
class Failure:
    """An exception. It holds the exception's frames, so it must not outlive the event that tells of it."""

    handle: Handle
    error_class: str
    text: str
    site: Site


@dataclass(eq=False, slots=True)
class AwaitedParameter:
    """A parameter for whose gradient DistributedDataParallel still waits."""

    name: str
    leaf: Leaf
    # The constructors on the way to it, the innermost first, each with the attribute by which the way goes on.
    constructors: list[tuple[CodeType, str]]
