"""A gradient is computed in each iteration for a tensor that nothing updates or reads."""

from __future__ import annotations

from gradsan._findings import Finding, Fix
from gradsan._model.events import BackwardSite, Leaf, OptimizerRecord
from gradsan._model.paths import paths_of
from gradsan._rules.finding_store import FindingStore
from gradsan._rules.rule import Rule
from gradsan._source.naming import events
from gradsan._torch import private
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.record import QUICK_SEARCH
from gradsan._watch.recorder import Recorder
from gradsan._words import counted, quoted, size

_ITERATIONS = 5  # in a row in which a gradient must go unused
_LONGEST_ACCUMULATION = 20  # a shorter run may have ended before its first step was due


class UnusedGrad(Rule):
    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        super().__init__(recorder, finding_store)
        self._counts: dict[BackwardSite, dict[Leaf, int]] = {}
        self._suspects: list[tuple[Finding, list[Leaf]]] = []

    def pass_ended(self, view: BackwardView) -> None:
        run = view.run
        if not run.fills_grad or run.internal or run.nested:
            return
        before = self._counts.get(run.call, {})
        counts = self._counts[run.call] = {
            leaf: before.get(leaf, 0) + 1 for leaf in view.reached.values() if not leaf.optimizers and _is_idle(leaf)
        }
        if not counts:
            return
        if any(count < _ITERATIONS and leaf.parameter for leaf, count in counts.items()):
            self.recorder.watch_on()
        idle = [node for node, leaf in view.reached.items() if counts.get(leaf) == _ITERATIONS]
        if idle and not all(view.leaves[node].sightings for node in idle):
            self.recorder.search(QUICK_SEARCH)
        idle = [node for node in idle if view.leaves[node].sightings]
        if idle := [node for node in idle if not private.has_hooks(view.graph.leaves[node])]:
            idle.sort(key=lambda node: view.leaves[node].order)
            self._suspects.append((self._finding(view, idle), [view.leaves[node] for node in idle]))

    def concluded(self, error: BaseException | None) -> None:
        self.window_closed()
        if error is None and not self.recorder.has_compiled:
            for optimizer in list(self.recorder.optimizers.values()):
                self._check_stepped(optimizer)

    def _check_stepped(self, optimizer: OptimizerRecord) -> None:
        """An optimizer whose parameters got gradients, which nothing has ever applied or read."""
        names = self.names.leaves(leaf for leaf in optimizer.leaves if leaf.reached >= 0 > leaf.grad_read)
        twins = self.recorder.threads.twins(self.recorder, optimizer.leaves)
        updated = any(map(_has_been_updated, [*optimizer.leaves, *twins]))
        read_elsewhere = any(twin.grad_read >= 0 for twin in twins)
        if names and not updated and not read_elsewhere and self.recorder.turn >= _LONGEST_ACCUMULATION:
            why = f"none of {counted(self.recorder.turn, 'iteration')} called it"
            finding = Finding(
                kind="unused-grad",
                severity="advice",
                message=f"backward computes a gradient for {quoted(names, 2)}, but their optimizer never steps",
                name=names[0],
                location=self.names.place(optimizer.made),
                names=tuple(names),
                fix=Fix("manual", why, "to train, call `step()` on the optimizer after backward"),
            )
            self.finding_store.add(finding)

    def window_closed(self) -> None:
        suspects, self._suspects = self._suspects, []
        if not self.recorder.update_count:
            return  # nothing is trained yet
        if self.recorder.threads.is_split:
            return  # another thread may be reading them
        for finding, leaves in suspects:
            if all(map(_is_idle, leaves)):
                self.finding_store.add(finding, leaves)

    def _finding(self, view: BackwardView, idle: list[int]) -> Finding:
        graph, site, first = view.graph, view.run.call.site, view.leaves[idle[0]]
        names = self.names.leaves(view.leaves[node] for node in idle)
        nbytes = sum(graph.leaves[node].numel() * graph.leaves[node].element_size() for node in idle)
        made = None if first.parameter or first.made is None else self.names.place(first.made.site)
        use = next(filter(None, map(view.origin, graph.parents[idle[0]])), None)
        freeze = "call `requires_grad_(False)` on the module" if first.parameter else "leave out `requires_grad=True`"
        cost = f"that costs time, and {size(nbytes)} in {counted(len(idle), 'gradient')}"
        why = "no optimizer holds these tensors, and no watched line reads their `.grad`"
        fixes = [
            Fix("detach", why, f"to skip that work, {freeze}"),
            Fix("manual", "", "if they are meant to train, give them to an optimizer"),
        ]
        if first.parameter and all(path.has("index") and path.has("attribute") for path in paths_of(first.sightings)):
            why = "`parameters()` does not look into a plain list"
            fixes = [Fix("reconnect", why, "if they are meant to train, keep them in an `nn.ModuleList`"), fixes[0]]
        return Finding(
            kind="unused-grad",
            severity="advice",
            message=f"backward computes a gradient for {quoted(names, 2)}, which nothing updates or reads",
            name=names[0],
            location=made or self.names.place(use.site if use else site),
            label="requires a gradient" if made else "recorded for backward",
            names=tuple(names),
            events=events(("needed", self.names.place(site), view.run.iteration, "adds to `.grad` in every iteration")),
            notes=(cost,),
            fix=fixes[0],
            alternatives=(fixes[1],),
            measures={"bytes": nbytes},
        )


def _has_been_updated(leaf: Leaf) -> bool:
    return leaf.update is not None or any(optimizer.last is not None for optimizer in leaf.optimizers)


def _is_idle(leaf: Leaf) -> bool:
    return not (leaf.optimizers or leaf.target or leaf.update or leaf.grad_read >= 0)
