"""Check a fragment whose indentation was lost. Only what holds for every sensible reading is reported."""

from __future__ import annotations

from dataclasses import replace

from gradsan._findings import Finding
from gradsan._static import checker, indentation, sources
from gradsan._words import counted


def check(path: str, text: str) -> checker.Outcome:
    lost = f"{sources.display(path)}: its indentation seems to be lost"
    readings = indentation.readings(text)
    if not readings:
        return checker.Outcome(problems=[f"{lost}; restore it, and check again"])
    outcomes = [checker.check_text(path, reading.encode()) for reading in readings]
    seen = [set(map(_identity, outcome.findings())) for outcome in outcomes]
    agreed = set.intersection(*seen)
    if not agreed and any(seen):
        return checker.Outcome(problems=[f"{lost}, and whether there is a fault depends on it; restore it"])
    ways = "the one sensible way" if len(readings) == 1 else f"all {counted(len(readings), 'sensible way')}"
    first = outcomes[0]
    assumption = (
        f"assumes that the indentation was lost, and was as shown; this line is at fault in {ways} to restore it"
    )
    first.found = [
        (replace(finding, notes=(*finding.notes, assumption)), entry)
        for finding, entry in first.found
        if _identity(finding) in agreed
    ]
    first.notes.append(f"{lost}, so it was read in {ways} to restore it")
    return first


def _identity(finding: Finding) -> object:
    """The kind may differ, as with whether the update is inside the loop."""
    return finding.location and finding.location.line
