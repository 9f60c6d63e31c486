"""Checkpoints, compiled code, DDP and transforms, where they meet something that they do not support."""

from __future__ import annotations

import ast

from gradsan._findings import Place
from gradsan._kinds.recompute_mismatch import Difference, RecomputedOtherwise
from gradsan._kinds.unsupported_combination import Combination, ReadyTwice, WriteInTransform
from gradsan._model.errors import Detail, metadata_in
from gradsan._rules.refusals.call import RefusedCall, RefusedPass
from gradsan._rules.refusals.derivatives import compiled_call
from gradsan._source.syntax import last_word

_REENTRANT_NODE = "CheckpointFunction"
_REENTRANT_OPERATION = "checkpoint"
_CHECKPOINTS = ("checkpoint", "checkpoint_sequential")


def _reentrant(call: RefusedPass) -> int | None:
    return call.newest(lambda node: call.graph.operation(node) == _REENTRANT_NODE)


def _only_checkpoint(call: RefusedPass, with_keyword: str | None = None) -> Place | None:
    """A checkpoint that is not reentrant has no node. It shows in the stacks of the operations inside it."""
    sites = filter(None, set(map(call.view.site_of, call.graph.inner)))
    places = set()
    for spot in {spot for site in sites for spot in site.spots if not spot.library}:
        node = call.source.node(spot)
        if not isinstance(node, ast.Call) or last_word(node.func) not in _CHECKPOINTS:
            continue
        if with_keyword is None or with_keyword in (given.arg for given in node.keywords):
            places.add(call.source.place(spot))
    return places.pop() if len(places) == 1 else None


def reentrant_with_inputs(call: RefusedPass) -> Combination:
    return Combination(raised=call.place, error=call.error, feature=call.place_of(_reentrant(call)))


def reentrant_without_graph(call: RefusedPass) -> Combination:
    places = {call.place_of(node) for node in call.graph.inner if call.graph.operation(node) == _REENTRANT_NODE}
    return Combination(raised=call.place, error=call.error, feature=places.pop() if len(places) == 1 else None)


def selective_twice(call: RefusedPass) -> Combination:
    return Combination(raised=call.place, error=call.error, feature=_only_checkpoint(call, "context_fn"))


def donated_buffers(call: RefusedPass) -> Combination:
    op = compiled_call(call)
    return Combination(raised=call.place, error=call.error, feature=call.names.place(op.site) if op else None)


def ready_twice(call: RefusedPass) -> ReadyTwice:
    """The second gradient may come from the pass that a checkpoint runs, whose graph is that of the inside."""
    run = call.view.run
    ops = call.timeline.origins.since(call.view.previous_end)
    places = {call.names.place(op.site) for op in ops if op.name == _REENTRANT_OPERATION}
    return ReadyTwice(
        raised=call.place,
        parameter=call.detail(Detail.READY_TWICE) or None,
        is_reentrant=run.nested or _reentrant(call) is not None,
        checkpoint=places.pop() if len(places) == 1 else None,
    )


def in_transform(call: RefusedCall) -> Combination:
    return Combination(raised=call.place, error=call.error)


def write_in_transform(call: RefusedCall) -> WriteInTransform:
    return WriteInTransform(raised=call.place, layer=call.operands.layer)


def recomputed_otherwise(call: RefusedPass) -> RecomputedOtherwise:
    difference = _difference(call.detail(Detail.SAVED_FIRST), call.detail(Detail.SAVED_AGAIN))
    return RecomputedOtherwise(raised=call.place, checkpoint=_only_checkpoint(call), difference=difference)


def _difference(first: str, second: str) -> Difference | None:
    if first.isdigit() and second.isdigit():
        return Difference("count", first, second)
    before, after = metadata_in(first), metadata_in(second)
    differing = (what for what in before if what in after and before[what] != after[what])
    return next((Difference(what, before[what], after[what]) for what in differing), None)
