"""An optimizer or a GradScaler refuses what it is given, or the order in which it is called."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from gradsan._engine.diagnosis import Kind
from gradsan._engine.vocabulary import Vocabulary, agree, event, named
from gradsan._findings import Finding, Fix, Place
from gradsan._kinds.refusals import Refusal, TensorRefusal
from gradsan._model.errors import Error
from gradsan._words import quoted

KIND = Kind("optimizer-misuse", "an optimizer or a scaler refuses what it is given, or the order of its calls", 290)


class Lack(Enum):
    """Why a module offers no parameter."""

    IN_PLAIN_CONTAINER = auto()
    PLAIN_TENSORS = auto()
    FROZEN = auto()
    NO_TENSORS = auto()
    UNKNOWN = auto()


@dataclass(frozen=True, kw_only=True)
class NoParameters(Refusal):
    kind = KIND

    given: str | None  # the module, or else the whole argument
    lack: Lack
    holders: Sequence[str] = ()  # what the module has instead
    assigned: Place | None = None  # the first of those

    def worded(self, words: Vocabulary) -> Finding:
        given, holders = named(self.given, "what it is given"), quoted(self.holders)
        verb = agree(self.holders, "is", "are")
        reason, fix = {
            Lack.IN_PLAIN_CONTAINER: (
                f"`parameters()` does not look into {holders}",
                Fix(
                    "manual",
                    "",
                    "keep layers in an `nn.ModuleList` or `nn.ModuleDict`, parameters in a `ParameterList`",
                ),
            ),
            Lack.PLAIN_TENSORS: (
                f"{holders} {verb} not registered",
                Fix("make-leaf", "", "assign `nn.Parameter(...)`, with any `.to()` or arithmetic inside the brackets"),
            ),
            Lack.FROZEN: (
                f"all parameters of {given} are frozen",
                Fix("manual", "", "call `requires_grad_()` on the part that should train, before this line"),
            ),
            Lack.NO_TENSORS: (
                f"{given} holds no tensor",
                Fix("manual", "", "pass the module that has the layers, and assign those to `self` in `__init__`"),
            ),
            Lack.UNKNOWN: (
                f"{given} yields nothing",
                Fix("manual", "", "check what selects them; if it is an iterator that was read before, keep a `list`"),
            ),
        }[self.lack]
        return self.told(
            f"the optimizer gets no parameter: {reason}",
            "gets nothing",
            [fix],
            names=self.holders or [self.given],
            location=self.assigned,
            events=[event("stored", self.assigned, None, "assigned here")],
        )


@dataclass(frozen=True, kw_only=True)
class NotParameters(Refusal):
    kind = KIND

    given: str | None
    is_tensor: bool
    item: str  # the class of the item that is refused

    def worded(self, words: Vocabulary) -> Finding:
        given = named(self.given, "its argument")
        if self.is_tensor:
            message = f"the optimizer takes a list of tensors, and {given} is a single one"
            action = f"pass `[{self.given or 'tensor'}]`"
        else:
            message = f"the optimizer takes a flat list of tensors, and {given} holds a `{self.item}`"
            action = "pass a module's `parameters()`; for several, pass `[*first.parameters(), *second.parameters()]`"
        return self.told(message, "given here", [Fix("manual", "", action)], names=[self.given])


@dataclass(frozen=True, kw_only=True)
class InTwoGroups(Refusal):
    kind = KIND

    def worded(self, words: Vocabulary) -> Finding:
        why = "a module's `parameters()` include those of its parts, and tied weights belong to both modules"
        action = "leave the parameters of one group out of the other, comparing them by `id`"
        return self.told(
            "a parameter is given to two groups of one optimizer", "given here", [Fix("manual", why, action)]
        )


@dataclass(frozen=True, kw_only=True)
class WrongLayout(TensorRefusal):
    kind = KIND

    optimizer: str  # its class
    is_sparse: bool  # the gradient

    @property
    def is_traced(self) -> bool:
        return True

    def worded(self, words: Vocabulary) -> Finding:
        if self.is_sparse:
            fixes = [
                Fix("manual", "", "to get a dense gradient, drop `sparse=True` from the layer or call that uses it"),
                Fix("manual", "", "to keep it sparse, give this tensor a `torch.optim.SparseAdam` of its own"),
            ]
        else:
            fixes = [Fix("manual", "", "give it, and every other tensor with a dense gradient, to `torch.optim.Adam`")]
        layout = "sparse" if self.is_sparse else "dense"
        return self.told(
            f"{self.culprit.subject} has a {layout} gradient, which `{self.optimizer}` cannot apply",
            "stepped here",
            fixes,
            names=[self.culprit.name],
        )


@dataclass(frozen=True, kw_only=True)
class HalfGradients(Refusal):
    kind = KIND

    name: str | None

    def worded(self, words: Vocabulary) -> Finding:
        why = "unscaled in float16, small gradients would round to zero"
        action = "keep what is trained in float32, and run the forward pass inside `torch.autocast`"
        return self.told(
            f"{named(self.name, 'a trained tensor')} is of type float16, and a GradScaler needs float32 weights",
            "unscaled here",
            [Fix("manual", why, action)],
            names=[self.name],
        )


@dataclass(frozen=True, kw_only=True)
class NothingToUnscale(Refusal):
    kind = KIND

    optimizer: str | None
    held: Sequence[str]
    is_frozen: bool  # all that it holds
    cleared: Place | None  # after the last pass
    reached: Sequence[str]  # by the last pass, if that was watched and reached none of those that are held
    backward: Place | None

    def worded(self, words: Vocabulary) -> Finding:
        notes = []
        if self.held:
            notes.append(f"it holds {quoted(self.held)}")
        if self.reached:
            notes.append(f"the last backward reached {quoted(self.reached)} instead")
        return self.told(
            f"none of the tensors of {named(self.optimizer, 'this optimizer')} has a gradient for the scaler to check",
            "stepped here",
            [self._fix()],
            names=[self.optimizer],
            location=self.cleared,
            events=[
                event("built", self.backward, None, "the last backward"),
                event("cleared", self.cleared, None, "the gradients are cleared here"),
            ],
            notes=notes,
        )

    def _fix(self) -> Fix:
        if self.is_frozen:
            return Fix("manual", "all that it holds is frozen", "call `requires_grad_()` on what should train")
        if self.cleared is not None:
            return Fix("reorder", "", "clear the gradients before backward, or after the step")
        if self.reached:
            return Fix("reconnect", "", "give it the tensors that the loss is computed from, or step another optimizer")
        return Fix("manual", "", "step it only after a backward that has reached its tensors")


_ORDER = "an iteration is `scale(loss).backward()`, `unscale_` if you clip, `step` for each optimizer, and `update()`"
_OUT_OF_ORDER = {
    Error.NOT_SCALED: (
        "the scaler has never scaled a loss",
        "call backward on `scaler.scale(loss)`, and not on the loss itself",
    ),
    Error.NOT_STEPPED: (
        "the scaler is updated, and has not stepped an optimizer since the last time",
        "step with `scaler.step(optimizer)`, and call `update()` only in iterations that step",
    ),
    Error.UNSCALED_TWICE: (
        "the optimizer's gradients are unscaled a second time before the scaler is updated",
        "call `unscale_` once for each step, after the last backward and just before the clipping",
    ),
    Error.NOT_UPDATED: (
        "the scaler has stepped this optimizer, and has not been updated since",
        "call `scaler.update()` after the last `scaler.step` of each iteration",
    ),
}


@dataclass(frozen=True, kw_only=True)
class ScalerOutOfOrder(Refusal):
    kind = KIND

    error: Error
    optimizer: str | None

    def worded(self, words: Vocabulary) -> Finding:
        message, action = _OUT_OF_ORDER[self.error]
        return self.told(message, "raised", [Fix("reorder", _ORDER, action)], names=[self.optimizer])


@dataclass(frozen=True, kw_only=True)
class NoClosure(Refusal):
    kind = KIND

    optimizer: str | None

    def worded(self, words: Vocabulary) -> Finding:
        action = (
            "pass `step` a function that clears the gradients, computes the loss, calls backward and returns the loss"
        )
        return self.told(
            f"{named(self.optimizer, 'this optimizer')} evaluates the loss itself, and is given no function for that",
            "stepped here",
            [Fix("manual", "", action)],
            names=[self.optimizer],
        )
