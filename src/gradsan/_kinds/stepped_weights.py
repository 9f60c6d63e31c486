"""An update changes weights that a pending backward still needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradsan._engine.diagnosis import Facts, Kind
from gradsan._engine.vocabulary import Vocabulary, When, event, line_of, named
from gradsan._findings import Finding, Fix, Place
from gradsan._kinds.inplace_overwrite import UnmarkedWrite
from gradsan._words import quoted

KIND = Kind("stepped-weights", "an update changes weights that a pending backward still needs", rank=50)


@dataclass(frozen=True, kw_only=True)
class SteppedWeights(Facts):
    kind = KIND

    weights: Sequence[str]
    optimizer: str | None
    loss: str | None
    built: Place | None
    step: Place | None
    last_step: Place | None  # of the last update of those weights before the backward
    needed: Place | None
    iteration: int | None = None
    needed_in: When = None  # where that is not the iteration of the update
    raises: bool | None = True  # None where it is not known
    by_hand: bool = False
    is_shared: bool = False  # whether an earlier pass has been through the same graph
    trains_others: bool = False  # whether the pending loss is there for other optimizers only
    trains_them: bool = False  # whether it is known to be there for these weights
    loss_is_built: bool = False  # whether it is known to be computed before the update, in a line of its own

    def worded(self, words: Vocabulary) -> Finding:
        actor = f"`{self.optimizer}.step()`" if self.optimizer else "an update"
        pending = f"the backward of `{self.loss}`" if self.loss else "a later backward"
        notes = ["backward needs the weights as they were in the forward pass"]
        if self.raises is None:
            notes.append("it then raises an error or, after a fused optimizer's step, silently gives a wrong gradient")
        elif not self.raises:
            notes.append(
                "nothing raises, because this update leaves no mark on them: "
                "the gradient mixes old activations with new weights"
            )
        notes.append("retain_graph=True is no repair, and updating through `.data` would only silence the error")
        again = self.last_step if self.last_step != self.step else None
        label = f"old weights needed{words.in_iteration(self.needed_in)}"
        needed = event("needed", self.needed, self.needed_in or self.iteration, label)
        finding = self.finding(
            f"{actor} changes {quoted(self.weights, 2) or 'weights'}, which {pending} still needs",
            self.weights,
            self.step,
            events=[
                event("built", self.built, self.iteration, "graph built with the old weights"),
                event("overwritten", self.step, self.iteration, "weights changed"),
                event("overwritten", again, self.iteration, "and changed again"),
                needed,
            ],
            notes=notes,
            fixes=self._fixes(),
        )
        return replace(finding, name=finding.name or self.optimizer)

    def _fixes(self) -> list[Fix]:
        built, step, needed = (line_of(place, self.step) for place in (self.built, self.last_step, self.needed))
        if self.trains_others:
            why = "that loss is there to train other parameters, and needs no gradient through these weights"
            return [Fix("detach", why, f"to use the result of {built} as a constant in this loss, detach it")]
        if self.loss_is_built:
            built += f", and compute {named(self.loss, 'the loss')},"
        recompute = Fix(
            "recompute",
            "this keeps the order of the updates; the loss is then computed with the new weights",
            f"to build the graph with the weights that backward will find, run {built} after {step}",
        )
        reorder = f"move the update in {step} after the backward in {needed}"
        if self.by_hand or self.trains_them:
            why = "the loss and its gradient then see the same weights"
        elif self.is_shared:
            why = "both losses then see the weights that their shared forward pass used"
        else:
            other = (
                f"if the loss should see the old weights, {reorder}, "
                "and keep that backward from adding to their `.grad`"
            )
            return [recompute, Fix("reorder", "", other)]
        return [Fix("reorder", why, f"to finish with the graph first, {reorder}"), recompute]


@dataclass(frozen=True, kw_only=True)
class UnmarkedUpdate(UnmarkedWrite):
    """What is written behind torch's back is a parameter."""

    kind = KIND


@dataclass(frozen=True, kw_only=True)
class ProbablyStepped(Facts):
    """No update was seen, but the changed tensor is in an optimizer, and no statement writes into it."""

    kind = KIND

    name: str
    needed: Place | None

    def worded(self, words: Vocabulary) -> Finding:
        action = "to use the weights that the graph saved, call backward before `step()`, or compute the loss anew"
        return self.finding(
            f"`{self.name}` has been changed in place, but backward needs its earlier value",
            [self.name],
            self.needed,
            events=[event("needed", self.needed, None, "needed")],
            fixes=[Fix("reorder", "an optimizer holds it, and `step()` changes it in place", action)],
        )
