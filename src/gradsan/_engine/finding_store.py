"""The findings of one watch: each cause once, in order of gravity, less those that the user has silenced."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from gradsan._engine.diagnosis import Diagnosis
from gradsan._findings import SEVERITIES, Finding

# More findings than anyone reads; the limit keeps a program that makes new lines for ever from filling the memory.
_MOST = 200


@dataclass(eq=False)
class Entry:
    diagnosis: Diagnosis
    finding: Finding
    shown: bool = False
    note: str | None = None  # what was added to the exception, if one was raised
    escaped: bool = False  # whether that exception ended the program, a thread or the watch


def _key(finding: Finding) -> object:
    place = finding.location
    return finding.kind, (place.file, place.cell, place.line) if place else finding.message


def _gravity(finding: Finding) -> int:
    """The lower, the graver."""
    return SEVERITIES.index(finding.severity)


class FindingStore:
    def __init__(
        self, wanted: Callable[[Finding], bool], note_for: Callable[[list[Finding]], str], changed: Callable[[], None]
    ) -> None:
        self._wanted = wanted
        self._note_for = note_for
        self._changed = changed
        self._entries: dict[object, Entry] = {}
        self._lock = threading.RLock()

    def entries(self) -> list[Entry]:
        with self._lock:
            entries = list(self._entries.values())
        return sorted(entries, key=lambda entry: (_gravity(entry.finding), entry.diagnosis.kind.rank))

    def add(self, diagnosis: Diagnosis, finding: Finding) -> None:
        """A second finding of one kind on one line takes the place of the first only if it is graver."""
        with self._lock:
            known = self._entries.get(_key(finding))
            is_graver = known is None or _gravity(finding) < _gravity(known.finding)
            if is_graver and len(self._entries) < _MOST and self._wanted(finding):
                self._entries[_key(finding)] = Entry(diagnosis, finding)
                self._changed()

    def withdraw(self, diagnosis: Diagnosis) -> None:
        with self._lock:
            for key, entry in list(self._entries.items()):
                if entry.diagnosis is diagnosis:
                    del self._entries[key]
                    self._changed()

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def raised(self, causes: list[tuple[Diagnosis, Finding]], error: BaseException) -> list[Entry]:
        """These explain the exception, which gains them as a note."""
        causes = [(cause, replace(finding, severity="error")) for cause, finding in causes if self._wanted(finding)]
        if not causes:
            return []
        note = self._note_for([finding for _, finding in causes])
        error.add_note(note)
        entries = []
        with self._lock:
            for cause, finding in causes:
                known = self._entries.get(_key(finding))
                count = known.finding.count + 1 if known and known.note else 1
                entry = self._entries[_key(finding)] = Entry(cause, replace(finding, count=count), note=note)
                entries.append(entry)
            # An error that the program catches in every iteration is news only as its count doubles.
            if any(entry.finding.count.bit_count() == 1 for entry in entries):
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
