"""Whether a trial shows a repair to hold."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from gradsan._findings import Finding, Place
from gradsan._repair import compare
from gradsan._repair.bench import Bench, Sources, Version
from gradsan._repair.edits.catalogue import Keeps
from gradsan._repair.trial.record import Run, Track
from gradsan._words import counted, quoted

_TURNS_PAST = 3
_MOST_NOISE = 1e-3
_LIFETIMES = ("stale-graph", "carried-state", "rebound-leaf")
_MISSING = ("cut-graph", "zero-gradient", "non-leaf-grad")
_UNDATED = ("aliased-snapshot", "non-leaf-grad")  # these may have done harm long before a rule can tell


class Rejected(Exception):
    """Its text completes a sentence about the candidate: "runs, but ..."."""


@dataclass
class Proof:
    """What was checked, in words, and what the repair was seen to keep."""

    checks: list[str] = field(default_factory=list)
    doubt: str = ""  # what the trial was too short to show
    keeps_forward: bool = False
    exact: bool = False  # its gradients are those of the reference, or of the original


def _names(tracks: list[Track]) -> str:
    return quoted([track.name for track in tracks if track.name]) or counted(len(tracks), "tensor")


class Judge:
    """Judges candidates for one finding in one version of the program."""

    def __init__(self, bench: Bench, version: Version, finding: Finding) -> None:
        self.bench, self.version, self.finding, self.run = bench, version, finding, version.run
        self.turns = self.run.turn_of(finding) + _TURNS_PAST
        self._fault = max(0, self.run.passes_before(finding) - 1)
        onset = next((index for index, one in enumerate(self.run.passes) if one.reaches_back), self._fault)
        self._onset = min(onset, self._fault) if finding.kind in _LIFETIMES else self._fault

    def proof(self, sources: Sources, trial: Run, keeps: Keeps, same_as: Run | None = None) -> Proof:
        """Raises `Rejected`. A trial that another fault has ended is judged as far as it got."""
        whole = trial.ending != "raised" or not trial.explained
        proof = Proof()
        if (
            trial.blind
            or trial.ending == "died"
            or (trial.ending == "timed out" and trial.turns <= self.turns - _TURNS_PAST)
        ):
            raise Rejected(f"could not be checked: {trial.blind or trial.error or 'it ran out of time'}")
        # A learned first state gets its next gradient only when a new sequence starts, perhaps after the trial.
        lasting = self.finding.kind != "carried-state" or trial.ending == "finished"
        lost, fed = compare.starved(self.run, trial, self._fault, lasting)
        waiting = [] if lasting or lost else compare.starved(self.run, trial, self._fault, True)[0]
        if lost and trial.ending != "raised":
            raise Rejected(f"runs, but {_names(lost)} {'stops' if len(lost) == 1 else 'stop'} training")
        if (left := self.same_fault(sources, trial, self.finding)) is not None:
            how = "still fails" if trial.ending == "raised" else "runs, but only hides the fault"
            raise Rejected(f"{how}: {left.message}")
        if trial.ending == "raised" and not trial.explained and not self._fails_anyway(trial):
            raise Rejected(f"raises {trial.error}")
        if whole and trial.turns < self.turns - _TURNS_PAST and len(trial.steps) < len(self.run.steps):
            raise Rejected("runs, but ends before the iteration that had the fault")
        self._check_losses(trial, proof, keeps, whole)
        if waiting and whole:
            proof.doubt = f"whether {_names(waiting)} will train again after iteration {trial.turns:,}"
        elif fed and not lost and not waiting:
            proof.checks.append(
                f"the {counted(fed, 'tensor')} being trained still {'gets' if fed == 1 else 'get'} a gradient"
            )
        self._check_gradients(trial, proof, keeps, same_as, whole)
        return proof

    def reference(self) -> Run:
        return self.bench.reference(self.version.sources, self.turns)

    def _fails_anyway(self, trial: Run) -> bool:
        """Whether the program raises this error without the edit too, once it gets that far."""
        if trial.error == self.run.error:
            return trial.turns >= self.run.turns
        if self.run.ending != "raised" or trial.turns < self.run.turns:
            return False
        reference = self.bench.reference(self.version.sources, trial.turns + 1)
        return (reference.error, reference.turns) == (trial.error, trial.turns)

    def _within_noise(self, holds: Callable[[float], bool]) -> bool:
        """Only when numbers differ is the original run again, to learn how much they do so by themselves."""
        if holds(0.0):
            return True
        noise = compare.noise_between(self.run, self.bench.again(self.version))
        if noise > _MOST_NOISE:
            raise Rejected("could not be checked: the program gives other losses each time, even with the same seeds")
        return noise > 0 and holds(10 * noise)

    def _check_losses(self, trial: Run, proof: Proof, keeps: Keeps, whole: bool) -> None:
        """Losses must stay until the fault, or until the repair has changed an update, as it may be meant to."""
        run = self.reference() if keeps == "reference" and len(self.reference().passes) > self._fault else self.run
        needed = compare.first_change(self.run, trial, self._onset) if keeps == "none" else self._onset
        needed = min(needed, 1) if self.finding.kind in _UNDATED else needed
        if keeps in ("reference", "original") or (not needed and self.finding.kind != "stepped-weights"):
            needed = min(self._fault + 1 if keeps != "none" else 1, len(self.run.passes))
        needed = needed if whole else min(needed, len(trial.passes))
        if not self._within_noise(lambda noise: compare.losses_kept(run, trial, noise) >= needed):
            one = run.passes[compare.losses_kept(run, trial)]
            raise Rejected(f"runs, but changes the loss in iteration {one.turn:,}, before the fault")
        proof.keeps_forward = compare.losses_kept(run, trial) > min(self._onset, len(run.passes) - 1)
        if needed:
            proof.checks.append(f"the first {counted(needed, 'loss is', 'losses are').removeprefix('1 ')} unchanged")

    def _check_gradients(self, trial: Run, proof: Proof, keeps: Keeps, same_as: Run | None, whole: bool) -> None:
        if same_as is not None:
            model, passes, whose = (
                same_as,
                compare.passes_within(same_as, self.turns),
                "those of making a new leaf each time",
            )
            if self.finding.kind != "rebound-leaf":
                whose = "those of clearing after each update"
        elif keeps == "reference":
            model = self.reference()
            passes, whose = (
                compare.passes_within(model, self.turns),
                "the reference (the unedited program, with every graph kept and every saved value copied)",
            )
            if len(model.passes) <= self._fault + (model.ending == "raised" and model.error != trial.error):
                raise Rejected(f"could not be checked: the reference does not run ({model.error or model.ending})")
        elif keeps == "original":
            model, passes, whose = self.run, compare.passes_within(self.run, self.turns), "the original's"
        elif keeps == "before":
            model, passes, whose = self.run, self._onset, "the original's before the fault"
        else:
            return

        def differs(noise: float) -> compare.Difference | None:
            return compare.gradients_differ(model, trial, self.run, passes, noise)

        if not self._within_noise(lambda noise: differs(noise) is None) and (found := differs(0.0)):
            subject = f"the gradient of `{found.name}`" if found.name else "a gradient"
            turn = model.passes[found.passes - 1].turn if found.passes else 1
            raise Rejected(f"runs, but in iteration {turn:,} {subject} differs from {whose.split(' (')[0]}")
        count = compare.gradient_count(model, trial, self.run, passes)
        if count:
            proof.checks.append(f"{counted(count, 'gradient matches', 'gradients match')} {whose}")
        proof.exact = whole and keeps in ("reference", "original")

    def same_fault(self, sources: Sources, trial: Run, finding: Finding) -> Finding | None:
        """The trial's finding that is this one again, although its line may have moved."""
        for other in trial.findings:
            if other.kind == finding.kind and (other.severity != "advice" or finding is self.finding):
                shares_name = not finding.names or not other.names or finding.names[0] in other.names
                if shares_name and self._same_line(sources, finding.location, other.location):
                    return other
        return None

    def _same_line(self, sources: Sources, old: Place | None, new: Place | None) -> bool:
        if old is None or new is None or old.file != new.file:
            return old is None or new is None
        path = os.path.realpath(old.file)
        if path not in sources or path not in self.version.sources:
            return (old.source or "").strip() == (new.source or "").strip()
        before, after = (
            [line.strip() for line in files[path].splitlines()] for files in (self.version.sources, sources)
        )
        for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, after, False).get_opcodes():
            if start < old.line <= end and tag != "delete":
                return new.line - new_start == old.line - start if tag == "equal" else new_start < new.line <= new_end
        return (old.source or "").strip() == (new.source or "").strip()

    def fresh(self, sources: Sources, trial: Run) -> list[Finding]:
        """The faults that stand between this trial and a verdict: new ones, and one that still ends the program."""
        known = [self.same_fault(sources, trial, finding) for finding in self.run.findings]
        alarms = [finding for finding in trial.findings if finding.severity != "advice"]
        return [one for one in alarms if one not in known or (one.severity == "error" and trial.ending == "raised")]

    def is_made_by_edit(self, sources: Sources, trial: Run, finding: Finding) -> bool:
        """Whether gradients now go missing, which a further repair could mend only by undoing this one."""
        if finding.kind not in _MISSING or finding.kind == self.finding.kind:
            return False
        return not self._in_reference(sources, trial, finding)

    def is_independent(self, sources: Sources, trial: Run, finding: Finding) -> bool:
        """Whether a fault that cannot be repaired was there before the edit, and only out of sight."""
        if trial.ending == "raised" and trial.turn_of(finding) <= self.turns:
            return False  # it leaves the trial too short to tell anything
        return self._in_reference(sources, trial, finding)

    def _in_reference(self, sources: Sources, trial: Run, finding: Finding) -> bool:
        reference = self.bench.reference(self.version.sources, max(trial.turn_of(finding), self.turns), watch=True)
        return any(self.same_fault(sources, trial, other) is finding for other in reference.findings)
