"""The account of a graph: when each node was built, what it saved, and which passes have run or freed it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence, Set
from dataclasses import dataclass, field
from itertools import chain

from gradsan._model.edges import parents_of, reachable
from gradsan._model.events import BackwardPass, Handle, Stamp
from gradsan._model.lazy import lazy
from gradsan._model.operations.nodes import VIEW_NODES
from gradsan._model.paths import Path

# Nodes in each part of a sample, which keeps asking within some milliseconds.
_MOST_ASKED = 500
# The newest nodes are the least likely to be at fault, so a sample has fewer of them.
_NEWEST_ASKED = 100
# With a single child that is one number too, these leave a loss the same but for a factor.
_FACTOR_NODES = ("Mul", "Div", "ToCopy")


@dataclass(frozen=True)
class LossUse:
    run: BackwardPass
    is_scaled: bool


class Graph(ABC):
    """A snapshot, in which nodes are indices. What is slow to read is left to the abstract methods, which ask the
    live nodes. It holds those, so it must not outlive the event in which it was made.
    """

    roots: list[int]
    children: list[Sequence[int]]  # the nodes that made each one's arguments
    leaves: Set[int]
    inner: list[int]  # the nodes of operations: all but the leaves'
    seq: list[int]  # the date of each; a leaf's node has none, and counts as the newest
    oldest: int  # the earliest of those
    foreign: set[int]  # the nodes that another thread of the program's is known to have built

    @abstractmethod
    def read_stamps(self) -> dict[int, Stamp]: ...

    @abstractmethod
    def read_kinds(self) -> list[type]: ...

    @abstractmethod
    def operation(self, node: int) -> str:
        """`Mul` for a MulBackward0."""

    @abstractmethod
    def shapes(self, node: int) -> list[tuple[int, ...]]:
        """Of the tensors that its operation made."""

    @abstractmethod
    def paths(self, node: int, output: int | None = None) -> list[Path]:
        """The names that its tensors, or one of them, had whenever a search met them."""

    @abstractmethod
    def has_names(self, node: int) -> bool: ...

    @abstractmethod
    def outputs_used(self, node: int, users: list[int]) -> set[int]:
        """Which of the node's results these parents were given."""

    @abstractmethod
    def is_target(self, node: int) -> bool:
        """Whether a watched pass has differentiated for the node's tensor."""

    @abstractmethod
    def as_loss(self, node: int) -> LossUse | None:
        """Set if a watched pass has started from the node's tensor, or from a multiple of it."""

    @abstractmethod
    def custom_module(self, node: int) -> str | None:
        """The module that defines its Function, if that is a custom one."""

    @abstractmethod
    def softmax_width(self, node: int) -> int | None:
        """Over how many values a softmax's node normalises."""

    @abstractmethod
    def ignores_buffers(self, node: int) -> bool:
        """In training, a batch norm saves its running statistics, and its backward never reads them."""

    @abstractmethod
    def saves(self, node: int) -> bool:
        """Whether the node has, or had, values for a backward to free."""

    @abstractmethod
    def is_freed(self, node: int) -> bool: ...

    def __len__(self) -> int:
        return len(self.children)

    @lazy
    def stamps(self) -> dict[int, Stamp]:
        """What earlier watched passes left on the nodes."""
        return self.read_stamps()

    @lazy
    def kinds(self) -> list[type]:
        """The class of each node, which is only good for telling like nodes from others."""
        return self.read_kinds()

    @lazy
    def parents(self) -> list[list[int]]:
        return parents_of(self.children)

    _last_below: tuple[frozenset[int], set[int]] | None = None

    def below(self, starts: Iterable[int], stop: Collection[int] = ()) -> set[int]:
        """The nodes that `starts` were made from, and `starts` themselves, never entering `stop`."""
        if stop:
            return reachable(starts, self.children, stop)
        key = frozenset(starts)
        if self._last_below is None or key != self._last_below[0]:  # a diagnosis asks for one history several times
            self._last_below = key, reachable(key, self.children, ())
        return set(self._last_below[1])

    def above(self, starts: Iterable[int], stop: Collection[int] = ()) -> set[int]:
        return reachable(starts, self.parents, stop)

    def without_leaves(self, nodes: set[int]) -> set[int]:
        return nodes.difference(self.leaves)

    def by_age(self, nodes: Iterable[int]) -> list[int]:
        """The oldest first."""
        return sorted(nodes, key=self.seq.__getitem__)

    def older_than(self, date: int) -> list[int]:
        seq = self.seq
        return [node for node in self.inner if seq[node] < date]

    def frontier(self, inside: set[int], among: set[int]) -> list[int]:
        """The nodes `inside` at which a pass over `among` enters, the newest first."""
        reached = chain(self.roots, chain.from_iterable(map(self.children.__getitem__, among - inside)))
        entries = (among & inside).intersection(reached)
        return sorted(entries, key=self.seq.__getitem__, reverse=True)

    def is_custom(self, node: int) -> bool:
        return self.custom_module(node) is not None

    def is_reusable(self, node: int) -> bool:
        """Whether the node is a view, or one of our primitives: neither goes stale."""
        module = self.custom_module(node)
        if module is None:
            return self.operation(node) in VIEW_NODES
        return module.startswith("gradsan.")

    def is_scalar(self, node: int) -> bool:
        return self.shapes(node) in ([()], [(1,)])

    def loss(self) -> int | None:
        """The node of the one number that the pass starts from, less a factor such as a GradScaler's."""
        if len(self.roots) != 1 or self.roots[0] in self.leaves or not self.is_scalar(self.roots[0]):
            return None
        node = self.roots[0]
        while self.operation(node) in _FACTOR_NODES and len(self.children[node]) == 1:
            (child,) = self.children[node]
            if child in self.leaves:
                break
            node = child
        return node

    def is_spent(self, node: int) -> bool:
        """Whether a watched pass has run it without retaining, whether it had anything to free or not."""
        stamp = self.stamps.get(node)
        return stamp is not None and stamp.freed_by is not None

    def freed(self, nodes: Sequence[int]) -> set[int]:
        """Those of the nodes that are freed; of very many, a sample."""
        return _sampled(self.is_freed, nodes)

    def saving(self, nodes: Sequence[int]) -> set[int]:
        """Those of the nodes that save values; of very many, a sample."""
        return _sampled(self.saves, nodes)

    def shares_history(self) -> bool:
        """Whether the first root and the last have an operation in common."""
        common = self.below(self.roots[:1]) & self.below(self.roots[-1:])
        return bool(self.without_leaves(common))


