"""Why an operation's result is not finite, read from its arguments while they still exist."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, strided

from gradsan._model.events import Op, Reason, Trouble
from gradsan._model.magnitudes import is_bad
from gradsan._model.operations.losses import CLASS_LOSSES
from gradsan._model.operations.ranges import DIVISIONS, FILLS, NEED_POSITIVE, NEED_UNIT_RANGE, SOFTMAXES, SPREADS
from gradsan._model.operations.values import RESHAPES, VIEWS
from gradsan._model.timeline import Timeline
from gradsan._torch import private
from gradsan._watch import tensors
from gradsan._watch.readings import Reading, Readings

# No function overflows on smaller arguments than this: `exp` does from 11 on, in float16.
_LEAST_TO_OVERFLOW = 10
# If the result of one of these has as many values as its first argument, they are the same values.
_REARRANGING = (RESHAPES | VIEWS) - {"unfold"}
_WHOLE_TYPES = (torch.bool, torch.int64)  # the usual ones, which are spared any look


class _Measured(NamedTuple):
    ref: tensors.Ref
    version: int
    extremes: Reading


class Examiner:
    """Tests the results of taped operations: the risky ones, and all that follow one which is not finite.

    On a device the verdicts come late, at the next wait. So all that follow a risky one are measured there, and a
    verdict that the CPU would not have asked for is left out.
    """

    def __init__(self, timeline: Timeline, readings: Readings) -> None:
        self._timeline = timeline
        self._readings = readings
        self._measured: dict[int, _Measured] = {}  # by the tensor's id, until the next wait
        self.wary_at = -1  # the moment in which harmless operations are to be examined too

    def examine(self, op: Op, is_risky: bool, result: Tensor, given: Sequence[Tensor], args: Sequence[object]) -> None:
        if result.dtype in _WHOLE_TYPES:
            self._readings.then(partial(self._judge, op, is_risky, lambda: None))
        elif not result.is_cpu:
            self._measure(op, is_risky, result, given, args)
        elif self._measured:  # verdicts are given in order
            trouble = examine(op.name, result, given, args)
            self._readings.then(partial(self._judge, op, is_risky, lambda: trouble))
        else:
            self._judge(op, is_risky, partial(examine, op.name, result, given, args))

    def _judge(self, op: Op, is_risky: bool, verdict: Callable[[], Trouble | None]) -> None:
        if is_risky or self._timeline.troubled == op.moment:
            op.checked = True
            op.trouble = verdict()
            if op.trouble is not None:
                self._timeline.troubled = op.moment
                self.wary_at = max(self.wary_at, op.moment)

    def _measure(self, op: Op, is_risky: bool, result: Tensor, given: Sequence[Tensor], args: Sequence[object]) -> None:
        if not tensors.is_readable(tensors.local_part(result)):
            op.checked = is_risky
            return
        if self.wary_at != op.moment:  # a fused update changes weights, and not their versions
            self._measured.clear()
        self.wary_at = op.moment
        arguments = list(map(self._extremes, given))
        if op.name in _REARRANGING and given and (result.numel(), result.dtype) == (given[0].numel(), given[0].dtype):
            reading = arguments[0]
        else:
            reading = self._readings.extremes(result)
        self._measured[id(result)] = _Measured(tensors.Ref(result), private.version(result), reading)
        outcome = _Outcome(self._readings, op.name, result, reading, given, arguments, args)
        self._readings.then(partial(self._judge, op, is_risky, outcome.trouble))
        self._readings.then(self._measured.clear)

    def _extremes(self, tensor: Tensor) -> Reading:
        """Most arguments are earlier results, or weights that have been measured before."""
        known, version = self._measured.get(id(tensor)), private.version(tensor)
        if known is None or known.ref.get() is not tensor or known.version != version:
            known = _Measured(tensors.Ref(tensor), version, self._readings.extremes(tensor))
            self._measured[id(tensor)] = known
        return known.extremes


def examine(name: str, result: Tensor, arguments: Sequence[Tensor], numbers: Sequence[object]) -> Trouble | None:
    """At once, which waits for a device."""
    if not is_bad(tensors.result_size(result)):
        return None
    readings = Readings()
    extremes = list(map(readings.extremes, arguments))
    outcome = _Outcome(readings, name, result, readings.extremes(result), arguments, extremes, numbers)
    readings.settle()
    return outcome.trouble()


class _Outcome:
    """All that a verdict needs of one operation. It holds none of the tensors."""

    def __init__(
        self,
        readings: Readings,
        name: str,
        result: Tensor,
        of_result: Reading,
        arguments: Sequence[Tensor],
        of_arguments: list[Reading],
        numbers: Sequence[object],
    ) -> None:
        self._name = name.strip("_")
        self._dtype = result.dtype
        self._result = of_result
        self._arguments = of_arguments
        self._empty_shape = next((tuple(tensor.shape) for tensor in arguments if not tensor.numel()), None)
        self._divisor = Reading()  # it holds a zero if the divisor does
        if self._name in DIVISIONS and arguments:
            if not self._name.startswith("r") and len(arguments) == 1:
                self._divisor = Reading([number for number in numbers if type(number) in (int, float)])  # type: ignore[misc]
            elif tensors.is_readable(arguments[-1]) and arguments[-1].layout is strided:
                self._divisor = readings.ask([arguments[-1].detach().all()])

    def trouble(self) -> Trouble | None:
        size = self._result.magnitude
        if size is None or math.isfinite(size):
            return None
        nan, name = math.isnan(size), self._name
        sizes = [size for argument in self._arguments if (size := argument.magnitude) is not None]
        as_bad = math.isnan if nan else is_bad
        if any(map(as_bad, sizes)):
            return Trouble(nan, inherited=True)
        if any(map(math.isinf, sizes)):
            if name in SOFTMAXES:
                return Trouble(nan, reason=Reason.MASKED_ROW)
            return Trouble(nan, reason=Reason.INFINITY_TIMES_ZERO if "mul" in name else Reason.INFINITIES)
        if name in FILLS:
            return Trouble(nan, inherited=not nan)
        return replace(self._from_finite_arguments(nan, sizes), dtype=str(self._dtype).removeprefix("torch."))

    def _from_finite_arguments(self, nan: bool, sizes: list[float]) -> Trouble:
        name = self._name
        if self._empty_shape is not None:
            return Trouble(nan, reason=Reason.EMPTY, shape=self._empty_shape)
        if 0 in (self._divisor.numbers or ()):
            return Trouble(nan, reason=Reason.ZERO_DIVISOR)
        first = self._arguments[0] if self._arguments else Reading()
        if not first.numbers or first.is_shard:
            return Trouble(nan)
        low, high = first.numbers
        extreme = max(low, high, key=abs)
        if name in NEED_POSITIVE and low <= 0:
            return Trouble(nan, reason=Reason.NOT_POSITIVE, value=low)
        if name in NEED_UNIT_RANGE and abs(extreme) >= 1:
            return Trouble(nan, reason=Reason.OUTSIDE_UNIT_RANGE, value=extreme)
        if name == "pow" and low <= 0 and (nan or low == 0):
            return Trouble(nan, reason=Reason.POWER)
        if not nan:
            extreme = max(extreme, *sizes, key=abs)
            if abs(extreme) < _LEAST_TO_OVERFLOW:
                return Trouble(nan)
            return Trouble(nan, reason=Reason.OVERFLOW, value=extreme)
        if name in SPREADS:
            return Trouble(nan, reason=Reason.SINGLE_VALUE)
        if name in CLASS_LOSSES:
            return Trouble(nan, reason=Reason.NO_TARGET)
        return Trouble(nan)
