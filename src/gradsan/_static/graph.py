"""The modelled autograd graph, and the ways to walk it."""

from __future__ import annotations

import ast
import heapq
from collections.abc import Iterable, Iterator

from gradsan._static.flow.frames import Frame
from gradsan._static.flow.guards import Cond, Facts, Value
from gradsan._static.moments import Moment, ProgramPoint

NO, MAYBE, YES = range(3)  # whether a value requires grad

LEAF = "leaf"
OP = "op"
VIEW = "view"  # the same values, which follow their base when that is updated
CUT = "cut"  # the values of its inputs flow on, and no gradient flows back
OPAQUE = "opaque"  # code that was not seen: a gradient may or may not flow back
CHOICE = "choice"  # one of two graphs, by an unknown condition


class Write(Moment):
    """A change in place. `how` is step, in-place, data (unseen by autograd) or replaced (`.data = `)."""

    by_gradient = False  # an update written by hand

    def __init__(self, m: ProgramPoint, at: ast.AST, how: str, target: ast.AST | None) -> None:
        super().__init__(m, at)
        self.how = how
        self.target = target


class Storage:
    """The memory that a tensor shares with its views."""

    __slots__ = ("gradient_of", "weight", "writes")

    def __init__(self) -> None:
        self.writes: list[Write] = []
        self.weight: Weight | None = None
        self.gradient_of: list[Weight] | None = None


class Node(Moment):
    kind: str
    op: str
    inputs: list[Node]
    live: int
    # Most nodes never set these, and reading a class's default costs nothing to build.
    saves = False  # it keeps values for backward, and so serves one pass
    saved: tuple[Storage, ...] = ()  # those that it is known to keep
    bindings: tuple[Binding, ...] = ()
    passes: tuple[Pass, ...] = ()  # those that certainly cross it
    weight: Weight | None = None
    callee: Value = None  # the unseen code that made it
    cause: Moment | None = None  # what turned gradients off, or the pass that gave this gradient
    choice: tuple[Cond, Node | None, Node | None] | None = None

    def __init__(self, m: ProgramPoint, at: ast.AST, kind: str, op: str, inputs: list[Node], live: int) -> None:
        self.at = at
        self.frame = m.frame
        self.guard = m.guard
        self.turns = m.turns
        self.time = m.time = m.time + 1
        self.kind = kind
        self.op = op
        self.inputs = inputs
        self.live = live


# The history of every value that comes from outside and has not been computed with.
OUTSIDE = Node.__new__(Node)
OUTSIDE.kind, OUTSIDE.op, OUTSIDE.inputs, OUTSIDE.live, OUTSIDE.time, OUTSIDE.turns = OPAQUE, "", [], MAYBE, 0, ()


class Weight:
    """A leaf that requires grad, or all the parameters of one layer or one unseen module."""

    pending: Pass | None = None  # the last pass that added to its gradient, since that was cleared
    applied: Write | None = None  # the update that used the gradient which it still holds
    wanted = False  # something reads or sets its gradient, or asks for it
    handed_over = False  # unseen code was given its module, and may have frozen it
    unseen = False  # it stands for the parameters of a module whose source was not seen
    origin: Node | None = None  # the cut that it was made from
    optimizers: tuple[object, ...] = ()

    def __init__(self, m: ProgramPoint, at: ast.AST, storage: Storage) -> None:
        self.node = Node(m, at, LEAF, "", [], YES)
        self.node.weight = self
        self.storage = storage
        if storage.weight is None:
            storage.weight = self


def choice_liveness(node: Node) -> int:
    assert node.choice
    first, second = (arm.live if arm else NO for arm in node.choice[1:])
    return first if first == second else MAYBE


class Walk:
    """The nodes that a backward pass from `roots` certainly crosses, given `facts`.

    Where a choice stays open, that is the part which both of its arms share.
    """

    def __init__(self, roots: Iterable[Node], facts: Facts) -> None:
        self.facts = facts
        self.open: set[Cond] = set()
        self.forks: list[Cond] = []  # the open conditions that choose between two graphs
        self._shared: dict[Node, list[Node]] = {}
        self.roots = list(roots)
        edges: dict[Node, list[Node]] = {}
        stack = self.roots[:]
        while stack:
            node = stack.pop()
            if node.live and node not in edges and node.kind is not OPAQUE:
                edges[node] = inputs = node.inputs if node.choice is None else self._inputs(node)
                stack += inputs
        self.edges: dict[Node, list[Node]] = {}  # oldest first
        for node in sorted(edges, key=_time):
            if node.live == YES or any(source in self.edges for source in edges[node]):
                self.edges[node] = edges[node]

    def _inputs(self, node: Node) -> list[Node]:
        if node.choice is None:
            return [] if node.kind is OPAQUE or not node.live else node.inputs
        cond, yes, no = node.choice
        if cond in self.facts:
            arm = yes if self.facts[cond] else no
            return [arm] if arm else []
        self.open.add(cond)
        if node not in self._shared:
            if yes and no and yes.live and no.live and cond not in self.forks:
                self.forks.append(cond)
            self._shared[node] = self._common(yes, no) if yes and no else []
        return self._shared[node]

    def _common(self, first: Node, second: Node) -> list[Node]:
        """The newest nodes that both reach, found as a merge base is: newest first, until one side runs out."""
        if first is second:
            return [first]
        sides = {first: 1, second: 2}
        waiting = [0, 1, 1, 0]
        heap = sorted((-node.time, node) for node in sides)
        common = []
        while waiting[1] + waiting[3] and waiting[2] + waiting[3] and waiting[1] + waiting[2]:
            node = heapq.heappop(heap)[1]
            side = sides.pop(node)
            waiting[side] -= 1
            if side == 3:
                common.append(node)
                continue
            for source in self._inputs(node):
                before = sides.get(source, 0)
                if not before:
                    heapq.heappush(heap, (-source.time, source))
                sides[source] = before | side
                waiting[before] -= 1
                waiting[before | side] += 1
        return common + [node for node, side in sides.items() if side == 3]

    def leading_to(self, targets: Iterable[Node]) -> set[Node]:
        """The targets in this walk, and every node of it that they lie behind."""
        found = {node for node in targets if node in self.edges}
        for node, inputs in self.edges.items():
            if not found.isdisjoint(inputs):
                found.add(node)
        return found


def _time(node: Node) -> int:
    return node.time


def behind(roots: Iterable[Node], *, cuts: bool = False, seen: set[Node] | None = None) -> Iterator[Node]:
    """Every node that a gradient may reach from `roots`, short of those in `seen`, to which they are added.

    With `cuts`, every node whose value may flow into them.
    """
    seen = set() if seen is None else seen
    stack = list(roots)
    while stack:
        node = stack.pop()
        if node not in seen and (cuts or node.live):
            seen.add(node)
            yield node
            stack += node.inputs


def weights_behind(roots: Iterable[Node], seen: set[Node] | None = None) -> list[Weight]:
    return [node.weight for node in behind(roots, seen=seen) if node.weight]


class Binding(Moment):
    """A tensor gets a name. `how` is name, attribute, item, append or entry (of a dict being built)."""

    scope: Frame | None = None  # of a plain name
    replaced: Weight | None = None  # the leaf that had the name before
    container: Value = None  # what was appended to

    def __init__(self, m: ProgramPoint, at: ast.AST, target: ast.AST, how: str, nodes: list[Node]) -> None:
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

    def __init__(self, m: ProgramPoint, at: ast.AST, roots: list[Node]) -> None:
        super().__init__(m, at)
        self.roots = roots
