"""What every rule starts from."""

from __future__ import annotations

from gradsan._model.observer import Observer
from gradsan._rules.finding_store import FindingStore
from gradsan._source.naming import Naming
from gradsan._watch.recorder import Recorder


class Rule(Observer):
    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        self.recorder, self.finding_store = recorder, finding_store
        self.tape, self.names = recorder.tape, Naming(recorder)
