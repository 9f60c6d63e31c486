"""The gradient, or the loss, stops being finite."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradsan._findings import Finding, Fix, Place
from gradsan._model.events import Leaf, Op, OptimizerRecord, Trouble, Update
from gradsan._rules import pictures
from gradsan._rules.finding_store import FindingStore
from gradsan._rules.flow import Flow, largest
from gradsan._rules.rule import Rule
from gradsan._source.naming import events, in_iteration
from gradsan._torch import private
from gradsan._watch import tensors
from gradsan._watch.backward_view import BackwardView
from gradsan._watch.recorder import Recorder
from gradsan._words import quoted, steps_option

_AT_ZERO = "keep its argument away from 0, with `.clamp_min(1e-12)` or a small added constant"
_AT_ONE = "keep its argument inside the range, with `.clamp(-1 + 1e-6, 1 - 1e-6)`"
# Operations whose derivative can be infinite where their result is finite: where, and what to do.
_SINGULAR = {
    **dict.fromkeys(("Sqrt", "Rsqrt", "Pow", "Log", "Log2", "Log10", "Reciprocal", "Xlogy"), ("at 0", _AT_ZERO)),
    **dict.fromkeys(("Norm", "LinalgVectorNorm", "Hypot", "Atan2", "Angle", "Cdist"), ("at the origin", _AT_ZERO)),
    **dict.fromkeys(("Acos", "Asin", "Atanh", "Acosh", "Erfinv", "Logit"), ("at the ends of its range", _AT_ONE)),
    **dict.fromkeys(("Std", "StdMean"), ("where all values are equal", "use `(x.var() + 1e-12).sqrt()`")),
    **dict.fromkeys(
        ("LinalgSvd", "LinalgEigh", "LinalgEig"), ("where two eigenvalues are equal", "separate them slightly")
    ),
    "Div": ("where the divisor is 0", "add a small constant to the divisor"),
}
_PROBED = frozenset(_SINGULAR) | set(
    ["Exp", "Expm1", "Log1p", "Cosh", "Sinh", "Tan", "Prod", "Logsumexp", "KlDiv", "CtcLoss"]
)
_MASKED = (
    "a branch that `torch.where` or a mask discards is still differentiated, and 0 times infinity is NaN",
    "make the argument safe before the operation, not the result after it",
)
_SCALER_SKIPS = 30  # more steps in a row than a GradScaler needs to find its scale


@dataclass
class _Pending:
    finding: Finding
    leaves: list[Leaf]
    in_loss: bool
    involved: list[Leaf]  # all the leaves of its pass
    streak: int = 1


class NanGradient(Rule):
    def __init__(self, recorder: Recorder, finding_store: FindingStore) -> None:
        super().__init__(recorder, finding_store)
        self._flow: Flow | None = None
        self._pending: _Pending | None = None
        self._finite_in = 0  # the last turn in which a watched pass was finite
        self._saved_nan: set[int] = set()
        self._smooth: set[type] = set()  # kinds of node that need no probe
        self._reported: set[Leaf] = set()  # whatever meets one of these later is spoiled for the same reason

    def pass_starts(self, view: BackwardView) -> None:
        if view.run.internal or view.run.nested:
            return
        if not self._reported.isdisjoint(view.leaves.values()):
            self._reported.update(view.leaves.values())
            self._flow = None
            return
        graph = view.graph
        everywhere = self._pending is not None or self.tape.troubled >= view.run.moment - 1
        if not view.loss_ops and tensors.is_bad(view.loss_size):  # the pass is about to free these values
            sizes = [(node, tensors.magnitude(tensor)) for node in graph.inner for tensor in graph.saved(node)]
            self._saved_nan = {node for node, size in sizes if size is not None and math.isnan(size)}
            self._saved_nan = self._saved_nan or {node for node, size in sizes if tensors.is_bad(size)}
        if not everywhere and self._smooth.issuperset(map(type, graph.raw)):
            self._flow = Flow(view, ())
            return
        kinds = list(map(type, graph.raw))
        examples = {kind: node for node, kind in enumerate(kinds)}
        probed = {kind for kind, n in examples.items() if graph.operation(n) in _PROBED or graph.is_custom(n)}
        self._smooth |= examples.keys() - probed
        self._flow = Flow(view, [n for n in graph.inner if (everywhere or kinds[n] in probed) and n in view.ran])

    def pass_ended(self, view: BackwardView) -> None:
        if self._flow is None or view.run.internal or view.run.nested:
            return
        flow, self._flow = self._flow, None
        spoiled = [] if view.flows else [node for node, size in view.gradient_sizes.items() if tensors.is_bad(size)]
        in_loss = tensors.is_bad(view.loss_size) and all(output.numel() == 1 for output in view.outputs)
        if not spoiled and not in_loss:
            self._pending, self._finite_in = None, self.recorder.turn
            return
        self.recorder.watch_on()
        leaves = [view.leaves[node] for node in sorted(spoiled, reverse=True) if node in view.leaves]
        if self._pending is None:
            finding = self._between(view) or (
                self._forward(view, leaves) if in_loss else self._backward(view, flow, spoiled, leaves)
            )
            self._pending = _Pending(
                pictures.with_flow(finding, view, flow), leaves, in_loss, list(view.leaves.values())
            )
            return
        self._pending.streak += 1
        self._pending.leaves = leaves
        unguarded = in_loss or not any(leaf.optimizers for leaf in leaves)
        if self._pending.streak >= (_SCALER_SKIPS if not unguarded else 4):
            self._report(self._pending.finding, self._pending.involved)

    def updated(self, update: Update, leaves: Sequence[Leaf]) -> None:
        """It matters once an update applies it: a scaler skips the step, and a program may clean the gradient."""
        pending, optimizer = self._pending, update.optimizer.ref() if update.optimizer else None
        if pending is None or (optimizer is not None and private.skipped_by_scaler(optimizer)):
            return
        if pending.in_loss or any(_is_spoiled(leaf) for leaf in leaves if leaf in pending.leaves):
            self._report(pending.finding, pending.involved)
        elif not set(pending.leaves).isdisjoint(leaves):
            self._pending = None

    def concluded(self, error: BaseException | None) -> None:
        if self._pending is not None and (error is not None or not self.recorder.optimizers):
            self._report(self._pending.finding, self._pending.involved)
        for optimizer_record in list(self.recorder.optimizers.values()):
            self.optimizer_ended(optimizer_record)

    def optimizer_ended(self, optimizer_record: OptimizerRecord) -> None:
        if self.recorder.threads.is_split:
            return  # the thread that runs backward knows more
        if optimizer_record.last is None or not self._reported.isdisjoint(optimizer_record.leaves):
            return
        if spoiled := list(filter(_holds_nan, optimizer_record.leaves)):
            self._report(self._unseen(spoiled, self.names.place(optimizer_record.last.site)), optimizer_record.leaves)

    def _report(self, finding: Finding, spoiled: list[Leaf]) -> None:
        self._reported.update(spoiled)
        self._pending = None
        self.finding_store.add(finding, spoiled)

    def _between(self, view: BackwardView) -> Finding | None:
        spoiled = [leaf for leaf in view.leaves.values() if leaf.update and _holds_nan(leaf)]
        if spoiled:
            return self._unseen(spoiled, self.names.place(view.run.call.site))
        return None

    def _unseen(self, spoiled: list[Leaf], place: Place | None) -> Finding:
        names, last = self.names.leaves(spoiled), self.recorder.turn
        first = max(self._finite_in + 1, self.recorder.finite_loss_in)  # a finite loss may still give a NaN gradient
        if self._finite_in >= last - 1 and self.recorder.watching:
            when, action = (
                f"in the update after a finite gradient, in iteration {self._finite_in:,}",
                "check the optimizer's settings, such as `lr` and `eps`",
            )
        else:
            when = f"between iterations {first:,} and {last:,}, which were not watched closely"
            action = f"to find the operation, run again with {steps_option(first, last)}"
        return Finding(
            kind="nan-gradient",
            severity="warning",
            message=f"{quoted(names, 2) or 'trained tensors'} became NaN {when}",
            name=names[0] if names else None,
            location=place,
            label=f"found to be NaN in iteration {last:,}",
            names=tuple(names),
            fix=Fix("manual", f"they were still finite at the start of iteration {min(first, last):,}", action),
        )

    def _forward(self, view: BackwardView, leaves: list[Leaf]) -> Finding:
        word = "NaN" if view.loss_size is None or math.isnan(view.loss_size) else "infinite"
        first = _first_on_tape(view) if view.loss_ops else _first_in_graph(view, self._saved_nan)
        steps = steps_option(self.recorder.turn, self.recorder.turn)
        if first is None:
            why, action = "the operations that made it were not watched", f"run again with {steps}"
            return self._finding(view, None, f"the loss is {word}", "", leaves, why, action)
        name, trouble = first.name.strip("_"), first.trouble
        if trouble is not None and not trouble.inherited:
            made = "NaN" if trouble.nan else "infinity"
            message = f"the loss is {word}, because `{name}` makes {made}"
            if trouble.reason:
                message += f": {trouble.reason}"
            action = "to keep it finite, mend what this operation is given; `nan_to_num` would only hide it"
            if "overflows" in trouble.reason:
                action = "to keep the values small, lower the learning rate, clip the gradient, or work with logarithms"
            return self._finding(
                view, first, message, f"first {made}", leaves, "the values on the way to it were still usable", action
            )
        why = "no watched operation before it made them, so they come from the data or from an overflow"
        action = (
            "check what enters here with `torch.isfinite(x).all()`; if the loss grew first, lower the learning rate"
        )
        if not view.loss_ops:
            why, action = "this forward pass was not watched", f"to find the operation, run again with {steps}"
        message = f"the loss is {word}: values that are not finite first show at `{name}`"
        return self._finding(view, first, message, "not finite here", leaves, why, action)

    def _backward(self, view: BackwardView, flow: Flow, spoiled: list[int], leaves: list[Leaf]) -> Finding:
        graph = view.graph
        on_the_way = graph.above(spoiled)
        for node, entering in flow.entering.items():
            onward = [
                size
                for child, size in zip(graph.children[node], flow.leaving[node], strict=False)
                if child in on_the_way
            ]
            if not tensors.is_bad(entering) and tensors.is_bad(largest(onward)):
                break
        else:
            if private.compiles_backward():
                why = "compiled autograd runs the whole pass as one operation"
                action = "to find the operation, run once without compiled autograd"
                return self._finding(view, None, "the gradient stops being finite in backward", "", leaves, why, action)
            why = "the loss is finite, and no operation with an infinite derivative was involved"
            return self._finding(
                view,
                None,
                "the gradient overflows in backward",
                "",
                leaves,
                why,
                "clip the gradient, or scale the loss down",
            )
        operation, origin = graph.operation(node), view.origin(node)
        name = operation.lower() if not graph.is_custom(node) else operation
        sources = []
        if origin is not None:
            sources = [op for op in (origin, *origin.inputs) if op.trouble]
        if sources:
            reason = sources[0].trouble.reason if sources[0].trouble and sources[0] is origin else ""
            message = f"`{name}` makes the gradient NaN, from a value that is not finite and was masked afterwards"
            why, action = _MASKED
            if reason:
                why += f"; in the forward pass {reason}"
        elif operation in _SINGULAR:
            where, action = _SINGULAR[operation]
            message = (
                f"`{name}` makes the gradient {'NaN' if math.isnan(largest(onward)) else 'infinite'}: "
                f"it has no derivative {where}"
            )
            why = (
                "the loss is finite, and so is the gradient that enters this operation; "
                "masking its result does not help"
            )
        else:
            message = f"the backward of `{name}` makes the gradient stop being finite"
            why, action = "the gradient that enters it is finite", "check the values that this operation gets"
        return self._finding(view, origin, message, "the gradient stops being finite here", leaves, why, action)

    def _finding(
        self, view: BackwardView, op: Op | None, message: str, label: str, leaves: list[Leaf], why: str, action: str
    ) -> Finding:
        run, named = view.run, self.names.assigned(op.site if op else None)
        spoiled = self.names.leaves(leaves)
        names = [*([named.name] if named.name and named.store else []), *spoiled]
        location, needed = self.names.place(op.site) if op else None, self.names.place(run.call.site)
        when = in_iteration(run.iteration) if location is None else ""  # the other label says it otherwise
        harm = (
            f"the gradient of {quoted(spoiled, 2)} is not finite, and an update spreads that"
            if spoiled
            else "the gradients stay finite, but the loss tells nothing"
        )
        return Finding(
            kind="nan-gradient",
            severity="warning",
            message=message,
            name=names[0] if names else None,
            location=location or needed,
            names=tuple(names),
            events=events(
                ("spoiled", location, run.iteration, label + in_iteration(run.iteration)),
                ("needed", needed, run.iteration, "backpropagated" + when),
            ),
            notes=(harm,),
            fix=Fix("manual", why, action),
        )


def _first_on_tape(view: BackwardView) -> Op | None:
    """Follow values that are not finite from the loss back to the operation that made the first."""
    found: set[Op] = set()
    stack, seen = list(view.loss_ops), set(view.loss_ops)
    while stack:
        op = stack.pop()
        if op.trouble is None:
            size = None if op.checked or op.result is None else tensors.magnitude(op.result.get())
            if op.checked or (size is not None and not tensors.is_bad(size)):
                continue
            found.update([op] if size is not None and math.isnan(size) else [])
        else:
            found.add(op)
        if op.trouble is None or op.trouble.inherited or op.trouble.from_infinity:
            stack += [source for source in op.inputs if source not in seen]
            seen.update(op.inputs)
    ordered = [op for op in view.recorder.tape.recent if op in found]
    return next((op for op in ordered if op.trouble and not op.trouble.inherited), ordered[0] if ordered else None)


def _first_in_graph(view: BackwardView, spoiled: set[int]) -> Op | None:
    """The forward pass was not watched, but the graph keeps its shapes and many of its values."""
    graph = view.graph
    for node in sorted(graph.inner, key=graph.seq.__getitem__):
        empty = [shape for child in graph.children[node] for shape in graph.shapes(child) if 0 in shape]
        if empty and graph.operation(node) in ("Mean", "MseLoss", "NllLoss") and (origin := view.origin(node)):
            reason = f"it averages over an empty argument, of shape {list(empty[0])}"
            return replace(origin, trouble=Trouble(True, reason, inherited=False))
        if node in spoiled and (origin := view.origin(node)):
            return replace(origin, trouble=None)
    return None


def _holds_nan(leaf: Leaf) -> bool:
    return math.isnan(tensors.magnitude(leaf.ref.get()) or 0)


def _is_spoiled(leaf: Leaf) -> bool:
    tensor = leaf.ref.get()
    return tensor is not None and (tensors.is_bad(tensors.magnitude(tensor.grad)) or _holds_nan(leaf))
