"""What a diagnosis is about. One can hide another only if they have a subject in common.

A subject is a weight, a call of backward, or the target of a statement that stores a graph.
"""

from __future__ import annotations

import ast

from gradsan._static.graph import BackwardCall, reachable_weights
from gradsan._static.record import Fault
from gradsan._static.rules import places

# Passes count as one call if they have the same place, and the same call that leads to it.
_CALLS_COMPARED = 2


def call_of(backward: BackwardCall) -> tuple[ast.AST, ...]:
    calls = [node for _, node in places.callers(backward)]
    return tuple(calls[-_CALLS_COMPARED:])


def of_pass(backward: BackwardCall) -> set[object]:
    return {call_of(backward), *reachable_weights(backward.roots)}


def of_fault(fault: Fault) -> set[object]:
    """The failing pass, and the call of backward that has been through its graph before."""
    subjects = of_pass(fault.needed)
    if fault.earlier:
        subjects.add(call_of(fault.earlier))
    return subjects
