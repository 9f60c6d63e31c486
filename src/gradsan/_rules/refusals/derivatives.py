"""A derivative that torch lacks. Find the forward call that it belongs to."""

from __future__ import annotations

import re

from gradsan._kinds.missing_derivative import CompiledTwice, CudnnInEval, NoDerivative, OnceDifferentiable
from gradsan._kinds.unsupported_combination import Nondeterministic
from gradsan._model.errors import Detail
from gradsan._model.events import Op
from gradsan._model.timeline import ancestors
from gradsan._rules.refusals.call import RefusedCall, RefusedPass

# A kernel's name, from the word on that says which pass it serves.
_PASS_SUFFIX = re.compile(r"_(double_)?backward.*|_forward.*")
_COMPILED_OPERATION = "compiled"


def _letters(name: str) -> str:
    """`_cdist_backward`, `cdist` and `Cdist` are all `cdist`."""
    return _PASS_SUFFIX.sub("", name).replace("_", "").lower()


def _forward_call(call: RefusedPass, kernel: str) -> Op | None:
    """The last call of the operation, in this graph or else in this iteration."""
    wanted = _letters(kernel)
    node = call.newest(lambda node: _letters(call.graph.operation(node)) == wanted)
    if node is not None:
        return call.view.origin(node)
    for op in reversed(call.timeline.origins.since(call.view.previous_end)):
        built = op.node_kind.__name__.rstrip("0123456789").removesuffix("Backward") if op.node_kind else ""
        if wanted in (_letters(built), _letters(op.name)):
            return op
    return None


def _without_node(call: RefusedPass, kernel: str) -> Op | None:
    """The node that stands in for a missing derivative has no date, so the tape sees an operation that built none."""
    bare = [op for op in ancestors(call.view.loss_ops) if op.cut in ("discrete", "no-derivative")]
    fitting = [op for op in bare if _letters(kernel).startswith(_letters(op.name))]
    return max(fitting, key=lambda op: op.position, default=None)


def no_derivative(call: RefusedPass) -> NoDerivative:
    kernel = call.detail(Detail.OPERATOR)
    is_second = "_backward" in kernel
    op = _forward_call(call, kernel) or _without_node(call, kernel)
    has_name = op is not None and not op.name.startswith("_")
    return NoDerivative(
        raised=call.place,
        built=call.names.place(op.site) if op else None,
        operation=op.name if op and has_name else _PASS_SUFFIX.sub("", kernel).strip("_"),
        kernel=kernel,
        is_second=is_second,
        in_forward_mode=False,
    )


def no_forward_derivative(call: RefusedCall) -> NoDerivative:
    kernel = call.detail(Detail.OPERATOR)
    operation = _PASS_SUFFIX.sub("", kernel).strip("_")
    return NoDerivative(
        raised=call.place, built=call.place, operation=operation, kernel=kernel, is_second=False, in_forward_mode=True
    )


def once_differentiable(call: RefusedPass) -> OnceDifferentiable:
    """Such a Function's gradient is cut off from its node, so that is looked for beneath all live tensors."""
    graph = call.inspector.graph_of(list(filter(call.inspector.has_graph, call.heap.tensors)))
    marked = {}
    for node in graph.by_age(graph.inner):
        function = call.inspector.custom_function(graph, node)
        if function is not None and function.is_once_differentiable:
            marked[function.name] = call.timeline.origins.find(graph.seq[node])
    if len(marked) != 1:
        return OnceDifferentiable(raised=call.place, built=None, function=None)
    ((name, op),) = marked.items()
    return OnceDifferentiable(raised=call.place, built=call.names.place(op.site) if op else None, function=name)


def compiled_call(call: RefusedPass) -> Op | None:
    """The call of compiled code that is in the graph, if only one line makes any."""
    ops = filter(None, map(call.view.origin, call.graph.inner))
    compiled = {op.site: op for op in ops if op.name == _COMPILED_OPERATION}
    return next(iter(compiled.values())) if len(compiled) == 1 else None


def compiled_twice(call: RefusedPass) -> CompiledTwice:
    op = compiled_call(call)
    return CompiledTwice(raised=call.place, built=call.names.place(op.site) if op else None)


def cudnn_in_eval(call: RefusedPass) -> CudnnInEval:
    layers = [node for node in call.graph.inner if call.graph.operation(node) == "CudnnRnn"]
    places = set(map(call.place_of, layers))
    weights = call.view.leaves_among(child for node in layers for child in call.graph.children[node])
    return CudnnInEval(
        raised=call.place,
        built=places.pop() if len(places) == 1 else None,
        is_optimised=bool(weights) and all(leaf.optimizers for leaf in weights),
    )


def nondeterministic(call: RefusedCall) -> Nondeterministic:
    kernel = call.detail(Detail.OPERATOR)
    op = _forward_call(call, kernel) if isinstance(call, RefusedPass) else None
    return Nondeterministic(raised=call.place, kernel=kernel, built=call.names.place(op.site) if op else None)
