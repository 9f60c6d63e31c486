"""Sample the parameters' values, to learn whether they move and by how much."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from gradsan._model import parameters
from gradsan._model.events import Leaf, OptimizerRecord
from gradsan._model.magnitudes import HALF_TYPES
from gradsan._model.motion import Motion
from gradsan._watch import tensors

# Values of each tensor. That gives the size of a step to about a tenth, and costs some microseconds.
_SAMPLE = 128


def before_step(optimizer: OptimizerRecord) -> list[Leaf]:
    """Returns the leaves to `look` at after the step: all in ever fewer steps, and always those yet to move."""
    optimizer.watched_steps += 1
    if optimizer.watched_steps.bit_count() == 1:
        look(optimizer.leaves)
        chosen = [leaf for leaf in optimizer.leaves if leaf.handle.grad() is not None]
    else:
        unmoved = [leaf for leaf in optimizer.leaves if not parameters.has_moved(leaf)]
        if not unmoved:
            return []
        chosen = [leaf for leaf in unmoved if leaf.handle.grad() is not None]
        look(chosen)
    look_at_gradients([leaf for leaf in chosen if leaf.motion and leaf.motion.measured and not leaf.motion.has_moved])
    return chosen


def look_at_gradients(leaves: list[Leaf]) -> None:
    """Learn which of the sampled values have reason to move."""
    sampled = tensors.samples((leaf.handle.grad() for leaf in leaves), _SAMPLE)
    for leaf, sample in zip(leaves, sampled, strict=True):
        if sample is not None and leaf.motion is not None:
            leaf.motion.note_gradient(sample)


def look(leaves: list[Leaf], after_update: bool = False) -> None:
    live = [(leaf, tensor) for leaf in leaves if (tensor := leaf.handle.get()) is not None]
    sampled = tensors.samples((tensor for _, tensor in live), _SAMPLE)
    for (leaf, tensor), sample in zip(live, sampled, strict=True):
        describe(leaf, tensor)
        if sample is None:
            continue
        if leaf.motion is None:
            leaf.motion = Motion(
                sample, sample, is_whole=len(sample) >= tensor.numel(), is_coarse=leaf.dtype in HALF_TYPES
            )
            continue
        leaf.motion.note_values(sample, after_update)
        if leaf.motion.needs_checksum and (leaf.motion.measured or not leaf.pending):
            values = tensors.values_of(tensors.local_part(tensor))
            leaf.motion.note_checksum(None if values is None else tensors.checksum(values))


def look_again(leaves: Iterable[Leaf]) -> None:
    """At those that have not moved so far. Unwatched iterations may have changed that."""
    unmoved = []
    for leaf in leaves:
        if leaf.motion is not None and not leaf.motion.has_moved:
            unmoved.append(leaf)
        elif (tensor := leaf.handle.get()) is not None:
            leaf.frozen = not tensor.requires_grad
    look(unmoved)


def describe(leaf: Leaf, tensor: Tensor) -> None:
    leaf.values = tensor.numel()
    leaf.dtype = str(tensor.dtype).removeprefix("torch.")
    leaf.frozen = not tensor.requires_grad
    if tensors.local_part(tensor) is not tensor:  # the whole tensor that is gathered for a shard shares its account
        leaf.is_shard = True
