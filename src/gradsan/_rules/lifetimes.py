"""A pass has met nodes that it should not have. Find the tensors through which it got there, and the kind."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from gradsan._findings import Finding
from gradsan._model.events import Leaf, Op, Update
from gradsan._model.paths import Path, paths_of
from gradsan._model.sites import Site
from gradsan._ownership.code import is_library
from gradsan._rules import carried_state, losses, rebound_leaf, shared_forward, stale_graph
from gradsan._rules.dating import Dating
from gradsan._rules.reuse import Reuse, Symptom
from gradsan._source.naming import Named, Naming, words_in
from gradsan._torch import private
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.graph import Graph, has_names, node_paths

_MOST_ENTRIES = 48  # a batch of old tensors is judged by this many of them
# The code that builds a graph also builds nodes that are no part of it, such as unused outputs: up to this share more.
_SIDE_NODES = 0.25


@dataclass
class Entry:
    """An old node that the current iteration has built on."""

    node: int
    origin: Op | None
    use: Site | None
    paths: list[Path]
    named: Named
    kind: str = ""
    cached: bool = False  # by a test or a decorator that the source shows
    in_loop: bool = False
    leaf: Leaf | None = None


class Lifetimes:
    def __init__(
        self, view: BackwardView, faulty: set[int], symptom: Symptom, change: Update | Op | None = None
    ) -> None:
        self.view, self.graph, self.recorder = view, view.graph, view.recorder
        self.faulty, self.symptom, self.change = faulty, symptom, change
        self.names = Naming(view.recorder)
        self.dating = Dating(view)
        self.start = self.dating.iteration_start(faulty)
        self.old = {node for node in faulty if self.graph.seq[node] < self.start}

    def findings(self) -> list[Finding]:
        """Empty if the faulty nodes belong to the current iteration, or to a forward pass that it shares."""
        if not self.old or self.dating.serves_optimizers_in_turn(self.old) or self.is_one_forward:
            return []
        groups: dict[tuple[str, bool], list[Entry]] = {}
        for entry in self.entries:
            starves = entry.kind == "stale-graph" and entry.node in self._above_starved
            groups.setdefault((entry.kind, starves), []).append(entry)
        return [self._finding(kind, entries) for (kind, _), entries in groups.items()]

    @cached_property
    def boundary(self) -> list[int]:
        graph, seq = self.graph, self.graph.seq
        frontier = graph.frontier({node for node in graph.inner if seq[node] < self.start}, self.view.ran)
        at_fault = graph.above(self.old)
        return [node for node in frontier if node in at_fault or (node in graph.stamps and not graph.is_reusable(node))]

    @cached_property
    def entries(self) -> list[Entry]:
        self._live = self.recorder.search().tensors
        stride = -(-len(self.boundary) // _MOST_ENTRIES) or 1
        entries = [entry for node in reversed(self.boundary[::stride]) for entry in self._entries_at(node)]
        self._live = []
        return entries

    @cached_property
    def is_one_forward(self) -> bool:
        """Whether the loop only takes several gradients of one forward pass, with no update between."""
        view, source = self.view, self.recorder.source
        earlier = self.dating.earlier_pass(self.old) or view.previous
        if view.previous is None or earlier is None or earlier.updates < view.run.updates:
            return False
        if any(entry.kind != "stale-graph" or entry.cached for entry in self.entries):
            return False
        site = view.run.call.site
        if any(self._uses_an_optimizer(loop) for loop in source.loops(site)[:1]):
            return False
        if any(entry.origin and source.shared_loops(entry.origin.site, site) for entry in self.entries):
            return True
        return not view.run.fills_grad or not losses.optimizers_of(list(view.leaves.values()))

    def _uses_an_optimizer(self, loop: ast.AST) -> bool:
        """Whether the loop mentions an optimizer of the pass's leaves, and so trains, though no update has come yet."""
        optimizers = losses.optimizers_of(list(self.view.leaves.values()))
        paths = [path for optimizer in optimizers for path in paths_of(optimizer.sightings)]
        return not words_in(loop).isdisjoint(path.container().steps[-1].text for path in paths)

    @cached_property
    def _fresh(self) -> set[int]:
        """What the pass would still reach if the old graph were detached."""
        fresh = self.graph.below(self.graph.roots, stop=set(self.boundary))
        # A derivative's own nodes lead straight to what it was taken for, but would not exist without the old graph.
        targets = {
            node for node, leaf in self.view.leaves.items() if leaf.target and not (leaf.optimizers or leaf.update)
        }
        return fresh - targets if self.view.run.fills_grad else fresh

    @cached_property
    def _wanted(self) -> set[int]:
        wanted, leaves = losses.wanted(self.view, self._fresh), self.graph.leaves.keys()
        only_stale = all(entry.kind == "stale-graph" for entry in self.entries)
        # With no sign of who wants what, a loss whose every leaf lies behind the old graph must be meant for those.
        return set(leaves) if not wanted and only_stale and leaves.isdisjoint(self._fresh) else wanted

    @cached_property
    def _above_starved(self) -> set[int]:
        return self.graph.above(self._wanted - self._fresh)

    def _entries_at(self, node: int) -> list[Entry]:
        """One entry for each of the node's results that is used, as are both states of CUDA's fused LSTM cell."""
        graph = self.graph
        users = [parent for parent in graph.parents[node] if graph.seq[parent] >= self.start]
        outputs = sorted(graph.outputs_used(node, users), reverse=True)
        named = [paths for output in outputs if (paths := node_paths(graph.raw[node], output))]
        if len(named) < 2:
            named = [graph.paths(node) or self._paths_behind_views(node) or self._paths_of_successor(node)]
        return [self._entry(node, users, paths) for paths in named]

    def _entry(self, node: int, users: list[int], paths: list[Path]) -> Entry:
        graph = self.graph
        origin = self.view.origin(node)
        user = self.view.origin(min(users, key=graph.seq.__getitem__)) if users else None
        site, use = origin.site if origin else None, user.site if user else None
        entry = Entry(node, origin, use, paths, self.names.stored(paths, site, use))
        self._classify(entry)
        return entry

    def _paths_behind_views(self, node: int) -> list[Path]:
        graph = self.graph
        while graph.is_reusable(node) and len(graph.children[node]) == 1:
            node = graph.children[node][0]
            if node not in graph.leaves and (paths := graph.paths(node)):
                return paths
        return []

    def _paths_of_successor(self, node: int) -> list[Path]:
        """In an unwatched iteration the old tensor has lost its name unseen, to the one made in its place."""
        if self.view.freed_before is not None and self.recorder.tape.seen_from <= self.start:
            return []
        graph, run = self.graph, self.view.run
        before, after = self.view.interval(graph.seq[node])
        previous = self.view.previous
        expected = {run.seq - (after.seq - graph.seq[node])} if after else set()
        expected |= {previous.end + graph.seq[node] - before.end} if before and previous else set()
        nodes = map(self.recorder.tape.node_of, self._live)
        live = {raw: self.recorder.tape.dates.of(raw) for raw in nodes if type(raw) is type(graph.raw[node])}
        alike = [
            raw for raw, seq in live.items() if seq >= self.start and private.output_shapes(raw) == graph.shapes(node)
        ]
        matching = [raw for raw in alike if live[raw] in expected] or alike
        return node_paths(matching[0]) if len(matching) == 1 else []

    def _classify(self, entry: Entry) -> None:
        view, graph, source = self.view, self.graph, self.recorder.source
        site, origin = view.run.call.site, entry.origin
        entry.cached = any(path.has("call") for path in entry.paths) or self._is_guarded(entry)
        if origin is None:
            in_loop = view.interval(graph.seq[entry.node])[0] is not None or self.dating.follows_first(entry.node)
            repeats = (in_loop and not self._is_one_off(entry)) or self._is_renewed(entry)
            in_loop = in_loop or repeats
        else:
            in_loop = any(loop in source.shared_loops(origin.site, site) for loop in source.loops(site)[:1])
            ran_again = origin.site in self._sites_of_this_iteration
            unseen = self.recorder.tape.seen_from > self.start or view.freed_before is None
            feeds_itself = entry.named.store is not None and entry.named.store.feeds_itself()
            repeats = ran_again or (in_loop and (unseen or feeds_itself or origin.site.comes_after(site)))
            repeats = repeats or (any(path.has("ring") for path in entry.paths) and view.previous is not None)
        entry.cached, entry.in_loop = entry.cached and (in_loop or origin is None), in_loop
        entry.kind = "carried-state" if repeats and not entry.cached and view.previous else "stale-graph"
        if entry.kind == "carried-state":
            history = graph.below([entry.node])
            entry.leaf = rebound_leaf.replaced_leaf(entry.paths, self._leaves_in(history))
            store = entry.named.store
            by_own_grad = store is not None and f"{entry.named.name}.grad" in ast.unparse(store.node)
            if (entry.leaf is not None or by_own_grad) and not self._differentiates_updates(history):
                entry.kind = "rebound-leaf"

    def _is_one_off(self, entry: Entry) -> bool:
        """Whether the old tensor's iteration built just as many nodes more than this one as the old graph has."""
        view, graph, store = self.view, self.graph, entry.named.store
        before, after = view.interval(graph.seq[entry.node])
        if before is None or after is None or view.previous is None or (store is not None and store.feeds_itself()):
            return False
        surplus = (after.seq - before.end) - (view.run.seq - view.previous.end)
        return self._old_size <= surplus <= self._old_size * (1 + _SIDE_NODES) + 1

    @cached_property
    def _old_size(self) -> int:
        return len(self.graph.below(self.boundary) - self.graph.leaves.keys())

    def _is_renewed(self, entry: Entry) -> bool:
        """Whether a name that the old tensor had now belongs to a tensor of this iteration."""
        graph = self.graph
        fresh = [node for node in graph.inner if graph.seq[node] >= self.start and has_names(graph.raw[node])]
        return any(not set(entry.paths).isdisjoint(graph.paths(node)) for node in fresh[:200])

    @cached_property
    def _sites_of_this_iteration(self) -> set[Site]:
        return {op.site for op in self.recorder.tape.origins.since(self.start)}

    def _is_guarded(self, entry: Entry) -> bool:
        """Whether the tensor is made under a test for its own absence, as in `if key not in self.cache`."""
        word = (entry.named.group or "").rpartition(".")[2]
        if entry.origin is None or not word:
            return False
        for spot in entry.origin.site.spots:
            for branch, inner in pairwise(self.recorder.source.local_chain(spot)):
                if isinstance(branch, ast.If) and inner in branch.body and _tests_absence(branch.test, word):
                    # A state is renewed in the other branch, and a cache is not.
                    others = (part for step in branch.orelse for part in ast.walk(step))
                    if not any(isinstance(part, ast.Attribute) and part.attr == word for part in others):
                        return True
        return False

    def _differentiates_updates(self, history: set[int]) -> bool:
        """Whether the history holds gradients taken with create_graph=True, as an inner loop's weights do."""
        origins = map(self.view.seen_origin, history - self.graph.leaves.keys())
        return any(op is not None and op.source is not None for op in origins)

    def _loop_line(self, origin: Site | None) -> int | None:
        """The line of the outermost loop that repeats backward and not the building, if both are in one function."""
        source, site = self.recorder.source, self.view.run.call.site
        spot = site.parting(origin)[0] if origin else None
        shared = source.shared_loops(origin, site) if origin else []
        inner = [loop for loop in source.loops(Site((spot,))) if loop not in shared] if spot and shared else []
        return getattr(inner[-1], "lineno", None) if inner else None

    def _leaves_in(self, nodes: Iterable[int]) -> list[Leaf]:
        return [self.view.leaves[node] for node in sorted(nodes) if node in self.view.leaves]

    def _finding(self, kind: str, entries: list[Entry]) -> Finding:
        reuse = self._reuse(kind, entries)
        if kind == "rebound-leaf":
            return rebound_leaf.finding(reuse, entries[0].leaf)
        return stale_graph.finding(reuse) if kind == "stale-graph" else carried_state.finding(reuse)

    def _reuse(self, kind: str, entries: list[Entry]) -> Reuse:
        view, graph, names = self.view, self.graph, self.names
        votes = Counter(entry.named.place for entry in entries)
        main = max(entries, key=lambda entry: (bool(entry.named.name), votes[entry.named.place] > len(entries) / 2))
        nodes = [entry.node for entry in entries]
        store, site = main.named.store, main.origin.site if main.origin else None
        in_list = bool(store and store.mutates and not store.is_in_place())
        if in_list:  # the variable that the newest item passed through is no second cause
            entries = [
                one
                for one in entries
                if one.named.group == main.named.group or not one.origin or one.origin.site is not site
            ]
        history = graph.below(nodes)
        starved = self._leaves_in((self._wanted - self._fresh) & history)
        earlier = self.dating.earlier_pass(self.old & history or history - graph.leaves.keys())
        newest = graph.seq[main.node]
        outdated = [leaf for leaf in self._leaves_in(history) if _last_update(leaf, newest)]
        change = self.change or (_last_update(outdated[0], newest) if outdated and self.symptom == "silent" else None)
        trains = graph.above(self._wanted & self._fresh, stop=set(self.boundary))
        terms = losses.terms(graph)
        idle_terms = [
            node for node in terms - trains if node in nodes or (node in self._fresh and _is_scalar(graph, node))
        ]
        starved_names = names.leaves(starved)
        if starved and not starved_names:
            starved_names = ["the tensors behind it"]
        reuse = Reuse(
            symptom=self.symptom,
            names=_names([main, *entries]),
            location=main.named.place,
            built=main.named.built,
            built_in=self.dating.iteration_of(main.node),
            crossed=names.place(earlier.call.site) if earlier else None,
            crossed_in=earlier.iteration if earlier else None,
            retained=bool(earlier and earlier.retains and self.symptom != "freed"),
            changed=names.place(change.site) if change else None,
            changed_in=change.iteration if isinstance(change, Update) else None,
            outdated=names.leaves(outdated),
            used=names.place(main.use),
            needed=names.place(view.run.call.site),
            needed_in=view.run.iteration,
            starved=starved_names,
            starves_all=bool(starved) and not self._wanted & self._fresh,
            for_derivative=bool(starved)
            and all(leaf.target and not (leaf.optimizers or leaf.update) for leaf in starved),
            is_term=bool(history & self._wanted) and not graph.above(nodes).isdisjoint(idle_terms),
            is_target=any(graph.is_target(node) or node in view.targets for node in nodes),
            cached=main.cached or (kind == "stale-graph" and main.in_loop),
            in_list=in_list,
            recurrent=main.origin is not None and main.origin.name.startswith(("lstm", "gru", "rnn")),
            nested=not in_list and main.named.path is not None and main.named.path.steps[-1].kind == "index",
            in_constructor=site is not None and any(spot.code.co_name == "__init__" for spot in site.spots),
            statement=names.place_beside(site, view.run.call.site),
            loop_line=self._loop_line(site),
            others=list(dict.fromkeys(one.named.place for one in entries if one.named.place))[:5],
            crossed_itself=main.node in graph.stamps or not graph.stamps,
            remarks=self.dating.remarks(main.node),
        )
        if main.named.path and main.named.name and main.named.name.startswith("self."):
            outer = [
                path.container()
                for path in main.paths
                if path.steps[0].text != "self" and len(path.steps) > 2 and not path.is_obscure
            ]
            if outer and len([step for step in outer[0].steps if step.kind != "call"]) > 2:
                remark = f"from outside, `{main.named.name}` is `{outer[0]}`"
                if reuse.location and is_library(reuse.location.file):
                    remark = f"the cause is in an installed library; your own code can reach the tensor as `{outer[0]}`"
                reuse = replace(reuse, remarks=[remark, *reuse.remarks])
        return reuse


