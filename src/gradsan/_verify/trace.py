"""Follow the operations of one run of a function: what each was given, and what it made."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gradsan._model.sites import Site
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
