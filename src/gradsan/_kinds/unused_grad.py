"""A gradient is computed in each iteration for a tensor that nothing updates or reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Facts, Kind
from gradsan._engine.vocabulary import Vocabulary, event
from gradsan._findings import Finding, Fix, Place
from gradsan._kinds.groups import MISSING_GRADIENT, SPENT_GRAPH
from gradsan._words import counted, quoted, size

KIND = Kind(
    "unused-grad",
    "a gradient is computed in each iteration for a tensor that nothing updates or reads",
    rank=150,
    follows_from=(*SPENT_GRAPH, *MISSING_GRADIENT),
)


@dataclass(frozen=True, kw_only=True)
class UnusedGradient(Facts):
    kind = KIND

    names: Sequence[str]
    tensors: int = 0
    nbytes: int | None = None  # None where nothing was watched
    are_parameters: bool | None = None  # None where it is not known
    in_plain_list: bool = False  # of a module's, where `parameters()` does not find them
    made: Place | None
    used: Place | None = None
    needed: Place | None
    iteration: int | None = None

    def worded(self, words: Vocabulary) -> Finding:
        memory = "memory" if self.nbytes is None else f"{size(self.nbytes)} in {counted(self.tensors, 'gradient')}"
        return self.finding(
            f"backward computes a gradient for {quoted(self.names, 2)}, which nothing updates or reads",
            self.names,
            self.made or self.used or self.needed,
            label="requires a gradient" if self.made else "recorded for backward",
            events=[event("needed", self.needed, self.iteration, "adds to `.grad` in every iteration")],
            notes=[f"that costs time, and {memory}"],
            fixes=self._fixes(),
            measures=None if self.nbytes is None else {"bytes": self.nbytes},
        )

    def _fixes(self) -> list[Fix]:
        if self.are_parameters is None:
            how = "call `requires_grad_(False)` on them, or use them under `torch.no_grad()`"
        elif self.are_parameters:
            how = "call `requires_grad_(False)` on the module"
        else:
            how = "leave out `requires_grad=True`"
        line = "line of the source" if self.nbytes is None else "watched line"
        why = f"no optimizer holds these tensors, and no {line} reads their `.grad`"
        freeze = Fix("detach", why, f"to skip that work, {how}")
        if self.in_plain_list:
            why = "`parameters()` does not look into a plain list"
            return [Fix("reconnect", why, "if they are meant to train, keep them in an `nn.ModuleList`"), freeze]
        return [freeze, Fix("manual", "", "if they are meant to train, give them to an optimizer")]
