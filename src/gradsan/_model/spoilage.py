"""What is known of values that are not finite, where the forward pass was not watched."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from gradsan._model.events import BackwardPass, Trouble


@dataclass(eq=False, slots=True)
class LateLoss:
    """The loss of an unwatched pass, of which the rules hear later."""

    run: BackwardPass
    iteration: int  # of the whole run
    size: float = 0.0
    is_applied: bool = False  # whether an optimizer is known to have stepped before the next pass


def series_of(losses: Iterable[LateLoss]) -> list[list[LateLoss]]:
    """Group them where one may follow from the last: it comes an iteration later, or else after the next update."""
    groups: list[list[LateLoss]] = []
    for loss in losses:
        last = groups[-1][-1] if groups else None
        if last is not None and (loss.iteration <= last.iteration + 1 or loss.run.updates <= last.run.updates + 1):
            groups[-1].append(loss)
        else:
            groups.append([loss])
    return groups


@dataclass(eq=False)
class Survey:
    """What the values that a graph has saved tell of its forward pass, by node."""

    sizes: dict[int, float] = field(default_factory=dict)  # the magnitude of each result that is known
    troubles: dict[int, Trouble] = field(default_factory=dict)  # of the operations that are shown to have made one
    bad_data: dict[int, float] = field(default_factory=dict)  # of an argument without a graph that is not finite