def explain_freed(view: BackwardView) -> list[Finding]:
    """Why "Trying to backward through the graph a second time" was raised."""
    graph = view.graph
    stamped = {node for node in view.ran if (stamp := graph.stamps.get(node)) and stamp.freed_by}
    faulty = graph.saving(sorted(stamped)) | (view.freed_before or set()) & view.ran
    if not faulty:  # the failing pass has freed nodes too, but none built before the last pass that could
        closing = [run for run in view.recorder.passes if run is not view.run and not run.retains]
        last = closing[-1].seq if closing else 0
        older = [node for node in graph.inner if node in view.ran and graph.seq[node] < last]
        faulty = graph.freed(older)
        faulty = faulty or {node for node in older if graph.operation(node) == "CopySlices"}
    if not faulty:
        return []
    return Lifetimes(view, faulty, "freed").findings() or [shared_forward.finding(view, faulty, stamped)]


def _names(entries: list[Entry]) -> list[str]:
    """Each tensor's name; many of one container go by the container's."""
    named = [entry.named for entry in entries if entry.named.name]
    held = [item for item in named if item.path] or named
    members = Counter(item.group for item in {item.name: item for item in held}.values())
    return list(
        dict.fromkeys(str(item.group if item.group and members[item.group] > 2 else item.name) for item in held)
    )


def _last_update(leaf: Leaf, seq: int) -> Update | None:
    """An update of the leaf that came after the node numbered `seq`."""
    return next((update for update in leaf.updates() if update.seq > seq), None)


def _tests_absence(test: ast.expr, word: str) -> bool:
    strings = {node.value for node in ast.walk(test) if isinstance(node, ast.Constant)}
    text = ast.unparse(test)
    return word in {*words_in(test), *strings} and (" not in " in text or "is None" in text or "not hasattr" in text)


def _is_scalar(graph: Graph, node: int) -> bool:
    return graph.shapes(node) in ([()], [(1,)])
