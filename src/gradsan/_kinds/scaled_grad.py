"""Gradients are clipped or applied while still multiplied by a GradScaler's scale."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gradsan._engine.diagnosis import Diagnosis, Facts, Kind
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._engine.vocabulary import Vocabulary, event, named
from gradsan._findings import Finding, Fix, Place
from gradsan._model import parameters
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import BackwardSite, Leaf, Op, OptimizerRecord, Update
from gradsan._words import quoted

KIND = Kind("scaled-grad", "gradients are clipped or applied while still multiplied by a scaler's scale", rank=60)
# Updates in a row. A single large gradient may be clipped as hard by a threshold that is right.
_UPDATES = 3
# A smaller scale does little harm, and cannot be told from clipping.
_LEAST_SCALE = 16


@dataclass(frozen=True, kw_only=True)
class _Scaled(Facts):
    kind = KIND

    names: Sequence[str]
    optimizer: str | None
    scale: float
    scaled: Place | None
    step: Place | None


@dataclass(frozen=True, kw_only=True)
class ClippedWhileScaled(_Scaled):
    clipped: Place | None
    true_size: float
    applied_size: float

    def worded(self, words: Vocabulary) -> Finding:
        action = (
            f"to clip the true gradient, call the scaler's `unscale_({self.optimizer or 'optimizer'})` before this line"
        )
        return self.finding(
            f"the gradient of {quoted(self.names, 2) or 'the parameters'} is clipped while it is still scaled",
            self.names,
            self.clipped,
            label="clipped here",
            events=[
                event("scaled", self.scaled, None, f"multiplied by {self.scale:,.0f}"),
                event("applied", self.step, None, "divided by that only now"),
            ],
            notes=[f"the true gradient has the size {self.true_size:.2g}, and the update gets {self.applied_size:.2g}"],
            fixes=[Fix("reorder", "the threshold is compared with the scaled gradient", action)],
            measures={"scale": self.scale, "gradient_size": self.true_size, "applied_gradient_size": self.applied_size},
        )


@dataclass(frozen=True, kw_only=True)
class AppliedWhileScaled(_Scaled):
    def worded(self, words: Vocabulary) -> Finding:
        subject = quoted(self.names, 2) or "its parameters"
        why = "the scaler unscales only the optimizers that it steps, and skips their step after an overflow"
        action = f"to apply the true gradient, call the scaler's `step({self.optimizer or 'optimizer'})` instead"
        return self.finding(
            f"{named(self.optimizer, 'the optimizer')} applies the gradient of {subject} while it is still scaled",
            [*self.names, self.optimizer],
            self.step,
            label="nothing has unscaled it",
            events=[event("scaled", self.scaled, None, f"multiplied by {self.scale:,.0f}")],
            notes=[f"the gradient is {self.scale:,.0f} times too large, and an overflow would reach the weights"],
            fixes=[Fix("manual", why, action)],
            measures={"scale": self.scale},
        )


class ScaledGrads(Rule):
    needs_whole_iteration = True

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._scalings: dict[BackwardSite, Op] = {}  # of each call's latest loss
        self._symptoms = self.streaks(_UPDATES)
        self._is_unscaled_inside = False  # whether the running step is a fused one, which the scaler has told its scale

    def pass_ended(self, view: BackwardView) -> None:
        near_loss = [op for loss in view.loss_ops for op in (loss, *loss.inputs)]
        if scaling := next((op for op in near_loss if op.scale), None):
            self._scalings[view.run.call] = scaling
        elif self._scalings and not view.run.nested:
            self._scalings.pop(view.run.call, None)

    def update_starts(self, optimizer: OptimizerRecord) -> None:
        self._is_unscaled_inside = bool(self._scalings) and self.inspector.is_skipped_by_scaler(optimizer)

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        optimizer = update.optimizer
        if optimizer is None or not self._scalings or self._symptoms.is_confirmed(optimizer):
            return
        # What the program has changed itself, it may have unscaled.
        scaled = [leaf for leaf in leaves if leaf.pending and leaf.pending[-1].call in self._scalings]
        scaled = [leaf for leaf in scaled if parameters.is_usable(leaf.gradient) and not parameters.own_edits(leaf)]
        facts = self._facts(update, scaled) if scaled else None
        if facts is None:
            self._symptoms.end([optimizer])
        elif self._symptoms.add(optimizer):
            self.engine.report(Diagnosis(facts, scaled))

    def _facts(self, update: Update, leaves: list[Leaf]) -> _Scaled | None:
        edits = leaves[0].edits
        is_unscaled = self._is_unscaled_inside or any(edit.how == "unscale" for edit in edits)
        clipped = [leaf for leaf in leaves if leaf.edits and leaf.edits[0].how == "clip"]
        if is_unscaled and not clipped:
            return None
        scaling = self._scalings[leaves[0].pending[-1].call]
        scale = self.inspector.loss_scale(scaling) or 0.0
        if scale < _LEAST_SCALE:
            return None
        optimizer = self.names.optimizer(update.optimizer)
        scaled, step = self.names.place(scaling.site), self.names.place(update.site)
        if not is_unscaled:
            names = self.names.leaves(leaves)
            return AppliedWhileScaled(names=names, optimizer=optimizer, scale=scale, scaled=scaled, step=step)
        true_size = math.hypot(*(leaf.gradient or 0.0 for leaf in clipped)) / scale
        applied_size = math.hypot(*(size or 0.0 for size in self.inspector.gradient_sizes(clipped).values()))
        # A threshold that is multiplied by the scale leaves a gradient of ordinary size. One that is not leaves about
        # 1 / scale of that. The square root lies halfway between the two.
        halfway = 1 / math.sqrt(scale)
        if not 0 < applied_size < halfway * min(true_size, 1):
            return None
        return ClippedWhileScaled(
            names=self.names.leaves(clipped),
            optimizer=optimizer,
            scale=scale,
            scaled=scaled,
            step=step,
            clipped=self.names.place(clipped[0].edits[0].op.site),
            true_size=true_size,
            applied_size=applied_size,
        )


RULE = ScaledGrads
