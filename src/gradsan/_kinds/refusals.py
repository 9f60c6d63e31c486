"""What the kinds share whose fault PyTorch refuses outright: the tensor at fault, and the shape of the finding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Facts
from gradsan._engine.vocabulary import event, line_of, named
from gradsan._findings import Event, Finding, Fix, Place

# What a release called each error of backward that it did not know.
ONCE_UNEXPLAINED = "unexplained-error"


@dataclass(frozen=True, kw_only=True)
class Culprit:
    """The tensor that is refused. Whatever is not known is None or empty."""

    name: str | None = None
    code: str | None = None  # the expression that stands for it in the user's refused statement
    made: Place | None = None
    maker: str | None = None  # the operation that ran there, if that was watched and not just read in the source
    stored: Place | None = None  # where it got its name, if that is another line
    shape: Sequence[int] | None = None
    dtype: str = ""
    device: str = ""

    @property
    def subject(self) -> str:
        return named(self.name, "a tensor" if self.shape is None else f"a tensor of shape {list(self.shape)}")

    def events(self, made: str) -> list[Event | None]:
        """`made` is said of the line that made it, if that was seen."""
        return [
            event("built", self.made, None, made if self.maker else "assigned here"),
            event("stored", self.stored, None, "stored here"),
        ]


@dataclass(frozen=True, kw_only=True)
class Refusal(Facts):
    raised: Place | None

    @property
    def is_traced(self) -> bool:
        """Whether nothing is missing that a close watch would have shown."""
        return True

    def line(self, place: Place | None) -> str:
        return line_of(place, self.raised)

    def told(
        self,
        message: str,
        refused: str,
        fixes: Sequence[Fix],
        *,
        names: Iterable[str | None] = (),
        location: Place | None = None,
        events: Iterable[Event | None] = (),
        notes: Iterable[str] = (),
    ) -> Finding:
        """`refused` is said of the call that raised. That is the location too, unless another is given."""
        events = [*events, event("needed", self.raised, None, refused)]
        return self.finding(message, names, location or self.raised, events=events, notes=notes, fixes=fixes)


@dataclass(frozen=True, kw_only=True)
class TensorRefusal(Refusal):
    culprit: Culprit

    @property
    def is_traced(self) -> bool:
        return self.culprit.maker is not None

    def told_of_tensor(
        self,
        predicate: str,
        refused: str,
        fixes: Sequence[Fix],
        *,
        made: str = "made here",
        location: Place | None = None,
        events: Iterable[Event | None] = (),
        notes: Iterable[str] = (),
    ) -> Finding:
        """`predicate` completes a sentence that begins with the tensor."""
        culprit = self.culprit
        return self.told(
            f"{culprit.subject} {predicate}",
            refused,
            fixes,
            names=[culprit.name],
            location=location,
            events=[*culprit.events(made), *events],
            notes=notes,
        )

    def applied(self, method: str) -> str:
        """An instruction to give the refused call the method's result in place of the tensor."""
        if self.culprit.code is None:
            return f"apply `.{method}` to {named(self.culprit.name, 'the tensor')} first"
        return f"write `{self.culprit.code}.{method}` here"
