"""PyTorch refuses a recorded write to a leaf that requires a gradient. Find out what the write is there for."""

from __future__ import annotations

import ast

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Evidence
from gradsan._kinds.inplace_overwrite import LeafWritten, Purpose
from gradsan._model import parameters
from gradsan._model.errors import Error
from gradsan._model.events import Failure, Leaf, Op
from gradsan._model.operands import Operand
from gradsan._model.operations.values import MOVES
from gradsan._model.timeline import ancestors
from gradsan._rules.refusals import writes
from gradsan._rules.refusals.call import RefusedCall
from gradsan._rules.write_statements import holder_name, is_computed_with, store_at
from gradsan._source.stores import Store

# A tensor that one of these has made holds nothing yet.
_BLANKS = ("zeros", "empty", "tensor", "zeros_like", "empty_like", "new_zeros", "new_empty")


def leaf_written(evidence: Evidence, failure: Failure) -> Diagnosis:
    names, site = evidence.names, failure.site
    store = store_at(evidence.source, site)
    call = RefusedCall(evidence, failure, Error.LEAF_WRITTEN)
    holder = store.holder() if store else None
    _ = call.heap  # the search finds the leaf's names and optimizers
    given = call.operands.given
    held = call.value(holder)  # the tensor that the statement names
    written = given[0] if given else held
    leaf = _leaf_behind(written) if written else None
    is_view = held is not None and held.base is not None and held.leaf is None
    values = given[1:]
    brings_graph = any(value.requires_grad and _leaf_behind(value) is not leaf for value in values)
    by_gradient = store is not None and _mentions_grad(store.node)
    by_gradient = by_gradient or any(op.source for op in ancestors(value.maker for value in values if value.maker))
    in_forward = any(spot.is_forward for spot in site.spots)
    if by_gradient and not (brings_graph and leaf is not None and _is_blank(leaf)):
        purpose = Purpose.UPDATE
    elif store is not None and _is_forward_step(call, store, written, is_view, in_forward):
        purpose = Purpose.FORWARD
    else:
        purpose = _purpose(leaf, brings_graph, in_forward)
    name = holder_name(store)
    if name is None and leaf is not None:
        name = names.leaf(leaf)
    facts = LeafWritten(
        name=name,
        written=names.place(site),
        purpose=purpose,
        is_trained=leaf is not None and parameters.is_trained(leaf),
        made=names.place(leaf.made.site) if leaf and leaf.made and purpose is Purpose.COLLECTING else None,
        brings_graph=brings_graph,
        is_view=is_view,
        base=names.leaf(leaf) if is_view and leaf else None,
        rewritten=writes.out_of_place(call) if is_view else None,
    )
    return Diagnosis(facts)


def _is_forward_step(call: RefusedCall, store: Store, written: Operand | None, is_view: bool, in_forward: bool) -> bool:
    """Whether the program goes on to compute with a view, or a module's input, that it has changed."""
    leaf = _leaf_behind(written) if written else None
    if leaf is None or _is_blank(leaf):
        return False
    is_input = in_forward and not leaf.parameter and isinstance(store.holder(), ast.Name)
    return (is_view or is_input) and is_computed_with(store, call.source.local_chain(call.site.spots[0]))


def _purpose(leaf: Leaf | None, brings_graph: bool, in_forward: bool) -> Purpose:
    """Of a write that uses no gradient."""
    if leaf is None:
        return Purpose.UNKNOWN
    if leaf.parameter or parameters.is_trained(leaf):
        # Outside a forward pass, values with a graph are another model's, as in a moving average.
        return Purpose.FORWARD if in_forward and brings_graph else Purpose.SETTING
    if brings_graph and _is_blank(leaf):
        return Purpose.COLLECTING
    if in_forward or (brings_graph and not parameters.has_had_gradient(leaf)):
        return Purpose.FORWARD
    return Purpose.SETTING


def _leaf_behind(operand: Operand) -> Leaf | None:
    return operand.leaf or (operand.base.leaf if operand.base else None)


def _mentions_grad(statement: ast.AST) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr == "grad" for node in ast.walk(statement))


def _is_blank(leaf: Leaf) -> bool:
    """Whether it was made empty, is not trained, and has never had a gradient."""
    if leaf.parameter or parameters.is_trained(leaf) or parameters.has_had_gradient(leaf):
        return False
    op: Op | None = leaf.made
    while op is not None and op.inputs and (op.name in MOVES or op.name == "requires_grad_"):
        op = op.inputs[0]
    return op is not None and op.name in _BLANKS
