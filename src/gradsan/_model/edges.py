"""Following the edges of a graph whose nodes are numbers, without recursion: unrolled graphs are deep."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence


def parents_of(children: Sequence[Sequence[int]]) -> list[list[int]]:
    """For each node, the nodes that were given one of its results."""
    parents: list[list[int]] = [[] for _ in children]
    for node, own in enumerate(children):
        for child in own:
            parents[child].append(node)
    return parents


def reachable(starts: Iterable[int], edges: Sequence[Sequence[int]], stop: Collection[int] = ()) -> set[int]:
    """The nodes to which `edges` lead from `starts`, and `starts` themselves, never entering `stop`."""
    found = {node for node in starts if node not in stop}
    queue = list(found)
    for node in queue:  # The list grows as it is read.
        for other in edges[node]:
            if other not in found and other not in stop:
                found.add(other)
                queue.append(other)
    return found
