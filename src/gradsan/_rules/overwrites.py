"""A saved value has changed before backward. Find the tensor and the writer, and then the kind."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace

from torch import Tensor

from gradsan._findings import Finding
from gradsan._model.events import Leaf, Update, Write
from gradsan._rules import inplace_overwrite, shared_forward, stepped_weights
from gradsan._rules.lifetimes import Lifetimes
from gradsan._torch import private
from gradsan._watch import tensors
from gradsan._watch.backward_view import BackwardView

_COMPLAINT = re.compile(r"\[[\w.]+ \[([\d, ]*)\]\].*?is at version (\d+); expected version (\d+)", re.S)


@dataclass(frozen=True)
class Complaint:
    shape: tuple[int, ...]
    version: int
    expected: int


@dataclass(frozen=True)
class _Overwrite:
    node: int | None  # None where the node does not show what it saved
    complaint: Complaint
    address: int | None
    leaf: Leaf | None


def explain_overwritten(view: BackwardView, error: RuntimeError) -> list[Finding]:
    """Why "modified by an inplace operation" was raised."""
    graph = view.graph
    if (complaint := parse_complaint(str(error))) is None:
        return []
    view.recorder.tape.locate(graph.leaves.values(), view.leaves.values())
    found = [
        _identify(view, node, other, tensor)
        for node in sorted(view.ran - graph.leaves.keys(), key=graph.seq.__getitem__, reverse=True)
        for tensor, text in private.overwritten(graph.raw[node])
        if (other := parse_complaint(text)) and (tensor is None or private.version(tensor) == other.version)
    ]
    main = next((one for one in found if one.complaint == complaint), None) or _identify(view, None, complaint, None)
    write, update = _write(view, main), _update(view, main)
    if write is not None and update is not None and write.op.site is not update.site and write.op.seq <= update.seq:
        update = None
    if main.node is not None:
        change = update or (write.op if write else None)
        if older := Lifetimes(view, {main.node}, "overwritten", change).findings():
            return older
    if update is None and write is not None and (weights := _updated_by_hand(view, main, write)):
        main, update = replace(main, leaf=weights), Update(write.op.site, write.op.seq, write.op.moment, None, None)
    if update is not None and main.node is not None and main.leaf is not None:
        stamp = graph.stamps.get(main.node)
        shared = [view.leaves[node] for node in graph.below([main.node]) if node in view.leaves]
        if stamp is not None and shared_forward.stray_pass(view, stamp.last, shared) == "second":
            return [shared_forward.finding(view, {main.node}, set(graph.stamps) & view.ran)]
        leaves = [one.leaf for one in found if one.leaf and _update(view, one)]
        return [stepped_weights.finding(view, main.node, [main.leaf, *leaves], update, raised=True)]
    return inplace_overwrite.findings(view, main.node, main.address, complaint.shape, write)


def parse_complaint(text: str) -> Complaint | None:
    match = _COMPLAINT.search(text)
    return match and Complaint(tuple(map(int, re.findall(r"\d+", match[1]))), int(match[2]), int(match[3]))


def _identify(view: BackwardView, node: int | None, complaint: Complaint, tensor: object) -> _Overwrite:
    """Where torch does not hand out the changed tensor, its version and size single it out."""
    tape, graph = view.recorder.tape, view.graph
    if tensors.is_tensor(tensor):
        return _Overwrite(node, complaint, tensors.address(tensor), tape.leaf_sharing(tensor))  # type: ignore[arg-type]
    near = list(graph.leaves)
    if node is not None:  # its arguments, and those of a view among them
        near = [child for parent in (node, *graph.children[node]) for child in graph.children[parent]]
    for other in near:
        leaf = graph.leaves.get(other)
        if leaf is not None and (private.version(leaf), leaf.numel()) == (
            complaint.version,
            math.prod(complaint.shape),
        ):
            return _Overwrite(node, complaint, tensors.address(leaf), view.leaves[other])
    writes = [write for write in tape.writes if write.version == complaint.version]
    writes = [write for write in writes if node is None or write.op.end > graph.seq[node]]
    alike = [write for write in writes if math.prod(write.shape) == math.prod(complaint.shape)] or writes
    alike = [write for write in alike if sorted(write.shape) == sorted(complaint.shape)] or alike  # as if transposed
    if not alike and node is not None:
        return _Overwrite(node, complaint, lookalike(view.recorder.search().tensors, complaint), None)
    return _Overwrite(node, complaint, alike[-1 if node is None else 0].address if alike else None, None)


def lookalike(live: list[Tensor], complaint: Complaint) -> int | None:
    """The address of the one live tensor that has the version and shape complained of."""
    wanted = complaint.version, sorted(complaint.shape)
    plain = (tensor for tensor in live if type(tensor) in tensors.PLAIN and not tensor.is_nested)
    addresses = {tensors.address(one) for one in plain if (private.version(one), sorted(one.shape)) == wanted}
    return addresses.pop() if len(addresses) == 1 else None


def _updated_by_hand(view: BackwardView, overwrite: _Overwrite, write: Write) -> Leaf | None:
    """The parameter, if the write is a step of training, such as an average or a reload, and not a forward pass."""
    if write.op.live or any(spot.code.co_name == "forward" for spot in write.op.site.spots):
        return None
    return inplace_overwrite.parameter_at(view, overwrite.address)


def _write(view: BackwardView, overwrite: _Overwrite) -> Write | None:
    """The first write to that memory after it was saved."""
    writes = [
        write
        for write in view.recorder.tape.writes
        if overwrite.address and write.address == overwrite.address and write.version > overwrite.complaint.expected
    ]
    if overwrite.node is None:
        return next((write for write in reversed(writes) if write.version == overwrite.complaint.expected + 1), None)
    return next((write for write in writes if write.op.end > view.graph.seq[overwrite.node]), None)


def _by_hand(view: BackwardView, overwrite: _Overwrite) -> Update | None:
    update = overwrite.leaf.update if overwrite.leaf else None
    return update if update and overwrite.node is not None and update.seq > view.graph.seq[overwrite.node] else None


def _update(view: BackwardView, overwrite: _Overwrite) -> Update | None:
    """The first update of that leaf after it was saved."""
    leaf = overwrite.leaf
    if leaf is None or overwrite.node is None:
        return None
    later = (update for update in view.recorder.updates if update.seq > view.graph.seq[overwrite.node])
    return next((update for update in later if update.optimizer in leaf.optimizers), None) or _by_hand(view, overwrite)
