"""What every rule starts from."""

from __future__ import annotations

from typing import Any

from gradsan._engine.engine import Engine
from gradsan._engine.suspicions import Streaks, Suspicion
from gradsan._model.observer import Observer


class Rule(Observer):
    """It hears of events, reads the evidence, and hands diagnoses and suspicions to the engine."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.evidence = engine.evidence
        self.timeline = engine.evidence.timeline
        self.inspector = engine.evidence.inspector
        self.source = engine.evidence.source
        self.names = engine.evidence.names

    def streaks(self, needed: int) -> Streaks[Any]:
        """A count of sightings, of which so many confirm a symptom."""
        return Streaks(needed, self.engine.watch_on)

    def suspect(self, suspicion: Suspicion) -> None:
        self.engine.suspect(self, suspicion)
