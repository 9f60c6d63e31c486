"""retain_graph=True on a graph that is never walked again, and what a needed one keeps for too long."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Engine
from gradsan._engine.rule import Rule
from gradsan._engine.suspicions import Checkpoint, Suspicion
from gradsan._kinds.needless_retain import KeptTooLong, NeedlessRetain
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import BackwardSite
from gradsan._model.inspector import Weak
from gradsan._rules import losses

# Graphs that must die without a second walk. The last round of an inner loop retains one for nothing.
_WASTED = 3
# Of one call's graphs that are still alive, so many of the latest are followed.
_MOST_FOLLOWED = 50


@dataclass
class _Retaining:
    """One call that retains."""

    loss: str | None
    nbytes: int
    stamps: list[Weak] = field(default_factory=list)  # of its graphs that are still alive
    needed: bool = False
    overlaps: bool = False  # whether one lived on into the next forward pass
    is_suspected: bool = False
    is_advised: bool = False


@dataclass(eq=False)
class _NeverWalkedAgain(Suspicion):
    retaining: _Retaining

    def is_refuted(self, checkpoint: Checkpoint) -> bool:
        return self.retaining.needed


class NeedlessRetains(Rule):
    needs_whole_iteration = True

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._calls: dict[BackwardSite, _Retaining] = {}
        self._wasted = self.streaks(_WASTED)

    def pass_starts(self, view: BackwardView) -> None:
        if not self._calls:
            return
        graph = view.graph
        for node, stamp in graph.stamps.items():
            retaining = self._calls.get(stamp.last.call)
            if retaining and not retaining.needed and stamp.last.retains and node in view.ran and graph.saves(node):
                retaining.needed = True

    def pass_ended(self, view: BackwardView) -> None:
        run = view.run
        if not run.retains or run.creates or not run.is_the_programs:
            return
        if run.call not in self._calls:
            nbytes = self.inspector.saved_bytes(view.graph, sorted(view.ran), [])
            self._calls[run.call] = _Retaining(losses.name_of(self.names, view), nbytes)
        retaining = self._calls[run.call]
        alive = []
        for stamp in retaining.stamps:
            if self.inspector.is_alive(stamp):
                alive.append(stamp)
            else:
                self._wasted.add(run.call, follow=False)
        retaining.stamps = [*alive[-_MOST_FOLLOWED:], self.inspector.remember_stamp(view.graph)]
        if not retaining.needed and not self._wasted.is_confirmed(run.call):
            self.engine.watch_on()

    def forward_starts(self) -> None:
        for call, retaining in self._calls.items():
            if retaining.stamps and self.inspector.is_alive(retaining.stamps[-1]):
                retaining.overlaps = True
                if retaining.needed and not retaining.is_advised:
                    retaining.is_advised = True
                    self._advise_release(call)

    def window_closed(self) -> None:
        for call, retaining in self._calls.items():
            if not retaining.needed and not retaining.is_suspected and self._wasted.is_confirmed(call):
                retaining.is_suspected = True
                self.suspect(_NeverWalkedAgain(self._diagnosis(call, retaining), retaining))
            retaining.stamps.clear()  # passes that follow may go unwatched

    def concluded(self, failed: bool) -> None:
        self.window_closed()

    def _diagnosis(self, call: BackwardSite, retaining: _Retaining) -> Diagnosis:
        facts = NeedlessRetain(
            loss=retaining.loss,
            location=self.names.place(call.site),
            iteration=call.iteration,
            nbytes=retaining.nbytes,
            overlaps=retaining.overlaps,
            graphs=self._wasted.count(call),
        )
        node = self.names.own_node(call.site)
        passes_it_on = isinstance(node, ast.Call) and any(word.arg == "retain_graph" for word in node.keywords)
        is_librarys_choice = bool(call.site.spots) and call.site.spots[0].library and not passes_it_on
        return Diagnosis(facts, [call], "advice" if is_librarys_choice else "warning")

    def _advise_release(self, call: BackwardSite) -> None:
        """The graph was needed twice, and is now being kept into the next forward pass by mere variables."""
        inspector = self.inspector
        heap = inspector.search(quick=True)
        held = list(filter(inspector.has_graph, heap.tensors))
        graph = inspector.graph_of(held)
        retained = [node for node, stamp in graph.stamps.items() if stamp.last.call is call and not stamp.freed_by]
        kept = [node for node in retained if inspector.saved_bytes(graph, [node], [])]
        if any(self.timeline.update_count - graph.stamps[node].first.updates > 1 for node in kept):
            return  # a graph that has outlived several updates is kept on purpose
        holding = graph.above(kept)
        paths = [path for one in held if inspector.node_of(graph, one) in holding for path in heap.paths(one)[:1]]
        if holders := list(dict.fromkeys(str(path.container()) for path in paths)):
            nbytes = inspector.saved_bytes(graph, kept, [])
            facts = KeptTooLong(holders=holders, location=self.names.place(call.site), nbytes=nbytes)
            self.engine.report(Diagnosis(facts, [call], "advice"))
