"""Refusing a backward that is not linear in the gradient that it is given, since no Jacobian can stand for it.

PyTorch's own derivatives are linear, but a hook or a custom Function may clip, normalise, round or add noise. A linear
backward commutes with scaling and with addition, and both are tried at each place where such code runs.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gradsan._primitives import graphs
from gradsan._primitives.flows import Flows, Place, Recorder

# Scaling by a power of two changes no rounding. The exponents stay well within the range of float32, which a custom
# Function may use inside whatever dtype it is given. A large one is given up for the next if the graph overflows.
_LARGE_EXPONENTS = (60, 40, 24, 13, 10, 7, 4, 0)
_SMALL_EXPONENT = 40
_BEYOND_FLOAT16 = 24  # A graph that cannot take this exponent may compute in float16 somewhere.

# Gradients differ if they are apart by more than both of these, relative to the largest of their tensor.
_RELATIVE_DIFFERENCE = 1e-3
_ROUNDINGS = 8

# Scaling by this changes every rounding, and so shows how much of a result is rounding error.
ROUNDING_FACTOR = (1 + math.sqrt(5)) / 2
ROUNDING_MARGIN = 32  # One such sample of the error may be this many times smaller than another.


def require(recorder: Recorder, weights: Tensor) -> None:
    """Raise ValueError unless backward is linear around `weights`, a gradient of the flat output."""
    trial = _Trial(recorder, weights)
    if not (trial.scales_up() and trial.scales_down() and trial.adds()):
        raise ValueError(
            "gradsan.linearize: the backward of `fn` is not a fixed linear map, so no Jacobian can stand for it. "
            "Look for a hook or a custom Function that clips, normalises or rounds gradients, or adds noise to "
            "them. Move it out of `fn`, onto `x` or the features, or use gradsan.keep"
        )


class _Trial:
    """Compares backward passes with the one that starts from `weights`."""

    def __init__(self, recorder: Recorder, weights: Tensor) -> None:
        self._recorder = recorder
        self._weights = weights
        recorded = recorder.record(weights)
        dtypes = {torch.float32, *(gradient.dtype for gradient in recorded.values())}
        self._eps = max(torch.finfo(dtype).eps for dtype in dtypes)
        self._tiny = max(torch.finfo(dtype).tiny for dtype in dtypes)
        self._expected = {place: _widened(gradient) for place, gradient in recorded.items()}
        self._sizes = {place: _largest(gradient) for place, gradient in self._expected.items()}

    def scales_up(self) -> bool:
        """Clipping fails this. The factor is negative, so a backward that treats the signs differently fails too."""
        for exponent in _LARGE_EXPONENTS:
            factor = -(2.0**exponent)
            try:
                found = self._scaled(self._weights, factor)
            except Exception:  # Anomaly mode, or a hook of the program's, may object to such large gradients.
                if exponent == 0:
                    raise
                continue
            if not self._overflowed(found):
                break
        if exponent < _BEYOND_FLOAT16:
            self._eps = max(self._eps, torch.finfo(torch.float16).eps)
            self._tiny = torch.finfo(torch.float16).tiny
        return self._agrees(found, self._tiny)

    def scales_down(self) -> bool:
        """Dropping small gradients fails this, and so does adding a constant or noise."""
        smallest = min(filter(None, self._sizes.values()), default=1.0)
        room_above_underflow = math.floor(math.log2(smallest) - math.log2(self._tiny / self._eps))
        exponent = min(_SMALL_EXPONENT, room_above_underflow)
        if exponent <= 0:
            return True
        factor = 2.0**-exponent
        return self._agrees(self._scaled(self._weights, factor), self._tiny / factor)

    def adds(self) -> bool:
        """Keeping the largest few gradients fails this, and so does dividing by the number that are not zero."""
        # Two gradients that add up to the weights, with zeros in different places and unlike signs.
        first = self._weights.clone()
        first[::2] = 0
        first[1::4] *= -1
        second = self._weights - first
        parts = self._scaled(first, 1.0), self._scaled(second, 1.0)
        found = dict(parts[0])
        for place, gradient in parts[1].items():
            found[place] = found.get(place, 0) + gradient
        if self._agrees(found, self._tiny):
            return True
        # A gradient that cancels to zero is all rounding error, and rounding errors do not add up.
        rounding = dict.fromkeys(self._expected, 0.0)
        for seed, plain in [(self._weights, self._expected), (first, parts[0]), (second, parts[1])]:
            again = self._scaled(seed, ROUNDING_FACTOR)
            for place in rounding.keys() & again.keys() & plain.keys():
                rounding[place] += ROUNDING_MARGIN * _largest(again[place] - plain[place])
        return self._agrees(found, self._tiny, rounding)

    def _scaled(self, seed: Tensor, factor: float) -> Flows:
        """The gradients for `seed`, computed at `factor` times their size."""
        recorded = self._recorder.record(seed * factor)
        return {place: _widened(gradient) / factor for place, gradient in recorded.items()}

    def _overflowed(self, found: Flows) -> bool:
        for place, gradient in found.items():
            if place in self._expected and (self._expected[place].isfinite() & ~gradient.isfinite()).any():
                return True
        return False

    def _agrees(self, found: Flows, underflow: float, rounding: dict[Place, float] | None = None) -> bool:
        relative = max(_RELATIVE_DIFFERENCE, _ROUNDINGS * self._eps)
        for place, expected in self._expected.items():
            gradient = found[place] if place in found else torch.zeros_like(expected)
            if torch.equal(gradient, expected):
                continue
            tolerance = relative * self._sizes[place] + underflow
            if rounding is not None:
                tolerance += rounding[place]
            is_close = (gradient - expected).abs() <= tolerance
            differs = expected.isfinite() & ~is_close
            if differs.any() and self._reaches_inputs(place, differs):
                return False
        return True

    def _reaches_inputs(self, place: Place, elements: Tensor) -> bool:
        """Whether these elements of a gradient matter.

        They need not. For an atom's distance to itself, `nan_to_num` makes the infinite derivative of a square root
        finite, which is not linear, but that value is then multiplied by zero.
        """
        edge = place.edge()
        if graphs.leaf_of(edge.node) is not None:
            return True
        # Unequal values, so that the paths of two elements do not cancel.
        ramp = torch.linspace(1, 2, elements.numel(), dtype=torch.float32, device=elements.device)
        probe = (ramp.view(elements.shape) * elements).to(self._expected[place].dtype)
        for seed in (probe, -probe):
            results = torch.autograd.grad([edge], self._recorder.inputs, [seed], retain_graph=True, allow_unused=True)
            if any(result is not None and result.to_dense().any() for result in results):
                return True
        return False


def _widened(gradient: Tensor) -> Tensor:
    return gradient.to(torch.promote_types(gradient.dtype, torch.float32))


def _largest(gradient: Tensor) -> float:
    """The size of the largest finite element."""
    if not gradient.numel():
        return 0.0
    return float(gradient.abs().nan_to_num(nan=0, posinf=0).max())
