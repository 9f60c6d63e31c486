"""A parameter that is plainly meant to train is updated by nothing, or nothing trainable is left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from gradsan._engine.diagnosis import Facts, Kind
from gradsan._engine.vocabulary import Vocabulary, event, named
from gradsan._findings import Finding, Fix, Place
from gradsan._kinds.groups import MISSING_GRADIENT, SPENT_GRAPH
from gradsan._words import counted, quoted

KIND = Kind(
    "untrained-parameter",
    "a parameter that is plainly meant to train is updated by nothing, or nothing trainable is left",
    rank=111,
    follows_from=(*SPENT_GRAPH, *MISSING_GRADIENT),
    shows_late=True,
)


class Intent(Enum):
    """What shows that a parameter in no optimizer is meant to train."""

    PLAIN_LIST = auto()
    UNFROZEN = auto()
    ONLY_FROZEN_ARE_HELD = auto()
    UNREGISTERED = auto()  # a plain tensor that is an attribute of a module
    MASTER_COPIES = auto()
    FRESH = auto()
    TRAINING_MODE = auto()  # and where its values came from was not seen


@dataclass(frozen=True, kw_only=True)
class _Untrained(Facts):
    kind = KIND

    names: Sequence[str]
    tensors: int
    values: int
    optimizer: str | None
    made: Place | None  # the optimizer

    @property
    def subject(self) -> str:
        return quoted(self.names, 2) or counted(self.tensors, "parameter")

    @property
    def them(self) -> str:
        return "it" if self.tensors == 1 else "them"

    @property
    def amount(self) -> str:
        return f"{counted(self.values, 'value')} in {counted(self.tensors, 'tensor')}"

    def if_meant(self) -> Fix:
        return Fix(
            "detach", "", f"if {self.subject} should stay fixed, `requires_grad_(False)` says so, and saves work"
        )


@dataclass(frozen=True, kw_only=True)
class Unheld(_Untrained):
    former_kind = "unused-grad"

    intent: Intent
    defined: Place | None
    needed: Place | None
    iteration: int

    def worded(self, words: Vocabulary) -> Finding:
        them = self.them
        gets = "gets" if self.tensors == 1 else "get"
        events = [
            event("defined", self.defined, None, "made here"),
            event("optimizer", self.made, None, f"this optimizer is not given {them}"),
            event("needed", self.needed, self.iteration, f"gives {them} a gradient that nothing applies"),
        ]
        location = self.defined if self.intent in (Intent.PLAIN_LIST, Intent.UNREGISTERED) else self.made
        return self.finding(
            f"{self.subject} {gets} a gradient, but no optimizer holds {them}",
            self.names,
            location or self.defined or self.needed,
            events=events,
            notes=[f"{self.amount} did not move"],
            fixes=[self._fix(), self.if_meant()],
            measures={"untrained_values": self.values},
        )

    def _fix(self) -> Fix:
        them, optimizer = self.them, named(self.optimizer, "an optimizer")
        if self.intent is Intent.PLAIN_LIST:
            why = "`parameters()` does not look into a plain list or dict"
            return Fix(
                "reconnect", why, f"to train {them}, use an `nn.ModuleList`, `nn.ModuleDict` or `nn.ParameterList`"
            )
        if self.intent is Intent.UNREGISTERED:
            why = "`parameters()` passes over a plain tensor, even one that requires a gradient"
            return Fix("reconnect", why, f"to train {them}, wrap {them} in `nn.Parameter`")
        if self.intent is Intent.MASTER_COPIES:
            why = f"{optimizer} trains tensors of the same sizes, whose `.grad` the program fills"
            return Fix("manual", why, "to train the model, copy those back into it after each step, under `no_grad`")
        if self.intent is Intent.UNFROZEN:
            why = f"the program has unfrozen {them} during training, and that adds nothing to an optimizer"
            return Fix("reconnect", why, f"to train {them}, give {them} to {optimizer} with `add_param_group`")
        if self.intent is Intent.ONLY_FROZEN_ARE_HELD:
            why = f"{named(self.optimizer, 'the optimizer')} holds frozen tensors only, so it trains nothing"
        elif self.intent is Intent.TRAINING_MODE:
            why = "the module is in training mode, and a part that is meant to stay fixed is most often in eval mode"
        else:
            why = "the values are still the initial ones: none was loaded, and the module is not in eval mode"
        return Fix("reconnect", why, f"to train {them}, give {them} to {optimizer} when that is made")


@dataclass(frozen=True, kw_only=True)
class Replaced(_Untrained):
    """An optimizer holds the parameters that had these names before."""

    former_kind = "unused-grad"

    replaced: Place | None
    needed: Place | None
    iteration: int
    can_be_copied: bool  # whether a statement wraps new values of the old shape in a Parameter

    def worded(self, words: Vocabulary) -> Finding:
        them, optimizer = self.them, named(self.optimizer, "the optimizer")
        was, old = ("was", "tensor") if self.tensors == 1 else ("were", "tensors")
        why = "an optimizer keeps the very tensors that it was given"
        fixes = [Fix("reorder", why, f"to train {them}, make {optimizer} after the replacement")]
        if self.can_be_copied:
            action = (
                f"to train {them}, put the new values into the old Parameter: `.copy_(...)` under `torch.no_grad()`"
            )
            fixes = [Fix("update-in-place", why, action), replace(fixes[0], why="")]
        return self.finding(
            f"{self.subject} {was} replaced after {optimizer} was made, which still holds the old {old}",
            self.names,
            self.replaced or self.made or self.needed,
            events=[
                event("optimizer", self.made, None, f"given the old {old}"),
                event("defined", self.replaced, None, "replaced here"),
                event("needed", self.needed, self.iteration, f"gives {them} a gradient that nothing applies"),
            ],
            notes=[f"{self.amount} did not move"],
            fixes=fixes,
            measures={"untrained_values": self.values},
        )


@dataclass(frozen=True, kw_only=True)
class MadeInForward(Facts):
    kind = KIND

    name: str | None
    location: Place | None
    values: int
    iterations: int

    def worded(self, words: Vocabulary) -> Finding:
        why = f"each of {self.iterations} iterations in a row made new parameters here, which no optimizer holds"
        return self.finding(
            f"{named(self.name, 'a layer')} is made anew in each forward pass, so it never trains",
            [self.name],
            self.location,
            label="initialised in every call",
            notes=[f"{counted(self.values, 'value')} get a gradient, and are then thrown away"],
            fixes=[
                Fix("reconnect", why, "to train it, make it once in `__init__`, as an attribute of the module"),
                Fix("detach", "", "if new random weights are meant, `requires_grad_(False)` says so"),
            ],
            measures={"untrained_values": self.values},
        )


@dataclass(frozen=True, kw_only=True)
class NeverStepped(_Untrained):
    former_kind = "unused-grad"

    needed: Place | None
    is_read: bool  # whether the program reads the gradients

    def worded(self, words: Vocabulary) -> Finding:
        optimizer = named(self.optimizer, "the optimizer")
        step = f"`{self.optimizer}.step()`" if self.optimizer else "`step()` on the optimizer"
        why = "backward only fills `.grad`, and no watched line reads that"
        other = self.if_meant()
        if self.is_read:
            why = "backward only fills `.grad`, and nothing in the program is updated"
            other = Fix("manual", "", "if the gradients are only meant to be read, the optimizer is not needed")
        return self.finding(
            f"backward computes a gradient for {self.subject}, but {optimizer} never steps",
            self.names,
            self.made or self.needed,
            label="never stepped" if self.made else "",
            events=[event("needed", self.needed, None, "fills `.grad`")],
            notes=[f"{self.amount} did not move"],
            fixes=[Fix("manual", why, f"to train {self.them}, call {step} after backward"), other],
            measures={"untrained_values": self.values},
        )


@dataclass(frozen=True, kw_only=True)
class NoBackward(_Untrained):
    step: Place | None
    updates: int
    uncalled: Place | None  # a statement that names `backward`, and does not call it

    def worded(self, words: Vocabulary) -> Finding:
        action = "to train, call `backward()` on the loss before the step"
        if self.uncalled is not None:
            action = "to train, call it: `.backward()`, with the parentheses"
        return self.finding(
            f"{named(self.optimizer, 'the optimizer')} steps, but backward never runs",
            [*self.names, self.optimizer],
            self.uncalled or self.step,
            label="named, and not called" if self.uncalled else "",
            events=[event("applied", self.step, None, "finds no gradient")],
            notes=[f"at least {self.updates} steps have left {self.amount} as they were"],
            fixes=[Fix("manual", "a step passes over every parameter whose `.grad` is None", action)],
            measures={"untrained_values": self.values},
        )


@dataclass(frozen=True, kw_only=True)
class AllFrozen(Facts):
    kind = KIND

    optimizer: str | None
    tensors: int
    made: Place | None
    step: Place | None
    updates: int

    def worded(self, words: Vocabulary) -> Finding:
        why = "a step passes over every tensor that requires no gradient"
        action = "to train, call `requires_grad_(True)` on the parameters that should learn, and give those to it"
        return self.finding(
            f"every tensor that {named(self.optimizer, 'the optimizer')} holds is frozen, so nothing trains",
            [self.optimizer],
            self.made or self.step,
            label=f"given {counted(self.tensors, 'frozen tensor')}" if self.made else "",
            events=[event("applied", self.step, None, "changes nothing")],
            notes=[f"it has stepped at least {self.updates} times, and no parameter has had a gradient"],
            fixes=[Fix("reconnect", why, action)],
            measures={"tensors": self.tensors},
        )
