"""The engine alone: what hides what, and when a suspicion is reported or withdrawn."""

from dataclasses import dataclass

import pytest

from gradsan._engine.diagnosis import Diagnosis, Facts, Kind
from gradsan._engine.engine import Engine, Evidence
from gradsan._engine.finding_store import FindingStore
from gradsan._engine.rule import Rule
from gradsan._engine.suspicions import Checkpoint, Streaks, Suspicion
from gradsan._model.schedule import EXTRA_ITERATIONS, FIRST_ITERATIONS, Schedule
from gradsan._model.timeline import Timeline


@dataclass
class Cause(Facts):
    kind = Kind("cause", "", rank=1)
    text: str = "cause"

    def worded(self, words):
        return self.finding(self.text, [], None)


@dataclass
class Symptom(Cause):
    kind = Kind("symptom", "", rank=2, follows_from=("cause",))
    text: str = "symptom"


@dataclass(eq=False)
class Doubt(Suspicion):
    due: bool = True
    refuted: bool = False

    def is_due(self):
        return self.due

    def is_refuted(self, checkpoint):
        return self.refuted


class Parts:
    def __init__(self):
        self.timeline = Timeline(lambda first, second: False)
        self.schedule = Schedule()
        self.store = FindingStore(lambda finding: True, lambda findings: "", lambda: None)
        evidence = Evidence(self.timeline, None, None, None)
        self.engine = Engine(evidence, self.schedule, self.store, Diagnosis.worded, self.fail)
        self.rule = Rule(self.engine)
        self.engine.add([self.rule])

    def fail(self, rule, fault):
        raise fault

    def messages(self):
        return [entry.finding.message for entry in self.store.entries()]


@pytest.fixture
def parts():
    return Parts()


@pytest.mark.parametrize(
    ("subjects", "severity", "shown"),
    [
        (["a", "b"], "warning", ["cause"]),
        (["c"], "warning", ["cause", "symptom"]),
        ([], "warning", ["cause", "symptom"]),
        (["a"], "advice", ["symptom", "cause"]),
    ],
)
def test_only_an_alarm_about_the_same_subject_hides_its_symptom(parts, subjects, severity, shown):
    parts.engine.report(Diagnosis(Cause(), subjects, severity))
    parts.engine.report(Diagnosis(Symptom(), ["a"]))
    assert parts.messages() == shown


def test_a_symptom_does_not_hide_its_cause(parts):
    parts.engine.report(Diagnosis(Symptom(), ["a"]))
    parts.engine.report(Diagnosis(Cause(), ["a"]))
    assert parts.messages() == ["cause", "symptom"]


def test_a_suspicion_waits_until_it_is_due_and_is_withdrawn_when_refuted(parts):
    doubt = Doubt(Diagnosis(Cause()), due=False)
    parts.rule.suspect(doubt)
    parts.engine.tell("ticked", (False,))
    assert parts.messages() == []
    doubt.due = True
    parts.engine.tell("ticked", (False,))
    assert parts.messages() == ["cause"]
    doubt.refuted = True
    parts.engine.tell("ticked", (False,))
    assert parts.messages() == []


def test_a_suspicion_waits_for_its_checkpoint(parts):
    class Late(Doubt):
        waits_for = Checkpoint.END_OF_WINDOW

    parts.rule.suspect(Late(Diagnosis(Cause())))
    parts.engine.tell("ticked", (False,))
    assert parts.messages() == []
    parts.engine.tell("window_closed", ())
    assert parts.messages() == ["cause"]


@pytest.mark.parametrize(("refuted", "shown"), [(False, ["cause"]), (True, [])])
def test_the_end_of_the_watch_settles_every_suspicion(parts, refuted, shown):
    doubt = Doubt(Diagnosis(Cause()), due=False)
    parts.rule.suspect(doubt)
    doubt.refuted = refuted
    parts.engine.tell("concluded", (False,))
    assert parts.messages() == shown


def test_a_streak_confirms_once_and_asks_for_more_until_then():
    asked = []
    streaks = Streaks(3, lambda: asked.append(True))
    assert [streaks.add("a") for _ in range(4)] == [False, False, True, False]
    assert len(asked) == 2
    streaks.end_all(but=["b"])
    assert streaks.count("a") == 0


def test_the_watch_is_extended_within_its_limit(parts):
    for parts.timeline.iteration in range(FIRST_ITERATIONS, 2 * FIRST_ITERATIONS):
        parts.engine.watch_on()
    assert parts.schedule.until == FIRST_ITERATIONS + EXTRA_ITERATIONS
