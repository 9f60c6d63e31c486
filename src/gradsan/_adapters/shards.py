"""FSDP2 keeps two tensors for a parameter: the forward pass uses a whole one, and the optimizer updates a shard.

The rules follow a leaf from its use to its update, so here the two become one leaf.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torch import Tensor

from gradsan._model import parameters
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Failure, Leaf, Update
from gradsan._model.magnitudes import is_bad
from gradsan._model.observer import Observer
from gradsan._torch import distributed
from gradsan._torch.private import local_shard, version
from gradsan._watch.recorder import Recorder


class Shards(Observer):
    def __init__(self, recorder: Recorder) -> None:
        self._tape = recorder.tape
        self._readings = recorder.readings
        self._listed = recorder.timeline.parameters
        self._wholes: dict[Leaf, Leaf] = {}  # by the shard's; its weak reference ends the alias when the whole dies
        self._applied: dict[Leaf, Update] = {}  # shards whose gradient an update has used, and nothing has cleared

    def pass_starts(self, view: BackwardView) -> None:
        if distributed.may_shard():
            self._join(view)
        if not self._applied:
            return
        untouched = {
            leaf: grad
            for leaf in self._applied
            if (grad := _grad(leaf)) is not None and leaf.grad_mark == (id(grad), version(grad))
        }
        held = {leaf for leaf, size in zip(untouched, self._sizes(untouched.values()), strict=True) if size}
        if held:  # this rank's part of a small parameter may be empty
            held |= {leaf for leaf, grad in untouched.items() if _is_empty(grad)}
        for leaf in self._applied.keys() - held:
            del self._applied[leaf]
            parameters.note_cleared(leaf)
        for leaf, update in self._applied.items():
            leaf.applied = update

    def pass_ended(self, view: BackwardView) -> None:
        if not (self._wholes and view.run.fills_grad) or view.run.nested:
            return
        shards = {node: _grad(leaf) for node, leaf in view.reached.items() if leaf in self._wholes}
        grads = {node: grad for node, grad in shards.items() if grad is not None}
        for (node, grad), size in zip(grads.items(), self._sizes(grads.values()), strict=True):
            leaf = view.reached[node]
            leaf.grad_mark = id(grad), version(grad)
            if is_bad(size):  # that a shard is small or zero says nothing of the whole
                view.gradient_sizes[node], view.flows = size, False
            if size:
                parameters.note_gradient(leaf, size)

    def _sizes(self, grads: Iterable[Tensor]) -> list[float | None]:
        """Of this rank's parts alone: asking a DTensor for its values would be a collective."""
        return self._readings.magnitudes(map(local_shard, grads))

    def pass_failed(self, view: BackwardView, failure: Failure) -> None:
        self._join(view)

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        if self._wholes:
            self._applied.update(dict.fromkeys((leaf for leaf in leaves if leaf in self._wholes), update))

    def window_closed(self) -> None:
        self._applied.clear()
        self._wholes = {leaf: whole for leaf, whole in self._wholes.items() if whole.handle.get() is not None}

    def _join(self, view: BackwardView) -> None:
        tape = self._tape
        joined = {}
        for shard, whole in distributed.fsdp_parameters():
            if shard.requires_grad and (own := tape.leaf(whole)) is not (leaf := tape.leaf(shard)):
                self._wholes[leaf] = own
                joined[own] = leaf
                tape.leaves[id(whole)] = leaf
                leaf.used = own.used
                leaf.computed_with = own.computed_with
                if all(path.is_obscure for path in parameters.first_names(leaf)):  # the module held the whole one then
                    leaf.sightings = own.sightings or leaf.sightings
                self._listed.pop(own, None)
        if joined:  # what has been noted in this iteration
            for leaves in (view.leaves, view.reached):
                leaves.update({node: joined[leaf] for node, leaf in leaves.items() if leaf in joined})
            if view.run.leaves is not None:
                view.run.leaves = tuple(view.reached.values())


def _grad(leaf: Leaf) -> Tensor | None:
    shard: Tensor | None = leaf.handle.get()
    return None if shard is None else shard.grad


def _is_empty(grad: Tensor) -> bool:
    return (part := local_shard(grad)) is not None and not part.numel()
