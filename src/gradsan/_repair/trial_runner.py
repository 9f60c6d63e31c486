"""Run the program in each of the ways that the search for a repair needs. No run is made twice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gradsan._repair.trial.launcher import Launcher
from gradsan._repair.trial.record import Answer, Plan, Question, Reference, Run

Sources = Mapping[str, bytes]  # the contents of files, by real path

# A trial that has passed goes on for at least this long, in case another fault comes later.
_EXTRA_SECONDS = 10.0
# A trial goes on for a few iterations past the fault, and those must be watched closely too.
_EXTRA_STEPS = 3


@dataclass(frozen=True)
class Version:
    """The program's files at one stage of the repair, and a watched run of them."""

    sources: Sources
    run: Run


class TrialRunner:
    def __init__(self, launcher: Launcher, seconds: float) -> None:
        self.launcher = launcher
        self.seconds = seconds
        self._runs: dict[object, Run] = {}
        self._seeds: tuple[object, ...] = ()
        self._steps = range(0)
        self._limit = seconds
        self.originals: dict[str, bytes] = {}  # each file as it was when a run first loaded it

    def diagnose(self) -> Version:
        """Watch the unedited program, and do so again if its fault came in an iteration that was not watched."""
        run = self._run(Plan({}, self.seconds), "watching the program")
        self._seeds = tuple(run.seeds)
        # A trial must be able to get as far as this run did, even if it is slower.
        self._limit = max(self.seconds, 2 * run.seconds)
        if run.steps_asked:
            self._steps = range(run.steps_asked.start, run.steps_asked.stop + _EXTRA_STEPS)
            run = self._run(Plan({}, self._limit), "watching the iterations of the fault")
        return Version(dict(self.originals), run)

    def trial(self, sources: Sources, iterations: int, title: str) -> Run:
        return self._run(Plan(sources, self._limit, iterations), f"trying: {title}")

    def run_longer(self, sources: Sources, trial: Run) -> Run:
        """Go on past the end of a trial for a while, in case another fault waits."""
        seconds = min(self._limit, trial.seconds + max(_EXTRA_SECONDS, trial.seconds))
        return self._run(Plan(sources, seconds), "running on with the repair")

    def reference(self, sources: Sources, iterations: int, watch: bool = False) -> Run:
        """Run with every graph kept and every saved value copied, which gives the gradients as they were written."""
        return self._run(Plan(sources, self._limit, iterations, watch, Reference()), "running the reference")

    def frozen(self, sources: Sources, iterations: int, reference: Reference) -> Run:
        plan = Plan(sources, self._limit, iterations, watch=False, reference=replace(reference, frozen=True))
        return self._run(plan, "running with frozen weights")

    def rerun(self, version: Version) -> Run:
        plan = Plan(version.sources, self._limit, version.run.iterations, watch=False)
        return self._run(plan, "running the program again")

    def answer(self, sources: Sources, iterations: int, questions: Sequence[Question]) -> dict[Question, Answer]:
        plan = Plan(sources, self._limit, iterations, watch=False, questions=tuple(questions))
        return self._run(plan, "looking at the program's values").answers

    def _run(self, plan: Plan, title: str) -> Run:
        edited = frozenset((path, data) for path, data in plan.sources.items() if self.originals.get(path) != data)
        # The first run is never reused, since it was made before the seeds and the steps to watch were known.
        is_first = not self._runs
        key = (edited, plan.iterations, plan.watch, plan.reference, plan.questions, plan.seconds, is_first)
        if key not in self._runs:
            complete = replace(plan, sources={**self.originals, **plan.sources}, seeds=self._seeds, steps=self._steps)
            run = self.launcher.run(complete, title)
            self._runs[key] = run
            self.originals.update({path: data for path, data in run.sources.items() if path not in plan.sources})
        return self._runs[key]
