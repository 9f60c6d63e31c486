"""Running and questioning single nodes.

A node that is called directly fires no hook, fills no `.grad` and frees nothing: the engine does all that.
"""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradsan._model.errors import Error, error_in
from gradsan._ownership.code import is_ours
from gradsan._torch import private
from gradsan._torch.engine import run_retaining_pass
from gradsan._torch.private import RawNode

Edge = tuple[RawNode | None, int]  # a node, and which of its operation's results is meant


class _HookEntered(BaseException):
    """Stops a saved-tensor hook before its first line."""


def saved(node: RawNode) -> list[private.Saved]:
    """What the node has saved, found without running a saved-tensor hook."""
    if private.SHOWS_SAVED:
        return list(private.saved(node))
    if sys.getprofile() is not None:
        return [("packed", None)]

    # This release of torch reveals a hook only by calling it, so a profiler stops the hook as it is entered.
    def refuse(frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and not is_ours(frame.f_code) and frame.f_back and private.is_unpacking(frame.f_back):
            raise _HookEntered

    sys.setprofile(refuse)
    try:
        return list(private.saved(node))
    except _HookEntered:
        return [("packed", None)]
    finally:
        sys.setprofile(None)


def slice_write_is_freed(node: RawNode) -> bool:
    """A CopySlices node shows nothing, but says that it is freed before it rejects a gradient of the wrong shape."""
    shapes = private.output_shapes(node)
    try:
        node(torch.empty((2,) * (1 + len(shapes[0])), device="meta"))
    except RuntimeError as error:
        return error_in(str(error)) is Error.FREED
    return False


def selective_checkpoint_lives() -> bool:
    """Such a checkpoint can be recomputed once only, and its nodes look like those of any other."""
    mode = private.selective_checkpoint_mode()
    return mode is not None and any(type(thing) is mode for thing in gc.get_objects())


def inside_a_pass(work: Callable[[], None]) -> None:
    """Do `work` within a retaining pass over an empty graph, so that a checkpoint is recomputed only once."""
    leaf = torch.zeros((), device="cpu", requires_grad=True)
    leaf.register_hook(lambda gradient: work())
    run_retaining_pass(leaf)


def run(node: RawNode, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The gradients that the node hands on, one for each of its edges."""
    if private.function_of(node) is None:
        return _listed(node(*gradients))
    given = [_zeros(node, slot) if gradient is None else gradient for slot, gradient in enumerate(gradients)]
    results = _listed(node.apply(*given))  # one for each argument of `forward`, be it a tensor or not
    wanted = iter([result for result, needed in zip(results, node.needs_input_grad, strict=False) if needed])
    wired = [child is not None for child, _ in node.next_functions]
    if len(results) < len(node.needs_input_grad) or wired.count(True) != node.needs_input_grad.count(True):
        raise RuntimeError("its gradients do not match the arguments of its `forward`")
    return [next(wanted) if is_wired else None for is_wired in wired]


def result_count(node: RawNode) -> int:
    return len(private.output_metadata(node))


def fitted(gradient: Tensor, node: RawNode, slot: int) -> Tensor:
    """Undo broadcasting and type promotion, as the engine does between two nodes."""
    if gradient.is_nested:
        return gradient
    metadata = private.output_metadata(node)[slot]
    if list(gradient.shape) != list(metadata.shape):
        gradient = gradient.sum_to_size(metadata.shape)
    return gradient if gradient.dtype == metadata.dtype else gradient.to(metadata.dtype)


def _zeros(node: RawNode, slot: int) -> Tensor | None:
    with contextlib.suppress(RuntimeError, AttributeError):  # A result that is no tensor has no metadata.
        metadata = private.output_metadata(node)[slot]
        return torch.zeros(metadata.shape, dtype=metadata.dtype, device=getattr(metadata, "device", None))
    return None


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]
