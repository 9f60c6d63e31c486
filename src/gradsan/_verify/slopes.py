"""Measure the slope of a forward along a few directions, and compare a gradient with it.

For a direction v and a step e, the gradient claims `<gradient, 2ev>`, and the forward shows
`<incoming gradient, f(x + ev) - f(x - ev)>`. A step is a share of each value, so that no value changes its sign.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gradsan._verify.call import Gradients, NotReplayable, Operand, Replay, Values

HALF_PRECISION = 1e-4  # A type with a larger epsilon has 16 bits.
DOUBLE_PRECISION = 1e-10
# Each ladder begins with the step that most often serves. Long steps are bent by curvature, and short ones by rounding.
_HALF_STEPS = (0.06, 0.12, 0.03, 0.25, 0.008)
_SINGLE_STEPS = (2e-3, 5e-4, 1e-2, 1e-4, 5e-2)
_DOUBLE_STEPS = (1e-5, 1e-6, 1e-3, 1e-2)
# The first direction follows the gradient, which shows above the noise in the largest tensor. The others are random.
_ALONG = 0
_ACROSS = (1, 2)
_MANY_ACROSS = range(1, 13)  # to tell the size and the pattern of an error
_MARGIN = 4  # An error counts only if it is so many times the doubt about the slope.
_PERIOD = 65_521  # A direction repeats after so many values, which is a prime and so fits no tensor's rows.
_LARGEST = 1e30  # Such a value stands for infinity, as in a mask.


class _Rise(NamedTuple):
    """What the forward does over one step, each way."""

    shown: float
    noise: float  # how much of that rounding may cause
    bend: float  # how far it is from a straight line


class _Reading(NamedTuple):
    claimed: float
    shown: float
    scale: float  # what either is likely to be, were it not for luck with the direction
    noise: float
    bend: float

    def share(self, amount: float) -> float:
        return abs(amount) / self.scale if self.scale else 0.0

    @property
    def error(self) -> float:
        return self.share(self.claimed - self.shown)


@dataclass(frozen=True)
class Comparison:
    """With `zero`, gradient and slope are both too small to measure. With `unclear`, the slope is not steady."""

    outcome: Literal["agrees", "zero", "differs", "unclear"]
    error: float = 0.0
    step: float = 0.0

    @property
    def holds(self) -> bool:
        return self.outcome in ("agrees", "zero")


class Slopes:
    def __init__(self, replay: Replay, epsilon: float, group: Sequence[Operand], point: Values | None = None) -> None:
        """`epsilon` is that of the replay's coarsest type. All of the group move at once, from the real `point`."""
        self.replay = replay
        self.epsilon = epsilon
        self.point = point or {operand: replay.value_of(operand) for operand in group}
        self.centre = replay.outputs(self.point)
        self._rises: dict[tuple[int, float], _Rise | None] = {}
        self._weights = _evened(self.point, replay.call.gradients)

    @property
    def steps(self) -> tuple[float, ...]:
        if self.epsilon > HALF_PRECISION:
            return _HALF_STEPS
        return _SINGLE_STEPS if self.epsilon > DOUBLE_PRECISION else _DOUBLE_STEPS

    def compare(self, gradients: Gradients, tolerance: float) -> Comparison:
        """Go down the ladder of steps, until one agrees with the gradient or two agree with each other."""
        taken: dict[float, list[_Reading]] = {}
        best = Comparison("unclear")
        is_zero = True
        for step in self.steps:
            readings = self._readings(gradients, (_ALONG, *_ACROSS), step)
            if readings is None:
                continue
            is_zero &= all(max(abs(one.claimed), abs(one.shown)) <= _MARGIN**2 * one.noise for one in readings)
            clear = [one for one in readings if one.scale and one.share(one.noise) < tolerance]
            if clear and all(one.error <= tolerance + 2 * one.share(one.noise) for one in readings):
                error = max(one.error for one in clear)
                if error <= tolerance and len(clear) == len(readings):
                    return Comparison("agrees", error, step)
                if error <= tolerance and best.outcome != "agrees":
                    best = Comparison("agrees", error, step)
            for other, earlier in taken.items():
                short, long = (readings, earlier) if step < other else (earlier, readings)
                ratio = min(step, other) / max(step, other)
                if error := _steady_error(short, long, ratio, tolerance):
                    return Comparison("differs", error, min(step, other))
            taken[step] = readings
        return Comparison("zero") if is_zero and taken else best

    def pattern(self, gradients: Gradients, step: float) -> tuple[float, float | None, float]:
        """The error as a share of the slope, the factor that brings the slope closest, and what that leaves."""
        readings = self._readings(gradients, _MANY_ACROSS, step) or []
        if _norm(one.noise for one in readings) * _MARGIN**2 >= _norm(one.claimed - one.shown for one in readings):
            along = self._readings(gradients, [_ALONG], step) or []
            shown = _norm(one.shown for one in along)
            return (_norm(one.claimed - one.shown for one in along) / shown if shown else math.inf), None, 1.0
        shown = _norm(one.shown for one in readings)
        if not shown:
            return math.inf, None, 1.0
        factor = sum(one.claimed * one.shown for one in readings) / shown**2
        left = _norm(one.claimed - factor * one.shown for one in readings)
        error = _norm(one.claimed - one.shown for one in readings) / shown
        return error, factor, left / (_norm(one.claimed for one in readings) or 1)

    def is_flat(self, step: float) -> bool:
        rises = [self._rise(direction, step) for direction in (_ALONG, *_ACROSS)]
        return all(rise is not None and not rise.shown and not rise.bend for rise in rises)

    def moved(self, seed: int, share: float) -> dict[Operand, Tensor]:
        """A point nearby, in which zeros have moved too. Values that are all positive stay so."""
        point = {}
        for index, (operand, value) in enumerate(self.point.items()):
            real = widened(value)
            size = _sizes(real)
            if bool((real < 0).any()):
                size = size + _typical(size)
            elif not bool(real.all()):
                size = size + (real == 0) * _typical(size)
            change = _kept_in_shape(real, size * _random(real, seed + index))
            if not bool((real < 0).any()):
                change = torch.where(real == 0, change.abs(), change)
            point[operand] = narrowed(real + share * change, value)
        return point

    def weighted(self, outputs: Mapping[int, Tensor]) -> Tensor:
        """Each output's change from the centre, times its incoming gradient."""
        return self._times_incoming({key: widened(outputs[key]) - widened(self.centre[key]) for key in outputs})

    def _times_incoming(self, outputs: Mapping[int, Tensor]) -> Tensor:
        parts = []
        for position, output in outputs.items():
            if (incoming := self.replay.call.incoming[position]) is not None:
                counts = widened(self.centre[position]).abs() < _LARGEST
                weight = widened(incoming)
                parts.append(torch.where(counts & (weight != 0), output * weight, 0).flatten())
        return torch.cat([part.to(parts[0].device) for part in parts])

    def _readings(self, gradients: Gradients, directions: Iterable[int], step: float) -> list[_Reading] | None:
        readings = []
        for direction in directions:
            if (rise := self._rise(direction, step)) is None:
                return None
            claimed, spread = 0.0, 0.0
            above, below = self._ends(direction, step)
            for operand in self.point:
                if (gradient := gradients[operand]) is not None:
                    terms = widened(gradient) * (widened(above[operand]) - widened(below[operand])).nan_to_num(0)
                    claimed += float(terms.sum())
                    spread = math.hypot(spread, length(terms))
            scale = max(abs(claimed), abs(rise.shown), spread)
            readings.append(_Reading(claimed, rise.shown, scale, rise.noise, rise.bend))
        return readings

    def _rise(self, direction: int, step: float) -> _Rise | None:
        """None where a step leaves the forward's domain."""
        if (direction, step) not in self._rises:
            rise = None
            try:
                up, down = (self.weighted(self.replay.outputs(end)) for end in self._ends(direction, step))
            except NotReplayable:
                pass
            else:
                sizes = self._times_incoming({key: widened(one) for key, one in self.centre.items()})
                noise = self.epsilon * length(torch.where((up != 0) | (down != 0), sizes, 0) if up.any() else sizes)
                rise = _Rise(float((up - down).sum()), noise, length(up + down))
            self._rises[direction, step] = rise if rise and all(map(math.isfinite, rise)) else None
        return self._rises[direction, step]

    def _ends(self, direction: int, step: float) -> tuple[Values, Values]:
        above, below = {}, {}
        for index, (operand, value) in enumerate(self.point.items()):
            real = widened(value)
            change = _random(real, direction * len(self.point) + index)
            if direction == _ALONG and (gradient := self.replay.call.gradients[operand]) is not None:
                change = torch.where(widened(gradient) == 0, change, change.abs() * widened(gradient).sign())
            change = _kept_in_shape(real, change * _sizes(real)) * (step * self._weights[operand])
            above[operand] = narrowed(real + change, value)
            below[operand] = narrowed(real - change, value)
        return above, below


