"""An update applies a gradient that still holds what an earlier update applied."""

from __future__ import annotations

from collections.abc import Sequence

from gradsan._findings import Finding, Fix
from gradsan._model.events import Leaf, Update
from gradsan._rules.finding_store import FindingStore
from gradsan._rules.rule import Rule
from gradsan._source.naming import events, in_iteration
from gradsan._watch.recorder import Recorder
from gradsan._words import counted, quoted

_REPEATS = 2  # once may be a warm-up pass


class UnclearedGrad(Rule):
    needs_whole_iteration = True

    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        super().__init__(recorder, finding_store)
        self._repeats: dict[object, int] = {}

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        stale = [
            leaf for leaf in leaves if leaf.pending and leaf.applied and leaf.applied.optimizer is update.optimizer
        ]
        if not stale:
            return
        stale = [leaf for leaf in stale if (tensor := leaf.ref.get()) is not None and tensor.grad is not None]
        if not stale or (update.optimizer is None and self._replaces(stale[0])):
            return
        key = update.site, update.optimizer or stale[0]
        repeats = self._repeats[key] = self._repeats.get(key, 0) + 1
        if repeats < _REPEATS:
            self.recorder.watch_on()
        elif repeats == _REPEATS:
            self.finding_store.add(
                self._finding(update, stale, everyone=len(stale) == sum(bool(leaf.pending) for leaf in leaves))
            )

    def _replaces(self, leaf: Leaf) -> bool:
        """Whether a hand-written update computes the new value from `.grad` alone, as dual averaging does."""
        tensor = leaf.ref.get()
        write = self.tape.op_of(tensor) if tensor is not None else None
        if write is None or write.name != "copy_":
            return False
        sources = self.tape.ancestors(op for op in write.inputs if op.moment == write.moment)
        return not any(leaf in op.leaves for op in sources if op.moment == write.moment)

    def _finding(self, update: Update, stale: list[Leaf], everyone: bool) -> Finding:
        names, optimizer = self.names.leaves(stale), self.names.optimizer(update.optimizer)
        run, earlier = stale[0].pending[-1], stale[0].applied
        applied_in = earlier.iteration if earlier else None
        step = self.names.place(update.site)
        clear = f"call `{optimizer or 'optimizer'}.zero_grad()`" if update.optimizer else "set `.grad` to None"
        notes = ["backward adds to `.grad`, and an update does not clear it"]
        if update.optimizer is not None and not everyone:
            notes.append(f"the optimizer's other gradients are cleared; {counted(len(stale), 'tensor')} are left out")
        return Finding(
            kind="uncleared-grad",
            severity="warning",
            message=(
                f"the gradient of {quoted(names, 2) or 'a trained tensor'} is not cleared, "
                "so an update repeats the ones before"
            ),
            name=names[0] if names else optimizer,
            location=step,
            names=tuple(names),
            events=events(
                (
                    "applied",
                    self.names.place(earlier.site) if earlier else None,
                    applied_in,
                    "applied" + in_iteration(applied_in),
                ),
                ("added", self.names.place(run.call.site), run.iteration, "added to" + in_iteration(run.iteration)),
                ("needed", step, update.iteration, "applied again" + in_iteration(update.iteration)),
            ),
            notes=tuple(notes),
            fix=Fix(
                "reset",
                "each update then applies the gradients since the last one only",
                f"to start each gradient from nothing, {clear} before the first backward of each update",
            ),
            measures={"tensors": len(stale)},
        )
