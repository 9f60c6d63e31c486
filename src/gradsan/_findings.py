"""Findings as plain data. Everything imports this module, and it imports nothing of gradsan's."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

Severity = Literal["error", "warning", "advice"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "advice")

FixKind = Literal[
    "detach",
    "recompute",
    "update-in-place",
    "merge-backward",
    "retain",
    "reorder",
    "out-of-place",
    "drop-retain",
    "make-leaf",
    "retain-grad",
    "reconnect",
    "reset",
    "copy",
    "remove",
    "manual",
]
# A "chosen" repair is one that `--write` would apply. One for a "library" is for its maintainers.
RepairStatus = Literal["written", "chosen", "offered", "library"]
# How far a parameter has got. Those after "trained" name the link at which it has stopped, or say that it is left out.
Outcome = Literal[
    "trained",
    "not-used",
    "not-reached",
    "zero-gradient",
    "not-finite",
    "not-applied",
    "not-moved",
    "unknown",
    "frozen",
    "idle",
]


@dataclass(frozen=True)
class Place:
    """A stretch of source. Lines, columns and cells count from 1, and columns count characters.

    `end_column` is one past the last character. `source` is the text of `line`, so that a stored
    report can be read without the program.
    """

    file: str
    line: int
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None
    cell: int | None = None
    source: str | None = None


@dataclass(frozen=True)
class Event:
    """One moment in the life of a graph. `role` is a word such as built, stored, freed, overwritten or needed."""

    role: str
    place: Place
    iteration: int | None = None
    label: str = ""


@dataclass(frozen=True)
class Fix:
    """A repair: `action` says what to do, and `why` gives the evidence for choosing it."""

    kind: FixKind
    why: str
    action: str = ""


@dataclass(frozen=True)
class Replacement:
    """New `text` for whole lines of a file: from the start of `line` up to `end_line` and `end_column`, exclusive."""

    file: str
    line: int
    end_line: int
    end_column: int
    text: str
    encoding: str = "utf-8"


@dataclass(frozen=True)
class Repair:
    """An edit that has held in the trials of `gradsan fix`. `number` is the one that `--choose` takes.

    `diff` starts from the program with the earlier repairs made. `replacements` start from the files as `fix` found
    them, and so include the other repairs that this one was checked with.
    """

    title: str
    status: RepairStatus
    fix: Fix
    diff: str
    checks: tuple[str, ...] = ()
    doubt: str = ""
    number: int | None = None
    replacements: tuple[Replacement, ...] = ()
    includes_others: bool = False


@dataclass(frozen=True)
class Rejection:
    """An edit that was tried, and why it does not hold."""

    title: str
    reason: str


@dataclass(frozen=True)
class Trials:
    """What `gradsan fix` tried for one finding, whose lines are counted with so many `earlier_repairs` made."""

    repairs: tuple[Repair, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    choice: str = ""
    earlier_repairs: int = 0


@dataclass(frozen=True)
class Finding:
    """One cause. `names` lists every tensor at fault, starting with `name`.

    `label` is the remark shown under `location`. `alternatives` are repairs that serve another
    intent than `fix`. `measures` holds the measured harm, such as `bytes_per_iteration`. `picture` is
    what the HTML report draws: plain data with a `version` of its own, whose layout is not for other readers.
    `former_kind` is what an earlier release called this fault; that name still selects and silences it.
    """

    kind: str
    severity: Severity
    message: str
    name: str | None
    location: Place | None
    label: str = ""
    names: tuple[str, ...] = ()
    events: tuple[Event, ...] = ()
    notes: tuple[str, ...] = ()
    fix: Fix | None = None
    alternatives: tuple[Fix, ...] = ()
    measures: dict[str, float] = field(default_factory=dict, hash=False)
    count: int = 1
    ranks: tuple[int, ...] = ()
    picture: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    former_kind: str | None = None
    trials: Trials | None = None


@dataclass(frozen=True)
class ParameterRow:
    """One tensor in the table of parameters.

    `gradient` is the size of the last that was watched. `update` is the size of the last measured step, as a share
    of the size of the weights. Each is None where there was none, or it was not finite.
    """

    name: str
    outcome: Outcome
    values: int = 0
    dtype: str = ""
    used: bool = False
    gradient: float | None = None
    update: float | None = None
    optimizer: str | None = None


@dataclass(frozen=True)
class Report:
    """What one command found. `notes` say what was looked at, and what could not be seen."""

    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    summary: dict[str, object] = field(default_factory=dict, hash=False)
    parameters: tuple[ParameterRow, ...] = ()

    def __post_init__(self) -> None:
        gravest_first = sorted(self.findings, key=lambda finding: SEVERITIES.index(finding.severity))
        object.__setattr__(self, "findings", tuple(gravest_first))

    @property
    def alarming(self) -> bool:
        """Whether there is an error or a warning."""
        return any(finding.severity != "advice" for finding in self.findings)
