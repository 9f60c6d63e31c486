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
        self._suspects: list[tuple[Finding, list[Leaf]]] = []

    def pass_ended(self, look: Look) -> None:
        run = look.run
        if not run.fills_grad or run.internal or run.nested or run.iteration > 4 * _ITERATIONS:
            return
        before = self._counts.get(run.loop, {})
        counts = self._counts[run.loop] = {
            leaf: before.get(leaf, 0) + 1 for leaf in look.reached.values() if _is_idle(leaf)
        }
        idle = [node for node, leaf in look.reached.items() if counts.get(leaf) == _ITERATIONS and leaf.sightings]
        if idle := [node for node in idle if not private.has_hooks(look.graph.leaves[node])]:
            idle.sort(key=lambda node: look.leaves[node].order)
            self._suspects.append((self._finding(look, idle), [look.leaves[node] for node in idle]))

    def window_closed(self) -> None:
        self.concluded(None)

    def concluded(self, error: BaseException | None) -> None:
        suspects, self._suspects, self._counts = self._suspects, [], {}
        if not self.recorder.update_count or self.docket.has(*LIFETIME_KINDS, "cut-graph"):
            return  # nothing is trained yet, or the idle gradients follow from another fault
        for finding, leaves in suspects:
            if all(map(_is_idle, leaves)):
                self.docket.add(finding)

    def _finding(self, look: Look, idle: list[int]) -> Finding:
        graph, site, first = look.graph, look.run.loop.site, look.leaves[idle[0]]
        names = self.names.leaves(look.leaves[node] for node in idle)
        nbytes = sum(graph.leaves[node].numel() * graph.leaves[node].element_size() for node in idle)
        made = None if first.parameter or first.made is None else self.names.place(first.made.site)
        use = next(filter(None, map(look.origin, graph.parents[idle[0]])), None)
        freeze = "call `requires_grad_(False)` on the module" if first.parameter else "leave out `requires_grad=True`"
        cost = f"that costs time, and {size(nbytes)} in {counted(len(idle), 'gradient')}"
        why = "no optimizer holds these tensors, and no watched line reads their `.grad`"
        return Finding(
            kind="unused-grad",
            severity="advice",
            message=f"backward computes a gradient for {quoted(names, 2)}, which nothing updates or reads",
            name=names[0],
            location=made or self.names.place(use.site if use else site),
            label="requires a gradient" if made else "recorded for backward",
            names=tuple(names),
            events=events(("needed", self.names.place(site), look.run.iteration, "adds to `.grad` in every iteration")),
            notes=(cost + "; `eval()` does not freeze a module" * first.parameter,),
            fix=Fix("detach", why, f"to skip that work, {freeze}"),
            alternatives=(Fix("manual", "", "if they are meant to train, give them to an optimizer"),),
            measures={"bytes": nbytes},
        )


def _is_idle(leaf: Leaf) -> bool:
    return not (leaf.trainers or leaf.target or leaf.update or leaf.explained or leaf.grad_read >= 0)
