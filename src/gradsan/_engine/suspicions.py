"""What a rule has seen, and is not sure of yet."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar, Generic, TypeVar

from gradsan._engine.diagnosis import Diagnosis

Key = TypeVar("Key", bound=Hashable)
# Moments for which something that may belong to a phase of training is given the benefit of the doubt.
PATIENCE = 600


class Checkpoint(IntEnum):
    """When the engine looks at a suspicion. Each counts as the earlier ones too."""

    AT_ONCE = 0
    NEXT_ROUND = 1  # a watched pass starts, or a watched loop has gone round
    END_OF_WINDOW = 2
    END_OF_WATCH = 3


@dataclass(eq=False)
class Suspicion:
    """A diagnosis that later evidence may refute. A rule says in a subclass what it waits for, and what refutes it.

    The engine reports it once it is due, and at the end of the watch at the latest. If it is refuted after that, the
    engine withdraws it.
    """

    diagnosis: Diagnosis
    waits_for: ClassVar[Checkpoint] = Checkpoint.AT_ONCE

    def is_due(self) -> bool:
        return True

    def is_refuted(self, checkpoint: Checkpoint) -> bool:
        return False


class Streaks(Generic[Key]):
    """How often a symptom has shown for each key. While a streak is too short to be sure, the watch goes on."""

    def __init__(self, needed: int, watch_on: Callable[[], None]) -> None:
        self._needed = needed
        self._watch_on = watch_on
        self._counts: dict[Key, int] = {}

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, key: Key, follow: bool = True) -> bool:
        """Count a sighting, and say whether it is the one that confirms. With `follow`, the watch goes on."""
        count = self._counts[key] = self.count(key) + 1
        if follow and count < self._needed:
            self._watch_on()
        return count == self._needed

    def follow(self) -> None:
        """Let the watch go on, if a streak is still too short."""
        if any(count < self._needed for count in self._counts.values()):
            self._watch_on()

    def count(self, key: Key) -> int:
        return self._counts.get(key, 0)

    def counts(self) -> dict[Key, int]:
        return dict(self._counts)

    def is_confirmed(self, key: Key) -> bool:
        return self.count(key) >= self._needed

    def end(self, keys: Iterable[Key]) -> None:
        """The symptom is absent for these."""
        for key in keys:
            self._counts.pop(key, None)

    def end_all(self, but: Container[Key] = ()) -> None:
        self.end([key for key in self._counts if key not in but])
