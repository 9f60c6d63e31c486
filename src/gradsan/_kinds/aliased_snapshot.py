"""What is meant as a copy of a trained tensor is the same tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gradsan._engine.diagnosis import Facts, Kind
from gradsan._engine.vocabulary import Vocabulary, event, named
from gradsan._findings import Finding, Fix, Place

KIND = Kind(
    "aliased-snapshot",
    "what is meant as a copy of a trained tensor is the same tensor",
    rank=110,
    shows_late=True,
)
# How the supposed copy was taken. A "name" is a plain assignment, and a "module" one of a whole module.
Taken = Literal["detach", "data", "numpy", "state_dict", "name", "module"]
# What the program does with it.
Use = Literal["loaded", "saved", "followed", "logged", "compared"]
_COPY: dict[Taken, str] = {
    "detach": "`.clone()` after it",
    "data": "`.clone()` after it",
    "numpy": "`.copy()` after `.numpy()`",
    "state_dict": "`copy.deepcopy(...)` around it",
    "name": "`.detach().clone()` after it",
    "module": "`copy.deepcopy(...)` around the module",
}
_SHARED = "`=`, `.detach()`, `.data`, `state_dict()` and a `.to()` that changes nothing all share the tensor's memory"


@dataclass(frozen=True, kw_only=True)
class AliasedSnapshot(Facts):
    kind = KIND

    name: str | None
    location: Place | None
    taken: Taken
    use: Use
    used: Place | None
    original: str | None = None  # for one that is meant to follow another module at a distance
    update: Place | None
    updated_in: int | None = None

    def worded(self, words: Vocabulary) -> Finding:
        effect = {
            "loaded": "loading it restores nothing",
            "saved": "saving it stores the latest values",
            "followed": f"it never lags behind `{self.original}`",
            "logged": "all its entries are the latest values",
            "compared": "the two can never differ",
        }[self.use]
        why = "an update writes into the tensor, so only a copy stays as it was"
        return self.finding(
            f"{named(self.name, 'a snapshot')} is not a copy, and follows every update, so {effect}",
            [self.name],
            self.location,
            label="shares memory with what is trained",
            events=[
                event("overwritten", self.update, self.updated_in, "changes both"),
                event("needed", self.used, None, "used as if it held the earlier values"),
            ],
            notes=[_SHARED],
            fixes=[Fix("copy", why, f"to keep the values of this moment, put {_COPY[self.taken]}")],
        )
