"""The findings of one watch: each cause once, in order of gravity, less those that the user has silenced."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from gradsan._findings import SEVERITIES, Finding
from gradsan._kinds import KINDS

Subjects = Collection[object]  # see subjects.py
_ORDER = list(KINDS)
# More findings than anyone reads; the limit keeps a program that makes new lines for ever from filling the memory.
_MOST = 200


@dataclass(eq=False)
class Entry:
    finding: Finding
    subjects: frozenset[object] = frozenset()
    shown: bool = False
    note: str | None = None  # what was added to the exception, if one was raised
    escaped: bool = False  # whether that exception ended the program, a thread or the watch


def _key(finding: Finding) -> object:
    place = finding.location
    return finding.kind, (place.file, place.cell, place.line) if place else finding.message


class FindingStore:
    def __init__(
        self, wanted: Callable[[Finding], bool], note_for: Callable[[list[Finding]], str], changed: Callable[[], None]
    ) -> None:
        self._wanted, self._note_for, self._changed = wanted, note_for, changed
        self._entries: dict[object, Entry] = {}
        self._lock = threading.RLock()

    def entries(self) -> list[Entry]:
        with self._lock:
            return sorted(
                self._entries.values(),
                key=lambda entry: (SEVERITIES.index(entry.finding.severity), _ORDER.index(entry.finding.kind)),
            )

    def add(self, finding: Finding, subjects: Subjects = ()) -> None:
        with self._lock:
            if self.is_explained(finding, subjects):
                return
            known = self._entries.get(_key(finding))
            graver = known is None or SEVERITIES.index(finding.severity) < SEVERITIES.index(known.finding.severity)
            if graver and len(self._entries) < _MOST and self._wanted(finding):
                self._entries[_key(finding)] = Entry(finding, frozenset(subjects))
                self._changed()

    def withdraw(self, finding: Finding) -> None:
        """Later evidence has shown the program to be right."""
        with self._lock:
            if self._entries.pop(_key(finding), None) is not None:
                self._changed()

    def raised(self, findings: list[Finding], error: BaseException, subjects: Subjects = ()) -> list[Entry]:
        """These findings explain the exception, which gains them as a note."""
        findings = [replace(finding, severity="error") for finding in findings if self._wanted(finding)]
        if not findings:
            return []
        note = self._note_for(findings)
        error.add_note(note)
        with self._lock:
            entries, news = [], False
            for finding in findings:
                known = self._entries.get(_key(finding))
                count = known.finding.count + 1 if known and known.note else 1
                entries.append(Entry(replace(finding, count=count), frozenset(subjects), note=note))
                self._entries[_key(finding)] = entries[-1]
                news = news or count & (count - 1) == 0
            if news:
                self._changed()
        return entries

    def escaped(self, error: BaseException | None) -> None:
        """The exception, with those that led to it, was not caught for good."""
        seen: list[BaseException] = []
        while error is not None and not any(error is other for other in seen):
            seen.append(error)
            for entry in self.entries():
                entry.escaped = entry.escaped or entry.note in getattr(error, "__notes__", ())
            error = error.__cause__ or error.__context__

    def went_on(self, entries: list[Entry]) -> None:
        """The program caught these errors, and has carried on."""
        with self._lock:
            for entry in entries:
                notes = (*entry.finding.notes, "the program caught this error and went on")
                entry.finding = replace(entry.finding, severity="advice", notes=notes)
            if any(entry.finding.count == 1 for entry in entries):
                self._changed()

    def is_explained(self, finding: Finding, subjects: Subjects) -> bool:
        """Whether the finding merely follows from an error or a warning about one of the same subjects."""
        own = self._entries.get(_key(finding))
        return any(entry is not own for entry in self.findings_about(subjects, KINDS[finding.kind].follows_from))

    def findings_about(self, subjects: Subjects, kinds: Collection[str]) -> list[Entry]:
        """The errors and warnings of these kinds that concern any of the subjects."""
        with self._lock:
            alarms = [entry for entry in self._entries.values() if entry.finding.severity != "advice"]
        return [entry for entry in alarms if entry.finding.kind in kinds and not entry.subjects.isdisjoint(subjects)]
