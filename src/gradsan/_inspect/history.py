"""The graph behind one tensor, and what would stop a backward pass in it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from types import CodeType
from typing import Any, Literal

import torch
from torch import Tensor

from gradsan import _deep
from gradsan._inspect import engine
from gradsan._inspect.engine import Edge
from gradsan._inspect.names import Names
from gradsan._torch import private
from gradsan._torch.private import RawNode
from gradsan._watch import tensors
from gradsan._watch.graph import LiveGraph

# Only this many of the caller's tensors are matched with nodes, so that a large heap does not slow a question down.
_MOST_NAMED = 5000


@dataclass(frozen=True)
class Obstacle:
    """`words` follow the node's title. What is `hidden` may stop a pass; the other kinds will."""

    kind: Literal["freed", "changed", "underived", "hidden"]
    words: str


FREED = Obstacle("freed", "needs values that an earlier backward has freed")


def stand_in(tensor: Tensor) -> Tensor:
    """The tensor, or its base where reading its own node could rebuild it, and so change gradient bits."""
    base = private.base(tensor)
    if base is None or not base.requires_grad or private.version(tensor) <= 0 or not private.is_plain_view(tensor):
        return tensor
    return base


def edge_of(tensor: Tensor) -> Edge:
    """Where the tensor's gradient enters its graph. Raises for a view that torch no longer lets anyone use."""
    if not tensor.requires_grad:
        return None, 0
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    if torch.nn.parameter.is_lazy(tensor) or not is_trainable(tensor):
        return None, 0
    with torch.inference_mode(False), torch.enable_grad():
        user = tensor.view_as(tensor) if tensor.layout is torch.strided and not tensor.is_nested else tensor.clone()
    return user.grad_fn.next_functions[0] if user.grad_fn else (None, 0)


def is_trainable(tensor: Tensor) -> bool:
    """Whether the tensor takes part in graphs. A view taken under no_grad only says that it does."""
    base = private.base(tensor)
    if not tensor.requires_grad or tensor.is_inference():
        return False
    return base is None or not base.requires_grad or not is_leaf(tensor)


def is_leaf(tensor: Tensor) -> bool:
    """`Tensor.is_leaf` reads the node."""
    try:
        return stand_in(tensor) is tensor and tensor.is_leaf
    except RuntimeError:  # It is a view that can no longer be used.
        return False


def function_name(node: RawNode) -> str:
    function = private.function_of(node)
    return f"{function.__module__}.{function.__name__}" if function else ""


def _kept(node: RawNode) -> Any:
    """For a result of `gradsan.keep`: its record of the tensor that was kept."""
    name = function_name(node)
    return node.root if name.startswith("gradsan.") and name.endswith(".KeepOutput") else None


def edges_of(node: RawNode) -> tuple[Edge, ...]:
    """A kept graph is not wired to what is computed from it, but it is history all the same."""
    kept = _kept(node)
    return tuple(node.next_functions) if kept is None else (edge_of(stand_in(kept.tensor)),)


