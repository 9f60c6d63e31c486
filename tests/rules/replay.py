"""Tell a recorded run to the rules, without torch.

A recording lists the events. Each comes with the changes to the model's objects since the last, and with the questions
that the rules asked of the inspector and of graphs: each with its answer, and the changes that answering made.
"""

import collections
import dataclasses
import functools
import gzip
import importlib
import json
import pkgutil
import re
from collections.abc import Set
from pathlib import Path

from gradsan import _model
from gradsan._engine.engine import Engine, Evidence
from gradsan._engine.finding_store import FindingStore
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Failure
from gradsan._model.graph import Graph
from gradsan._model.inspector import Inspector
from gradsan._model.schedule import Schedule
from gradsan._rules.catalogue import RULES
from gradsan._source.files import Source
from gradsan._source.naming import Naming

HERE = Path(__file__).parent
RECORDINGS = HERE / "recordings"
FILE = "train.py"
CODE_FIELDS = ("co_name", "co_qualname", "co_firstlineno", "co_argcount", "co_varnames", "co_freevars", "co_cellvars")
CONTAINERS = {"tuple": tuple, "deque": collections.deque, "set": set, "dict": dict}
MODULES = [importlib.import_module(one.name) for one in pkgutil.walk_packages(_model.__path__, "gradsan._model.")]
CLASSES = {name: value for module in MODULES for name, value in vars(module).items() if isinstance(value, type)}


def read_programs():
    """programs.txt begins with what all programs share. Each then follows a line `## NAME`."""
    shared, *parts = re.split(r"^## (\S+)\n", (HERE / "programs.txt").read_text(), flags=re.M)
    return {name: shared + body.rstrip() + "\n" for name, body in zip(parts[::2], parts[1::2], strict=True)}


PROGRAMS = read_programs()


def question(method, args, keywords, number):
    """A text that is the same whenever the same thing is asked. `number` gives an object's."""

    def plain(value):
        if isinstance(value, list | tuple | Set):
            return sorted(map(plain, value), key=str)  # a rule may list the members of a set in any order
        return value if value is None or isinstance(value, int | float | str) else f"#{number(value)}"

    return json.dumps([method, *map(plain, args), *map(plain, keywords.values())])


class Plain:
    """Stands for a code object, or for the class of a node."""


class NotRecorded(Exception):
    pass


class Replay:
    def __init__(self, name, rules=None, folder=RECORDINGS):
        """Without `rules`, all run that were there when the recording was made."""
        self.recording = load(folder / f"{name}.json.gz")
        if rules is None:
            rules = [rule for rule in RULES if rule.__name__ in self.recording["rules"]]
        self.objects = {}  # by number
        self.numbers = {}  # by id
        self.answers = []  # of the current event
        self.given = 0  # how many of them have had their changes applied
        self.broken = []  # the rules that have raised, each with its exception
        self.classes = {**CLASSES, "Plain": Plain, "Graph": self._answering(Graph)}
        self.store = FindingStore(lambda finding: True, lambda findings: "explained", lambda: None)
        self.schedule = Schedule()
        first = self.recording["events"][0]
        self._apply(first["changes"])
        self.timeline = self._decode(first["timeline"])
        source = Source({FILE: self.recording["source"].splitlines(keepends=True)})
        evidence = Evidence(self.timeline, self._answering(Inspector)(), source, Naming(source))
        self.engine = Engine(evidence, self.schedule, self.store, lambda one: one.worded(), self._switch_off)
        self.engine.add(rule(self.engine) for rule in rules)

    def events(self):
        """Tell the events one by one, and yield the name of each after it."""
        for event in self.recording["events"]:
            self._apply(event["changes"])
            self.answers = event["answers"]
            self.given = 0
            self.engine.tell(event["event"], tuple(self._decode(event["details"])))
            self._apply_answers(len(self.answers))
            yield event["event"]

    def run(self):
        collections.deque(self.events(), maxlen=0)
        return self

    @property
    def diagnoses(self):
        return [entry.diagnosis for entry in self.store.entries()]

    def _switch_off(self, rule, fault):
        if isinstance(fault, NotRecorded):
            raise fault
        self.broken.append((type(rule), fault))

    def _answering(self, abstract):
        def method(name):
            def ask(asked, *args, **keywords):
                about = [asked, *args] if abstract is Graph else args
                return self._answer(question(name, about, keywords, lambda thing: self.numbers[id(thing)]))

            return ask

        return type(abstract.__name__, (abstract,), {name: method(name) for name in abstract.__abstractmethods__})

    def _answer(self, asked):
        """The next answer to this question, or else the last that it had."""
        positions = [position for position, (recorded, _, _) in enumerate(self.answers) if recorded == asked]
        if not positions:
            raise NotRecorded(f"{asked} was not asked in the recording; run tests/rules/record.py")
        position = next((position for position in positions if position >= self.given), positions[-1])
        self._apply_answers(position + 1)
        return self._decode(self.answers[position][1])

    def _apply_answers(self, count):
        for _, _, changes in self.answers[self.given : count]:
            self._apply(changes)
        self.given = max(self.given, count)

    def _apply(self, changes):
        for number, name, _ in changes:
            if number not in self.objects:
                thing = self.objects[number] = object.__new__(self.classes[name])
                self.numbers[id(thing)] = number
                if isinstance(thing, BackwardView):
                    thing.inferred = set()
        for number, _, fields in changes:
            thing = self.objects[number]
            for field, value in fields.items():
                object.__setattr__(thing, field, self._decode(value))
            if isinstance(thing, Failure):
                thing.handle = RuntimeError(thing.text)

    def _decode(self, value):
        if isinstance(value, list):
            return list(map(self._decode, value))
        if not isinstance(value, dict):
            return value
        ((form, content),) = value.items()
        if form == "object":
            return self.objects[content]
        if form == "enum":
            return CLASSES[content[0]][content[1]]
        if form == "value":
            return CLASSES[content[0]](*self._decode(content[1]))
        return CONTAINERS[form](self._decode(content))


@functools.cache
def load(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def diagnoses(name, rules=None):
    """What these rules make of the recorded run."""
    replay = Replay(name, rules).run()
    assert replay.broken == []
    return replay.diagnoses


def facts(name, rule):
    """The fields of the one diagnosis, with each place as the text of its line."""
    (diagnosis,) = diagnoses(name, [rule])
    found = {field.name: getattr(diagnosis.facts, field.name) for field in dataclasses.fields(diagnosis.facts)}
    found = {key: value.source.strip() if hasattr(value, "source") else value for key, value in found.items()}
    return {**found, "kind": diagnosis.kind.name, "severity": diagnosis.severity}
