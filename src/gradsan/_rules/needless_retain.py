"""retain_graph=True on a graph that is never walked again, and what a needed one keeps for too long."""

from __future__ import annotations

import ast
import weakref
from dataclasses import dataclass, field

from gradsan._findings import Finding, Fix
from gradsan._model.events import BackwardSite, Stamp
from gradsan._rules.finding_store import FindingStore
from gradsan._rules.rule import Rule
from gradsan._source.naming import events
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.graph import Graph
from gradsan._watch.record import QUICK_SEARCH
from gradsan._watch.recorder import Recorder
from gradsan._words import counted, quoted, size

_WASTED = 3


@dataclass
class _Retaining:
    """One call that retains."""

    name: str | None
    nbytes: int
    stamps: list[weakref.ref[Stamp]] = field(default_factory=list)  # of its graphs that are still alive
    wasted: int = 0  # graphs that died without a second walk
    needed: bool = False
    overlapped: bool = False  # whether one lived on into the next forward pass
    advised: bool = False
    finding: Finding | None = None


class NeedlessRetain(Rule):
    needs_whole_iteration = True

    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        super().__init__(recorder, finding_store)
        self._calls: dict[BackwardSite, _Retaining] = {}

    def pass_starts(self, view: BackwardView) -> None:
        if not self._calls:
            return
        graph = view.graph
        for node, stamp in graph.stamps.items():
            retaining = self._calls.get(stamp.last.call)
            if retaining and not retaining.needed and stamp.last.retains and node in view.ran and graph.saves(node):
                retaining.needed = True
                if retaining.finding is not None:
                    self.finding_store.withdraw(retaining.finding)

    def pass_ended(self, view: BackwardView) -> None:
        run = view.run
        if not run.retains or run.creates or run.internal or run.nested or view.stamp is None:
            return
        if run.call not in self._calls:
            self._calls[run.call] = _Retaining(self._loss_name(view), view.graph.saved_bytes(view.ran))
        retaining = self._calls[run.call]
        alive = [stamp for stamp in retaining.stamps if stamp() is not None]
        retaining.wasted += len(retaining.stamps) - len(alive)
        retaining.stamps = [*alive[-50:], weakref.ref(view.stamp)]
        if not retaining.needed and retaining.finding is None and retaining.wasted < _WASTED:
            self.recorder.watch_on()

    def _loss_name(self, view: BackwardView) -> str | None:
        """What the loss was assigned to; or the variable that it was made from, in the call itself."""
        ops, mentioned = view.loss_ops, None
        for _ in range(4):
            for op in ops:
                named = self.names.assigned(op.site)
                if named.store and (mentioned is None or named.name in mentioned):
                    return named.name
            mentioned = self.names.differentiated(view.run.call.site)
            ops = [source for op in ops for source in op.inputs if source.live][:8]
        return None

    def forward_starts(self) -> None:
        for call, retaining in self._calls.items():
            if retaining.stamps and retaining.stamps[-1]() is not None:
                retaining.overlapped = True
                if retaining.needed and not retaining.advised:
                    retaining.advised = True
                    self._advise_release(call)

    def window_closed(self) -> None:
        self.concluded(None)

    def concluded(self, error: BaseException | None) -> None:
        for call, retaining in self._calls.items():
            if not retaining.needed and retaining.finding is None and retaining.wasted >= _WASTED:
                retaining.finding = self._finding(call, retaining)
                self.finding_store.add(retaining.finding, [call])
            retaining.stamps.clear()  # passes that follow may go unwatched

    def _finding(self, call: BackwardSite, retaining: _Retaining) -> Finding:
        spot = next(iter(self.names.own_spots(call.site)), None)
        node = self.recorder.source.node(spot) if spot else None
        spelled = isinstance(node, ast.Call) and "retain" in ast.unparse(node)
        subject = f"the graph of `{retaining.name}`" if retaining.name else "the graph"
        harm = f"it keeps {size(retaining.nbytes)} of saved values"
        harm += " alive into the next forward pass" if retaining.overlapped else " alive until its last tensor goes"
        return Finding(
            kind="needless-retain",
            severity="warning" if spelled or not call.site.spots or not call.site.spots[0].library else "advice",
            message=f"retain_graph=True keeps {subject}, which no later backward walks",
            name=retaining.name,
            location=self.names.place(call.site),
            names=(retaining.name,) if retaining.name else (),
            events=events(("retained", self.names.place(call.site), call.iteration, "kept for nothing")),
            notes=(harm, "every forward pass builds a new graph, so backward in a loop needs no retain_graph"),
            fix=Fix(
                "drop-retain",
                f"none of {counted(retaining.wasted, 'watched graph')} was walked again before it died",
                "to let backward free the graph, remove `retain_graph`",
            ),
            measures={"bytes": retaining.nbytes},
        )

    def _advise_release(self, call: BackwardSite) -> None:
        """The graph was needed twice, and is now being kept into the next forward pass by mere variables."""
        heap = self.recorder.search(QUICK_SEARCH)
        held = [(tensor, node) for tensor in heap.tensors if (node := self.tape.node_of(tensor)) is not None]
        graph = Graph(node for _, node in held)
        kept = [node for node, stamp in graph.stamps.items() if stamp.last.call is call and stamp.freed_by is None]
        kept = [node for node in kept if graph.saved_bytes([node])]
        holding = graph.above(kept)
        paths = [
            path for tensor, node in held if graph.index[node] in holding for path in heap.holders.paths(id(tensor))[:1]
        ]
        names = list(dict.fromkeys(str(path.container()) for path in paths))
        if not names or any(not graph.stamps[node].first.updates + 1 >= self.recorder.update_count for node in kept):
            return
        nbytes = graph.saved_bytes(kept)
        self.finding_store.add(
            Finding(
                kind="needless-retain",
                severity="advice",
                message=(
                    f"retaining is needed here, but {quoted(names)} {'keeps' if len(names) == 1 else 'keep'} "
                    "the graph alive into the next forward pass"
                ),
                name=names[0],
                location=self.names.place(call.site),
                label="retained for a later pass",
                names=tuple(names),
                notes=(f"{size(nbytes)} of saved values then count twice towards the peak memory",),
                fix=Fix(
                    "manual",
                    "a retained graph lives until no tensor refers to it",
                    f"to lower the peak, `del {', '.join(names[:6])}` after the last backward",
                ),
                measures={"bytes": nbytes},
            ),
            [call],
        )
