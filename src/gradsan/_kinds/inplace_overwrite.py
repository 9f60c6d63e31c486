"""An in-place operation changes a value that backward needs."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradsan._engine.diagnosis import Facts, Kind
from gradsan._engine.vocabulary import Vocabulary, When, event, line_of, named
from gradsan._findings import Finding, Fix, Place
from gradsan._model.operations.values import HIDDEN_WRITERS
from gradsan._source import syntax
from gradsan._source.stores import Store
from gradsan._words import quoted

KIND = Kind("inplace-overwrite", "an in-place operation changes a value that backward needs", rank=60)
# These methods have no form that returns a new tensor.
_ONLY_IN_PLACE = ("copy_", "fill_")


@dataclass(frozen=True, kw_only=True)
class Overwrite(Facts):
    kind = KIND

    name: str | None
    shape: Sequence[int] | None = ()  # None where it is not known
    saved: Place | None = None
    saved_by: str | None = None  # the operation
    written: Place | None
    caller: Place | None = None  # the user's own line, where the write is a library's
    needed: Place | None
    iteration: int | None = None
    store: Store | None = None  # the statement that writes
    writer: str | None = None  # the operation that writes, if it was seen
    builds_graph: bool = False  # whether that is recorded
    under_no_grad: bool = False
    is_parameter: bool = False
    needed_in: When = None  # where that is not the iteration of the write
    by_option: bool = False  # whether an operation of unknown name is given `inplace=True`
    may_lack_other_form: bool = False  # whether the write may have no form that returns a new tensor

    @property
    def subject(self) -> str:
        if self.shape is None:
            return named(self.name)
        return named(self.name, f"a tensor of shape {list(self.shape)}")

    def worded(self, words: Vocabulary) -> Finding:
        notes = []
        if self.under_no_grad:
            notes.append("`torch.no_grad()` does not help: it stops recording, not the overwriting")
        notes.append("writing through `.data` would silence the error, and give wrong gradients")
        saved = f"saved for backward by `{self.saved_by}`" if self.saved_by else "saved for backward"
        caller = self.caller if self.caller != self.written else None
        return self.finding(
            f"{self.subject} is changed in place, but backward needs its earlier value",
            [self.name],
            self.written or self.saved or self.needed,
            events=[
                event("built", self.saved, self.iteration, saved),
                event("overwritten", self.written, self.iteration, "overwritten"),
                event("called", caller, self.iteration, "called from here"),
                words.dated("needed", self.needed, self.needed_in or self.iteration, "needed"),
            ],
            notes=notes,
            fixes=self._fixes(),
        )

    def _fixes(self) -> list[Fix]:
        if self.is_parameter and self.writer is None and self.store is None:
            why = "it is a parameter, so the write is most likely an update, an average or a reload"
            return [Fix("reorder", why, "to finish with the graph first, change it only after backward")]
        why = "the forward pass computes the same values, at the cost of one more tensor"
        fixes = [Fix("out-of-place", why, f"to leave the saved value alone, {self._out_of_place()}")]
        if self.writer is not None and not self.builds_graph and self.saved is not None:
            line = line_of(self.saved, self.written)
            fixes.append(
                Fix("copy", "", f"if {self.subject} must stay the same tensor, use a `.clone()` of it in {line}")
            )
            fixes.append(Fix("reorder", "", "if nothing reads it before then, do the write after backward"))
        return fixes

    def _out_of_place(self) -> str:
        name, store = self.name, self.store
        if store is not None:
            node = store.node
            if isinstance(store.target, ast.Subscript):
                return (
                    f"write into a copy (`{name} = {name}.clone()` first), or collect the parts and `torch.stack` them"
                )
            if isinstance(node, ast.AugAssign):
                return (
                    f"write `{syntax.text(node.target)} = {syntax.text(ast.BinOp(node.target, node.op, node.value))}`"
                )
            method = node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else None
            if method is not None and method not in _ONLY_IN_PLACE:
                return f"call `{method.removesuffix('_')}` instead of `{method}`, and use its result"
            return f"assign a new tensor to `{name}`"
        if self.by_option:
            return "drop `inplace=True` from the operation that is applied here"
        if self.may_lack_other_form:
            return f"give {line_of(self.saved, self.written)} a `.clone()` of it, or write to a copy"
        if self.writer in HIDDEN_WRITERS:
            return f"give the earlier use a copy: `{name}.clone()`"
        if self.writer is not None and not self.writer.endswith("__"):
            return f"give this `{self.writer.strip('_')}` `inplace=False`"
        return "use the operation's form that returns a new tensor"


@dataclass(frozen=True)
class LeafWritten(Facts):
    """PyTorch refuses the write itself."""

    kind = KIND

    name: str | None
    written: Place | None

    def worded(self, words: Vocabulary) -> Finding:
        why = "an update of a trained tensor is not meant to be part of any graph"
        note = (
            "assigning the result to the same name is no repair: the name would no longer be a leaf, and get no `.grad`"
        )
        return self.finding(
            f"{named(self.name)} is trained, and is changed in place while operations are recorded",
            [self.name],
            self.written,
            label="written here",
            notes=[note],
            fixes=[
                Fix("update-in-place", why, "to change the tensor itself, do it inside `with torch.no_grad():`"),
                Fix("out-of-place", "", "if this is part of the forward pass, work on a `.clone()`"),
            ],
        )


@dataclass(frozen=True, kw_only=True)
class UnmarkedWrite(Facts):
    """A write that torch does not notice."""

    kind = KIND

    name: str | None
    by_numpy: bool  # into memory that the tensor shares; otherwise through `.data`
    location: Place | None  # of the write, or of the tensor's use if NumPy wrote
    saved: Place | None
    needed: Place | None
    iteration: int

    def worded(self, words: Vocabulary) -> Finding:
        if self.by_numpy:
            message = f"{named(self.name)} shares memory with an array that is changed before backward"
            why = "`from_numpy` and `as_tensor` do not copy"
            fix = Fix("copy", why, "to keep its values, make it with `torch.tensor(array)`")
            written = None
        else:
            message = f"{named(self.name)} is changed through `.data`, but backward needs its earlier value"
            why = "`.data` only hides the write from autograd"
            fix = Fix("reorder", why, "to finish with the graph first, write after backward")
            written = self.location
        return self.finding(
            message,
            [self.name],
            self.location,
            events=[
                event("built", self.saved, self.iteration, "saved for backward"),
                event("overwritten", written, self.iteration, "overwritten"),
                event("needed", self.needed, self.iteration, "finds other values"),
            ],
            notes=[
                "nothing raises, because torch does not see this write; the gradient is computed from the new values"
            ],
            fixes=[fix],
        )


@dataclass(frozen=True, kw_only=True)
class BufferBroadcast(Facts):
    """DistributedDataParallel is the writer."""

    kind = KIND

    buffers: Sequence[str]  # it is one of these
    saved: Place | None
    by_batch_norm: bool
    written: Place | None
    needed: Place | None
    iteration: int
    raises: bool

    def worded(self, words: Vocabulary) -> Finding:
        is_known = len(self.buffers) == 1
        subject = f"the buffer `{self.buffers[0]}`" if is_known else f"one of the buffers {quoted(self.buffers)}"
        notes = ["DistributedDataParallel copies rank 0's buffers over every rank's as each forward call starts"]
        if not self.raises:
            notes.append("nothing raises: backward uses rank 0's values, and this rank's forward pass used others")
        finding = self.finding(
            f"DDP's broadcast overwrites {subject}, but backward needs its earlier value",
            self.buffers,
            self.written,
            events=[
                event("built", self.saved, self.iteration, "saved for backward by an earlier forward call"),
                event(
                    "overwritten", self.written, self.iteration, "overwritten by the broadcast that starts this call"
                ),
                words.dated("needed", self.needed, self.iteration, "needed"),
            ],
            notes=notes,
            fixes=[
                self._first_fix(),
                Fix("manual", "", "if each rank may keep buffers of its own, give DDP `broadcast_buffers=False`"),
                Fix("manual", "", "if the inputs can share a batch, `torch.cat` them and call the model once"),
            ],
        )
        return finding if is_known else replace(finding, name=None)

    def _first_fix(self) -> Fix:
        if self.by_batch_norm:
            action = "to leave the statistics alone, run the later calls of an iteration through `model.module`"
            return Fix("manual", "only DDP's own call broadcasts, and one such call prepares the averaging", action)
        line = line_of(self.saved, self.written) if self.saved else "the forward pass"
        why = "the forward pass computes the same values, and the buffers stay in step across ranks"
        return Fix("copy", why, f"to keep the saved value, use a `.clone()` of the buffer in {line}")
