"""The runs that a search needs, each made once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gradsan._repair.trial.record import Answer, Plan, Question, Run
from gradsan._repair.trial.runner import Runner
from gradsan._words import STEPS_OPTION

Sources = Mapping[str, bytes]

_ONWARD_SECONDS = 10.0


@dataclass(frozen=True)
class Version:
    """The program's files at one stage of the repair, and a watched run of them."""

    sources: Sources
    run: Run


class Bench:
    def __init__(self, runner: Runner, seconds: float) -> None:
        self.runner, self.seconds = runner, seconds
        self._runs: dict[object, Run] = {}
        self._seeds: tuple[object, ...] = ()
        self._steps = range(0)
        self._limit = seconds
        self.originals: dict[str, bytes] = {}  # each file as it was when a run first loaded it

    def diagnose(self) -> Version:
        run = self._run(Plan({}, self.seconds), "watching the program")
        self._seeds = tuple(run.seeds)
        self._limit = max(self.seconds, 2 * run.seconds)  # a trial must be able to get as far
        if steps := _asked_for(run):
            self._steps = steps
            run = self._run(Plan({}, self._limit), "watching the iterations of the fault")
        return Version(dict(self.originals), run)

    def trial(self, sources: Sources, turns: int, title: str) -> Run:
        return self._run(Plan(sources, self._limit, turns), f"trying: {title}")

    def onward(self, sources: Sources, trial: Run) -> Run:
        """Go on past the end of a trial for a while, in case another fault waits."""
        seconds = min(self._limit, trial.seconds + max(_ONWARD_SECONDS, trial.seconds))
        return self._run(Plan(sources, seconds), "running on with the repair")

    def reference(self, sources: Sources, turns: int, watch: bool = False) -> Run:
        return self._run(Plan(sources, self._limit, turns, watch, reference=True), "running the reference")

    def again(self, version: Version) -> Run:
        return self._run(Plan(version.sources, self._limit, version.run.turns, False), "running the program again")

    def survey(self, sources: Sources, turns: int, questions: Sequence[Question]) -> dict[Question, Answer]:
        plan = Plan(sources, self._limit, turns, False, questions=tuple(questions))
        return self._run(plan, "looking at the program's values").answers

    def _run(self, plan: Plan, title: str) -> Run:
        changed = frozenset(item for item in plan.sources.items() if self.originals.get(item[0]) != item[1])
        key = changed, plan.turns, plan.watch, plan.reference, plan.questions, bool(self._runs)
        if key not in self._runs:
            whole = replace(plan, sources={**self.originals, **plan.sources}, seeds=self._seeds, steps=self._steps)
            run = self.runner.run(whole, title)
            self._runs[key] = run
            self.originals.update({path: data for path, data in run.sources.items() if path not in plan.sources})
        return self._runs[key]


def _asked_for(run: Run) -> range:
    """The iterations that the gravest finding would have the user watch, and a few more for the trials."""
    texts = (text for one in run.findings[:1] for text in (*one.notes, one.fix.action if one.fix else ""))
    match = next(filter(None, map(STEPS_OPTION.search, texts)), None)
    return range(int(match[1]), int(match[2]) + 4) if match else range(0)
