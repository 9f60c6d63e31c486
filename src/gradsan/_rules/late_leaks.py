"""Leaks that show only late: lists and sums that gathered graphs once an epoch, or in unwatched turns."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator

from torch import Tensor

from gradsan._findings import Finding, Fix
from gradsan._model.events import BackwardPass
from gradsan._model.paths import Path
from gradsan._source.naming import Named, Naming, events
from gradsan._watch.graph import Graph
from gradsan._watch.recorder import Recorder
from gradsan._words import counted, quoted, size

_FEWEST = 8  # graphs in one holder


def late_leaks(recorder: Recorder, final: bool) -> Iterator[tuple[Finding, Graph]]:
    """Unless this is `final`, a graph that no update has outdated may still be waiting for its backward."""
    tape, names = recorder.tape, Naming(recorder)
    walked_lines = {(site.spots[0].code.co_filename, site.spots[0].line) for site in tape.crossed if site.spots}
    for path, members in _holders(recorder).items():
        graph = tape.dates.graph(map(tape.node_of, members))
        entries = graph.roots if len(members) > 1 else _summands(graph)
        if len(entries) < _FEWEST:
            continue
        passes = _passes_through(recorder, graph)
        ends = [run.end for run in passes]
        dates = sorted(graph.seq[entry] for entry in entries)
        spread = len({bisect_right(ends, seq) for seq in dates})
        if freed := any(map(graph.is_freed, graph.inner)):
            # One backward of another call may have used them all, as at the end of an episode.
            gathered = any(run.call is not passes[-1].call for run in passes if run.seq > dates[0])
            leaks = spread >= _FEWEST and not gathered
        else:
            updates = (update for tensor in graph.leaves.values() for update in tape.leaf(tensor).updates())
            unseen = not tape.op_of(members[-1]) and (len(members) == 1 or not graph.shares_history())
            leaks = any(update.seq > dates[0] for update in updates) or (final and unseen and spread == 1)
        origin = next(filter(None, map(tape.op_of, members)), None)
        named = names.stored([path], origin.site if origin else None) if leaks else None
        if named is None or named.store is None or named.place is None:
            continue
        if not final and named.store.is_keyed():
            continue
        if (
            freed
            or (recorder.source.files.get((named.place.file, named.place.cell)), named.place.line) not in walked_lines
        ):
            gain = len(graph.inner) / len(entries), graph.saved_bytes(graph.inner, also=members) / len(entries)
            unit = "entry" if len(members) > 1 else "term"
            yield leak_finding([named], gain, walked=freed, idle=not freed, unit=unit), graph


def _passes_through(recorder: Recorder, graph: Graph) -> list[BackwardPass]:
    """The recent passes, less those of calls that are known to train other tensors than the graph's."""
    leaves = set(recorder.tape.leaves_of(graph.leaves.values()))
    calls = {run.call for run in recorder.passes}
    others = {call for call in calls if call.first and call.first.leaves and leaves.isdisjoint(call.first.leaves)}
    return [run for run in recorder.passes if not run.creates and run.call not in others]


def _holders(recorder: Recorder) -> dict[Path, list[Tensor]]:
    """The live tensors with a graph, by the list or the name that holds them."""
    heap = recorder.search()
    holders: dict[Path, list[Tensor]] = {}
    for tensor in [tensor for tensor in heap.tensors if recorder.tape.node_of(tensor) is not None][:5000]:
        for path in heap.holders.paths(id(tensor))[:1]:
            positions = [index for index, step in enumerate(path.steps) if step.kind == "index"]
            if not path.has("ring"):
                holders.setdefault(Path(path.steps[: positions[0]]) if positions else path, []).append(tensor)
    return dict(sorted(holders.items(), key=lambda item: -len(item[1]))[:32])


def _summands(graph: Graph) -> list[int]:
    """The additions of a running sum, the latest first."""
    chain, node = [], next(iter(graph.roots), None)
    while node is not None and graph.operation(node) == "Add":
        chain.append(node)
        node = next(iter(graph.children[node]), None)
    return chain


def leak_finding(
    named: list[Named], gain: tuple[float, float], walked: bool, idle: bool, unit: str = "iteration"
) -> Finding:
    names = list(dict.fromkeys(name for one in named if (name := one.group or one.name)))
    first = named[0]
    harm = f"each {unit} adds {counted(round(gain[0]), 'node')} and {size(gain[1])} of tensors"
    if walked and not idle:
        why = "only the value is used here: backward has already been through these graphs"
        harm += "; backward frees the saved values, but the nodes stay, at some hundred bytes each"
    else:
        why = "no backward has walked these graphs, so they keep every value that they saved"
    action = "to keep the value alone, store `.detach()` or `.item()` of it"
    if idle:
        action = "to build no graph at all, compute this under `with torch.no_grad():`"
    return Finding(
        kind="graph-leak",
        severity="warning",
        message=(
            f"{quoted(names) or 'something'} {'keep' if len(names) > 1 else 'keeps'} the graph of every {unit} alive"
        ),
        name=names[0] if names else None,
        location=first.place,
        label="kept with its graph",
        names=tuple(names),
        events=events(
            ("built", first.built if first.built != first.place else None, None, "graph built"),
            *(
                ("stored", other.place, None, "kept with its graph")
                for other in named[1:]
                if other.place != first.place
            ),
        ),
        notes=(harm,),
        fix=Fix("detach", why, action),
        measures={"nodes_per_iteration": gain[0], "bytes_per_iteration": gain[1]},
    )
