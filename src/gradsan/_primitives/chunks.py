"""Cutting a chunk in time, and joining the outputs of its parts.

Every tensor of a chunk has an entry for each step. A list or an array of the same length may have one too, or may be
a constant that happens to be as long. This file finds the possible plans, and `planner` chooses among them.
"""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsan._primitives import nests
from gradsan._primitives.snapshots import Frozen

# The way from a nest to one of its parts. None stands for every element of a list, since those are treated alike.
Path = tuple[int | None, ...]


class Axis(NamedTuple):
    """A dimension of the lists or arrays at `path`."""

    path: Path
    dim: int


Plan = frozenset[Axis]  # The axes that are cut along with the tensors.
TENSORS_ONLY: Plan = frozenset()

_MOST_PLANS = 64  # Each costs a trial, and their number doubles with each axis.


class Cut(NamedTuple):
    """A chunk of `steps` steps along `dim` is cut after the first `head` of them."""

    dim: int
    head: int
    steps: int

    @property
    def tail(self) -> int:
        return self.steps - self.head


def _lengths(item: Any) -> tuple[int, ...]:
    """The shape of an array, or the length of a sequence. Anything that cannot be sliced has neither."""
    if isinstance(item, Tensor | Mapping) or hasattr(type(item), "_fields") or not hasattr(type(item), "__getitem__"):
        return ()
    try:
        return tuple(item.shape) if hasattr(type(item), "shape") else (len(item),)
    except (TypeError, NotImplementedError):
        return ()


def _children(item: Any, path: Path) -> list[tuple[Any, Path]]:
    if type(item) in (list, deque) and not nests.tensors(item):
        return [(element, (*path, None)) for element in item]
    return [(part, (*path, index)) for index, part in enumerate(nests.parts(item))]


def _walk(nest: Any) -> Iterator[tuple[Any, Path]]:
    """Every part of `nest` that is not a tensor, the outer ones first."""
    entered = set()
    queue: deque[tuple[Any, Path]] = deque([(nest, ())])
    while queue:
        item, path = queue.popleft()
        if isinstance(item, Tensor):
            continue
        yield item, path
        if not nests.is_atom(item) and id(item) not in entered:
            entered.add(id(item))
            queue += _children(item, path)


def _data(nest: Any) -> list[Any]:
    """The largest parts of `nest` that hold no tensor, leaving out None."""
    found, seen, stack = [], set(), [nest]
    while stack:
        item = stack.pop()
        if item is None or isinstance(item, Tensor) or id(item) in seen:
            continue
        if nests.tensors(item):
            seen.add(id(item))
            stack += nests.parts(item)
        else:
            found.append(item)
    return found


def needs_plan(chunk: Any, cut: Cut) -> bool:
    """Whether it might not be enough to cut the tensors of `chunk`."""
    if _data(chunk):
        return True
    # A list with a tensor for each step looks like any other nest if the batch is as long as the chunk.
    for item, _ in _walk(chunk):
        if type(item) is list and len(item) == cut.steps:
            shapes = {tensor.shape for tensor in nests.tensors(item)}
            if len(shapes) == 1:
                return True
    return False


def plans(chunk: Any, cut: Cut) -> list[Plan]:
    """The ways to cut `chunk`, the likeliest first: a length that matches is seldom a coincidence."""
    found: list[Axis] = []
    for item, path in _walk(chunk):
        for dim, length in enumerate(_lengths(item)):
            if length == cut.steps and not nests.tensors(item):
                found.append(Axis(path, dim))

    def is_misplaced(axis: Axis) -> bool:
        depth_in_lists = axis.path.count(None)
        return depth_in_lists + axis.dim != cut.dim

    # In a square array or a square list of lists, the axis in the place of time is the first to be tried alone.
    axes = sorted(dict.fromkeys(found), key=is_misplaced)
    likeliest = frozenset(axis for axis in axes if not is_misplaced(axis) or not _has_rival(axis, axes))
    subsets = (subset for size in range(len(axes), 0, -1) for subset in itertools.combinations(axes, size))
    others = map(frozenset, itertools.islice(subsets, _MOST_PLANS))
    return list(dict.fromkeys([likeliest, *others, TENSORS_ONLY]))


def _has_rival(axis: Axis, axes: list[Axis]) -> bool:
    """Whether another of `axes` belongs to the same array, or to a list inside or around it."""
    for other in axes:
        depth = min(len(axis.path), len(other.path))
        if other != axis and axis.path[:depth] == other.path[:depth]:
            return True
    return False


