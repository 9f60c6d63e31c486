"""What every rule starts from."""

from __future__ import annotations

from gradsan._rules.docket import Docket
from gradsan._rules.naming import Naming
from gradsan._watch.observer import Observer
from gradsan._watch.recorder import Recorder


class Rule(Observer):
    def __init__(self, recorder: Recorder, docket: Docket) -> None:
        self.recorder, self.docket = recorder, docket
        self.tape, self.names = recorder.tape, Naming(recorder)
