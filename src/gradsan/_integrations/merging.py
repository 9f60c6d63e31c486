"""Several reports as one, which says which ranks saw what. A merged report can be merged again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from gradsan._errors import UsageError
from gradsan._findings import SEVERITIES, Finding, Report
from gradsan._report import json_format
from gradsan._words import listed

Record = dict[str, Any]  # one rank's own summary, with its `rank` and `notes`
UNFINISHED = "killed, or still running; what had been found there by then is included"
_SUMMED = ("backward_passes", "updates")
_LARGEST = ("iterations", "watched_iterations")


def of_rank(report: Report, rank: int, size: int) -> Report:
    """One process's report, as its share of a job's."""
    record = {"rank": rank, **report.summary, "notes": list(report.notes)}
    findings = tuple(replace(finding, ranks=(rank,)) for finding in report.findings)
    return Report(findings, report.notes, {**report.summary, "world_size": size, "ranks": [record]}, report.parameters)


def records(report: Report) -> list[Record]:
    found = report.summary.get("ranks")
    return found if isinstance(found, list) else []


def read(path: str) -> Report:
    """A stored report. One whose summary `merge` could not use is refused."""
    report = json_format.read(path)
    ranked = report.summary.get("ranks", [])
    if not (_has_counts(report.summary) and isinstance(ranked, list) and all(map(_is_record, ranked))):
        raise UsageError(f"{path} is not a gradsan report: its summary has the wrong form")
    return report


def _has_counts(summary: Record) -> bool:
    return all(json_format.is_count(summary.get(key, 0)) for key in (*_SUMMED, *_LARGEST, "world_size"))


def _is_record(record: object) -> bool:
    if not isinstance(record, dict) or not json_format.is_count(record.get("rank")):
        return False
    notes = record.get("notes")
    return _has_counts(record) and isinstance(notes, list) and all(isinstance(note, str) for note in notes)


def identity(finding: Finding) -> object:
    """Ranks see the same fault if it is of one kind, at one line, first of all about the same tensor."""
    place = finding.location
    return finding.kind, place and (place.file, place.cell, place.line), finding.name or finding.message


def merge(reports: Sequence[Report]) -> Report:
    sizes = sorted({size for report in reports if isinstance(size := report.summary.get("world_size"), int)})
    if len(sizes) > 1:
        raise UsageError(f"these reports are of different jobs: they had {listed(list(map(str, sizes)))} ranks")
    sightings: dict[object, list[Finding]] = {}
    for finding in (finding for report in reports for finding in report.findings):
        sightings.setdefault(identity(finding), []).append(finding)
    everyone = [record for report in reports for record in records(report)]
    ranked = {
        record["rank"]: record for record in sorted(everyone, key=lambda one: (one["rank"], bool(one.get("complete"))))
    }
    loose = [report for report in reports if not records(report)]
    parts = [*ranked.values(), *(report.summary for report in loose)]
    absent = _absent(ranked, sizes[0] if sizes else 0)
    summary: dict[str, object] = {key: sum(part.get(key, 0) for part in parts) for key in _SUMMED}
    summary |= {key: max((part.get(key, 0) for part in parts), default=0) for key in _LARGEST}
    summary["complete"] = not absent and all(part.get("complete", True) for part in parts)
    if sizes:
        summary |= {"world_size": sizes[0], "ranks": list(ranked.values())}
    notes = [*_notes(ranked.values(), absent), *(note for report in loose for note in report.notes)]
    # Replicas have the same parameters, so a row is repeated only if its outcome differs.
    rows = {(row.name, row.outcome): row for report in reversed(reports) for row in report.parameters}
    return Report(tuple(map(_joined, sightings.values())), tuple(dict.fromkeys(notes)), summary, tuple(rows.values()))


def _joined(sightings: list[Finding]) -> Finding:
    """The gravest and fullest account of one fault, with all the ranks that saw it."""
    gravest = min(sightings, key=lambda one: (SEVERITIES.index(one.severity), -len(one.names)))
    ranks = sorted({rank for one in sightings for rank in one.ranks})
    return replace(gravest, ranks=tuple(ranks), count=max(one.count for one in sightings))


def _absent(present: Iterable[int], size: int) -> list[range]:
    """The runs of ranks that have no report. `size` comes from a file, so they are never listed one by one."""
    bounds = [-1, *sorted(rank for rank in present if 0 <= rank < size), size]
    return [range(before + 1, after) for before, after in pairwise(bounds) if before + 1 < after]


def _notes(ranked: Iterable[Record], absent: list[range]) -> list[str]:
    said: dict[str, list[int]] = {}
    for record in ranked:
        own_notes = record["notes"] if record.get("complete") else [UNFINISHED]
        for note in own_notes:
            said.setdefault(note, []).append(record["rank"])
    notes = [f"{named(ranks)}: {note}" for note, ranks in said.items()]
    if absent:
        notes.append(f"{_named_runs(absent)}: no report here; `gradsan merge` joins the reports of several machines")
    return notes


def named(ranks: Sequence[int]) -> str:
    """`rank 3`, `ranks 0 and 1`, or `ranks 0-7 and 12`."""
    runs: list[range] = []
    for rank in ranks:
        if runs and runs[-1].stop == rank:
            runs[-1] = range(runs[-1].start, rank + 1)
        else:
            runs.append(range(rank, rank + 1))
    return _named_runs(runs)


def _named_runs(runs: list[range]) -> str:
    words: list[str] = []
    for run in runs:
        if len(run) > 2:
            words.append(f"{run[0]}-{run[-1]}")
        else:
            words += map(str, run)
    noun = "ranks" if sum(map(len, runs)) > 1 else "rank"
    return f"{noun} {listed(words, 16)}"
