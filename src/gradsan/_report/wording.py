"""Wording and spans of source that the terminal report and the HTML report share."""

from __future__ import annotations

from collections import Counter

from gradsan._findings import SEVERITIES, Finding, Place, Report, Severity
from gradsan._words import counted, listed

# A line that is too long to show whole starts this many characters before the marked code.
CONTEXT_BEFORE_MARK = 40
# Two machines with eight GPUs each have this many ranks. More than that are only counted.
_MOST_RANKS = 16
_NOUNS = {"error": ("error",), "warning": ("warning",), "advice": ("piece of advice", "pieces of advice")}


def severity_counts(report: Report) -> dict[Severity, str]:
    """Words such as `2 errors` for each severity that occurs, the gravest first."""
    tally = Counter(finding.severity for finding in report.findings)
    return {severity: counted(tally[severity], *_NOUNS[severity]) for severity in SEVERITIES if tally[severity]}


def notes_of(finding: Finding) -> list[str]:
    """The finding's own notes, and how often and where it was seen."""
    notes = [*finding.notes, *line_counting(finding)]
    if finding.count > 1:
        notes.append(f"seen {finding.count:,} times")
    if finding.ranks:
        noun = "ranks" if len(finding.ranks) > 1 else "rank"
        notes.append(f"seen on {noun} {listed([str(rank) for rank in finding.ranks], _MOST_RANKS)}")
    return notes


def line_counting(finding: Finding) -> list[str]:
    """The note, if one is due, that `gradsan fix` found this fault in a program that it had already edited."""
    if finding.trials is None or not finding.trials.earlier_repairs:
        return []
    return [f"lines are counted with {counted(finding.trials.earlier_repairs, 'earlier repair')} made"]


def marked_span(place: Place, source: str) -> tuple[int, int]:
    """The slice of the place's first line that is marked. Without columns, it is all of the line's code."""
    indent = len(source) - len(source.lstrip())
    start = place.column - 1 if place.column else indent
    if place.end_column and place.end_line in (None, place.line):
        return start, place.end_column - 1
    return start, len(source)
