"""Run the rules in order, and keep one finding for each cause."""

from __future__ import annotations

from gradsan._findings import Finding
from gradsan._static.graph import weights_behind
from gradsan._static.rules import cut_graphs, gradients, leaves, lifetimes, memory, retains, snapshots
from gradsan._static.rules import wording as say
from gradsan._static.tape import Fault, Tape

# Faults count as one if their passes have the same place, and the same call that leads to it.
_CALLS_COMPARED = 2


def _may_be_frozen(fault: Fault) -> bool:
    """Whether the graph exists only if weights require grad that no optimizer has, and that unseen code was given."""
    if fault.node.turns and fault.node.turns == fault.needed.turns:
        return False
    weights = weights_behind(fault.spoiled)
    return bool(weights) and all(weight.handed_over and not weight.optimizers for weight in weights)


def _first_per_pass(faults: list[Fault]) -> list[Fault]:
    """A pass that has failed once says nothing more."""
    first = {}
    for fault in reversed(faults):
        calls = [node for _, node in say.callers(fault.needed)]
        first[tuple(calls[-_CALLS_COMPARED:])] = fault
    return list(reversed(first.values()))


def findings(tape: Tape) -> list[Finding]:
    faults = _first_per_pass([fault for fault in tape.faults if not _may_be_frozen(fault)])
    found = [lifetimes.explain(tape, fault) for fault in faults]
    misused = list(leaves.non_leaves(tape))
    places = {finding.location for finding in misused if finding.kind == "non-leaf-grad"}
    found = [finding for finding in found if finding.location not in places] + misused
    if not found:  # Otherwise these may merely follow from what was found.
        found += cut_graphs.cuts(tape)
        found += gradients.zeros(tape)
        found += retains.needless_retains(tape)
    if not any(finding.kind == "rebound-leaf" for finding in found):
        found += memory.leaks(tape)
        found += gradients.uncleared(tape)
    found += snapshots.aliases(tape)
    return found or list(gradients.unused(tape))
