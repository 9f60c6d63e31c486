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
from gradsan._verify.directions import LARGEST, constraint_of, kept, random_like, sizes_of, typical
from gradsan._verify.numbers import length, narrowed, widened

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
_ENOUGH_STEPS = 3  # to look for a sharper agreement
_KINKED = 3  # The kinks that a step crosses may widen the tolerance so many times.
_MARGIN = 4  # An error counts only if it is so many times the doubt about the slope.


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
    tolerance: float = 0.0
    is_sharp: bool = False  # whether it agrees in every direction, with no allowance for noise or kinks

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
        self._last_ends: dict[tuple[int, float], tuple[Values, Values]] = {}
        self._constraints = {operand: constraint_of(widened(value)) for operand, value in self.point.items()}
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
            if (agreement := _agreement(readings, step, tolerance)) is not None:
                if agreement.is_sharp:
                    return agreement
                best = agreement if best.outcome != "agrees" or agreement.error < best.error else best
            for other, earlier in taken.items():
                short, long = (readings, earlier) if step < other else (earlier, readings)
                ratio = min(step, other) / max(step, other)
                if error := _steady_error(short, long, ratio, tolerance):
                    return Comparison("differs", error, min(step, other))
            taken[step] = readings
            if best.outcome == "agrees" and len(taken) >= _ENOUGH_STEPS:
                break
        return Comparison("zero") if is_zero and taken and best.outcome != "agrees" else best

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
            size = sizes_of(real)
            if bool((real < 0).any()):
                size = size + typical(size)
            elif not bool(real.all()):
                size = size + (real == 0) * typical(size)
            change = kept(self._constraints[operand], real, size * random_like(real, seed + index))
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
                counts = widened(self.centre[position]).abs() < LARGEST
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
        if (direction, step) in self._last_ends:
            return self._last_ends[direction, step]
        self._last_ends.clear()
        above, below = {}, {}
        for index, (operand, value) in enumerate(self.point.items()):
            real = widened(value)
            change = random_like(real, direction * len(self.point) + index)
            if direction == _ALONG and (gradient := self.replay.call.gradients[operand]) is not None:
                change = torch.where(widened(gradient) == 0, change, change.abs() * widened(gradient).sign())
            change = kept(self._constraints[operand], real, change * sizes_of(real)) * (step * self._weights[operand])
            above[operand] = narrowed(real + change, value)
            below[operand] = narrowed(real - change, value)
        self._last_ends[direction, step] = above, below
        return above, below


def _agreement(readings: list[_Reading], step: float, tolerance: float) -> Comparison | None:
    """Directions in which rounding drowns the slope need only not contradict the others."""
    clear = [one for one in readings if one.scale and one.share(one.noise) < tolerance]
    if not clear:
        return None
    error = max(one.error for one in clear)
    allowed = tolerance
    if error > tolerance:
        allowed = min(_KINKED * tolerance, _mean([one.share(one.bend) for one in readings]))
    if error > allowed or any(one.error > allowed + 2 * one.share(one.noise) for one in readings):
        return None
    return Comparison("agrees", error, step, allowed, is_sharp=error <= tolerance and len(clear) == len(readings))


def _steady_error(short: list[_Reading], long: list[_Reading], ratio: float, tolerance: float) -> float:
    """The error, if two steps show the same slope and it is not the gradient's. Otherwise 0."""
    found = 0.0
    for part in (slice(0, 1), slice(1, None)):
        pairs = list(zip(short[part], long[part], strict=True))
        error = _mean([one.error for one, _ in pairs])
        drift = _mean([one.share(one.claimed - one.shown - ratio * (two.claimed - two.shown)) for one, two in pairs])
        doubt = drift + _mean([one.share(one.noise + one.bend / 2) for one, _ in pairs])
        if error > max(tolerance, _MARGIN * doubt) and not _is_erratic(pairs, ratio):
            found = max(found, error)
    return found


def _is_erratic(pairs: list[tuple[_Reading, _Reading]], ratio: float) -> bool:
    """Steps that leap over a pole show slopes that look alike beside the gradient, and are nothing like each other."""
    drift = _mean([short.shown - ratio * long.shown for short, long in pairs])
    size = _mean([short.shown for short, _ in pairs])
    return drift > size / 2 + _MARGIN**2 * _mean([short.noise for short, _ in pairs])


def _evened(point: Values, gradients: Gradients) -> dict[Operand, float]:
    """In a group, a tensor with a large gradient moves less, so that it hides no error in the others."""
    effects = {}
    for operand, value in point.items():
        gradient = gradients[operand]
        effects[operand] = 0.0 if gradient is None else length(widened(gradient) * sizes_of(widened(value)))
    usual = median([effect for effect in effects.values() if effect] or [1.0])
    return {operand: min(1.0, usual / effect) if effect else 1.0 for operand, effect in effects.items()}


def _norm(numbers: Iterable[float]) -> float:
    return math.hypot(*numbers)


def _mean(numbers: Sequence[float]) -> float:
    return _norm(numbers) / math.sqrt(len(numbers))
