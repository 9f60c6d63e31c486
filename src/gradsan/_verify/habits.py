"""What the operations of a forward or a backward show about what it is for."""

from __future__ import annotations

import functools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gradsan._model.sites import Site, Spot
from gradsan._verify.trace import Listening
from gradsan._watch import tensors
from gradsan._watch.sites import Sites

# A solver uses one tensor on one line at least this often, and a scan takes at least so many slices.
_ROUNDS = 3
_SLICES = ("getitem", "select", "narrow", "unbind", "iter", "split", "chunk")
_LARGEST_KEPT = 1 << 16  # values of a buffer


@dataclass(eq=False)
class Habits:
    """What the operations of a forward show about it."""

    epsilon: float = 0.0  # of the coarsest type that it computes in
    compresses: bool = False  # whether it turns values into 8 bits
    repeats: bool = False  # whether a line combines one tensor with its own results, round after round
    scans: bool = False  # whether it walks through the slices of a tensor
    spots: set[Spot] = field(default_factory=set)  # where its operations are
    # The tensors that it reads besides its arguments. A small one that needs no gradient has a copy of its values.
    outer: list[tuple[weakref.ref[Tensor], Tensor | None]] = field(default_factory=list)

    @property
    def iterates(self) -> bool:
        """Whether it goes round as a solver does, and not as a scan over data."""
        return self.repeats and not self.scans


class _Origin(NamedTuple):
    """Of a tensor that depends on one which needs a gradient."""

    number: int  # It is new whenever the tensor is written.
    sites: int  # a bit for each site that it has passed


class Study(Listening):
    def __init__(self, sites: Sites, arguments: list[Tensor]) -> None:
        super().__init__()
        self.habits = Habits()
        self._sites = sites
        self._origins: WeakIdKeyDictionary = WeakIdKeyDictionary()  # None for any other tensor that has been met
        self._count = 0
        self._bits: dict[Site, int] = {}
        self._uses: Counter[tuple[int, int]] = Counter()  # by the site's bit and the tensor's number
        # These tell of the running operation.
        self._name = ""
        self._bit = 0
        self._given: list[Tensor] = []
        for tensor in arguments:
            self._meet(tensor, 0 if tensor.requires_grad else None)

    def begins(self, name: str, given: list[Tensor], frame: FrameType) -> None:
        for tensor in given:
            if tensor not in self._origins:
                self._meet(tensor, 0 if tensor.requires_grad else None)
                is_kept = not tensor.requires_grad and tensor.numel() <= _LARGEST_KEPT and tensors.is_readable(tensor)
                self.habits.outer.append((tensors.Ref(tensor), tensor.clone() if is_kept else None))
        site = self._sites.here(frame)
        self.habits.spots.update(site.spots[:1])
        self._name = name
        self._bit = self._bits.setdefault(site, 1 << len(self._bits))
        self._given = given if _reads_values(name) else []

    def ended(self, made: list[Tensor]) -> None:
        given, self._given = self._given, []
        origins = {self._origins[tensor] for tensor in given} - {None}
        passed = functools.reduce(operator.or_, (origin.sites for origin in origins), 0)
        if made and origins:
            self._note_use(given[0], made, origins, passed)
        for tensor in made:
            self._meet(tensor, passed | self._bit if origins else None)

    def _note_use(self, first: Tensor, made: list[Tensor], origins: set[_Origin], passed: int) -> None:
        habits = self.habits
        # A solver may slice its vector of times, so only a tensor with rows counts as data.
        is_slicing = self._name in _SLICES and first.dim() > 1 and made[0].numel() < first.numel()
        for origin in origins:
            self._uses[self._bit, origin.number] += len(made) if is_slicing else 1
            if self._uses[self._bit, origin.number] >= _ROUNDS:
                habits.scans |= is_slicing
                habits.repeats |= bool(passed & self._bit)
        if first.is_floating_point() and made[0].itemsize == 1 and made[0].dtype is not torch.bool:
            habits.compresses = True

    def _meet(self, tensor: Tensor, passed: int | None) -> None:
        self._count += 1
        self._origins[tensor] = None if passed is None else _Origin(self._count, passed)
        if passed is not None and (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1:
            self.habits.epsilon = max(self.habits.epsilon, torch.finfo(tensor.dtype).eps)


class Stops(Listening):
    """Finds whether a backward that runs the forward's code again meets an operation there that drops the graph."""

    def __init__(self, sites: Sites, spots: set[Spot]) -> None:
        super().__init__()
        self._drops_graph = False
        self._differentiates = False
        self._sites = sites
        self._spots = spots
        self._made: WeakIdKeyDictionary = WeakIdKeyDictionary()  # by this backward, and not merely saved for it
        self._is_tracked = False

    @property
    def found(self) -> bool:
        return self._drops_graph and self._differentiates

    def begins(self, name: str, given: list[Tensor], frame: FrameType) -> None:
        self._differentiates |= name in ("grad", "backward")
        is_shared = not self._spots.isdisjoint(self._sites.here(frame).spots[:1])
        self._is_tracked = (
            is_shared and _reads_values(name) and any(one.requires_grad and one in self._made for one in given)
        )

    def ended(self, made: list[Tensor]) -> None:
        if self._is_tracked and made and made[0].is_floating_point() and not made[0].requires_grad:
            self._drops_graph = True
        for tensor in made:
            self._made[tensor] = True


def _reads_values(operation: str) -> bool:
    """Others read only a tensor's shape or type."""
    return not operation.endswith("_like") and not operation.startswith("new_")


class Unclamped(TorchFunctionMode):
    """Under this mode, whatever would limit a tensor's values leaves them as they are."""

    _LIMITS = ("clamp", "clip", "clamp_min", "clamp_max", "hardtanh")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "").rstrip("_") in self._LIMITS and args and args[0].is_floating_point():
            return args[0]
        return func(*args, **(kwargs or {}))
