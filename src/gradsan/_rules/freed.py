"""Backward has found part of its graph freed."""

from __future__ import annotations

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Evidence
from gradsan._model.backward_view import BackwardView
from gradsan._model.operations.nodes import SLICE_ASSIGNMENT_NODE
from gradsan._rules.lifetimes import Lifetimes
from gradsan._rules.shared_forward import Sharing


def explain(evidence: Evidence, view: BackwardView) -> list[Diagnosis]:
    faulty = known_freed(view) or _probably_freed(view)
    if not faulty:
        return []
    older = Lifetimes(evidence, view, faulty, "freed").diagnoses()
    return older or [Sharing(evidence, view, faulty, _spent(view)).diagnosis()]


def known_freed(view: BackwardView) -> set[int]:
    """The nodes of the pass that had lost their saved values before it began."""
    return view.graph.saving(sorted(_spent(view))) | (view.freed_before & view.ran)


def _spent(view: BackwardView) -> set[int]:
    return {node for node in view.graph.stamps if node in view.ran and view.graph.is_spent(node)}


def _probably_freed(view: BackwardView) -> set[int]:
    """The failing pass has freed nodes too, so only those from before the last pass that could free count."""
    graph = view.graph
    earlier = view.timeline.freeing_passes(view.run)
    if not earlier:
        return set()
    older = [node for node in graph.older_than(earlier[-1].seq) if node in view.ran]
    return graph.freed(older) or {node for node in older if graph.operation(node) == SLICE_ASSIGNMENT_NODE}
