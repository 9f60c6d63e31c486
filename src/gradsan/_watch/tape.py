"""The close watch's record of single operations: what made each tensor, from what, and where."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from types import FrameType, MethodType
from typing import Any, Protocol

import torch
from torch import Tensor, is_grad_enabled

from gradsan import _deep
from gradsan._watch import graph, private, tensors, trouble
from gradsan._watch.dates import Dates
from gradsan._watch.evidence import Leaf, Op, Pass, Value, Write
from gradsan._watch.ledger import Ledger
from gradsan._watch.mode_stack import caller_of_modes
from gradsan._watch.origins import Origins
from gradsan._watch.private import sequence_nr
from gradsan._watch.roles import Role
from gradsan._watch.sites import Site, is_hidden
from gradsan._watch.tensors import Ref

_MOST_RECENT = 40_000
_IDLE_TICKS = 12  # how many turns of a loop without backward are offered to the observers


class Listener(Protocol):
    """Whom the tape tells of what it sees."""

    def tell(self, event: str, *details: object) -> None: ...

    def old_graph_used(self, site: Site) -> None: ...

    def leaf_written(self, leaf: Leaf, op: Op) -> None: ...


class Tape:
    def __init__(self, ledger: Ledger, listener: Listener) -> None:
        self._ledger = ledger
        self._listener = listener
        self._clock = ledger.clock
        self.origins = Origins()
        self.dates = Dates(self._clock, self.origins)
        self.values: dict[int, Value] = {}
        self._forget = self.values.pop
        self.leaves: dict[int, Leaf] = {}
        self.recent: deque[Op] = deque()
        self.writes: deque[Write] = deque(maxlen=20_000)
        self.crossed: set[Site] = set()  # sites whose nodes a backward pass is known to have run
        self._grad_switch: Site | None = None  # where gradients were last turned off
        self._in_sample = False
        self.seen_from = 0  # operations have been seen without a gap since this node number
        self.troubled = -2  # the last moment at which a result was not finite
        self._order = itertools.count()
        self._last_end = 0
        self._last_pass_end = 0  # of a pass since which every operation has been seen
        self._makers: dict[int | None, Op] = {}  # by address, for tensors that reappear wrapped
        self._leaf_at: dict[int | None, Leaf] = {}
        self._uses: dict[tuple[Site, Leaf], tuple[int, int]] = {}  # how often since the last pass, and in which tick

    def open(self) -> None:
        self.seen_from = self._last_end = self._clock.now()
        self._last_pass_end = 0
        self.origins.open_window()
        self.forget_gradients()

    def forget_gradients(self) -> None:
        """Drop what is known of where each `.grad` came from, since something may have been missed."""
        for leaf in list(self.leaves.values()):
            leaf.pending, leaf.applied = [], None

    def close(self) -> None:
        while self.recent:
            _strip(self.recent.pop())
        self.writes.clear()
        self._makers.clear()
        self._leaf_at.clear()
        self._uses.clear()

    def pass_ended(self) -> None:
        self._last_end = self._last_pass_end = self._clock.now()
        self._uses.clear()

    def op_of(self, tensor: Tensor) -> Op | None:
        value = self.values.get(id(tensor))
        return value.op if value else None

    def node_of(self, tensor: Tensor) -> private.RawNode | None:
        value = self.values.get(id(tensor))
        return tensors.node_of(tensor, current=value is not None and value.version == private.version(tensor))

    def leaf(self, tensor: Tensor) -> Leaf:
        leaf = self.leaves.get(id(tensor))
        if leaf is None:
            ref = Ref(tensor, partial(self.leaves.pop, id(tensor)))
            made = self.op_of(tensor) or self._makers.get(tensors.address(tensor))
            leaf = self.leaves[id(tensor)] = Leaf(ref, isinstance(tensor, torch.nn.Parameter), next(self._order), made)
            self._leaf_at[tensors.address(tensor)] = leaf
            if made is not None and made.live and id(tensor) not in self.values:
                # `nn.Parameter(t)` shows only when its result is used. It is most often written around `t`.
                rewrap = self.new_op("Parameter" if leaf.parameter else "Variable", made.site, inputs=(made,))
                rewrap.cut, rewrap.cuts_history = "rewrapped", True
                self.name_result(tensor, rewrap)
        return leaf

    def leaves_of(self, given: Collection[Tensor]) -> list[Leaf]:
        leaves: list[Any] = list(map(self.leaves.get, map(id, given)))
        return leaves if all(leaves) else list(map(self.leaf, given))

    def leaf_sharing(self, tensor: Tensor) -> Leaf | None:
        """The leaf that this tensor is, or whose memory it shares."""
        if id(tensor) in self.leaves:
            return self.leaves[id(tensor)]
        address = tensors.address(tensor)
        leaf = self._leaf_at.get(address) if address else None
        owner = leaf.ref.get() if leaf else None
        return leaf if owner is not None and tensors.address(owner) == address else None

    def locate(self, given: Iterable[Tensor], leaves: Iterable[Leaf]) -> None:
        self._leaf_at.update(zip(map(tensors.address, given), leaves, strict=True))

    def new_op(self, name: str, site: Site, inputs: tuple[Op, ...] = ()) -> Op:
        ledger, seq = self._ledger, self._clock.now()
        op = Op(name, site, seq, seq, ledger.moment, ledger.tick, inputs, ledger.tick, next(self._order))
        self.recent.append(op)
        if len(self.recent) > _MOST_RECENT:
            _strip(self.recent.popleft())
        return op

    def credit(self, name: str, frame: FrameType, seq: int) -> None:
        """The nodes from number `seq` on were built where `frame` is, by operations that were not taped one by one."""
        if (end := self._clock.now()) > seq and self.origins.find(end - 1) is None:
            site = self._ledger.sites.here(frame)
            self.origins.add(Op(name, site, seq, end, self._ledger.moment, self._ledger.tick, live=True))

    def name_result(self, tensor: Tensor, op: Op) -> None:
        key = id(tensor)
        value = Value(tensor, MethodType(self._forget, key))  # the lightest `partial`
        value.op, value.version = op, private.version(tensor) if op.live else -2
        self.values[key] = value
        if op.result is None:
            op.result = value

    def gradients_turned_off(self, frame: FrameType) -> None:
        self._grad_switch = self._ledger.sites.here(frame)
        self._in_sample = _is_in_sample(frame)

    def met_unknown(self, tensor: Tensor, node: private.RawNode) -> None:
        """The program is using a tensor with a graph that is not on the tape."""
        base = private.base(tensor)
        if base is None or id(base) not in self.values:
            self.dates.met(node, self._last_pass_end if self._ledger.watching else 0)

    def is_idle_since(self, run: Pass) -> bool:
        """Whether it is certain that no operation has run since the watched pass."""
        ledger, last = self._ledger, self.recent[-1].moment if self.recent else None
        return last == run.moment - 1 and ledger.moment == run.moment and not ledger.has_compiled

    def has_graph_from_before(self, tick: int) -> bool:
        """Whether a live tensor's graph was begun in an earlier tick."""
        for value in list(self.values.values()):  # noqa: SIM110  a generator costs more than the loop
            if value.op.live and value.op.since < tick:
                return True
        return False

    def ancestors(self, ops: Iterable[Op]) -> set[Op]:
        found = set(ops)
        stack = list(found)
        while stack:
            for source in stack.pop().inputs:
                if source not in found:
                    found.add(source)
                    stack.append(source)
        return found

    def begin(self, role: Role, arguments: tuple[Any, ...], frame: FrameType) -> tuple[Op, list[Tensor]]:
        """Note an operation's arguments before it runs. Returns the tensors among them too."""
        ledger, given = self._ledger, tensors.tensors_in(arguments)
        op = self.new_op(role.name, ledger.sites.here(frame))
        if role.shape_only:
            return op, given
        values, crossing, foreign = self.values, None, None
        inputs, leaves = [], []
        for tensor in given:
            key = id(tensor)
            value = values.get(key)
            source = None if value is None else value.op
            if tensor.requires_grad:
                if source is not None and source.live:
                    op.cuts_history = True
                    if source.since < op.since:
                        op.since = source.since
                    if source.end <= ledger.boundary:
                        crossing = tensor
                elif key in self.leaves:
                    leaves.append(self.leaves[key])
                elif tensors.is_leaf(tensor):
                    leaves.append(self.leaf(tensor))
                    source = self.op_of(tensor)
                elif (node := tensors.node_of(tensor)) is not None:
                    op.cuts_history = True
                    self.met_unknown(tensor, node)
                    op.seq = op.end = self._clock.now()  # a date may have been reserved for the argument
                    if self.dates.of(node) < ledger.boundary:
                        op.since = min(op.since, op.tick - 1)
                        crossing = tensor
            elif source is None:
                source = self._rewrapped(tensor, op.site)
                foreign = tensor if source is None else foreign
            if source is not None:
                inputs.append(source)
        op.inputs, op.leaves = tuple(inputs), tuple(leaves)
        if role.cut is None and (leaves or op.cuts_history) and is_grad_enabled():
            if ledger.awaits_forward or crossing is not None or (leaves and op.site not in self.crossed):
                self._building(op, crossing)
            if foreign is not None and tensors.is_borrowed(foreign):
                self._listener.tell("exposed", op, foreign)
        if (
            role.writes
            and inputs
            and (inputs[0].alias or inputs[0]).name == "data"
            and self.op_of(given[0]) is inputs[0]
        ):
            self._listener.tell("exposed", op, given[0])
        for leaf in leaves:
            leaf.used = ledger.moment
        if role.compares and len(given) == 2:
            self._listener.tell("compared", op, *given)
        return op, given

    def finish(
        self,
        op: Op,
        role: Role,
        given: list[Tensor],
        args: Any,
        kwargs: Mapping[str, Any],
        result: Any,
        frame: FrameType,
    ) -> None:
        """Note what the operation made or overwrote."""
        op.end = sequence_nr() + self._clock.offset
        if (
            role.ordinary
            and op.end > op.seq
            and type(result) is Tensor
            and not (kwargs and ("out" in kwargs or kwargs.get("inplace") is True))
            and not (given and result is given[0])
            and result.requires_grad
            and is_grad_enabled()
        ):  # nearly every operation of a forward pass: one new tensor with a graph
            op.live, op.scalar, op.node_kind = True, not result.dim(), type(_deep.seen(result.grad_fn))
            self._last_end = op.end
            self.origins.add(op)
            if role.risky or self.troubled == op.moment:
                self._examine(op, result, given, args)
            self.name_result(result, op)
            self._made(result, op)
            return
        if role.name == "grad":
            self._grad_read(op, given[0], result)
            return
        written: list[Tensor] = []
        if role.writes or (kwargs and kwargs.get("inplace") is True):
            written = tensors.tensors_in(args[:1]) or given[:1]
        elif kwargs and "out" in kwargs:
            written = tensors.tensors_in([kwargs["out"]])
        made = written or ([result] if type(result) is Tensor else tensors.tensors_in([result]))
        if not written and given and result is given[0] and role.name != "detach_":
            if role.name == "requires_grad_" and not op.cuts_history:
                self.name_result(result, op)
            return
        if len(made) > 1 and not written:  # `broadcast_tensors` and the like may hand their arguments back
            made = [tensor for tensor in made if id(tensor) not in set(map(id, given))] if len(made) < 16 else made
        self._classify(op, role, made, frame)
        if op.cut in ("detach", "escape") and given:
            self._listener.tell("handed_out", op, given[0], result)
        op.scalar = len(made) == 1 and not made[0].dim()
        if (role.risky or self.troubled == op.moment) and made and (not written or op.live):
            self._examine(op, made[0], [] if written else given, args)
        for tensor in written:
            self._wrote(op, tensor)
        for tensor in made:
            if op.live and not tensor.requires_grad and is_grad_enabled():
                continue  # the indices beside a maximum, say
            if op.live or not (written and tensor.requires_grad and id(tensor) not in self.leaves):
                self.name_result(tensor, op)
        if len(made) == 1 and not written and op.cut != "detach":
            self._made(made[0], op)

    def _examine(self, op: Op, result: Tensor, given: list[Tensor], args: Any) -> None:
        op.checked, op.trouble = True, trouble.examine(op.name, result, given, args)
        if op.trouble is not None:
            self.troubled = op.moment

    def _made(self, tensor: Tensor, op: Op) -> None:
        if len(self._makers) > _MOST_RECENT:
            self._makers.clear()
        if address := tensors.address(tensor):
            self._makers[address] = op

    def _classify(self, op: Op, role: Role, made: list[Tensor], frame: FrameType) -> None:
        tracked = op.cuts_history or bool(op.leaves)
        if is_grad_enabled():
            if op.end > op.seq and role.cut is None:
                carrier = next(filter(tensors.requires_grad, made), None)
                op.live = carrier is not None
                op.node_kind = type(_deep.seen(carrier.grad_fn)) if carrier is not None and not role.writes else None
                self.origins.add(op)
            elif role.cut and (tracked or role.cut == "escape"):
                op.cut = role.cut
            elif tracked and made:
                op.cut = "discrete"
        elif private.inside_custom_forward():
            op.live = tracked or any(source.live for source in op.inputs)  # its node is the Function's
            if op.seq > self._last_end:
                self._custom_function(op, frame)
        elif tracked or role.cut == "escape":
            op.cut = role.cut or "no-grad"
            op.switch, op.in_sample = self._grad_switch, self._in_sample
        if op.cut == "detach" and caller_of_modes(frame).f_code.co_name == "_save_to_state_dict":
            op.name = "state_dict"
        self._last_end = op.end

    def _custom_function(self, first: Op, frame: FrameType | None) -> None:
        """A Function's node is numbered just before its `forward` runs: credit it to the call of `apply`."""
        while frame is not None and not (frame.f_code.co_name == "apply" and is_hidden(frame.f_code)):
            frame = frame.f_back
        if frame is not None:
            site = self._ledger.sites.here(frame)
            self.origins.add(Op("apply", site, first.seq - 1, first.seq, first.moment, first.tick, live=True))

    def _building(self, op: Op, crossing: Tensor | None) -> None:
        """The operation is about to add to a graph."""
        ledger = self._ledger
        if ledger.awaits_forward:
            ledger.awaits_forward = False
            self._listener.tell("forward_starts")
        if crossing is not None and (node := self.node_of(crossing)) is not None and not graph.has_names(node):
            self._listener.old_graph_used(op.site)
        if not op.leaves:
            return
        if op.site not in self.crossed:  # the same line meets the same leaf again: a loop has gone round
            count, tick = self._uses.get((op.site, op.leaves[0]), (0, -1))
            if tick == ledger.tick:
                if count <= _IDLE_TICKS:
                    self._listener.tell("ticked", True)
                ledger.tick = op.tick = ledger.tick + 1
                op.since = op.since if op.cuts_history else op.tick
            self._uses[op.site, op.leaves[0]] = count + 1, ledger.tick

    def _rewrapped(self, tensor: Tensor, site: Site) -> Op | None:
        """An unknown tensor on the memory of a live one with a graph came from `Variable(t)` or the like."""
        maker = self._makers.get(tensors.address(tensor))
        original = maker.result.get() if maker is not None and maker.live and maker.result else None
        if maker is None or original is None or not original.requires_grad or not tensors.same_memory(original, tensor):
            return None
        op = self.new_op("Variable", site, inputs=(maker,))
        op.cut, op.cuts_history = "rewrapped", True
        return op

    def _grad_read(self, op: Op, tensor: Tensor, grad: object) -> None:
        leaf = self.leaves.get(id(tensor))
        if tensors.is_tensor(grad):
            op.source = leaf.pending[-1] if leaf and leaf.pending else None
            op.live = grad.requires_grad  # type: ignore[attr-defined]
            self.name_result(grad, op)  # type: ignore[arg-type]
        if leaf is not None:
            leaf.grad_read = self._ledger.moment
        if grad is None and tensor.requires_grad:
            self._listener.tell("grad_missing", tensor, op)

    def _wrote(self, op: Op, tensor: Tensor) -> None:
        if type(tensor) in tensors.PLAIN and not tensor.is_nested and not private.intercepted(tensor):
            self.writes.append(Write(op, tensors.address(tensor), private.version(tensor), tuple(tensor.shape)))
        if (earlier := self.op_of(tensor)) is not None and id(tensor) not in self.leaves:
            op.alias = earlier.alias or (earlier if earlier.cut == "detach" else None)
        base = private.base(tensor)
        if base is not None and (op.live or not base.requires_grad):
            if (earlier := self.op_of(base)) is not None:
                op.inputs += (earlier,)
            self.name_result(base, op)
        leaf = None if op.live else self.leaf_sharing(tensor)
        if leaf is not None and (owner := leaf.ref.get()) is not None:
            op.cut = op.cut if op.cuts_history else None  # setting a leaf's values cuts nothing
            self.name_result(owner, op)
            self._listener.leaf_written(leaf, op)


def _is_in_sample(frame: FrameType | None) -> bool:
    """Whether the program has called `sample` of one of torch's distributions that can also `rsample`."""
    while frame is not None and is_hidden(frame.f_code):
        owner, _, method = frame.f_code.co_qualname.partition(".")
        if method == "sample" and frame.f_globals.get("__package__") == "torch.distributions":
            return "rsample" in vars(frame.f_globals[owner])
        frame = frame.f_back
    return False


def _strip(op: Op) -> None:
    """Let go of what an old operation was made from, so that chains of them cannot grow."""
    op.inputs, op.leaves, op.result = (), (), None
