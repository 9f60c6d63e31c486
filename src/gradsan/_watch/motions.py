"""Sample the parameters' values, to learn whether they move and by how much."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from torch import Tensor

from gradsan._model import parameters
from gradsan._model.events import Leaf, OptimizerRecord
from gradsan._model.magnitudes import HALF_TYPES
from gradsan._model.motion import Motion
from gradsan._watch import tensors
from gradsan._watch.readings import Reading, Readings

# Values of each tensor. That gives the size of a step to about a tenth, and costs some microseconds.
_SAMPLE = 128


def before_step(readings: Readings, optimizer: OptimizerRecord) -> list[Leaf]:
    """Returns the leaves to `look` at after the step: all in ever fewer steps, and always those yet to move."""
    optimizer.watched_steps += 1
    if optimizer.watched_steps.bit_count() == 1:
        look(readings, optimizer.leaves, before_update=True)
        chosen = [leaf for leaf in optimizer.leaves if leaf.handle.grad() is not None]
    else:
        unmoved = [leaf for leaf in optimizer.leaves if not parameters.has_moved(leaf)]
        if not unmoved:
            return []
        chosen = [leaf for leaf in unmoved if leaf.handle.grad() is not None]
        look(readings, chosen, before_update=True)
    stuck = [leaf for leaf in chosen if leaf.motion and leaf.motion.measured and not leaf.motion.has_moved]
    look_at_gradients(readings, stuck)
    return chosen


def look_at_gradients(readings: Readings, leaves: list[Leaf]) -> None:
    """Learn which of the sampled values have reason to move."""
    for leaf in leaves:
        if leaf.motion is not None:
            _sample_for(readings, leaf.handle.grad(), leaf.motion.note_gradient)


def look(readings: Readings, leaves: list[Leaf], after_update: bool = False, before_update: bool = False) -> None:
    live = [(leaf, tensor) for leaf in leaves if (tensor := leaf.handle.get()) is not None]
    sampled = [_ask(readings, tensor) for _, tensor in live]
    readings.settle()
    doubtful = []
    for (leaf, tensor), reading in zip(live, sampled, strict=True):
        describe(leaf, tensor)
        sample = reading.numbers
        if sample is None:
            continue
        if leaf.motion is None:
            leaf.motion = Motion(
                sample, sample, is_whole=len(sample) >= leaf.values, is_coarse=leaf.dtype in HALF_TYPES
            )
            continue
        leaf.motion.note_values(sample, after_update)
        awaits_update = leaf.pending and (before_update or not leaf.motion.measured)
        if leaf.motion.needs_checksum and not awaits_update:
            doubtful.append((leaf.motion, tensors.values_of(tensors.local_part(tensor))))
    checksums = tensors.checksums([values for _, values in doubtful])
    for (motion, _), checksum in zip(doubtful, checksums, strict=True):
        motion.note_checksum(checksum)


def look_at_written(readings: Readings, leaf: Leaf, after_update: bool) -> None:
    """An update by hand goes round the leaves one by one, so a device's samples are left for its next wait."""
    tensor, motion = leaf.handle.get(), leaf.motion
    if tensor is None or motion is None:
        return
    if tensor.is_cpu or (motion.measured and motion.needs_checksum):
        look(readings, [leaf], after_update)
    else:
        describe(leaf, tensor)
        _sample_for(readings, tensor, partial(motion.note_values, after_update=after_update))


def _sample_for(readings: Readings, tensor: Tensor | None, use: Callable[[list[float]], None]) -> None:
    """With no wait of its own. The sample is copied, since the tensor may change or die before the next one."""
    values = tensors.sample(tensor, _SAMPLE)
    if values is not None:
        reading = readings.ask([values.clone()])
        readings.then(lambda: use(reading.numbers) if reading.numbers else None)


def _ask(readings: Readings, tensor: Tensor | None) -> Reading:
    values = tensors.sample(tensor, _SAMPLE)
    return Reading() if values is None else readings.ask([values])


def look_again(readings: Readings, leaves: Iterable[Leaf]) -> None:
    """At those that have not moved so far. Unwatched iterations may have changed that."""
    readings.settle()
    unmoved = []
    for leaf in leaves:
        if leaf.motion is not None and not leaf.motion.has_moved:
            unmoved.append(leaf)
        elif (tensor := leaf.handle.get()) is not None:
            leaf.frozen = not tensor.requires_grad
    look(readings, unmoved)


def describe(leaf: Leaf, tensor: Tensor) -> None:
    leaf.values = tensor.numel()
    leaf.dtype = str(tensor.dtype).removeprefix("torch.")
    leaf.frozen = not tensor.requires_grad
    if tensors.local_part(tensor) is not tensor:  # the whole tensor that is gathered for a shard shares its account
        leaf.is_shard = True