class History:
    """It holds nodes, so it must not outlive the call that looks at them."""

    def __init__(self, root: RawNode | None, names: Names) -> None:
        self.names = names
        # A kept graph is not wired to its users, so its root is added and the walk repeated until none is missing.
        roots = [root]
        while True:
            graph = LiveGraph(roots)
            self.kept = {node: edges_of(graph.raw[node])[0][0] for node in graph.inner if _kept(graph.raw[node])}
            if all(inner in graph.index for inner in self.kept.values()):
                break
            roots += self.kept.values()
        for node, inner in self.kept.items():
            graph.children[node] = [graph.index[inner]]
        self.graph = graph
        self.order = _users_first(graph)
        self._saved: dict[int, list[private.Saved]] = {}

    def operation(self, node: int) -> str:
        if node in self.graph.leaves:
            return "leaf"
        return "keep" if node in self.kept else self.graph.operation(node).rpartition("::")[2]

    def name(self, node: int) -> str | None:
        tensor = self.graph.tensors.get(node, self._live.get(node))
        return None if tensor is None else self.names.of(tensor)

    def title(self, node: int) -> str:
        name = self.name(node)
        return f"the {self.operation(node)} that made `{name}`" if name else self.operation(node)

    def shape(self, node: int) -> tuple[int, ...] | None:
        return next(iter(self.graph.shapes(node)), None)

    @cached_property
    def live_nodes(self) -> list[tuple[Tensor, RawNode]]:
        """The caller's tensors that have a history, whether or not it is part of this one."""
        found = []
        for tensor in [tensor for tensor in self.names.tensors if tensor.requires_grad][:_MOST_NAMED]:
            try:
                if stand_in(tensor) is tensor and tensor.grad_fn is not None:
                    found.append((tensor, _deep.seen(tensor.grad_fn)))
            except RuntimeError:  # It is a view that can no longer be used.
                continue
        return found

    @cached_property
    def _live(self) -> dict[int, Tensor]:
        index = self.graph.index
        return {index[raw]: tensor for tensor, raw in reversed(self.live_nodes) if raw in index}

    def saved(self, node: int) -> list[private.Saved]:
        if node not in self._saved:
            raw = self.graph.raw[node]
            self._saved[node] = [("packed", None)] if private.serves_once(raw) else engine.saved(raw)
        return self._saved[node]

    def is_packed(self, node: int) -> bool:
        """Whether a saved-tensor hook, such as a checkpoint's, has taken what the node saved."""
        return any(state == "packed" for state, _ in self.saved(node))

    def held(self, node: int) -> list[Tensor]:
        return [tensor for _, tensor in self.saved(node) if tensor is not None]

    @cached_property
    def saved_bytes(self) -> dict[int, int]:
        """By node. Memory that several nodes hold counts for the first, and that of leaves not at all."""
        seen = {None, *map(tensors.address, self.graph.tensors.values())}
        sizes = {}
        for node in reversed(self.order):
            fresh = {tensors.address(tensor): tensor for tensor in self.held(node)}
            sizes[node] = sum(tensors.stored_bytes(tensor) for address, tensor in fresh.items() if address not in seen)
            seen.update(fresh)
        return sizes

    def runs_backward_inside(self, node: int) -> bool:
        """Whether the node has a graph of its own, with leaves that cannot be seen, as a reentrant checkpoint does."""
        code = _backward_code(self.graph.raw[node])
        return code is not None and "backward" in code.co_names

    def obstacle(self, node: int) -> Obstacle | None:
        raw = self.graph.raw[node]
        operation = self.operation(node)
        if node in self.kept:
            change = next(_changes(_kept(raw)), None)
            return Obstacle("changed", f"depends on a tensor that was {change} since") if change else None
        if node in self.graph.leaves or function_name(raw).startswith("gradsan."):
            return None
        if type(raw).__name__ in ("NotImplemented", "Error"):
            return Obstacle("underived", "stands for an operation that has no derivative")
        if operation == "CopySlices":
            hidden = Obstacle("hidden", "is a write into a slice, and does not show what it saved")
            return FREED if engine.slice_write_is_freed(raw) else hidden
        if type(raw).__name__ == "CppFunction" or private.serves_once(raw):
            return Obstacle("hidden", "does not show what it saved")
        if any(state == "freed" for state, _ in self.saved(node)):
            code = _backward_code(raw)
            if code is None or "saved_tensors" in code.co_names or operation == "CompiledFunction":
                return FREED
            return Obstacle("hidden", "has been freed, and fails if its own `backward` reads what it saved")
        if self.is_packed(node):
            return None if private.SHOWS_SAVED else Obstacle("hidden", "does not show what it saved")
        if self.saved(node) and any(True for _ in private.overwritten(raw)):
            return Obstacle("changed", "needs a value that has been changed in place since")
        return None


def _changes(kept: Any) -> Iterator[str]:
    stamps = [kept.stamp, *(end.stamp for gate in kept.gates for end in gate.ends if end.stamp)]
    return filter(None, (stamp.change() for stamp in stamps))


def _backward_code(node: RawNode) -> CodeType | None:
    backward = getattr(private.function_of(node), "backward", None)
    return getattr(inspect.unwrap(backward), "__code__", None) if backward else None


def _users_first(graph: LiveGraph) -> list[int]:
    """The nodes below the first root, each after all that were computed from it."""
    if not graph.roots:
        return []
    waiting = [0] * len(graph)
    for node in graph.below(graph.roots[:1]):
        for child in graph.children[node]:
            waiting[child] += 1
    order = []
    ready = graph.roots[:1]
    while ready:
        node = ready.pop()
        order.append(node)
        released = []
        for child in graph.children[node]:
            waiting[child] -= 1
            if not waiting[child]:
                released.append(child)
        # As in the engine, leaves are taken first, and then the newest node.
        ready += sorted(released, key=graph.seq.__getitem__)
    return order
