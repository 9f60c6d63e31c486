"""A write that autograd refuses outright, since it could not record it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from gradsan._engine.diagnosis import Kind
from gradsan._engine.vocabulary import Vocabulary, event, named
from gradsan._findings import Finding, Fix, Place
from gradsan._kinds.refusals import ONCE_UNEXPLAINED, Refusal, TensorRefusal
from gradsan._words import quoted

KIND = Kind("forbidden-write", "a view, a parameter or a tensor's size is changed in a way that autograd refuses", 200)


class Origin(Enum):
    """What makes a view one that may not be written."""

    SPLIT = auto()
    NO_GRAD = auto()
    INFERENCE_MODE = auto()
    FUNCTION = auto()
    BACKWARD_HOOK = auto()


@dataclass(frozen=True, kw_only=True)
class SpecialView(TensorRefusal):
    kind = KIND

    origin: Origin
    function: str  # that has returned it, for a split or a custom Function
    base: str | None = None  # the name of the tensor whose memory it shares

    @property
    def what(self) -> str:
        return {
            Origin.SPLIT: f"is one of the views that {named(self.function, 'a split')} returns",
            Origin.NO_GRAD: "is a view that was taken while gradients were off",
            Origin.INFERENCE_MODE: "is a view that was taken under inference mode",
            Origin.FUNCTION: f"is a view, or an input as it is, that the custom Function `{self.function}` returns",
            Origin.BACKWARD_HOOK: "goes into or comes out of a module with a full backward hook",
        }[self.origin]


@dataclass(frozen=True, kw_only=True)
class ViewWritten(SpecialView):
    rewritten: str | None  # the write in the form that makes a new tensor
    layer: str | None  # the class of the layer that writes
    by_option: bool  # whether the user's call says `inplace=True`
    base_is_leaf: bool
    base_is_read_later: bool

    def worded(self, words: Vocabulary) -> Finding:
        notes = []
        if self.origin is Origin.BACKWARD_HOOK:
            notes.append("the hook wraps the module's inputs and outputs in views, and a write would bypass it")
        return self.told_of_tensor(
            f"{self.what}, and is changed in place",
            "changed in place",
            self._fixes(),
            made="made a view here",
            notes=notes,
        )

    def _fixes(self) -> list[Fix]:
        base = named(self.base, "the tensor beneath it")
        fresh = Fix("out-of-place", "", f"to make a new tensor instead, {self._out_of_place()}")
        if self.origin in (Origin.FUNCTION, Origin.BACKWARD_HOOK):
            return [fresh]
        how = "by indexing, as in `t[:, :n]`" if self.origin is Origin.SPLIT else "while gradients are on"
        if self.base_is_leaf:
            why = f"it shares the memory of {base}, which is trained"
            update = Fix("update-in-place", why, f"to change {base} itself, write inside `with torch.no_grad():`")
            return [update, fresh]
        if self.base_is_read_later:
            why = f"{base} is read after the write, and a new tensor would leave it as it was"
            return [Fix("manual", why, f"to change {base} too, take the view {how}"), fresh]
        return [fresh, Fix("manual", "", f"if {base} must change too, take the view {how}")]

    def _out_of_place(self) -> str:
        code = self.culprit.code
        if self.rewritten:
            return f"write `{self.rewritten}`"
        if self.layer:
            return f"give the `{self.layer}` that runs here `inplace=False`"
        if self.by_option:
            return "pass `inplace=False`, and use the result"
        if code is not None and code == self.culprit.name and not code.endswith(")"):
            return f"put `{code} = {code}.clone()` before this line"
        return "write to a `.clone()` of it"


@dataclass(frozen=True, kw_only=True)
class BaseWritten(SpecialView):
    written: Place | None
    by_update: bool

    def worded(self, words: Vocabulary) -> Finding:
        made = self.culprit.made
        again = f"run {self.line(made)} again" if made else "take the view again"
        base = named(self.base, "the tensor beneath it")
        return self.told_of_tensor(
            f"{self.what}, and {base} has been changed in place since",
            "used after the change",
            [
                Fix("recompute", "autograd cannot bring such a view up to date", f"{again} after each change"),
                Fix("copy", "", "if it should keep its earlier values, `.clone()` it as it is made"),
            ],
            made="made a view here",
            location=made,
            events=[event("overwritten", self.written, None, "updated" if self.by_update else "changed in place")],
        )


@dataclass(frozen=True, kw_only=True)
class ViewDetached(TensorRefusal):
    kind = KIND

    def worded(self, words: Vocabulary) -> Finding:
        action = "call `detach()` instead of `detach_()`, and use its result from then on"
        return self.told_of_tensor(
            "is a view, and a view cannot be detached in place",
            "detached in place",
            [Fix("out-of-place", "", action)],
            made="made a view here",
        )


@dataclass(frozen=True, kw_only=True)
class SavedDetached(Refusal):
    kind = KIND
    former_kind = ONCE_UNEXPLAINED

    name: str | None
    detached: Place | None

    @property
    def is_traced(self) -> bool:
        return self.detached is not None

    def worded(self, words: Vocabulary) -> Finding:
        action = "call `detach()` instead of `detach_()`, and use its result from then on"
        return self.told(
            f"{named(self.name)} is detached in place, but backward has saved it",
            "needed",
            [Fix("out-of-place", "`detach()` leaves the saved tensor as it is", action)],
            names=[self.name],
            location=self.detached,
            events=[event("overwritten", self.detached, None, "detached in place")],
        )


@dataclass(frozen=True, kw_only=True)
class Resized(TensorRefusal):
    kind = KIND

    def worded(self, words: Vocabulary) -> Finding:
        return self.told_of_tensor(
            "requires a gradient, and is resized in place",
            "resized",
            [
                Fix("out-of-place", "", "to give its values another shape, call `reshape`, and use the result"),
                Fix("manual", "", "for another number of values, slice it or pad it"),
            ],
        )


@dataclass(frozen=True, kw_only=True)
class OutArgument(TensorRefusal):
    kind = KIND

    function: str

    @property
    def is_traced(self) -> bool:
        return True

    def worded(self, words: Vocabulary) -> Finding:
        return self.told_of_tensor(
            f"requires a gradient, and `{self.function}` cannot record one when it is given `out=`",
            "called with `out=`",
            [
                Fix("out-of-place", "", "drop `out=`, and assign the result instead"),
                Fix("update-in-place", "", "if no gradient should flow here, call it inside `with torch.no_grad():`"),
            ],
        )


@dataclass(frozen=True, kw_only=True)
class ParameterAssigned(Refusal):
    kind = KIND

    target: str | None
    sources: tuple[str, ...]  # the other trained tensors that the new value is computed from, as far as they have names
    has_sources: bool
    changes_shape: bool

    def worded(self, words: Vocabulary) -> Finding:
        target = self.target or "parameter"
        sources = quoted(self.sources) or "other trained tensors"
        through = "pass it to `torch.func.functional_call(module, {name: value}, inputs)` instead of assigning it"
        copy = f"write `{target}.copy_(...)` inside `with torch.no_grad():`"
        if self.changes_shape:
            copy = "assign `nn.Parameter(...)` of it, and then make the optimizer, which would hold the old tensor"
        if self.has_sources:
            why = f"the value is computed from {sources}, and a copy would pass no gradient back"
            fixes = [
                Fix("manual", why, f"to train through the new value, {through}"),
                Fix("update-in-place", "", f"to set the values only, {copy}"),
            ]
        elif self.changes_shape:
            fixes = [Fix("make-leaf", "the new value has another shape", f"to replace it, {copy}")]
        else:
            why = "it stays the same tensor, so an optimizer that holds it goes on training it"
            fixes = [
                Fix("update-in-place", why, f"to set its values, {copy}"),
                Fix("manual", "", f"if gradients should flow through the new value, {through}"),
            ]
        return self.told(
            f"{named(self.target, 'the attribute')} is a parameter, and is assigned something that is not one",
            "assigned here",
            fixes,
            names=[self.target],
        )
