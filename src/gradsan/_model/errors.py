"""PyTorch's messages. No other file knows their wording."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum


class Error(Enum):
    """An error of PyTorch's, by a part of its message."""

    FREED = "backward through the graph a second time"
    OVERWRITTEN = "modified by an inplace operation"
    NO_GRAPH = "does not require grad and does not have a grad_fn"
    UNUSED_INPUT = "appears to not have been used in the graph"
    LEAF_WRITTEN = "a leaf Variable that requires grad"
    NON_LEAF_OPTIMIZED = "can't optimize a non-leaf"
    DDP_UNFINISHED = "Expected to have finished reduction"
    ANOMALY = "returned nan values in its"
    NON_FINITE_NORM = "is non-finite, so it cannot be clipped"
    NONE_USED = "'NoneType'"


def error_in(text: str) -> Error | None:
    return next((error for error in Error if error.value in text), None)


@dataclass(frozen=True)
class Complaint:
    """What `Error.OVERWRITTEN` says of the tensor that has changed."""

    shape: tuple[int, ...]
    version: int
    expected: int  # the version that was saved


_COMPLAINT = re.compile(r"\[[\w.]+ \[([\d, ]*)\]\].*?is at version (\d+); expected version (\d+)", re.S)
_DDP_INDICES = re.compile(r"Parameter indices which did not receive grad for rank \d+:([\d ]+)")


def complaint_in(text: str) -> Complaint | None:
    match = _COMPLAINT.search(text)
    if match is None:
        return None
    shape = tuple(map(int, re.findall(r"\d+", match[1])))
    return Complaint(shape, int(match[2]), int(match[3]))


def unreduced_indices_in(text: str) -> list[int] | None:
    """The parameters for which `Error.DDP_UNFINISHED` says that it waits, if it lists them."""
    match = _DDP_INDICES.search(text)
    return None if match is None else [int(index) for index in match[1].split()]


def blames_static_graph(text: str) -> bool:
    """Whether `Error.DDP_UNFINISHED` was raised under DDP's option of that name."""
    return "static_graph" in text