@dataclass(eq=False)
class Flow:
    """The magnitudes of the gradient along a probed pass, by node, in the order in which the nodes ran.

    A missing gradient counts as 0. Those that leave a node are in the order of its children.
    """

    entering: dict[int, float] = field(default_factory=dict)
    leaving: dict[int, list[float]] = field(default_factory=dict)

    def onward(self, graph: Graph, node: int, towards: set[int]) -> list[float]:
        """What the node passed to those of its children that are among `towards`."""
        shares = zip(graph.children[node], self.leaving[node], strict=False)
        return [size for child, size in shares if child in towards]


@dataclass(eq=False)
class Tripwire:
    """Tells whether any pass, watched or not, has run some nodes. It is alive for as long as one of them is."""

    handle: Handle = None
    tripped: bool = False


def _sampled(test: Callable[[int], bool], nodes: Sequence[int]) -> set[int]:
    """Reading what a node saved is slow. Both ends and a spread are enough to find a cause, if any of them passes."""
    stride = len(nodes) // _MOST_ASKED
    if stride > 2:
        odd_stride = stride | 1  # an even one would meet the same operation in each round of many loops
        sample = [*nodes[:_MOST_ASKED], *nodes[::odd_stride], *nodes[-_NEWEST_ASKED:]]
        if found := set(filter(test, sample)):
            return found
    return set(filter(test, nodes))
