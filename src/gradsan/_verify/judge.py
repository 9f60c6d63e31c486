"""Decide, for one call, whether each gradient is right, wrong, other on purpose, or cannot be told."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradsan._kinds.wrong_gradient import Reason, Verdict
from gradsan._verify import shapes
from gradsan._verify.call import Around, Call, Gradients, NotReplayable, Operand, Replay, Values
from gradsan._verify.habits import Stops, Study, Unclamped
from gradsan._verify.numbers import apart, widened
from gradsan._verify.slopes import HALF_PRECISION, Comparison, Slopes
from gradsan._watch.sites import Sites

_TOLERANCE = 0.01
_HALF_TOLERANCE = 0.05
_SINGLE_INPUTS = 4  # So many inputs are moved one at a time, and the rest together.
_MOST_IN_DOUBLE = 1 << 22  # values; a larger call is not copied to float64
_NEARBY = 0.02  # as a share of the values
_TINY = 2.0**-14  # No limit on a gradient bites after this factor.


@dataclass(frozen=True)
class _Precision:
    replay: Replay
    epsilon: float


class Judge:
    def __init__(self, call: Call, sites: Sites) -> None:
        self._call = call
        self._sites = sites
        self._is_half = call.habits.epsilon > HALF_PRECISION or bool(call.autocast)
        self._tolerance = _HALF_TOLERANCE if self._is_half else _TOLERANCE
        self._precisions: dict[torch.dtype | None, _Precision | None] = {}
        self._failure = Verdict(Reason.NOT_REPEATABLE)

    def verdicts(self) -> dict[Operand, Verdict]:
        """An input may be left out, if it was moved together with one that has failed."""
        inputs = [operand for operand in self._call.inputs if operand.value.numel()]
        inputs.sort(key=lambda operand: (not operand.positions, self._call.gradients[operand] is not None))
        groups = [[operand] for operand in inputs[:_SINGLE_INPUTS]] + [inputs[_SINGLE_INPUTS:]]
        found: dict[Operand, Verdict] = {}
        for group in filter(None, groups):
            try:
                found |= self._judge_group(group)
            except (NotReplayable, torch.OutOfMemoryError) as error:
                found |= dict.fromkeys(group, Verdict(Reason.RAISES, detail=str(error)))
        return {operand: replace(one, tolerance=one.tolerance or self._tolerance) for operand, one in found.items()}

    def _judge_group(self, group: list[Operand]) -> dict[Operand, Verdict]:
        given = [self._call.gradients[operand] for operand in group]
        has_result = any(bool(output.isfinite().any()) for output in self._call.outputs.values())
        if not has_result or not all(bool(one.isfinite().all()) for one in given if one is not None):
            return dict.fromkeys(group, Verdict(Reason.NOT_FINITE))
        measured = self._measure(group)
        if measured is None:
            return dict.fromkeys(group, self._failure)
        slopes, comparison = measured
        if comparison.holds:
            reason = Reason.AGREES if comparison.outcome == "agrees" else Reason.ZERO
            return dict.fromkeys(group, Verdict(reason, comparison.error, comparison.tolerance))
        if len(group) == 1:
            return {group[0]: self._explain(group[0], slopes, comparison)}
        first = self._judge_group(group[: len(group) // 2])
        if any(not verdict.holds for verdict in first.values()):
            return first
        return first | self._judge_group(group[len(group) // 2 :])

    def _measure(self, group: Sequence[Operand]) -> tuple[Slopes, Comparison] | None:
        """A wider type is tried only where the first leaves doubt."""
        best = None
        for precision in self._ladder():
            slopes = Slopes(precision.replay, precision.epsilon, group)
            comparison = slopes.compare(self._call.gradients, self._tolerance)
            if comparison.outcome == "agrees":
                return slopes, comparison
            if best is None or (comparison.outcome != "unclear" and precision.epsilon < best[0].epsilon):
                best = slopes, comparison
            if comparison.outcome == "differs" and precision.epsilon < HALF_PRECISION:
                break
        return best

    def _ladder(self) -> Iterator[_Precision]:
        call = self._call
        size = sum(one.numel() for one in [*(operand.value for operand in call.operands), *call.outputs.values()])
        dtypes: list[torch.dtype | None] = [torch.float32, None] if self._is_half else [None]
        if size <= _MOST_IN_DOUBLE and call.habits.epsilon > torch.finfo(torch.float64).eps:
            dtypes.append(torch.float64)
        for dtype in dtypes:
            if dtype not in self._precisions:
                self._precisions[dtype] = self._faithful(Replay(call, dtype))
            if (precision := self._precisions[dtype]) is not None:
                yield precision

    def _faithful(self, replay: Replay) -> _Precision | None:
        """A replay is of use only if it gives what the real call gave."""
        studies: list[Study] = []

        def study(arguments: list[Tensor]) -> Study:
            studies.append(Study(self._sites, arguments))
            return studies[0]

        try:
            outputs = replay.outputs({}, study)
        except NotReplayable as error:
            if replay.dtype is None:
                self._failure = Verdict(Reason.RAISES, detail=str(error))
            return None
        allowed = self._tolerance if self._is_half else self._tolerance / 10
        if any(apart(output, self._call.outputs[position]) > allowed for position, output in outputs.items()):
            return None
        return _Precision(
            replay, max(studies[0].habits.epsilon, *(torch.finfo(one.dtype).eps for one in outputs.values()))
        )

    def _explain(self, operand: Operand, slopes: Slopes, comparison: Comparison) -> Verdict:
        """The gradient is not shown to be right. First rule out that it is meant so."""
        call = self._call
        if shapes.is_identity(slopes, operand):
            return self._identity(operand)
        if shapes.has_jump(slopes, operand):
            return self._with_jumps(operand, slopes, comparison)
        if slopes.is_flat(slopes.steps[0]) and comparison.outcome == "differs":
            return Verdict(Reason.FLAT)

        # A kink, or a value that is special, is left behind at a point nearby.
        nearby = Slopes(slopes.replay, slopes.epsilon, [operand], slopes.moved(2, _NEARBY))
        again = self._gradients(slopes.replay, nearby.point)
        beside = Comparison("unclear") if again is None else nearby.compare(again, self._tolerance)
        if beside.holds:
            return self._right_nearby(operand, slopes, comparison, beside)
        if again is not None and beside.outcome == "differs":
            if comparison.outcome == "differs":
                return self._wrong(operand, slopes, call.gradients, comparison)
            return self._wrong(operand, nearby, again, beside)
        if again is None and comparison.outcome == "differs":
            return self._wrong(operand, slopes, call.gradients, comparison)
        return Verdict(Reason.UNSTEADY)

    def _with_jumps(self, operand: Operand, slopes: Slopes, comparison: Comparison) -> Verdict:
        """No slope is the measure of a surrogate. Only what no surrogate would do is a fault."""
        is_flat = slopes.is_flat(min(slopes.steps[:2]))
        if operand.value.numel() > 1 and operand.positions:
            if self._ignores_incoming(operand):
                return Verdict(Reason.IGNORES_INCOMING, math.inf)
            if comparison.outcome == "differs" and not is_flat:
                verdict = self._wrong(operand, slopes, self._call.gradients, comparison)
                if verdict.reason in (Reason.REDRAWS, Reason.SIGN, Reason.FACTOR):
                    return verdict
        if is_flat:
            return Verdict(Reason.SURROGATE)
        if self._call.habits.iterates:
            return Verdict(Reason.SOLVER)
        if slopes.epsilon > HALF_PRECISION:  # Its rounding may be the jump.
            return Verdict(Reason.UNSTEADY)
        is_sloped = operand.value.numel() > 1 and shapes.follows_its_slope(slopes, operand)
        return Verdict(Reason.JUMPS, comparison.error) if is_sloped else Verdict(Reason.SURROGATE)

    def _identity(self, operand: Operand) -> Verdict:
        gradient = self._call.gradients[operand]
        incoming = [one for one in self._call.incoming if one is not None and one.numel() == operand.value.numel()]
        if gradient is not None and incoming:
            product = widened(gradient).flatten() * widened(incoming[0]).flatten().to(gradient.device)
            if bool((product <= 0).all()) and bool(product.any()):
                return Verdict(Reason.REVERSAL)
        return Verdict(Reason.IDENTITY)

    def _right_nearby(self, operand: Operand, slopes: Slopes, comparison: Comparison, beside: Comparison) -> Verdict:
        """The formula is right. Either the point was special, or the real backward saw something else."""
        if comparison.outcome != "differs":
            return Verdict(Reason.AGREES if beside.outcome == "agrees" else Reason.ZERO, beside.error, beside.tolerance)
        repeated = self._gradients(Replay(self._call), {})
        if repeated is None or apart(repeated[operand], self._call.gradients[operand]) < comparison.error / 4:
            # A gradient that is zero by symmetry consists of rounding errors.
            return Verdict(Reason.ZERO) if beside.outcome == "zero" else Verdict(Reason.SPECIAL_POINT, comparison.error)
        if not slopes.compare(repeated, self._tolerance).holds:
            return Verdict(Reason.UNSTEADY)
        return Verdict(Reason.STATE_CHANGED, slopes.pattern(self._call.gradients, comparison.step)[0])

    def _wrong(self, operand: Operand, slopes: Slopes, gradients: Gradients, comparison: Comparison) -> Verdict:
        call = self._call
        error, factor, left = slopes.pattern(gradients, comparison.step)

        def holds(around: Around) -> bool:
            other = self._gradients(slopes.replay, slopes.point, around=around)
            return other is not None and slopes.compare(other, self._tolerance).outcome == "agrees"

        if gradients[operand] is None:
            return Verdict(Reason.NONE if operand.positions else Reason.NOT_AN_INPUT, 1.0)
        if call.forward_draws and holds(around=self._rewound):
            return Verdict(Reason.REDRAWS, error)
        if call.backward_draws and not call.forward_draws:
            return Verdict(Reason.RANDOM_BACKWARD, error)
        if self._ignores_incoming(operand):
            return Verdict(Reason.IGNORES_INCOMING, error)
        if holds(around=Unclamped) or self._holds_when_tiny(operand, slopes):
            return Verdict(Reason.CLIPPED, error)
        if self._stops_inside():
            return Verdict(Reason.STOPS_INSIDE, error)
        if factor is not None and left < 2 * self._tolerance and factor:
            if abs(factor + 1) < 2 * self._tolerance:
                return Verdict(Reason.SIGN, error, factor=factor)
            if operand.value.numel() > 1:
                return Verdict(Reason.FACTOR, error, factor=factor)
        if not call.forward_draws and shapes.differs_only_where_flat(slopes, operand, gradients):
            return Verdict(Reason.PASSES_FLATS, error)
        return Verdict(Reason.STEERED if self._is_steered(operand, error) else Reason.DIFFERS, error)

    def _stops_inside(self) -> bool:
        stops = Stops(self._sites, self._call.habits.spots)
        self._gradients(Replay(self._call), {}, around=lambda: stops)
        return stops.found

    def _is_steered(self, operand: Operand, error: float) -> bool:
        """Whether an argument serves the backward alone, as a mask for the gradient or a matrix of feedback does."""
        call = self._call
        usual = self._gradients(Replay(call), {})
        for replay, values in self._with_an_argument_halved():
            with contextlib.suppress(NotReplayable):
                if usual is None or any(apart(one, call.outputs[key]) for key, one in replay.outputs(values).items()):
                    continue
                other = self._gradients(replay, values)
                if other is not None and apart(other[operand], usual[operand]) > min(error, 1) / 8:
                    return True
        return False

    def _with_an_argument_halved(self) -> Iterator[tuple[Replay, Values]]:
        call = self._call
        for operand in call.operands:
            if operand.positions and operand.value.is_floating_point() and call.gradients.get(operand) is None:
                yield Replay(call), {operand: operand.value / 2}
        for position, number in enumerate(call.args):
            if type(number) is float:
                yield Replay(replace(call, args=[*call.args[:position], number / 2, *call.args[position + 1 :]])), {}

    def _ignores_incoming(self, operand: Operand) -> bool:
        gradient = self._gradients(Replay(self._call), {})
        if gradient is None or not apart(gradient[operand], None):
            return False
        # Both sign and size change, since a backward that keeps only one of them does so on purpose.
        other = self._gradients(Replay(self._call), {}, incoming=self._incoming_times(-3))
        again = self._gradients(Replay(self._call), {}, incoming=self._incoming_times(0.5))
        return all(one is not None and not apart(one[operand], gradient[operand]) for one in (other, again))

    def _holds_when_tiny(self, operand: Operand, slopes: Slopes) -> bool:
        tiny = self._gradients(slopes.replay, slopes.point, incoming=self._incoming_times(_TINY))
        if tiny is None or (gradient := tiny[operand]) is None:
            return False
        return slopes.compare({operand: gradient / _TINY}, self._tolerance).outcome == "agrees"

    def _incoming_times(self, factor: float) -> list[Tensor | None]:
        return [None if one is None else one * factor for one in self._call.incoming]

    @contextlib.contextmanager
    def _rewound(self) -> Iterator[None]:
        self._call.state.generators.rewind()
        yield

    def _gradients(
        self,
        replay: Replay,
        point: Values,
        incoming: Sequence[Tensor | None] | None = None,
        around: Around = contextlib.nullcontext,
    ) -> Gradients | None:
        """None if the backward cannot be run again, or gives what the engine would refuse."""
        try:
            gradients = replay.gradients(point, incoming, around)
        except NotReplayable:
            return None
        given = [(one, operand.value) for operand, one in gradients.items() if one is not None]
        is_usable = all(one.shape == value.shape and bool(widened(one).isfinite().all()) for one, value in given)
        return gradients if is_usable else None
