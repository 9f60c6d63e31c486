"""Follow the operations of one run of a function: what each was given, and what it made."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gradsan._model.sites import Site, Spot
from gradsan._torch import functions, private
from gradsan._watch import tensors
from gradsan._watch.samples import Sample
from gradsan._watch.sites import Sites

Key = tuple[str, object, int]  # an operation's name, its line, and how many like it came before
_MOST_STEPS = 20_000


@dataclass(eq=False)
class Step:
    name: str
    site: Site
    key: Key
    sources: list[Step]  # those that made its arguments
    outer: list[int]  # the ids of its other arguments
    has_graph: bool = False
    sample: Sample | None = None


class Listening(TorchFunctionMode):
    """Tells a subclass of each operation. The program computes what it would without it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        frame = sys._getframe(1)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if frame.f_globals.get("__name__") == functions.CHECKPOINTS:
            return func(*args, **kwargs)
        with private.unobserved():
            given = tensors.tensors_in((*args, *kwargs.values()))
            self.begins(name.strip("_"), given, frame)
        result = func(*args, **kwargs)
        with private.unobserved():
            self.ended(given[:1] if name == "__setitem__" else tensors.tensors_in([result]))
        return result

    def begins(self, name: str, given: list[Tensor], frame: FrameType) -> None:
        raise NotImplementedError

    def ended(self, made: list[Tensor]) -> None:
        raise NotImplementedError


class Steps(Listening):
    """Keeps a sample of each result, so that two runs of a checkpoint can be compared."""

    def __init__(self, sites: Sites, sample_of: Callable[[Tensor], Sample | None]) -> None:
        super().__init__()
        self.steps: dict[Key, Step] = {}
        self.running: Step | None = None
        self.operands: list[Tensor] = []  # of the running step
        self.makers: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self.outer: dict[int, tuple[tensors.Ref, int]] = {}  # what it read and did not make, with its version
        self._sites = sites
        self._sample_of = sample_of
        self._counts: Counter[object] = Counter()

    def begins(self, name: str, given: list[Tensor], frame: FrameType) -> None:
        site = self._sites.here(frame)
        spot = site.spots[0] if site.spots else None
        key = (name, spot, self._counts[name, spot])
        self.running = Step(name, site, key, [], [])
        self.operands = given
        for tensor in given:
            if tensor in self.makers:
                self.running.sources.append(self.makers[tensor])
            else:
                self.running.outer.append(id(tensor))
                self.outer.setdefault(id(tensor), (tensors.Ref(tensor), private.version(tensor)))

    def ended(self, made: list[Tensor]) -> None:
        step, self.running, self.operands = self.running, None, []
        if step is None or not made or len(self.steps) >= _MOST_STEPS:
            return
        self._counts[step.key[:2]] += 1
        self.steps[step.key] = step
        step.has_graph = made[0].requires_grad
        step.sample = self._sample_of(made[0])
        for tensor in made:
            self.makers[tensor] = step


# A solver uses one tensor on one line at least this often, and a scan takes at least so many slices.
_ROUNDS = 3
_SPLITS = ("unbind", "iter", "split", "chunk")
_SLICES = ("getitem", "select", "narrow")
_LARGEST_KEPT = 1 << 16  # values of a buffer


@dataclass(eq=False)
class Habits:
    """What the operations of a forward show about it."""

    epsilon: float = 0.0  # of the coarsest type that it computes in
    compresses: bool = False  # whether it turns values into 8 bits
    repeats: bool = False
    scans: bool = False
    spots: set[Spot] = field(default_factory=set)  # where its operations are
    # The tensors that it reads besides its arguments. A small one that needs no gradient has a copy of its values.
    outer: list[tuple[weakref.ref[Tensor], Tensor | None]] = field(default_factory=list)

    @property
    def iterates(self) -> bool:
        """Whether it works on the same values round after round, as a solver does and a scan over data does not."""
        return self.repeats and not self.scans


class Study(Listening):
    def __init__(self, sites: Sites, arguments: list[Tensor]) -> None:
        super().__init__()
        self.habits = Habits()
        self._sites = sites
        # Each tensor that has been met has a number if it depends on one that needs a gradient, and otherwise None.
        self._numbers: WeakIdKeyDictionary = WeakIdKeyDictionary()
        self._count = 0
        self._uses: Counter[object] = Counter()
        # These tell of the running operation.
        self._name = ""
        self._site: Site | None = None
        self._subject: Tensor | None = None
        self._numbers_given: list[int] = []
        self._is_dependent = False
        for tensor in arguments:
            self._meet(tensor, tensor.requires_grad)

    def begins(self, name: str, given: list[Tensor], frame: FrameType) -> None:
        for tensor in given:
            if tensor not in self._numbers:
                self._meet(tensor, tensor.requires_grad)
                is_kept = not tensor.requires_grad and tensor.numel() <= _LARGEST_KEPT and tensors.is_readable(tensor)
                self.habits.outer.append((tensors.Ref(tensor), tensor.clone() if is_kept else None))
        self._numbers_given = [self._numbers[tensor] for tensor in given if self._numbers[tensor] is not None]
        self._is_dependent = bool(self._numbers_given) and _reads_values(name)
        self._name = name
        self._site = self._sites.here(frame)
        self.habits.spots.update(self._site.spots[:1])
        self._subject = given[0] if given else None

    def ended(self, made: list[Tensor]) -> None:
        subject, self._subject = self._subject, None
        if not made:
            return
        if self._name in (*_SPLITS, *_SLICES):
            self._sliced(subject, made)
        elif self._is_dependent:
            for number in set(self._numbers_given):
                self._uses[self._site, number] += 1
                self.habits.repeats |= self._uses[self._site, number] >= _ROUNDS
        for tensor in made:
            self._meet(tensor, self._is_dependent)
            if self._is_dependent and tensor.dtype.itemsize == 1 and tensor.dtype is not torch.bool:
                self.habits.compresses |= subject is not None and subject.is_floating_point()

    def _sliced(self, whole: Tensor | None, pieces: list[Tensor]) -> None:
        """A solver may slice its vector of times, so only a tensor with rows counts."""
        if whole is not None and whole.dim() > 1 and pieces[0].numel() < whole.numel():
            key = (self._site, id(whole), self._numbers[whole])
            self._uses[key] += len(pieces)
            self.habits.scans |= self._uses[key] >= _ROUNDS and self._numbers[whole] is not None

    def _meet(self, tensor: Tensor, is_dependent: bool) -> None:
        self._count += 1
        self._numbers[tensor] = self._count if is_dependent else None
        if is_dependent and (tensor.is_floating_point() or tensor.is_complex()) and tensor.dtype.itemsize > 1:
            self.habits.epsilon = max(self.habits.epsilon, torch.finfo(tensor.dtype).eps)


class Stops(Listening):
    """Finds whether a backward that runs the forward's code again meets an operation there that drops the graph."""

    def __init__(self, sites: Sites, spots: set[Spot]) -> None:
        super().__init__()
        self.found = False
        self._sites = sites
        self._spots = spots
        self._is_tracked = False

    def begins(self, name: str, given: list[Tensor], frame: FrameType) -> None:
        is_shared = not self._spots.isdisjoint(self._sites.here(frame).spots[:1])
        self._is_tracked = is_shared and _reads_values(name) and any(one.grad_fn is not None for one in given)

    def ended(self, made: list[Tensor]) -> None:
        if self._is_tracked and made and made[0].is_floating_point() and not made[0].requires_grad:
            self.found = True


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