def _steady_error(short: list[_Reading], long: list[_Reading], ratio: float, tolerance: float) -> float:
    """The error, if two steps show the same slope and it is not the gradient's. Otherwise 0."""
    found = 0.0
    for part in (slice(0, 1), slice(1, None)):
        pairs = list(zip(short[part], long[part], strict=True))
        error = _mean([one.error for one, _ in pairs])
        drift = _mean([one.share(one.claimed - one.shown - ratio * (two.claimed - two.shown)) for one, two in pairs])
        doubt = drift + _mean([one.share(one.noise + one.bend / 2) for one, _ in pairs])
        if error > max(tolerance, _MARGIN * doubt):
            found = max(found, error)
    return found


def _evened(point: Values, gradients: Gradients) -> dict[Operand, float]:
    """In a group, a tensor with a large gradient moves less, so that it hides no error in the others."""
    effects = {}
    for operand, value in point.items():
        gradient = gradients[operand]
        effects[operand] = 0.0 if gradient is None else length(widened(gradient) * _sizes(widened(value)))
    usual = median([effect for effect in effects.values() if effect] or [1.0])
    return {operand: min(1.0, usual / effect) if effect else 1.0 for operand, effect in effects.items()}


def _sizes(real: Tensor) -> Tensor:
    """What a step is a share of. Zeros often sit on a kink or at the edge of a domain, and move only if all are 0."""
    sizes = torch.where(real.abs() < _LARGEST, real.abs(), 0)
    return sizes if bool(sizes.any()) else torch.full_like(sizes, 0.1)


