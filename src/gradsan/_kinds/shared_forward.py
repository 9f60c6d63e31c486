"""Within one iteration, two backward passes cross one forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gradsan._engine.diagnosis import Facts, Kind
from gradsan._engine.vocabulary import Vocabulary, When, event, line_of
from gradsan._findings import Finding, Fix, Place
from gradsan._words import quoted

KIND = Kind("shared-forward", "within one iteration, two backward passes cross one forward pass", rank=40)
# Which pass has no use for the gradients that it sends into the shared part.
Stray = Literal["first", "second", "each"]


@dataclass(frozen=True, kw_only=True)
class SharedForward(Facts):
    kind = KIND

    names: Sequence[str]  # of the tensors at which the two passes meet
    location: Place | None
    built: Place | None
    first: Place | None
    first_in: When = None
    retained: bool = False  # whether the first pass kept the graph
    second: Place | None
    second_in: When = None
    repeated: bool = False  # whether both are one call in a loop, with no update between
    in_checkpoint: bool = False  # whether one is a reentrant checkpoint's own
    derivative_feeds_loss: bool = False  # whether what the first returned is part of the second's loss
    stray: Stray | None = None
    stray_use: Place | None = None  # where the straying loss uses the shared part
    behind: Sequence[str] = ()  # the leaves of the shared part
    trained: Sequence[str] = ()  # those of them that an optimizer holds
    updated_between: bool = False  # whether one of them has been updated between the passes
    update: Place | None = None  # an update between the passes
    only_added_up: bool = False  # whether both fill `.grad`, and nothing uses the first one's share alone

    @property
    def subject(self) -> str:
        return quoted(self.names) or "one forward pass"

    def worded(self, words: Vocabulary) -> Finding:
        if self.retained:
            message = f"two backward passes cross {self.subject}, with an update between them"
            role, label = "retained", "kept by the first pass"
        else:
            message = f"two backward passes cross {self.subject}, and the first frees its graph"
            role, label = "freed", "freed by the first pass"
        if self.repeated and not self.retained:
            message = f"this loop differentiates {self.subject} again and again, but the first pass frees its graph"
        iteration = None if self.repeated else self.second_in
        notes, fixes = self._repair()
        return self.finding(
            message,
            self.names,
            self.location or self.second,
            events=[
                event("built", self.built, iteration, "graph built once, for both passes"),
                event("used", self.stray_use, iteration, "this use needs no gradient"),
                event(role, self.first, iteration or self.first_in, label),
                event("overwritten", self.update, iteration, "an update between the passes"),
                event("needed", self.second, self.second_in, "needed again by the second"),
            ],
            notes=notes,
            fixes=fixes,
        )

    def _repair(self) -> tuple[list[str], list[Fix]]:
        """A warning against the tempting wrong repair, and the right ones."""
        subject = self.subject
        line = line_of(self.first, self.location) if self.first else "the first pass"
        if self.in_checkpoint:
            note = (
                "a checkpoint with `use_reentrant=True` runs a backward of its own, "
                "which walks on into what it captured"
            )
            action = f"pass `use_reentrant=False`, or hand {subject} to the checkpoint as an argument"
            return [note], [Fix("manual", "either way a single pass then crosses the shared part", action)]
        if self.derivative_feeds_loss:
            note = (
                "retain_graph=True is no repair: it would run, and leave the derivative a constant that trains nothing"
            )
            why = "the derivative is part of the loss; create_graph=True also keeps the graph"
            action = f"to train through the derivative, pass `create_graph=True` in {line}"
            return [note], [Fix("reconnect", why, action)]
        if self.stray:
            return self._detach()
        if self.updated_between:
            note = "retain_graph=True is no repair: the update between the passes changes weights that the graph saved"
            action = f"to give the second loss its own graph, compute {subject} again after the update"
            recompute = Fix("recompute", "this keeps both updates, in their order", action)
            merge = Fix("merge-backward", "", "if one update should serve both losses, add them and call backward once")
            return [note], [recompute, merge]
        return self._merge_or_retain(line)

    def _merge_or_retain(self, line: str) -> tuple[list[str], list[Fix]]:
        notes = []
        if self.trained:
            notes.append(f"detaching is no repair: {quoted(self.trained)} would lose one of the two gradients")
        action = f"to walk the graph again, pass `retain_graph=True` in {line}"
        if self.repeated:
            action += " on all but the last turn"
        retain = Fix("retain", "no update comes between the passes, so the kept graph is still right", action)
        if self.repeated or not self.only_added_up:
            return notes, [retain]
        why = "the gradients are added up anyway, and one pass is cheaper than two"
        merge = Fix("merge-backward", why, "to cross the graph once, add the two losses and call backward on the sum")
        return notes, [merge, retain]

    def _detach(self) -> tuple[list[str], list[Fix]]:
        subject, stray = self.subject, self.stray
        if stray == "each":
            note = "retain_graph=True is no repair: the first update changes weights that the second pass would need"
            action = f"to let each loss train its own model only, detach the other models' parts of {subject} in it"
            return [note], [Fix("detach", "each optimizer applies its own loss alone; the rest strays", action)]
        where = f"in {line_of(self.stray_use, self.location)}" if self.stray_use else f"for the {stray} loss"
        detached = f"`{self.names[0]}.detach()`" if self.names else "`.detach()` of its result"
        action = f"to stop the {stray} pass at {subject}, use {detached} {where}"
        why = "that loss is there to train other parameters, and its gradient only strays into these"
        behind = quoted(self.behind, 2) or "what made it"
        note = f"retain_graph=True is no repair: the {stray} loss would still send gradients into {behind}"
        return [note], [Fix("detach", why, action)]
