"""What happens in a run, as plain data. None of it keeps a tensor, a node or a frame alive.

Times are those of timeline.py: `seq` and `end` are dates, and the other whole numbers are moments unless they say so.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from types import CodeType
from typing import Any, Literal, NamedTuple

from gradsan._model.motion import Motion
from gradsan._model.paths import Sighting
from gradsan._model.sites import Site

# The watcher's way back to a live object, most often a weak reference. Only the watcher may follow it.
Handle = Any
# How an operation leaves the graph behind.
Cut = Literal[
    "no-grad",
    "detach",
    "escape",
    "discrete",
    "rebuilt",
    "assigned",
    "rewrapped",
    "first-order",
    "gathered",
    "function",
    "no-derivative",
]
# So many passes of each call, and of all calls together, are kept: enough to date a graph from before the last window.
PASSES_KEPT = 512
_iteration = attrgetter("iteration")


@dataclass(eq=False, slots=True)
class Op:
    """One call of a torch function, seen under close watch. It built the nodes dated `seq` to before `end`."""

    name: str
    site: Site
    seq: int
    end: int
    moment: int
    tick: int
    inputs: tuple[Op, ...] = ()  # what made the arguments whose values it uses; emptied when it grows old
    since: int = 0  # the tick of the oldest operation in its result's graph
    position: int = 0  # on the tape; operations that build no node share their `seq` with the next
    leaves: tuple[Leaf, ...] = ()
    live: bool = False  # whether its result has a graph
    scalar: bool = False  # whether its result is a single number
    node_kind: type | None = None
    cut: Cut | None = None
    cuts_history: bool = False  # whether an argument had a graph, and was not just a leaf
    switch: Site | None = None  # where gradients were turned off, for a "no-grad" cut
    function: Op | None = None  # the call of the custom Function, such as a checkpoint, in whose `forward` it ran
    scale: Handle = None  # to a GradScaler's scale, if it multiplies a loss by that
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
    is_either: bool = False  # whether the result is gone, and may have been NaN or infinite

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


class Edit(NamedTuple):
    """A change to a leaf's `.grad` between backward and the update."""

    how: Literal["clip", "unscale", "write", "assign"]  # torch's clipping and a GradScaler's, or the program's own
    op: Op
    leaves_zeros: bool = False  # this is read only where the last update was given zeros


class Clearing(NamedTuple):
    """Only one that was seen. A gradient that has just vanished may have been taken by a hook, as FSDP's are."""

    site: Site
    moment: int
    clipped: Site | None = None  # where the gradient had been clipped before


@dataclass(eq=False, slots=True)
class Replicas:
    """One DistributedDataParallel. `collectives` are counts of all that its ranks have done together."""

    handle: Handle
    made: Site
    ranks: int
    called_at: int = -1  # its last watched forward call with gradients on
    synchronises: bool = True  # whether that was outside `no_sync`
    reduced_at: int = -1  # its last watched pass during which the ranks did something together
    collectives: int | None = None  # at the end of the last watched pass that reached its parameters


class Unreduced(Enum):
    """Why DistributedDataParallel has left a gradient as this rank computed it."""

    BYPASSED = auto()  # the forward pass did not go through it
    NO_SYNC = auto()
    CONVERTED = auto()  # the parameter has changed its type or device since it was wrapped
    ADDED = auto()  # the parameter was absent or frozen then
    UNKNOWN = auto()


@dataclass(eq=False, slots=True)
class Leaf:
    """The account of a tensor that requires a gradient and has no graph, or of a frozen parameter.

    parameters.py keeps and reads it.
    """

    handle: Handle
    parameter: bool
    order: int  # leaves are listed in the order in which they were first seen
    made: Op | None = None
    sightings: list[Sighting] = field(default_factory=list)  # in the first search that met it, and the latest
    used: int = -1
    computed_with: int = -1  # the last use that was more than setting, converting or copying it
    reached: int = -1  # by a pass that fills .grad
    grad_read: int = -1
    grad_seen: int = -1  # read, and not None
    written: int = -1  # in place, other than by an update
    target: bool = False  # whether a pass has differentiated for it by name
    optimizers: list[OptimizerRecord] = field(default_factory=list)
    update: Update | None = None  # the latest watched one that changed it
    pending: tuple[BackwardPass, ...] = ()  # the watched passes whose gradients .grad holds
    applied: Update | None = None  # an update that has already used some of what .grad holds
    grad_mark: tuple[int, int] = (0, 0)  # the id and version of .grad at that update
    # What it is.
    values: int = 0
    dtype: str = ""
    filled_by: str | None = None  # the last operation that set its values, other than an update
    in_eval: bool | None = None  # whether its module was in eval mode, when a search first met it
    frozen: bool = False  # when it was last looked at
    was_frozen: bool = False  # during training
    freezing: Op | None = None  # the last watched operation that froze it
    is_shard: bool = False
    # Its gradient.
    gradient: float | None = None  # the size of the latest that was watched
    has_flowed: bool = False  # whether one has been finite and not zero
    applied_size: float | None = None  # of the one that the latest watched update was given
    has_applied_flow: bool = False  # whether such a one has been finite and not zero
    edits: tuple[Edit, ...] = ()  # since the last update or clearing
    cleared: Clearing | None = None  # the latest that was watched, until a pass fills .grad again
    replicas: Replicas | None = None
    unreduced: Unreduced | None = None  # what holds for the last watched pass that reached it
    # Its values.
    motion: Motion | None = None


@dataclass(eq=False, slots=True)
class OptimizerRecord:
    handle: Handle
    class_name: str
    alive: bool = True
    leaves: list[Leaf] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)
    frozen: int = 0  # how many more tensors it holds, which require no gradient
    made: Site | None = None
    last: Update | None = None
    has_closure: bool = False  # whether a step has been given one
    steps: int = 0
    watched_steps: int = 0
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
    is_applied: bool = False  # whether a watched update has used some of its gradients
    discarded: Clearing | None = None  # the first clearing of one that the program had not changed itself
    inner_call: BackwardSite | None = None  # a nested pass's own; its `call` is that of the pass around it

    @property
    def previous(self) -> BackwardPass | None:
        """The same call's last pass in an earlier iteration."""
        history = self.call.history
        position = bisect_left(history, self.iteration, key=_iteration)
        return history[position - 1] if position else None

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
    inner: Site | None = None  # for a pass, the code that it was running, such as a custom Function's `backward`


@dataclass(eq=False, slots=True)
class AwaitedParameter:
    """A parameter for whose gradient DistributedDataParallel still waits."""

    name: str
    leaf: Leaf
    # The constructors on the way to it, the innermost first, each with the attribute by which the way goes on.
    constructors: list[tuple[CodeType, str]]
