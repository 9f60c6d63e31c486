"""Record what the watcher tells the rules about each program of programs.txt, and what it answers them.

    python tests/rules/record.py [NAME ...]

Run it when a rule asks a new question, or when the model gains a field. replay.py describes the format.
"""

import dataclasses
import enum
import functools
import gzip
import json
import os
import sys
import tempfile
import types
import weakref
from collections import deque
from collections.abc import Set
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import forks
from rules.replay import CODE_FIELDS, FILE, PROGRAMS, RECORDINGS, question

from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Failure, Stamp
from gradsan._model.graph import Graph
from gradsan._model.inspector import Inspector
from gradsan._rules.catalogue import RULES

GRAPH_FIELDS = ("roots", "children", "leaves", "inner", "seq", "oldest", "foreign", "stamps")
# What the rules work out for themselves, and what only the watcher uses.
LEFT_OUT = ("_history", "inferred", "_in_separate_loops")
HANDLES = ("handle", "scale")  # ways back to live objects, of which a rule may only ask whether there is one
# Holding one of these would keep a part of the program's graph alive, or hide its death.
SHORT_LIVED = (Graph, BackwardView, Stamp)


def fields_of(thing):
    if isinstance(thing, types.CodeType):
        fields = {name: getattr(thing, name) for name in CODE_FIELDS}
        return {**fields, "co_filename": os.path.basename(thing.co_filename)}
    if isinstance(thing, type):
        return {"__name__": thing.__name__}
    if isinstance(thing, Graph):
        fields = {name: value for name, value in vars(thing).items() if name in GRAPH_FIELDS}
        return {**fields, "kinds": list(map(type, thing.raw))}  # only the first rule that needs them would ask
    if dataclasses.is_dataclass(thing):
        fields = {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing)}
        return {name: value is not None if name in HANDLES else value for name, value in fields.items()}
    return {name: value for name, value in vars(thing).items() if name not in LEFT_OUT}


def class_name(thing):
    if isinstance(thing, Graph):
        return "Graph"
    return "Plain" if isinstance(thing, types.CodeType | type) else type(thing).__name__


class Objects:
    """Numbers the objects that have an identity, and notes how their fields change."""

    def __init__(self):
        self.numbers = {}  # by id
        self.getters = {}  # by number
        self.states = {}
        self.count = 0

    def encode(self, value):
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, enum.Enum):
            return {"enum": [type(value).__name__, value.name]}
        if isinstance(value, list):
            return list(map(self.encode, value))
        if isinstance(value, dict):
            return {"dict": [self.encode(list(item)) for item in value.items()]}
        if type(value) in (tuple, deque):
            return {type(value).__name__: self.encode(list(value))}
        if isinstance(value, Set):
            return {"set": sorted(self.encode(list(value)), key=json.dumps)}
        if isinstance(value, tuple):
            return {"value": [type(value).__name__, self.encode(list(value))]}
        if dataclasses.is_dataclass(value) and value.__dataclass_params__.eq:
            return {"value": [type(value).__name__, self.encode(list(fields_of(value).values()))]}
        return {"object": self.number(value)}

    def number(self, thing):
        known = self.numbers.get(id(thing))
        if known in self.getters and self.getters[known]() is thing:
            return known
        self.count += 1
        self.numbers[id(thing)] = self.count
        self.getters[self.count] = weakref.ref(thing) if isinstance(thing, SHORT_LIVED) else lambda: thing
        return self.count

    def changes(self):
        """For each object that is new or has changed: its number, its class and the fields that differ."""
        found = []
        number = 0
        while number < self.count:  # encoding one object may number more
            number += 1
            thing = self.getters[number]() if number in self.getters else None
            if thing is None:
                continue
            state = {name: self.encode(value) for name, value in fields_of(thing).items()}
            old = self.states.get(number, {})
            changed = {name: value for name, value in state.items() if name not in old or old[name] != value}
            if changed:
                found.append([number, class_name(thing), changed])
            self.states[number] = state
            if isinstance(thing, Failure):  # it holds the program's frames
                del self.getters[number]
        return found


class Tap:
    def __init__(self):
        self.objects = Objects()
        self.events = []
        self.answers = None  # of the event that is being told
        self.is_answering = False

    def telling(self, tell):
        def tap(engine, event, details):
            if self.answers is not None:  # a collection of garbage has ended an optimizer
                return tell(engine, event, details)
            timeline, encoded = self.objects.encode([engine.evidence.timeline, list(details)])
            self.answers = []
            changes = self.objects.changes()
            self.events.append(
                dict(event=event, timeline=timeline, details=encoded, changes=changes, answers=self.answers)
            )
            try:
                return tell(engine, event, details)
            finally:
                self.answers = None

        return tap

    def answering(self, method):
        @functools.wraps(method)
        def tap(asked, *args, **keywords):
            if self.answers is None or self.is_answering:
                return method(asked, *args, **keywords)
            self.is_answering = True
            try:
                answer = method(asked, *args, **keywords)
            finally:
                self.is_answering = False
            about = [asked, *args] if isinstance(asked, Graph) else list(args)
            key = question(method.__name__, about, keywords, self.objects.number)
            self.answers.append([key, self.objects.encode(answer), self.objects.changes()])
            return answer

        return tap


def record_here(target):
    """Watch the program that lies in the current folder."""
    from gradsan._cli.main import main
    from gradsan._engine.engine import Engine
    from gradsan._watch.graph import LiveGraph
    from gradsan._watch.inspector import LiveInspector

    tap = Tap()
    Engine.tell = tap.telling(Engine.tell)
    for abstract, live in ((Inspector, LiveInspector), (Graph, LiveGraph)):
        for name in abstract.__abstractmethods__:
            setattr(live, name, tap.answering(getattr(live, name)))
    try:
        main(["run", "--json", "report.json", FILE])
    finally:
        findings = json.loads(Path("report.json").read_text())["findings"]
        recording = dict(
            source=Path(FILE).read_text(),
            rules=[rule.__name__ for rule in RULES],
            messages=[one["message"] for one in findings],
            events=tap.events,
        )
        Path(target).write_bytes(gzip.compress(json.dumps(recording).encode(), mtime=0))


def record(name, folder):
    target = Path(folder, f"{name}.json.gz").resolve()
    target.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, FILE).write_text(PROGRAMS[name])
        done = forks.forked(__file__, "--here", target, cwd=scratch)
    assert target.exists() and "gradsan/_" not in done.err, done.err


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        record_here(sys.argv[2])
    else:
        for name in sys.argv[1:] or PROGRAMS:
            record(name, RECORDINGS)
