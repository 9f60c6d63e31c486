"""The private names of torch's with which we take part in a backward pass, where `private.py` only looks on.

None of these has a public counterpart, and a guess in place of one could give a wrong gradient, so `require` refuses a
torch that lacks any. It asks for nothing that only the watcher needs.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import Node

from gradsan._torch import private

# The primitives reach some of these through `private.py`, which would fall back on a guess.
_NEEDED = (
    "_C._are_functorch_transforms_active",
    "_C._will_engine_execute_node",
    "_C._current_graph_task_id",
    "_C._current_autograd_node",
    "_C._functions",
    "_C._functorch.is_batchedtensor",
    "_C._functorch.is_legacy_batchedtensor",
    "autograd._is_checkpoint_valid",
    "autograd.Variable._execution_engine.queue_callback",
    "autograd.forward_ad._current_level",
    "autograd.forward_ad._set_fwd_grad_enabled",
    "autograd.graph.Node._register_hook_dict",
    "utils.hooks.RemovableHandle.next_id",
    "Tensor._backward_hooks",
    "Tensor._version",
)


@functools.cache
def require() -> None:
    """Each primitive that uses a private name calls this first."""
    for name in _NEEDED:
        try:
            operator.attrgetter(name)(torch)
        except AttributeError:
            raise RuntimeError(
                f"gradsan needs torch.{name}, which torch {torch.__version__} lacks: update gradsan, or use "
                "an earlier torch"
            ) from None


class Fate(enum.IntEnum):
    """What the running backward pass does with a node. Only the first is false."""

    SKIPPED = 0
    REACHED = 1
    RETURNED = 2  # It is a leaf whose gradient autograd.grad returns, in place of adding it to `.grad`.


def fate(node: Node) -> Fate:
    try:
        return Fate.REACHED if torch._C._will_engine_execute_node(node) else Fate.SKIPPED
    except RuntimeError as error:
        if "leaf node" not in str(error):
            raise
        return Fate.RETURNED


def current_node() -> Node:
    node: Node = torch._C._current_autograd_node()
    return node


def pass_has_targets() -> bool:
    """Whether the running pass is `autograd.grad` or `backward(inputs=...)`, or runs inside one."""
    return not torch.autograd._is_checkpoint_valid()


def _ignore(thing: object) -> None:
    pass


def hold_during_pass(thing: object) -> None:
    """Keep `thing` alive until the running pass ends or fails."""
    torch.autograd.Variable._execution_engine.queue_callback(functools.partial(_ignore, thing))


def run_retaining_pass(leaf: Tensor) -> None:
    """Run a pass over one leaf. It goes straight to the engine, so that a watch does not count it."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.run_backward((leaf,), (torch.ones_like(leaf),), True, False, (), True, True)


def in_forward_mode() -> bool:
    """Whether tensors can have tangents now, as inside `dual_level` or `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def ignoring_tangents() -> contextlib.AbstractContextManager[None]:
    """What `torch.no_grad` is to backward, for forward mode."""
    return forward_ad._set_fwd_grad_enabled(False)


def is_batched(tensor: Tensor) -> bool:
    """Whether `tensor` is many gradients at once, as under vmap, `is_grads_batched` and `vectorize`."""
    return private.is_batched(tensor) or torch._C._functorch.is_batchedtensor(tensor)


def metadata(node: Node) -> dict[str, Any]:
    return node.metadata  # type: ignore[return-value]  # annotated as a method, which it is not


def hooks_registered() -> int:
    """How many hooks of any kind the process has registered so far. A node does not tell whether it has any."""
    return torch.utils.hooks.RemovableHandle.next_id


def is_built_in(node: Node) -> bool:
    """Whether `node` is known to run one of PyTorch's own derivatives, and not the backward of a custom Function."""
    if type(node).__name__ == "CopySlices":  # It hides an in-place operation on a view, which may be of either kind.
        return False
    return type(node) is getattr(torch._C._functions, type(node).__name__, None)


def saves_tensors(node: Node) -> bool:
    return "CopySlices" in node.name() or any(name.startswith("_raw_saved") for name in dir(node))


def factors(node: Node) -> tuple[Tensor, Tensor] | None:
    """What a multiplication saved, if it saved both factors. This serves speed alone, so it may say None."""
    if node.name() != "MulBackward0" or not hasattr(node, "_raw_saved_other"):
        return None
    first, second = getattr(node, "_saved_self", None), getattr(node, "_saved_other", None)
    return None if first is None or second is None else (first, second)


def replace_second_factor(node: Any, value: Tensor) -> None:
    with contextlib.suppress(RuntimeError):  # The program may have hooks of its own on saved tensors.
        node._raw_saved_other.register_hooks(lambda _: value, lambda packed: packed)


class SharedHook:
    """One hook on many nodes. Unlike a node's pre-hook, it also runs where autograd.grad stops."""

    def __init__(self, hook: Callable[[Tensor | None], None]) -> None:
        self.hooks: dict[int, Any] = {0: hook}

    @functools.cached_property
    def _carrier(self) -> Tensor:
        carrier = torch.empty(0, device="cpu")
        carrier._backward_hooks = self.hooks
        return carrier

    def attach(self, node: Node) -> None:
        node._register_hook_dict(self._carrier)


@contextlib.contextmanager
def muted(tables: Iterable[dict[Any, Any] | None]) -> Iterator[None]:
    """Empty these tables of hooks for a while."""
    saved = [(table, dict(table)) for table in tables if table]
    for table, _ in saved:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in saved:
            table.update(hooks)
