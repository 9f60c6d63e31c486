"""retain_graph=True on a graph that is never walked again, and what a needed one keeps for too long."""

from __future__ import annotations

import ast
import weakref
from dataclasses import dataclass, field

from gradsan._findings import Finding, Fix
from gradsan._rules.docket import Docket
from gradsan._rules.naming import events
from gradsan._rules.rule import Rule
from gradsan._watch.evidence import Loop, Stamp
from gradsan._watch.graph import Graph
from gradsan._watch.look import Look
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

    def __init__(self, recorder: Recorder, docket: Docket) -> None:
        super().__init__(recorder, docket)
        self._calls: dict[Loop, _Retaining] = {}

    def pass_starts(self, look: Look) -> None:
        if not self._calls:
            return
        graph = look.graph
        for node, stamp in graph.stamps.items():
            call = self._calls.get(stamp.last.loop)
            if call and not call.needed and stamp.last.retains and node in look.ran and graph.saves(node):
                call.needed = True
                if call.finding is not None:
                    self.docket.withdraw(call.finding)

    def pass_ended(self, look: Look) -> None:
        run = look.run
        if not run.retains or run.creates or run.internal or run.nested or look.stamp is None:
            return
        if run.loop not in self._calls:
            self._calls[run.loop] = _Retaining(self._loss_name(look), look.graph.saved_bytes(look.ran))
        call = self._calls[run.loop]
        alive = [stamp for stamp in call.stamps if stamp() is not None]
        call.wasted += len(call.stamps) - len(alive)
        call.stamps = [*alive[-50:], weakref.ref(look.stamp)]
        if not call.needed and call.finding is None and call.wasted < _WASTED:
            self.recorder.watch_on()

    def _loss_name(self, look: Look) -> str | None:
        """What the loss was assigned to; or the variable that it was made from, in the call itself."""
        ops, mentioned = look.loss_ops, None
        for _ in range(4):
            for op in ops:
                named = self.names.assigned(op.site)
                if named.store and (mentioned is None or named.name in mentioned):
                    return named.name
            mentioned = self.names.differentiated(look.run.loop.site)
            ops = [source for op in ops for source in op.inputs if source.live][:8]
        return None

    def forward_starts(self) -> None:
        for loop, call in self._calls.items():
            if call.stamps and call.stamps[-1]() is not None:
                call.overlapped = True
                if call.needed and not call.advised:
                    call.advised = True
                    self._advise_release(loop)

    def window_closed(self) -> None:
        self.concluded(None)

    def concluded(self, error: BaseException | None) -> None:
        for loop, call in self._calls.items():
            if not call.needed and call.finding is None and call.wasted >= _WASTED:
                call.finding = self._finding(loop, call)
                self.docket.add(call.finding, [loop])
            call.stamps.clear()  # passes that follow may go unwatched

    def _finding(self, loop: Loop, call: _Retaining) -> Finding:
        spot = next(iter(self.names.own_spots(loop.site)), None)
        node = self.recorder.source.node(spot) if spot else None
        spelled = isinstance(node, ast.Call) and "retain" in ast.unparse(node)
        subject = f"the graph of `{call.name}`" if call.name else "the graph"
        harm = f"it keeps {size(call.nbytes)} of saved values"
        harm += " alive into the next forward pass" if call.overlapped else " alive until its last tensor goes"
        return Finding(
            kind="needless-retain",
            severity="warning" if spelled or not loop.site.spots or not loop.site.spots[0].library else "advice",
            message=f"retain_graph=True keeps {subject}, which no later backward walks",
            name=call.name,
            location=self.names.place(loop.site),
            names=(call.name,) if call.name else (),
            events=events(("retained", self.names.place(loop.site), loop.iteration, "kept for nothing")),
            notes=(harm, "every forward pass builds a new graph, so backward in a loop needs no retain_graph"),
            fix=Fix(
                "drop-retain",
                f"none of {counted(call.wasted, 'watched graph')} was walked again before it died",
                "to let backward free the graph, remove `retain_graph`",
            ),
            measures={"bytes": call.nbytes},
        )

    def _advise_release(self, loop: Loop) -> None:
        """The graph was needed twice, and is now being kept into the next forward pass by mere variables."""
        census = self.recorder.search(QUICK_SEARCH)
        held = [(tensor, node) for tensor in census.tensors if (node := self.tape.node_of(tensor)) is not None]
        graph = Graph(node for _, node in held)
        kept = [node for node, stamp in graph.stamps.items() if stamp.last.loop is loop and stamp.freed_by is None]
        kept = [node for node in kept if graph.saved_bytes([node])]
        holding = graph.above(kept)
        paths = [
            path
            for tensor, node in held
            if graph.index[node] in holding
            for path in census.holders.paths(id(tensor))[:1]
        ]
        names = list(dict.fromkeys(str(path.container()) for path in paths))
        if not names or any(not graph.stamps[node].first.updates + 1 >= self.recorder.update_count for node in kept):
            return
        nbytes = graph.saved_bytes(kept)
        self.docket.add(
            Finding(
                kind="needless-retain",
                severity="advice",
                message=(
                    f"retaining is needed here, but {quoted(names)} {'keeps' if len(names) == 1 else 'keep'} "
                    "the graph alive into the next forward pass"
                ),
                name=names[0],
                location=self.names.place(loop.site),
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
            [loop],
        )
