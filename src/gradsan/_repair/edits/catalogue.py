"""Which edits are tried for a finding, and what each must leave unchanged."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gradsan._findings import Finding, Fix, FixKind
from gradsan._repair.edits import detach, inplace, leaves, order, recompute, reconnect, reset
from gradsan._repair.edits.scene import Writer

# Which gradients must stay: those of the `reference`; those of the `original`, which ran;
# those that came `before` the fault; or, as the repair is there to change them, `none`.
Keeps = Literal["reference", "original", "before", "none"]

_WRITERS: dict[tuple[str, FixKind], tuple[Writer, Keeps]] = {
    ("stale-graph", "detach"): (detach.stale, "none"),
    ("stale-graph", "recompute"): (recompute.stale, "before"),
    ("stale-graph", "make-leaf"): (leaves.make_leaf, "before"),
    ("carried-state", "detach"): (detach.carried, "before"),
    ("carried-state", "reset"): (reset.state, "before"),
    ("rebound-leaf", "update-in-place"): (leaves.update_in_place, "none"),
    ("rebound-leaf", "make-leaf"): (leaves.new_leaves, "none"),
    ("shared-forward", "detach"): (detach.shared, "none"),
    ("shared-forward", "merge-backward"): (order.merge, "reference"),
    ("shared-forward", "retain"): (order.retain, "reference"),
    ("shared-forward", "reconnect"): (order.create_graph, "none"),
    ("shared-forward", "recompute"): (order.after_update, "before"),
    ("stepped-weights", "recompute"): (order.after_update, "before"),
    ("stepped-weights", "reorder"): (order.reorder, "reference"),
    ("stepped-weights", "detach"): (detach.stepped, "before"),
    ("inplace-overwrite", "out-of-place"): (inplace.out_of_place, "reference"),
    ("inplace-overwrite", "copy"): (inplace.out_of_place, "reference"),
    ("inplace-overwrite", "reorder"): (order.reorder, "reference"),
    ("inplace-overwrite", "update-in-place"): (leaves.write_without_gradients, "none"),
    ("graph-leak", "detach"): (detach.leak, "original"),
    ("needless-retain", "drop-retain"): (order.drop_retain, "original"),
    ("unused-grad", "detach"): (detach.unused, "original"),
    ("non-leaf-grad", "make-leaf"): (leaves.make_leaf, "none"),
    ("non-leaf-grad", "retain-grad"): (leaves.retain_grad, "none"),
    ("cut-graph", "reconnect"): (reconnect.cut, "none"),
    ("aliased-snapshot", "copy"): (leaves.copy_snapshot, "none"),
    ("uncleared-grad", "reset"): (reset.gradients, "none"),
}
# What a forum would advise. These are tried only so that the report can say what is wrong with them.
_TEMPTING: dict[tuple[str, FixKind], tuple[Writer, Keeps]] = {
    ("stale-graph", "detach"): (detach.stale, "none"),
    ("stale-graph", "retain"): (order.retain, "none"),
    ("carried-state", "retain"): (order.retain, "none"),
    ("shared-forward", "retain"): (order.retain, "none"),
}
_STATISTIC = Fix("detach", "", "if it is a statistic that no gradient should pass through, detach what goes into it")


@dataclass(frozen=True)
class Reading:
    """One view of what the author meant, with the edits that would serve it."""

    fix: Fix
    write: Writer
    keeps: Keeps
    tempting: bool = False


def readings(finding: Finding) -> list[Reading]:
    """The diagnosis's own repair first, where there are edits for it."""
    if finding.fix is None or finding.fix.kind == "manual":
        return []
    found: list[Reading] = []
    for fix in (finding.fix, *finding.alternatives):
        writer = _WRITERS.get((finding.kind, fix.kind))
        if writer is not None and all(writer[0] is not other.write for other in found):
            found.append(Reading(fix, *writer))
        if (finding.kind, fix.kind) == ("carried-state", "detach"):
            found.append(Reading(_STATISTIC, detach.statistic, "none"))
    advised = {reading.fix.kind for reading in found}
    return found + [
        Reading(Fix(fix, finding.fix.why), *writer, tempting=True)
        for (kind, fix), writer in _TEMPTING.items()
        if kind == finding.kind and fix not in advised
    ]
