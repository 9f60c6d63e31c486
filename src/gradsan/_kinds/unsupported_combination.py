"""Two features of torch's are used together, and one rules out the other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from gradsan._engine.diagnosis import Kind
from gradsan._engine.vocabulary import Vocabulary, event, named
from gradsan._findings import Finding, Fix, Place
from gradsan._kinds.refusals import ONCE_UNEXPLAINED, Refusal
from gradsan._model.errors import Error

KIND = Kind("unsupported-combination", "two features of torch's are used together, and one rules out the other", 270)
_NOT_REENTRANT = "pass `use_reentrant=False` to the checkpoint"
_ONE_PASS = "add the losses up, and call backward once"


class _Wording(NamedTuple):
    message: str
    feature: str  # said of the line that uses the first feature
    refused: str
    fixes: tuple[Fix, ...]


_WORDINGS = {
    Error.REENTRANT_WITH_INPUTS: _Wording(
        "a reentrant checkpoint is crossed by a pass that differentiates for chosen tensors",
        "checkpointed here",
        "asks for some gradients only",
        (Fix("manual", "a reentrant one runs a whole backward of its own", _NOT_REENTRANT),),
    ),
    Error.REENTRANT_WITHOUT_GRAPH: _Wording(
        "a reentrant checkpoint wraps a function none of whose results has a graph",
        "checkpointed here",
        "runs it again",
        (
            Fix("manual", "", f"if nothing in it is trained, {_NOT_REENTRANT}"),
            Fix("reconnect", "", "if gradients should flow through it, remove the `detach` or `no_grad` in it"),
        ),
    ),
    Error.SELECTIVE_TWICE: _Wording(
        "a selective checkpoint is crossed by a second backward pass",
        "checkpointed here",
        "crosses it again",
        (
            Fix("manual", "it gives up what it has stored in the first pass, retained or not", "drop its `context_fn`"),
            Fix("merge-backward", "", f"if no update comes between the passes, {_ONE_PASS}"),
        ),
    ),
    Error.DONATED_BUFFERS: _Wording(
        "compiled code reuses the memory of what it has saved, and this pass keeps the graph",
        "compiled code is called here",
        "keeps the graph",
        (
            Fix("manual", "", "set `torch._functorch.config.donated_buffer = False` before the first compiled call"),
            Fix("drop-retain", "", "if the graph is not used again, drop `retain_graph=True`"),
        ),
    ),
    Error.BACKWARD_IN_TRANSFORM: _Wording(
        "`backward` is called inside a transform of `torch.func`",
        "",
        "called here",
        (Fix("manual", "", "return the value instead: `torch.func.grad` differentiates what the function returns"),),
    ),
    Error.FLAG_IN_TRANSFORM: _Wording(
        "`requires_grad` is set inside a transform of `torch.func`",
        "",
        "set here",
        (Fix("manual", "", "remove it, and take any inner derivative with `torch.func.grad` or `jacrev`"),),
    ),
    Error.CHECKPOINT_IN_TRANSFORM: _Wording(
        "a checkpoint, or another hook on saved tensors, is used with a transform of `torch.func`",
        "",
        "used here",
        (Fix("manual", "only memory is at stake", "run the transformed function without it"),),
    ),
}


@dataclass(frozen=True, kw_only=True)
class Combination(Refusal):
    kind = KIND
    former_kind = ONCE_UNEXPLAINED

    error: Error
    feature: Place | None = None

    @property
    def is_traced(self) -> bool:
        return self.feature is not None or not _WORDINGS[self.error].feature

    def worded(self, words: Vocabulary) -> Finding:
        wording = _WORDINGS[self.error]
        events = [event("built", self.feature, None, wording.feature)]
        return self.told(wording.message, wording.refused, wording.fixes, location=self.feature, events=events)


@dataclass(frozen=True, kw_only=True)
class ReadyTwice(Refusal):
    kind = KIND
    former_kind = ONCE_UNEXPLAINED

    parameter: str | None
    is_reentrant: bool  # whether a pass runs inside this one
    checkpoint: Place | None

    def worded(self, words: Vocabulary) -> Finding:
        if self.is_reentrant:
            why = "each reentrant checkpoint runs a backward of its own, which DDP takes for the last"
            fixes = [Fix("manual", why, "pass `use_reentrant=False` to each checkpoint")]
        else:
            fixes = [
                Fix("merge-backward", "", f"if one forward call serves several backward passes, {_ONE_PASS}"),
                Fix("manual", "", "if it is used outside the wrapped module's `forward`, move that use inside"),
            ]
        return self.told(
            f"DDP receives two gradients for {named(self.parameter, 'a parameter')} in one iteration",
            "delivers the second",
            fixes,
            names=[self.parameter],
            location=self.checkpoint,
            events=[event("built", self.checkpoint, None, "a reentrant checkpoint")],
        )


@dataclass(frozen=True, kw_only=True)
class WriteInTransform(Refusal):
    kind = KIND

    layer: str | None

    def worded(self, words: Vocabulary) -> Finding:
        fixes = [Fix("out-of-place", "", "make a new tensor instead, and return it if it is needed outside")]
        writer = "this line"
        if self.layer is not None and "Norm" in self.layer:
            writer = f"a `{self.layer}` in training mode"
            action = "to use each batch's statistics alone, call `torch.func.replace_all_batch_norm_modules_(model)`"
            fixes = [Fix("manual", "", action), Fix("manual", "", "to use the running statistics, call `model.eval()`")]
        return self.told(
            f"inside a transform of `torch.func`, {writer} writes to a tensor from outside", "written", fixes
        )


@dataclass(frozen=True, kw_only=True)
class Nondeterministic(Refusal):
    kind = KIND
    former_kind = ONCE_UNEXPLAINED

    kernel: str
    built: Place | None  # the forward call, if it is its derivative that raises

    def worded(self, words: Vocabulary) -> Finding:
        return self.told(
            f"deterministic algorithms are demanded, and `{self.kernel}` has none",
            "raised",
            [
                Fix("manual", "", "to allow it, call `torch.use_deterministic_algorithms(True, warn_only=True)`"),
                Fix("manual", "", "if runs must agree to the bit, compute this step with other operations"),
            ],
            location=self.built,
            events=[event("built", self.built, None, "its forward call")],
        )
