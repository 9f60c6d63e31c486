"""Tensors that are taken for leaves and are not."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from gradsan._engine.diagnosis import Diagnosis, Facts
from gradsan._kinds.inferences import Premise
from gradsan._kinds.non_leaf_grad import GivenToOptimizer, GradRead, LostParameter
from gradsan._kinds.rebound_leaf import Original, ReboundWithoutGrad
from gradsan._static.graph import BackwardCall, Binding, Node, reachable, reachable_weights
from gradsan._static.moments import Moment
from gradsan._static.record import ExecutionRecord, NonLeaf
from gradsan._static.rules import assumptions, naming, places, subjects


def rebinding(record: ExecutionRecord, binding: Binding) -> Binding | None:
    """The first time that this statement gave an optimised leaf's name to something computed from that leaf."""
    for other in record.bindings:
        leaf = other.replaced if other.target is binding.target else None
        if leaf and (leaf.grad_accessed or leaf.optimizers) and leaf.node in reachable(other.nodes, cuts=True):
            return other
    return None


def rebound_earlier(record: ExecutionRecord, node: Node, symptom: Moment) -> Binding | None:
    """The rebinding, if the node took the name of a leaf in an iteration before the symptom's."""
    for binding in node.bindings:
        if binding.time >= symptom.time or binding.iterations == symptom.iterations:
            continue
        first = rebinding(record, binding)
        if first:
            return first
    return None


def original(binding: Binding) -> Original:
    """The leaf whose name the binding took."""
    leaf = binding.replaced
    assert leaf
    return Original(in_optimizer=bool(leaf.optimizers), names_are_known=False, made=places.place(leaf.node))


def rebound(facts: Facts, binding: Binding, symptom: Moment) -> Diagnosis:
    """The diagnosis for a binding that took a leaf's name, which shows at the moment `symptom`."""
    about: set[object] = {binding.replaced, binding.target}
    if isinstance(symptom, BackwardCall):
        about |= subjects.of_pass(symptom)
    return Diagnosis(facts, about, "error", assumptions.assumed(Premise.LOOP_REPEATS, moments=[symptom]))


def rebound_and_used(record: ExecutionRecord) -> Iterator[Diagnosis]:
    """What has taken the name of a leaf is treated as that leaf."""
    for misuse in _first_misuses(record):
        binding = rebound_earlier(record, misuse.node, misuse.moment)
        if binding:
            location = places.place(binding)
            facts = ReboundWithoutGrad(
                names=naming.distinct([naming.binding_name(binding)]),
                location=location,
                built=location,
                read=places.place(misuse.moment),
                iteration=None,
                original=original(binding),
            )
            yield rebound(facts, binding, misuse.moment)


def non_leaves(record: ExecutionRecord) -> Iterator[Diagnosis]:
    for misuse in _first_misuses(record):
        if not rebound_earlier(record, misuse.node, misuse.moment):
            yield _non_leaf(misuse)


def _first_misuses(record: ExecutionRecord) -> list[NonLeaf]:
    """One for each place that computes such a tensor."""
    first: dict[ast.AST, NonLeaf] = {}
    for misuse in record.non_leaves:
        first.setdefault(misuse.node.at, misuse)
    return list(first.values())


def _non_leaf(misuse: NonLeaf) -> Diagnosis:
    node = misuse.node
    is_cast = node.op == "cast"
    assumed = assumptions.assumed(Premise.CAST_CHANGES_IT if is_cast else Premise.GRADIENTS_ARE_ON, nodes=[node])
    severity = assumptions.severity(assumed, raises=misuse.use == "optimizer" and not is_cast)
    return Diagnosis(_non_leaf_facts(misuse), reachable_weights([node]), severity, assumed)


def _non_leaf_facts(misuse: NonLeaf) -> Facts:
    node = misuse.node
    location = places.place(node.bindings[0] if node.bindings else node)
    tensor: dict[str, Any] = {
        "name": naming.name_of(node) or naming.text(misuse.expression),
        "location": location,
        "built": location,
        "ends_line": bool(node.bindings) and places.ends_line(node, node.bindings[0]),
    }
    if misuse.use == "parameter":
        return LostParameter(needed=None, **tensor)
    if misuse.use == "optimizer":
        return GivenToOptimizer(needed=places.place(misuse.moment), **tensor)
    in_forward_pass = bool(node.iterations) or any(source.op in ("layer", "unseen") for source in reachable([node]))
    meant_as_leaf = node.op == "cast" or not in_forward_pass
    return GradRead(needed=places.place(misuse.moment), meant_as_leaf=meant_as_leaf, **tensor)
