"""A saved value has changed before backward. Find the tensor and the writer, and then the kind."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import islice

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Evidence
from gradsan._kinds.inplace_overwrite import Overwrite
from gradsan._model.backward_view import BackwardView
from gradsan._model.errors import Complaint
from gradsan._model.events import Leaf, Update, Write
from gradsan._model.inspector import Inspector, TensorId
from gradsan._rules import stepped_weights
from gradsan._rules.inplace_overwrite import Overwriting
from gradsan._rules.lifetimes import Lifetimes
from gradsan._rules.shared_forward import Sharing, stray_pass
from gradsan._rules.stepped_weights import Stepped

# Of the other changed tensors, so many are traced to their writes, and so many of those lines are reported.
_MOST_TRACED = 32
_MOST_OTHER_LINES = 3
_RESCALING = "embedding"


@dataclass(frozen=True)
class _Changed:
    node: int | None  # None where the node does not show what it saved
    complaint: Complaint
    address: int | None
    leaf: Leaf | None = None


class Overwrites:
    def __init__(self, evidence: Evidence, view: BackwardView) -> None:
        self._evidence = evidence
        self._inspector = evidence.inspector
        self._timeline = evidence.timeline
        self._view = view
        self._graph = view.graph

    def explain(self, complaint: Complaint) -> list[Diagnosis]:
        graph = self._graph
        found = [
            self._identify(node, other, tensor)
            for node in reversed(graph.by_age(graph.without_leaves(self._view.ran)))
            for tensor, other in self._inspector.overwritten(graph, node)
        ]
        main = next((one for one in found if one.complaint == complaint), None) or self._identify(None, complaint, None)
        write, update = self._write(main), self._update(main)
        if write is not None and update is not None and write.op.site is not update.site and write.op.seq <= update.seq:
            update = None  # the write came first
        if main.node is not None:
            change = update or (write.op if write else None)
            if older := Lifetimes(self._evidence, self._view, {main.node}, "overwritten", change).diagnoses():
                return older
            leaf = main.leaf
            if update is None and write is not None and (leaf := self._updated_by_hand(main, write)):
                update = Update(write.op.site, write.op.seq, write.op.moment, None, None)
            if update is not None and leaf is not None:
                return [self._stepped([Stepped(main.node, leaf, update), *self._all_stepped(found)])]
        write = write or self._hidden_write(main) or self._write_in_checkpoint(main)
        others = self._other_overwrites(found, write) if write else []
        return self._overwriting(main, found, write).diagnoses(complaint.shape, others)

    def _overwriting(self, changed: _Changed, found: list[_Changed], write: Write | None) -> Overwriting:
        alike = [one.node for one in found if changed.address is not None and one.address == changed.address]
        nodes = [node for node in dict.fromkeys([changed.node, *alike]) if node is not None]
        if changed.node is None:
            nodes = []
        return Overwriting(self._evidence, self._view, nodes, changed.address, write)

    def _other_overwrites(self, found: list[_Changed], main: Write) -> list[Overwrite]:
        """One for each further line at which the same backward would fail, once the first is repaired."""
        by_memory = {one.address: one for one in found if one.leaf is None and one.address != main.address}
        lines = {_line_of(main)}
        others: list[Overwrite] = []
        for changed in islice(by_memory.values(), _MOST_TRACED):
            write = self._write(changed)
            if write is not None and _line_of(write) not in lines and len(others) < _MOST_OTHER_LINES:
                lines.add(_line_of(write))
                others.append(self._overwriting(changed, found, write).watched(changed.complaint.shape))
        return others

    def _hidden_write(self, changed: _Changed) -> Write | None:
        """An embedding with `max_norm` rescales its weight, and nothing about the call shows a write."""
        if changed.node is None or changed.leaf is None:
            return None
        later = [
            op for op in self._timeline.ops if op.seq > self._graph.seq[changed.node] and changed.leaf in op.leaves
        ]
        lookups = [op for op in later if op.name == _RESCALING]
        complaint = changed.complaint
        if not lookups or len(lookups) != complaint.version - complaint.expected:
            return None
        return Write(lookups[0], changed.address, complaint.expected + 1, complaint.shape)

    def _write_in_checkpoint(self, changed: _Changed) -> Write | None:
        """A rerun during backward is not taped. The first run was, and has made the same writes."""
        if not self._view.run.nested:
            return None
        complaint = changed.complaint
        writes = [
            write
            for write in self._timeline.writes
            if write.op.function is not None
            and write.op.seq >= self._view.previous_end
            and (write.version, write.shape) == (complaint.expected + 1, complaint.shape)
        ]
        if changed.node is not None and len(set(map(_line_of, writes))) > 1:
            operation = self._graph.operation(changed.node).lower()
            writes = [one for one in writes if any(op.name.replace("_", "") == operation for op in one.op.inputs[:1])]
        return writes[-1] if len(set(map(_line_of, writes))) == 1 else None

    def _all_stepped(self, found: list[_Changed]) -> list[Stepped]:
        changes = []
        for one in found:
            if one.node is not None and one.leaf is not None and (own := self._update(one)):
                changes.append(Stepped(one.node, one.leaf, own))
        return changes

    def _stepped(self, changes: list[Stepped]) -> Diagnosis:
        """If the pass had no business with those weights, the fault is that it shares their graph."""
        view, graph = self._view, self._graph
        stepped = changes[0]
        stamp = graph.stamps.get(stepped.node)
        shared = view.leaves_among(graph.below([stepped.node]))
        if stamp is not None and stray_pass(view, stamp.last, shared) == "second":
            return Sharing(self._evidence, view, {stepped.node}, view.ran.intersection(graph.stamps)).diagnosis()
        return stepped_weights.diagnosis(self._evidence, view, changes, raises=True)

    def _identify(self, node: int | None, complaint: Complaint, tensor: TensorId | None) -> _Changed:
        """Where torch does not hand out the changed tensor, its version and size single it out."""
        inspector = self._inspector
        if tensor is not None:
            return _Changed(node, complaint, inspector.address(tensor), inspector.leaf_sharing(tensor))
        for leaf in self._leaves_near(node):
            if (tensor := inspector.tensor_of(leaf)) is not None:
                facts = inspector.describe(tensor)
                if facts.version == complaint.version and facts.numel == math.prod(complaint.shape):
                    return _Changed(node, complaint, inspector.address(tensor), leaf)
        if writes := self._fitting_writes(node, complaint):
            return _Changed(node, complaint, writes[-1 if node is None else 0].address)
        if node is None:
            return _Changed(node, complaint, None)
        return _Changed(node, complaint, lookalike(inspector, inspector.search().tensors, complaint))

    def _leaves_near(self, node: int | None) -> list[Leaf]:
        """The node's arguments, and those of a view among them."""
        leaves, children = self._view.leaves, self._graph.children
        if node is None:
            return list(leaves.values())
        near = [child for parent in (node, *children[node]) for child in children[parent]]
        return [leaves[other] for other in near if other in leaves]

    def _fitting_writes(self, node: int | None, complaint: Complaint) -> list[Write]:
        writes = [write for write in self._timeline.writes if write.version == complaint.version]
        if node is not None:
            writes = [write for write in writes if write.op.end > self._graph.seq[node]]
        same_size = [write for write in writes if math.prod(write.shape) == math.prod(complaint.shape)]
        # What is saved may be a transposed view of what is written.
        same_shape = [write for write in same_size if sorted(write.shape) == sorted(complaint.shape)]
        return same_shape or same_size or writes

    def _updated_by_hand(self, changed: _Changed, write: Write) -> Leaf | None:
        """The parameter, if the write is a step of training, such as an average or a reload, and no forward pass."""
        inspector = self._inspector
        if write.op.live or any(spot.is_forward for spot in write.op.site.spots):
            return None
        for tensor in inspector.search().tensors:
            if inspector.address(tensor) == changed.address and inspector.describe(tensor).is_parameter:
                return inspector.account(tensor)
        return None

    def _write(self, changed: _Changed) -> Write | None:
        """The first write to that memory after it was saved."""
        if changed.address is None:
            return None
        saved_at = changed.complaint.expected
        writes = [one for one in self._timeline.writes if one.address == changed.address and one.version > saved_at]
        if changed.node is None:
            return next((write for write in reversed(writes) if write.version == saved_at + 1), None)
        return next((write for write in writes if write.op.end > self._graph.seq[changed.node]), None)

    def _update(self, changed: _Changed) -> Update | None:
        """The first update of that leaf after it was saved."""
        leaf = changed.leaf
        if leaf is None or changed.node is None:
            return None
        saved = self._graph.seq[changed.node]
        steps = [update for update in self._timeline.updates if update.optimizer in leaf.optimizers]
        return next((update for update in (*steps, leaf.update) if update and update.seq > saved), None)


def _line_of(write: Write) -> object:
    return next(((spot.code, spot.line) for spot in write.op.site.spots), None)


def lookalike(inspector: Inspector, live: list[TensorId], complaint: Complaint) -> int | None:
    """The address of the one live tensor that has the version and shape complained of."""
    addresses = set()
    for tensor in live:
        facts = inspector.describe(tensor)
        fits = facts.shape is not None and sorted(facts.shape) == sorted(complaint.shape)
        if fits and facts.version == complaint.version:
            addresses.add(inspector.address(tensor))
    return addresses.pop() if len(addresses) == 1 else None
