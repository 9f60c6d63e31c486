"""Which function finds the facts for which message. It returns None where they do not bear the message out."""

from __future__ import annotations

from collections.abc import Callable

from gradsan._engine.diagnosis import Diagnosis
from gradsan._engine.engine import Evidence
from gradsan._kinds.inferences import UnwatchedIteration
from gradsan._kinds.refusals import Refusal
from gradsan._model.backward_view import BackwardView
from gradsan._model.errors import Error
from gradsan._model.events import Failure
from gradsan._rules.refusals import (
    combinations,
    derivatives,
    exports,
    functions,
    inference,
    optimizers,
    shapes,
    untracked,
    writes,
)
from gradsan._rules.refusals.call import RefusedCall, RefusedPass


def _invalid_gradient(call: RefusedPass) -> Refusal | None:
    return shapes.reshaped_leaf(call) or functions.wrong_gradient(call)


# These are raised by autograd's engine, and are explained while the graph is at hand.
_OF_PASS: dict[Error, Callable[[RefusedPass], Refusal | None]] = {
    Error.SAVED_DETACHED: writes.saved_detached,
    Error.INPUT_UNTRACKED: untracked.input_untracked,
    Error.RETAIN_UNTRACKED: untracked.input_untracked,
    Error.MIXED_TYPES: shapes.mixed_types_in_pass,
    Error.GRADIENT_COUNT: functions.gradient_count,
    Error.GRADIENT_OF_CONSTANT: functions.wrong_gradient,
    Error.GRADIENT_INVALID: _invalid_gradient,
    Error.GRADIENT_NOT_TENSOR: functions.wrong_gradient,
    Error.BACKWARD_ARGUMENTS: functions.backward_arguments,
    Error.NO_BACKWARD: functions.no_backward,
    Error.HOOK_RESULT: functions.hook_result,
    Error.NO_DERIVATIVE: derivatives.no_derivative,
    Error.ONCE_DIFFERENTIABLE: derivatives.once_differentiable,
    Error.COMPILED_TWICE: derivatives.compiled_twice,
    Error.CUDNN_IN_EVAL: derivatives.cudnn_in_eval,
    Error.NONDETERMINISTIC: derivatives.nondeterministic,
    Error.REENTRANT_WITH_INPUTS: combinations.reentrant_with_inputs,
    Error.REENTRANT_WITHOUT_GRAPH: combinations.reentrant_without_graph,
    Error.SELECTIVE_TWICE: combinations.selective_twice,
    Error.DONATED_BUFFERS: combinations.donated_buffers,
    Error.DDP_READY_TWICE: combinations.ready_twice,
    Error.RECOMPUTED_OTHERWISE: combinations.recomputed_otherwise,
}
# These are raised by the call that is at fault, and are explained when they end the program.
_OF_CALL: dict[Error, Callable[[RefusedCall], Refusal | None]] = {
    Error.VIEW_WRITTEN: writes.view_written,
    Error.BASE_WRITTEN: writes.base_written,
    Error.VIEW_DETACHED: writes.view_detached,
    Error.RESIZED: writes.resized,
    Error.OUT_ARGUMENT: writes.out_argument,
    Error.PARAMETER_ASSIGNED: writes.parameter_assigned,
    Error.INFERENCE_SAVED: inference.inference_tensor,
    Error.INFERENCE_WRITTEN: inference.inference_tensor,
    Error.INFERENCE_TRACKED: inference.inference_tensor,
    Error.TO_NUMPY: exports.given_to_numpy,
    Error.DEEP_COPIED: exports.deep_copied,
    Error.SERIALIZED: exports.serialized,
    Error.FLAG_CLEARED: exports.flag_changed,
    Error.FLAG_SET: exports.flag_changed,
    Error.CONSTANT_ARGUMENT: exports.constant_argument,
    Error.HOOK_UNTRACKED: untracked.gradient_watched,
    Error.RETAIN_UNTRACKED: untracked.gradient_watched,
    Error.NOT_FLOATING: untracked.not_floating,
    Error.NOT_A_TENSOR: untracked.not_a_tensor,
    Error.NOT_SCALAR: shapes.not_scalar,
    Error.NOT_REAL: shapes.not_real,
    Error.SEED_SHAPE: shapes.seed_mismatch,
    Error.GRAD_ASSIGNED: shapes.grad_assigned,
    Error.MIXED_TYPES: shapes.mixed_types,
    Error.SAVED_NOT_TENSOR: functions.missing_part,
    Error.NO_JVP: functions.missing_part,
    Error.NO_SETUP_CONTEXT: functions.missing_part,
    Error.LEGACY_FUNCTION: functions.missing_part,
    Error.NO_FORWARD_DERIVATIVE: derivatives.no_forward_derivative,
    Error.NONDETERMINISTIC: derivatives.nondeterministic,
    Error.BACKWARD_IN_TRANSFORM: combinations.in_transform,
    Error.FLAG_IN_TRANSFORM: combinations.in_transform,
    Error.CHECKPOINT_IN_TRANSFORM: combinations.in_transform,
    Error.WRITE_IN_TRANSFORM: combinations.write_in_transform,
    Error.NO_PARAMETERS: optimizers.no_parameters,
    Error.NOT_PARAMETERS: optimizers.not_parameters,
    Error.IN_TWO_GROUPS: optimizers.in_two_groups,
    Error.SPARSE_GRADIENT: optimizers.wrong_layout,
    Error.DENSE_GRADIENT: optimizers.wrong_layout,
    Error.NO_CLOSURE: optimizers.no_closure,
    Error.HALF_GRADIENTS: optimizers.half_gradients,
    Error.NOTHING_TO_UNSCALE: optimizers.nothing_to_unscale,
    Error.NOT_SCALED: optimizers.scaler_out_of_order,
    Error.NOT_STEPPED: optimizers.scaler_out_of_order,
    Error.UNSCALED_TWICE: optimizers.scaler_out_of_order,
    Error.NOT_UPDATED: optimizers.scaler_out_of_order,
}


def is_of_inner_call(error: Error | None) -> bool:
    """Whether a pass can fail so only through code that it runs, such as a hook's. That line is the one to explain."""
    return error in _OF_CALL and error not in _OF_PASS


def of_pass(evidence: Evidence, view: BackwardView, failure: Failure, error: Error | None) -> list[Diagnosis]:
    if error is None or error not in _OF_PASS:
        return []
    facts = _OF_PASS[error](RefusedPass(evidence, failure, error, view))
    return _diagnoses(facts, view.was_watched_since(view.graph.oldest), evidence.timeline.last_iterations(1))


def of_call(evidence: Evidence, failure: Failure, error: Error | None) -> list[Diagnosis]:
    if error is None or error not in _OF_CALL:
        return []
    call = RefusedCall(evidence, failure, error)
    iteration = evidence.timeline.iteration
    # The call may come after an iteration's backward, or before the next one's.
    return _diagnoses(_OF_CALL[error](call), call.is_watched, range(max(1, iteration), iteration + 2))


def _diagnoses(facts: Refusal | None, is_watched: bool, rerun: range) -> list[Diagnosis]:
    if facts is None:
        return []
    return [Diagnosis(facts, inference=None if is_watched or facts.is_traced else UnwatchedIteration(rerun))]
