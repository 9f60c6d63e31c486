"""The close watch's record of single operations: what made each tensor, from what, and where."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Collection, Iterable
from functools import partial
from types import FrameType, MethodType
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from gradsan._model.events import BackwardPass, Leaf, Op, Value, Write
from gradsan._model.origins import Origins
from gradsan._model.sites import Site
from gradsan._torch import private
from gradsan._watch import tensors
from gradsan._watch.dates import Dates
from gradsan._watch.ledger import Ledger
from gradsan._watch.tensors import Ref

# So many operations and writes are remembered in full. That is several iterations of a large model.
_MOST_RECENT = 40_000
_MOST_WRITES = 20_000
_NO_VERSION = -2  # no tensor has it; an inference tensor's counts as -1


class Tape:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._clock = ledger.clock
        self.origins = Origins()
        self.dates = Dates(self._clock, self.origins)
        self.values: dict[int, Value] = {}  # the live tensors that taped operations have returned, by id
        self.leaves: dict[int, Leaf] = {}  # by id
        self.recent: deque[Op] = deque()
        self.writes: deque[Write] = deque(maxlen=_MOST_WRITES)
        self.crossed: set[Site] = set()  # sites whose nodes a backward pass is known to have run
        self.seen_from = 0  # operations have been seen without a gap since this date
        self.troubled = -2  # the last moment at which a result was not finite
        self.last_end = 0  # the date at the end of the last operation or pass
        # How often a site has used a leaf since the last pass, and in which tick it last did.
        self.uses: dict[tuple[Site, Leaf], tuple[int, int]] = {}
        self._last_pass_end = 0  # of a pass since which every operation has been seen
        self._forget = self.values.pop
        self._positions = itertools.count()
        self._makers: dict[int | None, Op] = {}  # by address, for tensors that reappear wrapped
        self._leaf_at: dict[int | None, Leaf] = {}  # by address

    def open(self) -> None:
        self.seen_from = self.last_end = self._clock.now()
        self._last_pass_end = 0
        self.origins.open_window()
        self.forget_gradients()

    def close(self) -> None:
        while self.recent:
            _strip(self.recent.pop())
        self.writes.clear()
        self.uses.clear()
        self._makers.clear()
        self._leaf_at.clear()

    def forget_gradients(self) -> None:
        """Drop what is known of where each `.grad` came from, since something may have been missed."""
        for leaf in list(self.leaves.values()):
            leaf.pending = []
            leaf.applied = None

    def pass_ended(self) -> None:
        self.last_end = self._last_pass_end = self._clock.now()
        self.uses.clear()

    # Adding to it

    def new_op(self, name: str, site: Site, inputs: tuple[Op, ...] = ()) -> Op:
        return self.new_op_at(self._clock.now(), name, site, inputs)

    def new_op_at(self, now: int, name: str, site: Site, inputs: tuple[Op, ...] = ()) -> Op:
        ledger = self._ledger
        op = Op(name, site, now, now, ledger.moment, ledger.tick, inputs, ledger.tick, next(self._positions))
        self.recent.append(op)
        if len(self.recent) > _MOST_RECENT:
            _strip(self.recent.popleft())
        return op

    def new_rewrapping(self, name: str, site: Site, maker: Op) -> Op:
        """`Parameter(t)` and `Variable(t)` cut the graph of `t` without passing through any mode."""
        op = self.new_op(name, site, inputs=(maker,))
        op.cut = "rewrapped"
        op.cuts_history = True
        return op

    def credit(self, name: str, frame: FrameType, seq: int) -> None:
        """The nodes from date `seq` on were built where `frame` is, by operations that were not taped one by one."""
        end = self._clock.now()
        if end > seq and self.origins.find(end - 1) is None:
            site = self._ledger.sites.here(frame)
            self.origins.add(Op(name, site, seq, end, self._ledger.moment, self._ledger.tick, live=True))

    def name_result(self, tensor: Tensor, op: Op) -> None:
        key = id(tensor)
        # The bound method is `partial(self._forget, key)`, but several times cheaper to make.
        value = Value(tensor, MethodType(self._forget, key))
        value.op = op
        value.version = private.version(tensor) if op.live else _NO_VERSION
        self.values[key] = value
        if op.result is None:
            op.result = value

    def note_maker(self, tensor: Tensor, op: Op) -> None:
        """The operation has made the tensor's memory, which may reappear under another tensor."""
        if len(self._makers) > _MOST_RECENT:
            self._makers.clear()
        if address := tensors.address(tensor):
            self._makers[address] = op

    def locate(self, given: Iterable[Tensor], leaves: Iterable[Leaf]) -> None:
        """Note where the memory of these leaves now is."""
        self._leaf_at.update(zip(map(tensors.address, given), leaves, strict=True))

    def met_unknown(self, tensor: Tensor, node: private.RawNode) -> None:
        """The program is using a tensor with a graph that is not on the tape."""
        base = private.base(tensor)
        if base is None or id(base) not in self.values:
            self.dates.met(node, self._last_pass_end if self._ledger.watching else 0)

    # Asking it

    def op_of(self, tensor: Tensor) -> Op | None:
        value = self.values.get(id(tensor))
        return value.op if value else None

    def maker_of_memory(self, tensor: Tensor) -> Op | None:
        return self._makers.get(tensors.address(tensor))

    def node_of(self, tensor: Tensor) -> private.RawNode | None:
        value = self.values.get(id(tensor))
        return tensors.node_of(tensor, current=value is not None and value.version == private.version(tensor))

    def leaf(self, tensor: Tensor) -> Leaf:
        return self.leaves.get(id(tensor)) or self._new_leaf(tensor)

    def _new_leaf(self, tensor: Tensor) -> Leaf:
        ref = Ref(tensor, partial(self.leaves.pop, id(tensor)))
        made = self.op_of(tensor) or self.maker_of_memory(tensor)
        leaf = Leaf(ref, isinstance(tensor, Parameter), next(self._positions), made)
        self.leaves[id(tensor)] = leaf
        self._leaf_at[tensors.address(tensor)] = leaf
        if made is not None and made.live and id(tensor) not in self.values:
            # `nn.Parameter(t)` shows only when its result is used. It is most often written around `t`.
            wrapper = "Parameter" if leaf.parameter else "Variable"
            self.name_result(tensor, self.new_rewrapping(wrapper, made.site, made))
        return leaf

    def leaves_of(self, given: Collection[Tensor]) -> list[Leaf]:
        known: list[Any] = list(map(self.leaves.get, map(id, given)))  # the quick way, for when all are known
        return known if all(known) else list(map(self.leaf, given))

    def leaf_sharing(self, tensor: Tensor) -> Leaf | None:
        """The leaf that this tensor is, or whose memory it shares."""
        if id(tensor) in self.leaves:
            return self.leaves[id(tensor)]
        address = tensors.address(tensor)
        if not address or address not in self._leaf_at:
            return None
        leaf = self._leaf_at[address]
        owner = leaf.ref.get()
        return leaf if owner is not None and tensors.address(owner) == address else None

    def is_idle_since(self, run: BackwardPass) -> bool:
        """Whether it is certain that no operation has run since the watched pass."""
        if not self.recent or self._ledger.has_compiled:
            return False
        return self.recent[-1].moment == run.moment - 1 and self._ledger.moment == run.moment

    def has_graph_from_before(self, tick: int) -> bool:
        """Whether a live tensor's graph was begun in an earlier tick."""
        for value in list(self.values.values()):  # noqa: SIM110  a generator costs more than the loop
            if value.op.live and value.op.since < tick:
                return True
        return False

    def ancestors(self, ops: Iterable[Op]) -> set[Op]:
        """The operations, and all that their arguments came from."""
        found = set(ops)
        stack = list(found)
        while stack:
            for source in stack.pop().inputs:
                if source not in found:
                    found.add(source)
                    stack.append(source)
        return found


def _strip(op: Op) -> None:
    """Let go of what an old operation was made from, so that chains of them cannot grow."""
    op.inputs = ()
    op.leaves = ()
    op.result = None
