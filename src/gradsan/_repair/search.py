"""Repair a program's faults in turn: try each reading's edits, and choose among those that hold."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from gradsan._findings import Finding
from gradsan._repair import compare
from gradsan._repair.bench import Bench, Sources, Version
from gradsan._repair.edits.catalogue import Keeps, Reading, readings
from gradsan._repair.edits.scene import Candidate, Scene
from gradsan._repair.project import Project
from gradsan._repair.rewrite import CannotRewrite, rewritten
from gradsan._repair.trial.record import Run
from gradsan._repair.verdict import Judge, Proof, Rejected
from gradsan._watch.sites import is_library

_MOST_CANDIDATES = 10  # for one reading
_MOST_FAULTS = 12
_DEEPEST = 5  # faults that each hide the next
_MOST_RUNS = 200
_AFTERMATH = ("needless-retain", "graph-leak")  # what a good repair often brings to light


@dataclass
class Option:
    """A repair that holds."""

    reading: Reading
    candidate: Candidate
    before: Sources  # the files that it changes, as they were
    after: Sources
    version: Version
    proof: Proof
    end: Version  # once the faults that it brings to light are repaired too
    exact_to_end: bool
    number: int | None = None  # for --choose

    @property
    def doubt(self) -> str:
        return self.candidate.doubt or self.proof.doubt


@dataclass
class Round:
    """What became of one fault."""

    finding: Finding
    options: list[Option] = field(default_factory=list)
    upstream: Option | None = None  # an edit to an installed library
    rejected: list[tuple[str, str]] = field(default_factory=list)
    favoured: Option | None = None
    why: str = ""  # it is favoured
    chosen: Option | None = None


@dataclass
class Outcome:
    first: Version
    last: Version
    rounds: list[Round]


class Search:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._rounds: dict[tuple[int, Finding], Round] = {}

    def repair(self, first: Version, choices: Collection[int]) -> Outcome:
        outcome, numbers = Outcome(first, first, []), itertools.count(1)
        left: list[tuple[Judge, Finding]] = []  # faults that stay
        while len(outcome.rounds) < _MOST_FAULTS:
            version = outcome.last
            seen = [judge.same_fault(version.sources, version.run, finding) for judge, finding in left]
            finding = next((one for one in _to_repair(version.run, version is first) if one not in seen), None)
            if finding is None:
                break
            round_ = self._round(version, finding, 0)
            outcome.rounds.append(round_)
            if len(round_.options) > (round_.favoured is not None):
                for option in round_.options:
                    option.number = next(numbers)
            round_.chosen = next((one for one in round_.options if one.number in choices), round_.favoured)
            if round_.chosen is None:
                left.append((Judge(self._bench, version, finding), finding))
            else:
                outcome.last = round_.chosen.version
        return outcome

    def _round(self, version: Version, finding: Finding, depth: int) -> Round:
        if (id(version.run), finding) in self._rounds:
            return self._rounds[id(version.run), finding]
        round_, judge = Round(finding), Judge(self._bench, version, finding)
        survey = functools.partial(self._bench.survey, version.sources, judge.turns)
        scene = Scene(Project(version.sources), finding, version.run, survey)
        for reading in readings(finding):
            self._try_reading(round_, judge, scene, reading, depth)
        held = [option.candidate.title for option in round_.options]
        round_.rejected = [entry for entry in dict.fromkeys(round_.rejected) if entry[0] not in held]
        _favour(round_)
        self._rounds[id(version.run), finding] = round_
        return round_

    def _try_reading(self, round_: Round, judge: Judge, scene: Scene, reading: Reading, depth: int) -> None:
        """Take the first edit that holds by itself, or else the first that does with further repairs."""
        unsettled = []
        for candidate, after in itertools.islice(_edits(scene, reading), 1 if reading.tempting else _MOST_CANDIDATES):
            upstream = any(map(is_library, after))
            if upstream and (round_.upstream or reading.tempting):
                continue
            if self._bench.runner.count > _MOST_RUNS:
                round_.rejected.append((candidate.title, f"not tried, as the program has had {_MOST_RUNS} runs"))
                return
            try:
                option = self._trial(judge, scene, reading, candidate, after)
                fresh = judge.fresh(option.version.sources, option.version.run)
                fresh = [one for one in fresh if not (upstream and _cannot_cause(option, one))]
                if fresh and (reading.tempting or upstream or depth >= _DEEPEST):
                    raise _new_fault(option.version.run, fresh[0])
                if reading.tempting:
                    raise Rejected(f"runs, but {reading.fix.why}")
            except Rejected as reason:
                round_.rejected.append((candidate.title, str(reason)))
                continue
            if upstream:
                round_.upstream = option
            elif all(finding.kind in _AFTERMATH for finding in fresh):
                if self._settles(round_, judge, option, depth):
                    return
            else:
                unsettled.append(option)
        for option in unsettled[:2]:
            if self._settles(round_, judge, option, depth):
                return

    def _trial(self, judge: Judge, scene: Scene, reading: Reading, candidate: Candidate, after: Sources) -> Option:
        bench, sources = self._bench, {**judge.version.sources, **after}
        same_as = None
        if candidate.same_as is not None:
            same_as = bench.trial(
                {**sources, **rewritten(candidate.same_as)}, judge.turns, "a plainer edit, to compare with"
            )
        reading = replace(reading, keeps="reference") if candidate.guess else reading
        run = bench.trial(sources, judge.turns, candidate.title)
        proof = judge.proof(sources, run, reading.keeps, same_as)
        if run.ending == "stopped" and not reading.tempting and not judge.fresh(sources, run):
            onward = bench.onward(sources, run)
            if onward.turns >= run.turns:
                run, proof = onward, judge.proof(sources, onward, reading.keeps, same_as)
        before = {path: file.data for path in after if (file := scene.project.file(path))}
        version = Version({**bench.originals, **sources}, run)
        return Option(
            reading, candidate, before, after, version, proof, version, reading.keeps in ("reference", "original")
        )

    def _settles(self, round_: Round, judge: Judge, option: Option, depth: int) -> bool:
        """Repair what the option brings to light, and judge it again by the run that then gets through."""
        try:
            end, keeps = option.version, option.reading.keeps
            staying: list[Finding] = []
            for _ in range(_MOST_FAULTS):
                fresh = [one for one in judge.fresh(end.sources, end.run) if one not in staying]
                if not fresh:
                    break
                if judge.is_made_by_edit(end.sources, end.run, fresh[0]):
                    raise _new_fault(end.run, fresh[0])
                further = self._round(end, fresh[0], depth + 1).favoured
                if further is not None:
                    end, option.exact_to_end = further.end, option.exact_to_end and further.exact_to_end
                elif _cannot_cause(option, fresh[0]) or judge.is_independent(end.sources, end.run, fresh[0]):
                    staying.append(fresh[0])
                else:
                    raise _new_fault(end.run, fresh[0])
            if end is not option.version and option.version.run.ending == "raised":
                weaker: Keeps = keeps if option.exact_to_end else "none"
                option.proof = judge.proof(end.sources, end.run, weaker)
            option.end = end
        except Rejected as reason:
            round_.rejected.append((option.candidate.title, str(reason)))
            return False
        if not any(_train_alike(other, option) for other in round_.options):
            round_.options.append(option)
        return True


def _to_repair(run: Run, unedited: bool) -> list[Finding]:
    """Advice is taken up only where nothing else is wrong, and only where following it saves work."""
    alarms = [finding for finding in run.findings if finding.severity != "advice"]
    return alarms or [finding for finding in run.findings if unedited and finding.kind == "unused-grad"]


def _edits(scene: Scene, reading: Reading) -> Iterator[tuple[Candidate, Sources]]:
    seen: list[Sources] = [{}]
    try:
        for candidate in reading.write(scene):
            with contextlib.suppress(CannotRewrite):
                if (after := rewritten(candidate.edit)) not in seen:
                    seen.append(after)
                    yield candidate, after
    except Exception:  # code of a form that the writer did not foresee gets no edit
        if os.environ.get("GRADSAN_RAISE"):
            raise


def _cannot_cause(option: Option, finding: Finding) -> bool:
    """Cutting a graph off never makes one leak."""
    return finding.kind == "graph-leak" and option.reading.fix.kind in ("detach", "reset", "drop-retain")


def _new_fault(run: Run, finding: Finding) -> Rejected:
    how = "fails in another way" if run.ending == "raised" else "runs, but a new fault appears"
    return Rejected(f"{how}: {finding.message}")


def _train_alike(first: Option, second: Option) -> bool:
    ours, theirs = first.end.run, second.end.run
    turns = min(ours.turns, theirs.turns)
    return (first.proof.exact and second.proof.exact) or any(
        compare.losses_kept(one, other) >= compare.passes_within(one, turns)
        for one, other in ((ours, theirs), (theirs, ours))
    )


def _favour(round_: Round) -> None:
    """An edit for another intent than the diagnosis found is taken unasked only if it computes what was written."""
    fix = round_.finding.fix
    advised = [option for option in round_.options if fix and option.reading.fix.kind == fix.kind]
    if any(option.doubt for option in advised):
        return
    exact = [option for option in round_.options if option.proof.exact and not option.doubt]
    faithful = [option for option in (*advised, *exact) if _is_faithful(option)]
    if settled := [option for option in advised if option.candidate.preferred]:
        round_.favoured, round_.why = settled[0], settled[0].candidate.preferred
    elif faithful:
        round_.favoured, round_.why = faithful[0], "it keeps the forward values and the order of updates"
    elif advised:
        round_.favoured, round_.why = advised[0], advised[0].reading.fix.why or "the diagnosis points to it"
    elif len(round_.options) == 1 and round_.finding.kind == "stepped-weights" and not round_.options[0].doubt:
        round_.favoured = round_.options[0]  # the loss sees the old weights or the new, and only one way can be written


def _is_faithful(option: Option) -> bool:
    kind = option.reading.fix.kind
    return (option.proof.keeps_forward or kind == "detach") and kind != "reorder"
