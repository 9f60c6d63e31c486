"""Run the rules in order, and keep one diagnosis for each cause."""

from __future__ import annotations

from gradsan._engine.diagnosis import Diagnosis
from gradsan._static.record import ExecutionRecord
from gradsan._static.rules import cut_graphs, gradients, leaves, lifetimes, memory, retains, snapshots

# A diagnosis can be hidden only by an earlier one, so causes come before what may follow from them.
_RULES = (
    leaves.non_leaves,
    lifetimes.failing_passes,
    leaves.rebound_and_used,
    cut_graphs.cuts,
    gradients.zeros,
    retains.needless_retains,
    memory.leaks,
    gradients.uncleared,
    snapshots.aliases,
    gradients.unused,
)


def diagnoses(record: ExecutionRecord) -> list[Diagnosis]:
    kept: list[Diagnosis] = []
    for rule in _RULES:
        for diagnosis in rule(record):
            alarms = (earlier for earlier in kept if earlier.severity != "advice")
            if not diagnosis.is_hidden_by(alarms):
                kept.append(diagnosis)
    return kept