def head(chunk: Any, cut: Cut, plan: Plan) -> Any:
    return _part(chunk, cut, plan, slice(0, cut.head))


def tail(chunk: Any, cut: Cut, plan: Plan) -> Any:
    return _part(chunk, cut, plan, slice(cut.head, cut.steps))


def _part(chunk: Any, cut: Cut, plan: Plan, span: slice) -> Any:
    def sliced(item: Any, path: Path) -> Any:
        below = [axis for axis in plan if axis.path[: len(path)] == path]
        if any(axis.path != path for axis in below) and nests.parts(item):
            item = nests.rebuilt(item, [sliced(*child) for child in _children(item, path)])
        for axis in below:
            if axis.path == path and _lengths(item)[axis.dim : axis.dim + 1] == (cut.steps,):
                item = _slice(item, axis.dim, span)
        return item

    with torch.enable_grad():  # A later window may want the gradient of what is stored now.
        return nests.mapped(
            sliced(chunk, ()), lambda tensor: tensor.narrow(cut.dim, span.start, span.stop - span.start)
        )


def _slice(item: Any, dim: int, span: slice) -> Any:
    if isinstance(item, deque):
        return deque(itertools.islice(item, span.start, span.stop), item.maxlen)
    if dim == 0:
        return item[span]
    leading = (slice(None),) * dim
    return item[(*leading, span)]


def can_concatenate(first: Any, second: Any, cut: Cut) -> bool:
    """Whether the outputs of a chunk's two parts differ in their tensors alone, whatever their lengths are."""
    if isinstance(first, Tensor):
        return True
    labels = _data(first), _data(second)
    if not all(type(label) is str for label in itertools.chain(*labels)) or labels[0] != labels[1]:
        return False
    sequences = [[item for item, _ in _walk(output) if type(item) in (list, str)] for output in (first, second)]
    if len(sequences[0]) != len(sequences[1]):
        return False
    return not any((len(one), len(other)) == (cut.head, cut.tail) for one, other in zip(*sequences, strict=True))


def concatenated(first: Any, second: Any, cut: Cut) -> Any:
    """The outputs of a chunk's two parts, with their tensors joined."""
    heads, tails = nests.tensors(first), nests.tensors(second)
    have_time = all(tensor.dim() > cut.dim and tensor.shape[cut.dim] == cut.head for tensor in heads)
    if len(heads) != len(tails) or not have_time:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in heads)
        raise ValueError(
            "gradsan.tbptt runs this chunk in two parts, so each output of `step` must have time as dimension "
            f"{cut.dim}, but {cut.head} steps gave {shapes}. Return an output for each step, or make k2 a multiple "
            "of k1"
        )
    return nests.replaced(first, heads, [torch.cat(pair, cut.dim) for pair in zip(heads, tails, strict=True)])


def joined(first: Any, second: Any, whole: Any, cut: Cut, is_random: bool) -> Any:
    """The outputs of a chunk's two parts as one, shaped like `whole`, which the uncut chunk gave without a graph.

    What cannot be joined, such as a count, is taken from `whole`, unless that came from other random numbers.
    """
    if isinstance(first, Tensor):
        return concatenated(first, second, cut)
    for dim, lengths in enumerate(zip(_lengths(first), _lengths(second), _lengths(whole), strict=False)):
        if lengths != (cut.head, cut.tail, cut.steps):
            continue
        if type(first) in (list, tuple, deque, str, bytes):
            return first + second
        numpy = sys.modules.get("numpy")
        if numpy is not None and type(first) is numpy.ndarray:
            return numpy.concatenate([first, second], dim)
    if first is second and not nests.is_atom(first):
        return first
    if not nests.tensors((first, second)):
        if Frozen(first).equals(Frozen(second)) and Frozen(first).equals(Frozen(whole)):
            return first
        if not is_random:
            return whole
    columns = [nests.parts(output) for output in (first, second, whole)]
    if not columns[0] or len(set(map(len, columns))) > 1:
        raise ValueError(
            f"gradsan.tbptt runs this chunk in two parts, and cannot join the {type(first).__name__} that `step` "
            "returns for each. Return an output for each step, or make k2 a multiple of k1"
        )
    rows = zip(*columns, strict=True)
    return nests.rebuilt(first, [joined(one, other, both, cut, is_random) for one, other, both in rows])
