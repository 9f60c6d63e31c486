"""Tell one thread's events to the rules, and decide what becomes of their diagnoses and suspicions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.finding_store import Entry, FindingStore
from gradsan._engine.suspicions import Checkpoint, Suspicion
from gradsan._findings import Finding
from gradsan._model.events import Failure
from gradsan._model.inspector import Inspector
from gradsan._model.observer import Observer
from gradsan._model.schedule import Schedule
from gradsan._model.timeline import Timeline
from gradsan._ownership import blame
from gradsan._source.files import Source
from gradsan._source.naming import Naming

# The suspicions of each rule are looked at just before it hears of these events.
_CHECKPOINTS = {
    "pass_starts": Checkpoint.NEXT_ROUND,
    "ticked": Checkpoint.NEXT_ROUND,
    "window_closed": Checkpoint.END_OF_WINDOW,
    "concluded": Checkpoint.END_OF_WATCH,
}
# How often a rule's wish for another window is granted before it counts as routine.
_FREE_WINDOWS = 4

_Listener = tuple[Observer, Callable[..., None]]  # with its method for one event


@dataclass(frozen=True)
class Evidence:
    """All that a rule may read."""

    timeline: Timeline
    inspector: Inspector
    source: Source
    names: Naming


@dataclass(eq=False)
class _Held:
    suspicion: Suspicion
    reported: bool = False


class Engine:
    def __init__(
        self,
        evidence: Evidence,
        schedule: Schedule,
        store: FindingStore,
        word: Callable[[Diagnosis], Finding],
        switch_off: Callable[[Observer, Exception], None],
    ) -> None:
        """`switch_off` is told of an observer that has raised."""
        self.evidence = evidence
        self.observers: list[Observer] = []
        self._schedule = schedule
        self._store = store
        self._word = word
        self._switch_off = switch_off
        self._listeners: dict[str, list[_Listener]] = {}
        self._held: dict[Observer, list[_Held]] = {}
        self._open_errors: list[Entry] = []

    # For the watcher

    def add(self, observers: Iterable[Observer]) -> None:
        """They hear of each event in this order."""
        self.observers = [*self.observers, *observers]
        self._listeners = {}

    def keep_only(self, is_fit: Callable[[Observer], bool]) -> None:
        self.observers = list(filter(is_fit, self.observers))
        self._held = {observer: held for observer, held in self._held.items() if is_fit(observer)}
        self._listeners = {}

    def tell(self, event: str, details: tuple[object, ...]) -> None:
        listeners = self._listeners.get(event)
        if listeners is None:
            listeners = self._listeners[event] = self._listeners_to(event)
        for observer, method in listeners:
            try:
                if self._held and event in _CHECKPOINTS:
                    self._review(observer, _CHECKPOINTS[event])
                method(*details)
            except Exception as fault:
                if blame.is_the_programs(fault):
                    raise
                self._drop(observer, fault)

    def _listeners_to(self, event: str) -> list[_Listener]:
        """Those that act on the event, or whose suspicions are looked at then."""
        ignoring = getattr(Observer, event)
        listeners = []
        for observer in self.observers:
            method = getattr(observer, event)
            if method.__func__ is not ignoring or (event in _CHECKPOINTS and observer in self._held):
                listeners.append((observer, method))
        return listeners

    def _drop(self, broken: Observer, fault: Exception) -> None:
        self.keep_only(lambda observer: observer is not broken)
        self._switch_off(broken, fault)

    # For the rules: diagnoses

    def report(self, diagnosis: Diagnosis) -> None:
        if not self._is_hidden(diagnosis):
            self._store.add(diagnosis, self._word(diagnosis))

    def explain(self, failure: Failure, causes: list[Diagnosis]) -> None:
        """These are why the exception was raised. It gains them as a note."""
        worded = [(cause, self._word(cause)) for cause in causes]
        self._open_errors += self._store.raised(worded, failure.handle)

    def errors_were_caught(self) -> None:
        """The program has gone on after the errors that were explained, so they are advice."""
        if self._open_errors:
            entries, self._open_errors = self._open_errors, []
            self._store.went_on([entry for entry in entries if not entry.escaped])

    def _is_hidden(self, diagnosis: Diagnosis) -> bool:
        alarms = [entry.diagnosis for entry in self._store.entries() if entry.finding.severity != "advice"]
        return diagnosis.is_hidden_by(alarms)

    # For the rules: suspicions

    def suspect(self, rule: Observer, suspicion: Suspicion) -> None:
        if rule not in self._held:
            self._listeners = {}
        self._held.setdefault(rule, []).append(_Held(suspicion))
        self._review(rule, Checkpoint.AT_ONCE)

    def _review(self, rule: Observer, checkpoint: Checkpoint) -> None:
        standing = self._held.get(rule, [])
        for held in list(standing):
            suspicion = held.suspicion
            if suspicion.is_refuted(checkpoint):
                standing.remove(held)
                self._store.withdraw(suspicion.diagnosis)
            elif not held.reported and _is_ripe(suspicion, checkpoint) and not self._is_hidden(suspicion.diagnosis):
                held.reported = True
                self.report(suspicion.diagnosis)

    # For the rules: the watch

    def watch_on(self) -> None:
        """Watch the next iteration too, within the schedule's limits."""
        self._schedule.extend(self.evidence.timeline.iteration)

    def watch_again(self, occasion: object) -> None:
        """After a window: watch one more iteration, unless that is asked for all the time."""
        if self.affords(occasion, _FREE_WINDOWS):
            self._schedule.open(self.evidence.timeline.iteration + 1, 1)

    def affords(self, occasion: object, free: int) -> bool:
        """Whether to do a costly piece of work now: the first `free` times, and then ever more rarely."""
        return self._schedule.is_rare(occasion, free)


def _is_ripe(suspicion: Suspicion, checkpoint: Checkpoint) -> bool:
    if checkpoint is Checkpoint.END_OF_WATCH:
        return True
    return checkpoint >= suspicion.waits_for and suspicion.is_due()
