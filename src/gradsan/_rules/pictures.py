"""The data from which a finding is drawn."""

from __future__ import annotations

from collections.abc import Sequence

from gradsan._findings import Finding
from gradsan._rules.flow import Flow
from gradsan._watch.look import Look


def with_graph(finding: Finding, look: Look) -> Finding:
    """Add the graph of the pass in which the finding was made."""
    return finding


def with_growth(finding: Finding, samples: Sequence[tuple[int, int, int]]) -> Finding:
    """Add a leak's measurements: the tick, the nodes and the bytes of each."""
    return finding


def with_flow(finding: Finding, look: Look, flow: Flow) -> Finding:
    """Add the sizes of the gradient along a probed pass."""
    return finding
