"""Run the rules in order, and keep one finding for each cause."""

from __future__ import annotations

from gradsan._findings import Finding
from gradsan._static.graph import reachable_weights
from gradsan._static.record import ExecutionRecord, Fault
from gradsan._static.rules import cut_graphs, gradients, leaves, lifetimes, memory, retains, snapshots, wording

# Faults count as one if their passes have the same place, and the same call that leads to it.
_CALLS_COMPARED = 2


def _may_be_frozen(fault: Fault) -> bool:
    """Whether the graph exists only if weights require grad that no optimizer has, and that unseen code was given."""
    if fault.node.iterations and fault.node.iterations == fault.needed.iterations:
        return False
    weights = reachable_weights(fault.affected)
    return bool(weights) and all(weight.escaped and not weight.optimizers for weight in weights)


def _first_per_pass(faults: list[Fault]) -> list[Fault]:
    """A pass that has failed once says nothing more."""
    first = {}
    for fault in reversed(faults):
        calls = [node for _, node in wording.callers(fault.needed)]
        first[tuple(calls[-_CALLS_COMPARED:])] = fault
    return list(reversed(first.values()))


def findings(record: ExecutionRecord) -> list[Finding]:
    faults = _first_per_pass([fault for fault in record.faults if not _may_be_frozen(fault)])
    found = [lifetimes.explain(record, fault) for fault in faults]
    misused = list(leaves.non_leaves(record))
    places = {finding.location for finding in misused if finding.kind == "non-leaf-grad"}
    found = [finding for finding in found if finding.location not in places] + misused
    if not found:  # Otherwise these may merely follow from what was found.
        found += cut_graphs.cuts(record)
        found += gradients.zeros(record)
        found += retains.needless_retains(record)
    if not any(finding.kind == "rebound-leaf" for finding in found):
        found += memory.leaks(record)
        found += gradients.uncleared(record)
    found += snapshots.aliases(record)
    return found or list(gradients.unused(record))
