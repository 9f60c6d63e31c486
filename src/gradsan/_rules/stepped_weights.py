"""An update changes weights that a pending backward still needs."""

from __future__ import annotations

from dataclasses import dataclass
from types import CodeType

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Evidence
from gradsan._findings import Place
from gradsan._kinds.stepped_weights import SteppedWeights
from gradsan._model.backward_view import BackwardView
from gradsan._model.events import Leaf, Update
from gradsan._model.parameters import optimizers_of


@dataclass(frozen=True)
class Stepped:
    """The node has saved the first of these leaves, and the update has changed it since."""

    node: int
    leaves: list[Leaf]
    update: Update


def silently_stepped(evidence: Evidence, view: BackwardView) -> Stepped | None:
    """Look before a pass, which will not raise if the update has left no mark on the weights."""
    graph, inspector, updates = view.graph, evidence.inspector, evidence.timeline.updates
    if not updates or graph.oldest >= updates[-1].seq:
        return None
    first = None
    for node in graph.older_than(updates[-1].seq):
        if node not in view.ran or view.seen_origin(node) is None:
            continue
        for leaf in map(inspector.leaf_sharing, inspector.saved(graph, node)):
            if leaf is not None and leaf.update is not None and leaf.update.seq > graph.seq[node]:
                first = first or Stepped(node, [], leaf.update)
                first.leaves.append(leaf)
    return first


def diagnosis(evidence: Evidence, view: BackwardView, stepped: Stepped, raises: bool) -> Diagnosis:
    names, update, leaves = evidence.names, stepped.update, stepped.leaves
    evidence.inspector.search()
    step, needed, helper = _places(evidence, view, update)
    owners = optimizers_of(leaves)
    later = [other for other in evidence.timeline.updates if other.moment > update.moment and other.optimizer in owners]
    loss = names.assigned(view.site_of(view.graph.roots[0]))
    facts = SteppedWeights(
        weights=list(dict.fromkeys([*names.leaves(leaves[:1]), *names.leaves(leaves)])),
        optimizer=names.optimizer(update.optimizer, helper),
        loss=loss.name if loss.store else None,
        built=names.place_beside(view.site_of(stepped.node), view.site),
        step=step,
        last_step=names.place_beside(later[-1].site, view.site) if later else step,
        needed=needed,
        iteration=view.run.iteration,
        raises=raises,
        by_hand=update.optimizer is None,
        is_shared=stepped.node in view.graph.stamps,
        trains_others=_trains_others(view, stepped),
    )
    return Diagnosis(facts)


def _places(
    evidence: Evidence, view: BackwardView, update: Update
) -> tuple[Place | None, Place | None, CodeType | None]:
    """Of the update and of backward. Where one helper serves every optimizer, its callers, and then that helper."""
    mine, theirs = update.site.parting(view.site)
    if mine is not None and theirs is not None and not mine.library and mine is not update.site.spots[0]:
        helper = update.site.spots[0].code
        if helper is view.site.spots[0].code:
            return evidence.source.place(mine), evidence.source.place(theirs), helper
    return evidence.names.place(update.site), evidence.names.place(view.site), None


def _trains_others(view: BackwardView, stepped: Stepped) -> bool:
    """Whether the changed part is the stepped optimizer's alone, and the rest of the graph is others' alone."""
    behind = view.graph.below([stepped.node])
    owners = optimizers_of(view.leaves_among(behind))
    others = optimizers_of(view.leaves_among(view.leaves.keys() - behind))
    return owners == {stepped.update.optimizer} and bool(others) and others.isdisjoint(owners)
