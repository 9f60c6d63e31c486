"""Compare what two runs measured."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradsan._repair.trial.record import Gradient, Key, Run, Track

_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 1e-5, 2e-4  # relative; they allow for another order of additions
_NEAR = 4  # passes that may be merged into one, or change places


@dataclass(frozen=True)
class Difference:
    name: str | None
    passes: int  # how many the first run had made by then


def losses_kept(first: Run, second: Run, noise: float = 0.0) -> int:
    """How many of the first run's losses, from the start, the second has too: singly, summed, or nearby."""
    ours, theirs = [one.loss for one in first.passes], [one.loss for one in second.passes]
    taken: set[int] = set()
    index = 0
    while index < len(ours):
        near = [at for at in range(max(0, len(taken) - _NEAR), min(len(theirs), len(taken) + _NEAR)) if at not in taken]
        sums = ((count, sum(ours[index : index + count])) for count in range(1, min(_NEAR, len(ours) - index) + 1))
        match = next(
            ((count, at) for count, total in sums for at in near if _same_loss(total, theirs[at], noise)), None
        )
        if match is None:
            break
        index += match[0]
        taken.add(match[1])
    return index


def _same_loss(first: float, second: float, noise: float) -> bool:
    both_nan = math.isnan(first) and math.isnan(second)
    return both_nan or math.isclose(first, second, rel_tol=_LOSS_TOLERANCE + noise, abs_tol=1e-7)


def _pairs(
    first: Run, second: Run, trained: Run
) -> Iterator[tuple[str | None, Sequence[Gradient], Sequence[Gradient]]]:
    """The gradients that matter, in both runs. `trained` is a watched run, which knows names and uses."""
    for key, track in first.tracks.items():
        known = trained.tracks.get(key, track)
        if (track.held or known.used) and key in second.tracks:
            yield known.name, track.gradients, second.tracks[key].gradients
    yield None, first.derivatives, second.derivatives


def gradients_differ(first: Run, second: Run, trained: Run, passes: int, noise: float = 0.0) -> Difference | None:
    """The earliest difference among the gradients that the first run had after so many passes."""
    pairs = list(_pairs(first, second, trained))
    early = [one.norm for _, ours, _ in pairs for one in ours[:1] if math.isfinite(one.norm)]
    floor = 1e-6 * max(early, default=0.0)
    last_turn = second.turns - (second.ending == "raised")
    found = []
    for name, ours, theirs in pairs:
        for index, one in enumerate(ours):
            if one.passes > passes:
                break
            if index >= len(theirs):
                complete = one.passes and first.passes[one.passes - 1].turn <= last_turn
                found += [Difference(name, one.passes)] * bool(complete and one.norm > floor)
                break
            if _distance(one, theirs[index], floor) > max(_GRADIENT_TOLERANCE, 4 * one.precision) + noise:
                found.append(Difference(name, one.passes))
                break
    return min(found, key=lambda difference: difference.passes, default=None)


def first_change(first: Run, second: Run, passes: int) -> int:
    """After how many passes, at most these, a gradient is first lost, gained or changed."""
    differences = (gradients_differ(one, other, first, passes) for one, other in ((first, second), (second, first)))
    gained = [
        track.gradients[0].passes
        for key, track in second.tracks.items()
        if key not in first.tracks and track.held and track.gradients
    ]
    return min([passes, *gained, *(difference.passes for difference in differences if difference)])


def gradient_count(first: Run, second: Run, trained: Run, passes: int) -> int:
    """How many gradients `gradients_differ` can really compare."""
    pairs = (pair for _, ours, theirs in _pairs(first, second, trained) for pair in zip(ours, theirs, strict=False))
    return sum(one.passes <= passes and math.isfinite(one.norm) for one, _ in pairs)


def _distance(first: Gradient, second: Gradient, floor: float) -> float:
    if not math.isfinite(first.norm) or not math.isfinite(second.norm):
        return 0.0 if math.isfinite(first.norm) == math.isfinite(second.norm) else math.inf
    gap = max(abs(first.norm - second.norm), abs(first.projection - second.projection)) - floor
    return gap / max(first.norm, second.norm) if gap > 0 else 0.0


def noise_between(first: Run, second: Run) -> float:
    """The largest relative difference between the losses of two runs of one program."""
    pairs = [(one.loss, other.loss) for one, other in zip(first.passes, second.passes, strict=False)]
    return max((abs(a - b) / max(abs(a), abs(b)) for a, b in pairs if a != b and math.isfinite(a - b)), default=0.0)


def passes_within(run: Run, turns: int) -> int:
    return sum(one.turn <= turns for one in run.passes)


def trained_before(run: Run, fault: int) -> dict[Key, Track]:
    """The leaves that were being trained when the pass numbered `fault`, from 0, met the fault."""
    return {
        key: track
        for key, track in run.tracks.items()
        if (track.held or (track.used and track.born == 0))
        and (any(one.norm > 0 for one in track.gradients) or track.reached >= fault)
    }


def starved(first: Run, second: Run, fault: int, lasting: bool) -> tuple[list[Track], int]:
    """The trained leaves that get no gradient in the second run, and how many do get one.

    With `lasting`, what the faulty pass reached must still get one from then on.
    """
    lost, fed = [], 0
    for key, track in trained_before(first, fault).items():
        now = second.tracks.get(key, Track(born=0))
        if track.held and now.stepped < 0:
            continue
        since = fault if lasting and track.held and track.reached >= fault and now.stepped > fault else 0
        had_some = any(one.norm > 0 for one in track.gradients)
        if any(one.passes > since and (one.norm != 0 or not had_some) for one in now.gradients):
            fed += 1
        else:
            lost.append(track)
    return lost, fed
