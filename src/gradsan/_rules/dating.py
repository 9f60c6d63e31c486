"""In which iteration a node was built, and which earlier pass ran it."""

from __future__ import annotations

import ast
from collections.abc import Collection

from gradsan._model.events import BackwardPass
from gradsan._model.paths import paths_of
from gradsan._watch.backward_view import BackwardView
from gradsan._words import steps_option


class Dating:
    def __init__(self, view: BackwardView) -> None:
        self.view, self.graph = view, view.graph
        self.site, self.source = view.run.call.site, view.recorder.source

    def iteration_start(self, faulty: Collection[int]) -> int:
        """The number of the first node of the current iteration."""
        view, graph = self.view, self.graph
        if view.run.nested:
            return 0 if view.previous is None else view.previous.end
        if view.previous is None:
            return self._loop_start(faulty)
        start = view.previous.end
        for node in sorted((node for node in graph.inner if graph.seq[node] >= start), key=graph.seq.__getitem__):
            origin = view.origin(node)
            if origin is None or not origin.site.comes_after(self.site):
                break
            if node in graph.roots:  # a loop that computes its next loss at its end
                return view.previous.end
            start = graph.seq[node] + 1  # built after backward, but still in the earlier turn
        return start

    def _loop_start(self, faulty: Collection[int]) -> int:
        """For a loop's first pass: past what was built outside the loop, if the faulty nodes were."""
        graph, known = self.graph, {}
        if not self.source.loops(self.site) and not self.view.recorder.optimizers:
            return 0

        def outside(node: int) -> bool:
            origin = self.view.origin(node)
            if origin is None:
                return node in faulty and self._freed_by_another_loop(node)
            if origin.site not in known:
                known[origin.site] = bool(self.source.loops(self.site)) and not self.source.shared_loops(
                    origin.site, self.site
                )
            return known[origin.site]

        if not any(map(outside, faulty)):
            return 0
        return 1 + max(graph.seq[node] for node in graph.inner if outside(node))

    def _freed_by_another_loop(self, node: int) -> bool:
        earlier = self.earlier_pass([node])
        loops = self.source.loops(self.site)
        return bool(loops) and earlier is not None and not self.source.shared_loops(earlier.call.site, self.site)

    def serves_optimizers_in_turn(self, old: Collection[int]) -> bool:
        """Whether one call of backward goes round several optimizers, each with its own loss, in one iteration."""
        view, recorder = self.view, self.view.recorder
        update = recorder.updates[-1] if recorder.updates else None
        if view.previous is None or update is None or update.optimizer is None or update.moment < view.previous.moment:
            return False
        built = min(self.graph.seq[node] for node in old)
        optimizers = {optimizer for leaf in view.leaves.values() for optimizer in leaf.optimizers}
        waiting = [optimizer for optimizer in optimizers if optimizer.last is None or optimizer.last.seq <= built]
        call = self.source.node(update.site.spots[0]) if update.site.spots else None
        if not waiting or not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
            return False
        receiver = call.func.value
        if isinstance(receiver, ast.Subscript) and not isinstance(receiver.slice, ast.Constant):
            return True
        recorder.search()
        names = {str(path) for optimizer in waiting for path in paths_of(optimizer.sightings[-1:])}
        return self.source.text(receiver) in names

    def follows_first(self, node: int) -> bool:
        first = self.view.run.call.first
        return first is not None and self.graph.seq[node] >= first.end

    def iteration_of(self, node: int) -> int | None:
        """None for a node from before the loop, or from further back than the ledger goes."""
        before, after = self.view.interval(self.graph.seq[node])
        origin = self.view.origin(node)
        if origin is not None:
            shared = self.source.shared_loops(origin.site, self.site)
            loops = self.source.loops(self.site)
            if loops and not shared:
                return None
            if before is not None and origin.site.comes_after(self.site):
                return before.iteration
        elif before is None:
            return None
        return after.iteration if after else None

    def earlier_pass(self, nodes: Collection[int]) -> BackwardPass | None:
        """The pass that freed the nodes, or else one that ran them; None where several might have."""
        graph = self.graph
        stamps = [graph.stamps[node] for node in sorted(nodes, key=graph.seq.__getitem__) if node in graph.stamps]
        if stamps:
            return next((stamp.freed_by for stamp in reversed(stamps) if stamp.freed_by), stamps[-1].last)
        freed = [graph.seq[node] for node in graph.freed(sorted(nodes, key=graph.seq.__getitem__))]
        if not freed:
            return None
        passes = [run for run in self.view.recorder.passes if run is not self.view.run and not run.retains]
        candidates = [run for run in passes if run.seq > min(freed)]
        return candidates[0] if len(candidates) == 1 else None

    def remarks(self, node: int) -> list[str]:
        """What the report could not see of this node."""
        if self.view.seen_origin(node) is not None:
            return []
        iteration = self.iteration_of(node)
        again = steps_option(turn - 2, turn) if (turn := self.view.recorder.turn) else ""
        subject = f"iteration {iteration:,}" if iteration else "the building of this graph"
        basis = "an iteration that was" if node in self.view.inferred else "the live tensors and the source"
        rerun = again if iteration and self.view.run.iteration - iteration < 3 else "`--every-step`"
        return [f"{subject} was not watched closely, so its lines come from {basis}; {rerun} watches it"]
