"""The optimizer steps with a gradient, and the weights do not move."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Facts, Kind
from gradsan._engine.vocabulary import Vocabulary, event, named
from gradsan._findings import Finding, Fix, Place
from gradsan._words import counted, quoted

KIND = Kind("lost-update", "the optimizer steps with a gradient, and the weights do not move", rank=116)


@dataclass(frozen=True, kw_only=True)
class LostUpdate(Facts):
    kind = KIND

    names: Sequence[str]
    tensors: int
    values: int
    optimizer: str | None
    made: Place | None
    step: Place | None
    updates: int
    rate: float | None
    initial_rate: float | None  # that a scheduler has started from
    dtype: str
    is_rounded: bool  # whether the type is one of 16 bits
    typical_value: float
    spacing: float  # between the type's numbers around that value

    def worded(self, words: Vocabulary) -> Finding:
        subject = quoted(self.names, 2) or counted(self.tensors, "parameter")
        message = f"{named(self.optimizer, 'the optimizer')} steps with a gradient, but {subject}"
        message += " does not move" if self.tensors == 1 else " do not move"
        cause, fix = self._cause()
        amount = f"{counted(self.values, 'value')} in {counted(self.tensors, 'tensor')}"
        all_or_most = "all or nearly all of " if self.is_rounded and self.rate else ""
        return self.finding(
            f"{message}: {cause}" if cause else message,
            [*self.names, self.optimizer],
            self.step,
            label="leaves them as they are",
            events=[event("optimizer", self.made, None, "made here")],
            notes=[f"after {counted(self.updates, 'step')}, {all_or_most}{amount} are unchanged"],
            fixes=[fix],
            measures={"untrained_values": self.values},
        )

    def _cause(self) -> tuple[str, Fix]:
        if self.rate == 0 and self.initial_rate:
            why = f"a scheduler has set it to 0 from {self.initial_rate:g}, and it was 0 in every watched step"
            action = "to let it rise, call the scheduler's `step()` after each update; if you do, check its schedule"
            return "the learning rate is 0", Fix("manual", why, action)
        if self.rate == 0:
            return "the learning rate is 0", Fix(
                "manual", "it was 0 in every watched step", "to train, look at every line that sets `lr`"
            )
        rate = "" if self.rate is None else f", and the learning rate is {self.rate:.2g}"
        why = f"around {self.typical_value:.2g}, the numbers of {self.dtype} lie {self.spacing:.2g} apart{rate}"
        if self.is_rounded:
            action = "to keep small steps, hold the weights in float32, and compute in 16 bits under `torch.autocast`"
            return f"{self.dtype} rounds the step away", Fix("manual", why, action)
        return "", Fix("manual", why, "to train, check the learning rate and the size of the gradient")