def _typical(sizes: Tensor) -> float:
    some = sizes.flatten()[:: sizes.numel() // 1000 + 1].tolist()
    return float(median([size for size in some if size] or [float(sizes.max())]))


def _random(like: Tensor, seed: int) -> Tensor:
    """Between 0.5 and 1.5, with either sign. The program's generators are not touched."""
    count = like.numel()
    uniform = torch.rand(min(count, _PERIOD), generator=torch.Generator("cpu").manual_seed(seed), device="cpu")
    numbers = torch.where(uniform < 0.5, -0.5 - 2 * uniform, 2 * uniform - 0.5).to(like)
    return numbers.repeat(math.ceil(count / _PERIOD))[:count].view(like.shape)


def _kept_in_shape(value: Tensor, change: Tensor) -> Tensor:
    """A backward may rely on its input being symmetric, of unit length or a distribution. So a step keeps it so."""
    if value.dim() == 0 or value.shape[-1] < 2:
        return change
    if value.dim() > 1 and value.shape[-1] == value.shape[-2] and length(value - value.mT) < 1e-5 * length(value):
        return change.triu() + change.triu(1).mT
    if bool(((value.square().sum(-1) - 1).abs() < 1e-4).all()):
        return change - value * (change * value).sum(-1, keepdim=True)
    if bool(((value.sum(-1) - 1).abs() < 1e-4).all()):
        return change - value * change.sum(-1, keepdim=True)
    return change


def widened(tensor: Tensor) -> Tensor:
    """Real numbers of at least 32 bits."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real if real.dtype is torch.float64 else real.float()


def narrowed(real: Tensor, like: Tensor) -> Tensor:
    """The reverse of `widened`, laid out in memory as the original is."""
    return torch.empty_like(like).copy_(torch.view_as_complex(real.contiguous()) if like.is_complex() else real)


def length(tensor: Tensor) -> float:
    """The norm, also of values whose squares are too small or too large for their type."""
    largest = float(tensor.abs().max()) if tensor.numel() else 0.0
    return largest * float(torch.linalg.vector_norm(tensor / largest)) if largest else 0.0


def apart(first: Tensor | None, second: Tensor | None) -> float:
    """How far two tensors are from each other, as a share of the larger. None counts as zeros."""
    one, two = (None if tensor is None else widened(tensor).nan_to_num(0, 0, 0) for tensor in (first, second))
    if one is None or two is None:
        return float(any(bool(tensor.any()) for tensor in (one, two) if tensor is not None))
    return length(one - two) / (max(length(one), length(two)) or 1)


def _norm(numbers: Iterable[float]) -> float:
    return math.hypot(*numbers)


def _mean(numbers: Sequence[float]) -> float:
    return _norm(numbers) / math.sqrt(len(numbers))
