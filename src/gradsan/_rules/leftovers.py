"""Leaks that show only at the end: lists that gathered graphs once an epoch, or in unwatched turns."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator

from torch import Tensor

from gradsan._findings import Finding, Fix
from gradsan._rules.naming import Named, Naming, events
from gradsan._watch.census import Path
from gradsan._watch.graph import Graph
from gradsan._watch.recorder import Recorder
from gradsan._words import counted, quoted, size

_FEWEST = 8  # graphs in one list


def leftovers(recorder: Recorder) -> Iterator[Finding]:
    tape, ends = recorder.tape, [run.end for run in recorder.passes]
    for path, members in _lists(recorder).items():
        graph = Graph(map(tape.node_of, members))
        if len(graph.roots) < _FEWEST:
            continue
        after = {bisect_right(ends, graph.seq[root]) for root in graph.roots}
        spent = len(after) >= _FEWEST and any(map(graph.is_freed, graph.inner))
        idle = after == {len(ends)} and not tape.op_of(members[-1]) and not graph.shares_history()
        if spent or idle:
            origin = next(filter(None, map(tape.op_of, members)), None)
            named = Naming(recorder).stored([path], origin.site if origin else None)
            count = len(graph.roots)
            gain = len(graph.inner) / count, graph.saved_bytes(graph.inner, also=members) / count
            if named.store is not None:
                yield leak_finding([named], gain, walked=spent, idle=idle)


def _lists(recorder: Recorder) -> dict[Path, list[Tensor]]:
    """The live tensors with a graph, by the list that holds them."""
    census = recorder.search()
    lists: dict[Path, list[Tensor]] = {}
    for tensor in [tensor for tensor in census.tensors if recorder.tape.node_of(tensor) is not None][:5000]:
        for path in census.holders.paths(id(tensor))[:1]:
            positions = [index for index, step in enumerate(path.steps) if step.kind == "index"]
            if positions and not path.has("ring"):
                lists.setdefault(Path(path.steps[: positions[0]]), []).append(tensor)
    return lists


def leak_finding(named: list[Named], gain: tuple[float, float], walked: bool, idle: bool) -> Finding:
    names = list(dict.fromkeys(name for one in named if (name := one.group or one.name)))
    first = named[0]
    harm = f"each iteration adds {counted(round(gain[0]), 'node')} and {size(gain[1])} of tensors"
    if walked and not idle:
        why = "only the value is used here: backward has already been through these graphs"
        harm += "; backward frees the saved values, but the nodes stay, at some hundred bytes each"
    else:
        why = "no backward has walked these graphs, so they keep every value that they saved"
    action = "to keep the value alone, store `.detach()` or `.item()` of it"
    if idle:
        action = "to build no graph at all, run this loop under `with torch.no_grad():`"
    return Finding(
        kind="graph-leak",
        severity="warning",
        message=f"{quoted(names) or 'something'} {'keep' if len(names) > 1 else 'keeps'} the graph of every iteration alive",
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
