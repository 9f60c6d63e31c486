"""A diagnosis is facts. It becomes a finding when its kind words them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from gradsan._engine.vocabulary import Vocabulary, spelled
from gradsan._findings import Event, Finding, Fix, Place, Severity


@dataclass(frozen=True)
class Kind:
    name: str
    summary: str
    # Findings of one severity are listed by this number, so that causes come before what tends to follow from them.
    rank: int
    # A finding of one of these kinds hides one of this kind that shares a subject with it.
    follows_from: tuple[str, ...] = ()
    # Whether it may have done harm long before it can be seen, so that only a run's first loss is known to be right.
    shows_late: bool = False


class Facts(ABC):
    """What has been established about one fault: names, places and numbers, and no sentence."""

    kind: ClassVar[Kind]
    former_kind: ClassVar[str | None] = None  # as which a release has reported this fault

    @abstractmethod
    def worded(self, words: Vocabulary) -> Finding:
        """Say it, and choose the repair."""

    def steps(self) -> range | None:
        """The iterations of the run that its wording asks the user to have watched."""
        return None

    def finding(
        self,
        message: str,
        names: Iterable[str | None],
        location: Place | None,
        *,
        label: str = "",
        events: Iterable[Event | None] = (),
        notes: Iterable[str] = (),
        fixes: Sequence[Fix] = (),
        measures: dict[str, float] | None = None,
    ) -> Finding:
        """Unknown names and events are left out. The first of the `fixes` is the one that is advised."""
        known = tuple(name for name in names if name)
        return Finding(
            kind=self.kind.name,
            severity="warning",
            message=message,
            name=known[0] if known else None,
            location=location,
            label=label,
            names=known,
            events=tuple(one for one in events if one is not None),
            notes=tuple(notes),
            fix=fixes[0] if fixes else None,
            alternatives=tuple(fixes[1:]),
            measures=measures or {},
            former_kind=self.former_kind,
        )


class Inference(ABC):
    """What a diagnosis rests on, where that was not observed."""

    @abstractmethod
    def note(self, words: Vocabulary) -> str: ...

    def steps(self) -> range | None:
        """The iterations of the run in which it could be observed."""
        return None


@dataclass(eq=False)
class Diagnosis:
    facts: Facts
    # What it is about: leaves, calls of backward, sites of operations, or places that store a graph.
    subjects: Collection[object] = ()
    severity: Severity = "warning"
    inference: Inference | None = None
    # Kinds that it can follow from, besides those that every diagnosis of its kind can.
    symptom_of: tuple[str, ...] = ()
    picture: dict[str, Any] | None = None

    @property
    def kind(self) -> Kind:
        return self.facts.kind

    def steps(self) -> range | None:
        """The iterations that are worth a rerun."""
        inferred = self.inference.steps() if self.inference else None
        return inferred or self.facts.steps()

    def is_hidden_by(self, alarms: Iterable[Diagnosis]) -> bool:
        """Whether it merely follows from one of these errors and warnings, with which it shares a subject."""
        kinds = (*self.kind.follows_from, *self.symptom_of)
        causes = (cause for cause in alarms if cause is not self and cause.kind.name in kinds)
        return any(not set(cause.subjects).isdisjoint(self.subjects) for cause in causes)

    def worded(self, words: Vocabulary | None = None) -> Finding:
        words = words or Vocabulary()
        finding = self.facts.worded(words)
        notes = list(finding.notes)
        measures = dict(finding.measures)
        if self.inference is not None:
            notes.append(self.inference.note(words))
        if words.trainer is not None:
            trainer = words.trainer
            known = (trainer.counters_at(one.place, one.iteration) for one in reversed(finding.events))
            latest = next(filter(None, known), trainer.counters_now)
            measures.update(latest)
            if latest:
                notes.append(trainer.legend if words.told else f"found at {spelled(latest)}")
        return replace(finding, severity=self.severity, notes=tuple(notes), measures=measures, picture=self.picture)
