"""retain_graph=True on a graph that is never walked again, and what a needed one keeps for too long."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Facts, Kind
from gradsan._engine.vocabulary import Vocabulary, agree, event
from gradsan._findings import Finding, Fix, Place
from gradsan._kinds.groups import SPENT_GRAPH
from gradsan._words import counted, quoted, size

KIND = Kind(
    "needless-retain",
    "retain_graph=True on a graph that is never walked again",
    rank=140,
    follows_from=SPENT_GRAPH,
)
# The advised `del` must fit a line.
_MOST_DELETED = 6


@dataclass(frozen=True, kw_only=True)
class NeedlessRetain(Facts):
    kind = KIND

    loss: str | None
    location: Place | None
    iteration: int | None = None
    nbytes: int | None = None
    overlaps: bool = False  # whether a graph was seen to live on into the next forward pass
    graphs: int | None = None  # how many were seen to die without a second walk

    def worded(self, words: Vocabulary) -> Finding:
        subject = f"the graph of `{self.loss}`" if self.loss else "the graph"
        how_long = "into the next forward pass" if self.overlaps else "until its last tensor goes"
        kept = "the saved values" if self.nbytes is None else f"{size(self.nbytes)} of saved values"
        why = "the gradients stay the same"
        if self.graphs is not None:
            why = f"none of {counted(self.graphs, 'watched graph')} was walked again before it died"
        return self.finding(
            f"retain_graph=True keeps {subject}, which no later backward walks",
            [self.loss],
            self.location,
            events=[event("retained", self.location, self.iteration, "kept for nothing")],
            notes=[
                f"it keeps {kept} alive {how_long}",
                "every forward pass builds a new graph, so backward in a loop needs no retain_graph",
            ],
            fixes=[Fix("drop-retain", why, "to let backward free the graph, remove `retain_graph`")],
            measures=None if self.nbytes is None else {"bytes": self.nbytes},
        )


@dataclass(frozen=True, kw_only=True)
class KeptTooLong(Facts):
    kind = KIND

    holders: Sequence[str]
    location: Place | None
    nbytes: int

    def worded(self, words: Vocabulary) -> Finding:
        holders = f"{quoted(self.holders)} {agree(self.holders, 'keeps', 'keep')}"
        release = f"`del {', '.join(self.holders)}`"
        if len(self.holders) > _MOST_DELETED:
            release = f"let go of all {len(self.holders)}, or of what holds them,"
        action = f"to lower the peak, {release} after the last backward"
        return self.finding(
            f"retaining is needed here, but {holders} the graph alive into the next forward pass",
            self.holders,
            self.location,
            label="retained for a later pass",
            notes=[f"{size(self.nbytes)} of saved values then count twice towards the peak memory"],
            fixes=[Fix("manual", "a retained graph lives until no tensor refers to it", action)],
            measures={"bytes": self.nbytes},
        )
