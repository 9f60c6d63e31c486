"""`.grad` is read from, or an optimizer is given, a tensor that never receives one."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from gradsan._findings import Finding, Fix, Place
from gradsan._model.events import BackwardSite, Leaf, Op
from gradsan._model.paths import Path, paths_of
from gradsan._model.sites import Site
from gradsan._rules import rebound_leaf
from gradsan._rules.finding_store import FindingStore
from gradsan._rules.rule import Rule
from gradsan._source.naming import Named, events, in_iteration, line_of
from gradsan._watch import tensors
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.graph import Graph
from gradsan._watch.heap_search import HeapSearch
from gradsan._watch.record import QUICK_SEARCH
from gradsan._watch.recorder import Recorder

_ONLY_LEAVES = "backward fills `.grad` only on leaves: tensors that were made directly, not computed from others"
_CASTS = frozenset({"to", "cuda", "cpu", "float", "double", "half", "bfloat16", "type", "type_as", "clone"})


class NonLeafGrad(Rule):
    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        super().__init__(recorder, finding_store)
        self._seen: set[object] = set()
        self._checked: set[BackwardSite] = set()  # the calls of backward whose leaves have been looked through
        self._raised: list[tuple[Finding, Site, list[Leaf]]] = []

    def grad_missing(self, tensor: Tensor, op: Op) -> None:
        if tensors.is_leaf(tensor) or tensor.retains_grad or not op.site.spots or op.site.spots[0] in self._seen:
            return
        passes = self.recorder.passes
        if op.site.spots[0].library or not passes or (node := self.tape.node_of(tensor)) is None:
            return
        self._seen.add(op.site.spots[0])
        graph, maker = Graph([node]), self.tape.op_of(tensor)
        heap = self.recorder.search()
        paths = heap.holders.paths(id(tensor))
        named = self.names.stored(paths, maker.site if maker else None, op.site)
        upstream = [self.tape.leaf(leaf) for leaf in graph.leaves.values()]
        read = self.names.place(op.site)
        if (leaf := rebound_leaf.replaced_leaf(paths, upstream)) is not None:
            finding = self._rebound(named, self._all_rebound(heap), leaf, read)
        else:
            once = maker is None or not self.recorder.source.shared_loops(maker.site, passes[-1].call.site)
            orphan = len(upstream) == 1 and not upstream[0].optimizers and not _named_now(upstream[0])
            finding = self._read(named, read, orphan and (once or (maker is not None and maker.name in _CASTS)))
        # It is held back for a moment, as using the None may end the program.
        self._raised.append((finding, op.site, upstream))
        self.recorder.watch_on()

    def pass_starts(self, view: BackwardView) -> None:
        self.window_closed()

    def window_closed(self) -> None:
        while self._raised:
            finding, _, upstream = self._raised.pop(0)
            self.finding_store.add(finding, upstream)

    def optimizer_refused(self, given: Sequence[Tensor], site: Site, error: ValueError) -> None:
        tensor = next((tensor for tensor in given if tensor.requires_grad and not tensors.is_leaf(tensor)), None)
        if tensor is None or "non-leaf" not in str(error):
            return
        maker = self.tape.op_of(tensor)
        named = self.names.stored(self.recorder.search().holders.paths(id(tensor)), maker.site if maker else None, site)
        subject = f"`{named.name}`" if named.name else "a tensor"
        other = (
            f"if {subject} must stay a function of the original, "
            f"give the optimizer the original, and compute {subject} in the loop"
        )
        finding = _finding(
            named,
            f"the optimizer is given {subject}, which is computed from another tensor and is not a leaf",
            ("needed", self.names.place(site), None, "given to the optimizer"),
            [_make_leaf(named, subject), Fix("recompute", "", other)],
        )
        self.finding_store.raised([finding], error)

    def pass_ended(self, view: BackwardView) -> None:
        """A parameter that was cast as it was assigned: gradients pile up on a tensor that nothing can reach."""
        run, graph = view.run, view.graph
        # An old node shows by the stamp of an earlier pass, and an untrained leaf only once something is trained.
        if run.call in self._checked or view.previous is None or not run.fills_grad or not run.call.trains:
            return
        self._checked.add(run.call)
        for node, leaf in view.reached.items():
            users = graph.parents[node]
            if leaf.optimizers or leaf.sightings or len(users) != 1 or users[0] not in graph.stamps:
                continue
            origin = view.origin(users[0])
            if origin is None or not leaf.parameter or graph.is_target(users[0]):
                continue
            self.recorder.search(QUICK_SEARCH)
            top = users[0]
            while not graph.paths(top) and len(graph.parents[top]) == 1 and graph.parents[top][0] in graph.stamps:
                top = graph.parents[top][0]
            if leaf.sightings or not graph.paths(top):
                continue
            named = self.names.stored(graph.paths(top), origin.site)
            action = (
                "to train it, finish the tensor first and wrap it last: "
                f"`nn.Parameter(...)` outermost in {line_of(named.place, named.place)}"
            )
            why = "a module registers only a Parameter itself, so no optimizer was given this one"
            self.finding_store.add(
                _finding(
                    named,
                    f"`{named.name}` is computed from a Parameter and is not one itself, so it never trains",
                    (
                        "needed",
                        self.names.place(run.call.site),
                        run.iteration,
                        "its gradient goes to the lost original",
                    ),
                    [Fix("make-leaf", why, action)],
                ),
                [leaf],
            )

    def concluded(self, error: BaseException | None) -> None:
        """Using the None is what ends many such programs."""
        if isinstance(error, TypeError | AttributeError) and "NoneType" in str(error):
            spots = self.recorder.sites.raised_at(error.__traceback__).spots
            lines = {(spot.code, spot.line) for spot in spots}
            for finding, site, upstream in self._raised:
                if (site.spots[0].code, site.spots[0].line) in lines:
                    self.finding_store.raised([finding], error, upstream)
                    break
        self.window_closed()

    def _all_rebound(self, heap: HeapSearch) -> list[str]:
        """The names that trained leaves once had, and that now belong to tensors with a graph."""
        former = {
            path for leaf in self.tape.leaves.values() if leaf.reached >= 0 for path in paths_of(leaf.sightings[:1])
        }
        computed = [tensor for tensor in heap.tensors if self.tape.node_of(tensor) is not None][:200]
        paths = (path for tensor in computed for path in heap.holders.paths(id(tensor))[:1])
        return [str(path.container()) for path in paths if path in former]

    def _rebound(self, named: Named, others: list[str], leaf: Leaf, read: Place | None) -> Finding:
        iteration = self.recorder.passes[-1].iteration
        names = list(dict.fromkeys([named.name, *others])) if named.name else []
        fixes = rebound_leaf.fixes(named.name or "tensor", leaf)
        return Finding(
            kind="rebound-leaf",
            severity="warning",
            message=rebound_leaf.message(names),
            name=named.name,
            location=named.place or read,
            names=tuple(names),
            events=events(
                ("built", named.built, None, "rebound to a tensor with a graph"),
                ("needed", read, iteration, "`.grad` is None" + in_iteration(iteration)),
            ),
            notes=(rebound_leaf.NO_LEAF, "`retain_grad()` is no repair: the graph would grow with every update"),
            fix=fixes[0],
            alternatives=tuple(fixes[1:]),
        )

    def _read(self, named: Named, read: Place | None, meant_as_leaf: bool) -> Finding:
        subject = f"`{named.name}`" if named.name else "a tensor"
        action = f"to keep its gradient, call `{named.name or 'tensor'}.retain_grad()` before backward"
        retain = Fix(
            "retain-grad", "it is an intermediate result, whose gradient backward computes and then drops", action
        )
        iteration = self.recorder.passes[-1].iteration
        return _finding(
            named,
            f"`.grad` is read from {subject}, which is not a leaf, so it is None",
            ("needed", read, iteration, "read" + in_iteration(iteration)),
            [_make_leaf(named, subject) if meant_as_leaf else retain],
        )


def _named_now(leaf: Leaf) -> list[Path]:
    return paths_of(leaf.sightings[-1:])


def _make_leaf(named: Named, subject: str) -> Fix:
    action = f"to train {subject} itself, end {line_of(named.place, named.place)} with `.detach().requires_grad_()`"
    return Fix(
        "make-leaf",
        "any operation after `requires_grad=True`, even `.to()`, gives a new tensor that is no leaf",
        action,
    )


def _finding(named: Named, message: str, event: tuple[str, Place | None, int | None, str], fixes: list[Fix]) -> Finding:
    return Finding(
        kind="non-leaf-grad",
        severity="warning",
        message=message,
        name=named.name,
        location=named.place or event[1],
        names=(named.name,) if named.name else (),
        events=events(("built", named.built, None, "computed here, so not a leaf"), event),
        notes=(_ONLY_LEAVES,),
        fix=fixes[0],
        alternatives=tuple(fixes[1:]),
    )
