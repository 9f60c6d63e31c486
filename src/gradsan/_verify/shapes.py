"""Recognise the forwards whose slope nobody wants as a gradient: identities, and those with flats or jumps."""

from __future__ import annotations

import torch
from torch import Tensor

from gradsan._verify.call import Gradients, NotReplayable, Operand
from gradsan._verify.numbers import apart, length, narrowed, widened
from gradsan._verify.slopes import Slopes

_HALVINGS = 16
_STEADY = 6  # For so many of the last halvings, a jump keeps its size.
_STRETCH = 0.6  # How far the search for a jump goes, as a share of the values. A scalar must be able to cross a step.
_SMALLEST_JUMP = 1e-4  # as a share of the largest output
_ENTRIES = 16
_ENTRY_TOLERANCE = 0.1


def is_identity(slopes: Slopes, operand: Operand) -> bool:
    """Whether the forward hands this input on as it is, or in another type or shape, and does no more with it."""
    point = slopes.moved(0, _STRETCH)
    try:
        outputs = slopes.replay.outputs(point)
    except NotReplayable:
        return False
    value = point[operand].flatten()
    changed = [output.flatten() for position, output in outputs.items() if apart(output, slopes.centre[position])]
    return bool(changed) and all(len(one) == len(value) and not apart(one, value.to(one)) for one in changed)


def follows_its_slope(slopes: Slopes, operand: Operand) -> bool:
    """Whether the slope predicts a longer step for most values of each result.

    For a quantiser it does not, even where its scale gives it a slope.
    """
    start, end = slopes.point[operand], slopes.moved(1, _STRETCH / 4)[operand]
    share = 10 * slopes.steps[0]
    near = narrowed(widened(start).lerp(widened(end), share), start)
    try:
        at_near, at_end = (slopes.replay.outputs({operand: one}) for one in (near, end))
    except NotReplayable:
        return False
    for position, centre in slopes.centre.items():
        short, long = (widened(outputs[position]) - widened(centre) for outputs in (at_near, at_end))
        follows = (short / share - long).abs() < long.abs() / 2
        if 4 * int(follows.sum()) < 3 * int((long != 0).sum()):
            return False
    return True


def has_jump(slopes: Slopes, operand: Operand) -> bool:
    """Halve a long stretch again and again, keeping the half with the larger change.

    On a slope that change shrinks, and at a pole it grows. Only at a jump does it stay.
    """
    value = slopes.point[operand]
    low = widened(value)
    high = widened(slopes.moved(1, _STRETCH)[operand])

    def outputs_at(real: Tensor) -> Tensor:
        outputs = slopes.replay.outputs({operand: narrowed(real, value)})
        return torch.cat([widened(output).flatten().cpu() for output in outputs.values()]).nan_to_num(0, 0, 0)

    changes = []
    try:
        at_low, at_high = outputs_at(low), outputs_at(high)
        smallest = max(_SMALLEST_JUMP, 8 * slopes.epsilon) * float(at_low.abs().max())
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            at_middle = outputs_at(middle)
            first, second = float((at_middle - at_low).abs().max()), float((at_high - at_middle).abs().max())
            if first > second:
                high, at_high = middle, at_middle
            else:
                low, at_low = middle, at_middle
            changes.append(max(first, second))
            if changes[-1] <= smallest:
                return False
    except NotReplayable:
        return False
    return max(changes[-_STEADY:]) < 2 * min(changes[-_STEADY:])


def differs_only_where_flat(slopes: Slopes, operand: Operand, gradients: Gradients) -> bool:
    """Move single values. Whether the gradient is right for those that matter, and not zero for some that do not."""
    if (gradient := gradients[operand]) is None:
        return False
    value = slopes.point[operand]
    real, claims = widened(value), widened(gradient).flatten()
    generator = torch.Generator("cpu").manual_seed(0)
    anywhere = torch.randint(len(claims), (64 * _ENTRIES,), generator=generator, device="cpu")
    chances = claims[anywhere.to(claims.device)].abs().float().cpu()
    if not chances.any():
        return False
    claimed = anywhere[torch.multinomial(chances, _ENTRIES, replacement=True, generator=generator)]
    flat = sloped = 0
    for entry in {*claimed.tolist(), *anywhere[:_ENTRIES].tolist()}:
        change = torch.zeros_like(claims)
        change[entry] = slopes.steps[0] * real.flatten()[entry]
        above, below = (narrowed(real + sign * change.view(real.shape), value) for sign in (1, -1))
        try:
            up, down = (slopes.weighted(slopes.replay.outputs({operand: end})) for end in (above, below))
        except NotReplayable:
            return False
        claim = float(claims[entry] * (widened(above) - widened(below)).flatten()[entry])
        shown = float((up - down).sum())
        if not up.any() and not down.any():
            flat += bool(claim)
        elif abs(claim - shown) > _ENTRY_TOLERANCE * abs(shown) + length(up + down):
            return False
        else:
            sloped += 1
    return bool(flat and sloped)
