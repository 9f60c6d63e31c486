"""Several reports as one, which says which ranks saw what. A merged report can be merged again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from gradsan._errors import UsageError
from gradsan._findings import SEVERITIES, Finding, Report
from gradsan._words import listed

Record = dict[str, Any]  # one rank's own summary, with its `rank` and `notes`
_SUMMED = ("backward_passes", "updates")
_LARGEST = ("iterations", "watched_iterations")


def of_rank(report: Report, rank: int, size: int) -> Report:
    """One process's report, as its share of a job's."""
    record = {"rank": rank, **report.summary, "notes": list(report.notes)}
    findings = tuple(replace(finding, ranks=(rank,)) for finding in report.findings)
    return Report(findings, report.notes, {**report.summary, "world_size": size, "ranks": [record]})


def records(report: Report) -> list[Record]:
    found = report.summary.get("ranks")
    return found if isinstance(found, list) else []


def check(report: Report, origin: str) -> Report:
    """Refuse a stored report that `merge` could not use."""

    def is_list(value: object, kind: type) -> bool:
        return isinstance(value, list | tuple) and all(type(item) is kind for item in value)

    summary = report.summary
    if not (
        isinstance(summary, dict)
        and is_list(report.notes, str)
        and is_list(summary.get("ranks", []), dict)
        and all(type(record.get("rank")) is int and is_list(record.get("notes"), str) for record in records(report))
        and all(
            type(part.get(key, 0)) is int
            for part in (summary, *records(report))
            for key in (*_SUMMED, *_LARGEST, "world_size")
        )
        and all(is_list(finding.ranks, int) and is_list(finding.names, str) for finding in report.findings)
    ):
        raise UsageError(f"{origin} is not a gradsan report: its summary, notes or ranks have the wrong form")
    return report


def identity(finding: Finding) -> object:
    """Ranks see the same fault if it is of one kind, at one line, first of all about the same tensor."""
    place = finding.location
    return finding.kind, place and (place.file, place.cell, place.line), finding.name or finding.message


def merge(reports: Sequence[Report]) -> Report:
    sizes = sorted({size for report in reports if isinstance(size := report.summary.get("world_size"), int)})
    if len(sizes) > 1:
        raise UsageError(f"these reports are of different jobs: they had {listed(list(map(str, sizes)))} ranks")
    findings: dict[object, Finding] = {}
    for finding in (finding for report in reports for finding in report.findings):
        known = findings.get(identity(finding), finding)
        graver = min(known, finding, key=lambda one: (SEVERITIES.index(one.severity), -len(one.names)))
        ranks = tuple(sorted({*known.ranks, *finding.ranks}))
        findings[identity(finding)] = replace(graver, ranks=ranks, count=max(known.count, finding.count))
    everyone = [record for report in reports for record in records(report)]
    ranked = {
        record["rank"]: record for record in sorted(everyone, key=lambda one: (one["rank"], bool(one.get("complete"))))
    }
    loose = [report for report in reports if not records(report)]
    parts = [*ranked.values(), *(report.summary for report in loose)]
    absent = [rank for rank in range(sizes[0] if sizes else 0) if rank not in ranked]
    summary: dict[str, object] = {key: sum(part.get(key, 0) for part in parts) for key in _SUMMED}
    summary |= {key: max((part.get(key, 0) for part in parts), default=0) for key in _LARGEST}
    summary["complete"] = not absent and all(part.get("complete", True) for part in parts)
    if sizes:
        summary |= {"world_size": sizes[0], "ranks": list(ranked.values())}
    notes = [*_notes(ranked.values(), absent), *(note for report in loose for note in report.notes)]
    return Report(tuple(findings.values()), tuple(dict.fromkeys(notes)), summary)


def _notes(ranked: Iterable[Record], absent: list[int]) -> list[str]:
    unfinished = "killed, or still running; what had been found there by then is included"
    said: dict[str, list[int]] = {}
    for record in ranked:
        for note in record["notes"] if record.get("complete") else [unfinished]:
            said.setdefault(note, []).append(record["rank"])
    if absent:
        said["no report here; `gradsan merge` joins the reports of several machines"] = absent
    return [f"{named(ranks)}: {note}" for note, ranks in said.items()]


def named(ranks: Sequence[int]) -> str:
    """`rank 3`, `ranks 0 and 1`, or `ranks 0-7 and 12`."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    words = [word for run in runs for word in ([f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run))]
    return f"rank{'s' * (len(ranks) > 1)} {listed(words, 16)}"
