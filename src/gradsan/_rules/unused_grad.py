"""A gradient is computed in each iteration for a tensor that nothing updates or reads."""

from __future__ import annotations

from gradsan._findings import Finding, Fix
from gradsan._rules.docket import Docket
from gradsan._rules.naming import events
from gradsan._rules.rule import LIFETIME_KINDS, Rule
from gradsan._watch import private
from gradsan._watch.evidence import Leaf, Loop
from gradsan._watch.look import Look
from gradsan._watch.recorder import Recorder
from gradsan._words import counted, quoted, size

_ITERATIONS = 5


class UnusedGrad(Rule):
    def __init__(self, recorder: Recorder, docket: Docket) -> None:
        super().__init__(recorder, docket)
        self._counts: dict[Loop, dict[Leaf, int]] = {}

    def pass_ended(self, look: Look) -> None:
        run = look.run
        if run.fills_grad and not run.internal and not run.nested and run.iteration <= 40:
            counts = self._counts.get(run.loop, {})
            self._counts[run.loop] = {leaf: counts.get(leaf, 0) + 1 for leaf in look.reached.values() if _is_idle(leaf)}

    def window_closed(self) -> None:
        self.concluded(None)

    def concluded(self, error: BaseException | None) -> None:
        counts, self._counts = self._counts, {}
        if not self.recorder.update_count or self.docket.has(*LIFETIME_KINDS, "cut-graph"):
            return  # nothing is trained yet, or the idle gradients follow from another fault
        for loop, leaves in counts.items():
            if idle := [leaf for leaf, count in leaves.items() if count >= _ITERATIONS and _is_idle(leaf)]:
                self._report(loop, idle)

    def _report(self, loop: Loop, idle: list[Leaf]) -> None:
        held = [(leaf, tensor) for leaf in idle if (tensor := leaf.ref.get()) is not None]
        held = [(leaf, tensor) for leaf, tensor in held if not private.has_hooks(tensor) and leaf.sightings]
        if not held:
            return
        held.reverse()  # in the order of their use
        names, first = self.names.leaves(leaf for leaf, _ in held), held[0][0]
        nbytes = sum(tensor.numel() * tensor.element_size() for _, tensor in held)
        made = None if first.parameter or first.made is None else self.names.place(first.made.site)
        location = made or self.names.place_beside(first.first_use, loop.site)
        freeze = "call `requires_grad_(False)` on the module" if first.parameter else "leave out `requires_grad=True`"
        self.docket.add(
            Finding(
                kind="unused-grad",
                severity="advice",
                message=f"backward computes a gradient for {quoted(names, 2)}, which nothing updates or reads",
                name=names[0],
                location=location,
                label="requires a gradient" if made else "recorded for backward",
                names=tuple(names),
                events=events(
                    ("needed", self.names.place(loop.site), loop.iteration, "adds to `.grad` in every iteration")
                ),
                notes=(
                    f"that costs time, and {size(nbytes)} in {counted(len(held), 'gradient')}; `eval()` does not freeze a module",
                ),
                fix=Fix(
                    "detach",
                    "no optimizer holds these tensors, and no watched line reads their `.grad`",
                    f"to skip that work, {freeze}",
                ),
                alternatives=(Fix("manual", "", "if they are meant to train, give them to an optimizer"),),
                measures={"bytes": nbytes},
            )
        )


def _is_idle(leaf: Leaf) -> bool:
    return not (leaf.trainers or leaf.target or leaf.update or leaf.explained or leaf.grad_read >= 0)
