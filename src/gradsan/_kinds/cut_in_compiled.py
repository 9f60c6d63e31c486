"""A cut graph, where the cut lies in compiled code and cannot be seen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Facts
from gradsan._engine.vocabulary import Vocabulary, event
from gradsan._findings import Finding, Fix, Place
from gradsan._kinds.cut_graph import KIND
from gradsan._words import counted, quoted


@dataclass(frozen=True, kw_only=True)
class CutInCompiledCode(Facts):
    kind = KIND

    names: Sequence[str]
    tensors: int
    is_used: bool  # whether compiled code is known to take them
    called: Place | None
    needed: Place | None
    iteration: int

    def worded(self, words: Vocabulary) -> Finding:
        gets, them = ("gets", "it") if self.tensors == 1 else ("get", "them")
        subject = quoted(self.names, 2) or counted(self.tensors, "trained tensor")
        cause = f"compiled code uses {them}, and returns none" if self.is_used else f"compiled code may use {them}"
        eager = "`gradsan run --eager`" if words.closer is None else "`TORCH_COMPILE_DISABLE=1`"
        return self.finding(
            f"{subject} {gets} no gradient; {cause}",
            self.names,
            self.called or self.needed,
            events=[
                event("cut", self.called, self.iteration, "compiled code is called here"),
                event("needed", self.needed, self.iteration, f"never reaches {them}"),
            ],
            notes=[f"if that is meant, `requires_grad_(False)` says so, and keeps {them} out of this report"],
            fixes=[Fix("manual", "the inside of compiled code is not watched", f"to find the line, run with {eager}")],
        )
