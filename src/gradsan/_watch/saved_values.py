"""Read from a live graph what its forward pass computed, and which derivatives can be infinite.

A node saves some of its arguments, or its result. An argument still names the node that made it, so each saved tensor
tells of one result. The program's own variables tell of more.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from gradsan._model.events import Reason, Trouble
from gradsan._model.magnitudes import is_bad, is_nan
from gradsan._model.operations.nodes import AVERAGING_NODES, SINGULAR_NODES, Singularity, function_name
from gradsan._model.operations.ranges import FEW_ARGUMENTS
from gradsan._model.spoilage import Survey
from gradsan._torch import private
from gradsan._watch import tensors, trouble
from gradsan._watch.graph import LiveGraph

_RESULT_SLOTS = ("result", "output")
# The slots of the first arguments, which are also the first of a node's edges.
_ARGUMENT_SLOTS = (("self",), ("other", "exponent"))
# What else a node saves may be a statistic of its own, and so says nothing of the data.
_DATA_SLOTS = frozenset({"self", "other", "input", "target", "weight", "mat1", "mat2", "exponent"})
_MEAN = 1  # among torch's numbers for a loss's `reduction`


class Surveyor:
    def __init__(self, graph: LiveGraph, held: Iterable[Tensor]) -> None:
        """`held` are tensors of the program's, of which some may belong to the graph."""
        self._graph = graph
        self._saved = {node: private.saved_by_name(graph.raw[node]) for node in graph.inner}
        self._results: dict[int, Tensor] = dict(graph.tensors)
        self._survey = Survey()
        for tensor in held:
            self._note_argument(tensor)
        for node, saved in self._saved.items():
            for slot, tensor in saved.items():
                if slot in _RESULT_SLOTS:
                    self._results.setdefault(node, tensor)
                elif tensor.requires_grad:
                    self._note_argument(tensor)
                elif slot in _DATA_SLOTS and is_bad(size := tensors.magnitude(tensor)):
                    self._survey.bad_data[node] = size or math.nan

    def _note_argument(self, tensor: Tensor) -> None:
        """One of several results, or a view that stands in for its base, would tell of only a part."""
        node = self._graph.index.get(tensors.node_of(tensor))
        if node is not None and not tensor.is_nested and self._graph.shapes(node) == [tuple(tensor.shape)]:
            self._results.setdefault(node, tensor)

    def survey(self) -> Survey:
        survey = self._survey
        for node in range(len(self._graph)):
            size = tensors.magnitude(self._results.get(node))
            if size is not None:
                survey.sizes[node] = size
            if node in self._saved and (size is None or is_bad(size)) and (found := self._trouble(node)):
                survey.sizes.setdefault(node, math.nan if found.nan else math.inf)
                if not found.inherited:
                    survey.troubles[node] = found
        return survey

    def _trouble(self, node: int) -> Trouble | None:
        operation = self._graph.operation(node)
        name = function_name(operation)
        if operation in AVERAGING_NODES:
            return self._average_of_nothing(node)
        if name not in FEW_ARGUMENTS or self._graph.is_custom(node):
            return None
        arguments = [self._argument(node, position) for position in range(FEW_ARGUMENTS[name])]
        known = [argument for argument in arguments if argument is not None]
        result = self._results.get(node)
        if len(known) < len(arguments):
            return self._division_by_zero(arguments[-1], result) if operation == "Div" else None
        if result is None and operation not in ("Softmax", "LogSoftmax"):
            result = getattr(torch, name)(*known)
            if (size := tensors.magnitude(result)) is not None:
                self._survey.sizes[node] = size
        return None if result is None else trouble.examine(name, result, known, ())

    def _argument(self, node: int, position: int) -> Tensor | None:
        raw = self._graph.raw[node]
        for slot in _ARGUMENT_SLOTS[position]:
            if slot in self._saved[node]:
                return _real(self._saved[node][slot])
            if (number := private.saved_number(raw, slot)) is not None:
                return torch.tensor(number, device="cpu")
        edges = raw.next_functions
        if position >= len(edges) or edges[position][0] is None:
            return None
        return _real(self._results.get(self._graph.index[edges[position][0]]))

    def _division_by_zero(self, divisor: Tensor | None, result: Tensor | None) -> Trouble | None:
        """What was divided is not known, and neither is the result unless it was saved."""
        if divisor is None or not bool((divisor == 0).any()):
            return None
        size = tensors.magnitude(result)
        return Trouble(nan=is_nan(size), reason=Reason.ZERO_DIVISOR, is_either=size is None)

    def _average_of_nothing(self, node: int) -> Trouble | None:
        graph = self._graph
        reduction = private.saved_number(graph.raw[node], "reduction")
        if reduction not in (None, _MEAN) or any(0 in shape for shape in graph.shapes(node)):
            return None
        for shape in private.argument_shapes(graph.raw[node]):
            if 0 in shape:
                return Trouble(nan=True, reason=Reason.EMPTY, shape=shape)
        if tensors.magnitude(self._saved[node].get("total_weight")) == 0:
            return Trouble(nan=True, reason=Reason.NO_TARGET)
        return None


def _real(tensor: Tensor | None) -> Tensor | None:
    """The values without history, if they can be computed with. They may be whole numbers, as a count is."""
    if tensor is None or tensor.layout is not torch.strided or tensor.is_complex() or not tensors.is_readable(tensor):
        return None
    return tensor.detach()


def singularity(graph: LiveGraph, node: int) -> Singularity | None:
    """Where this node's derivative is infinite. A square has no such place, and neither has a division by a number."""
    operation, raw = graph.operation(node), graph.raw[node]
    if operation == "Pow":
        exponent = private.saved_number(raw, "exponent")
        if exponent is None:
            return Singularity.BASE if len(raw.next_functions) > 1 else None
        if exponent >= 1 or exponent == 0:
            return None
        return Singularity.ZERO_DIVISOR if float(exponent).is_integer() else Singularity.ZERO
    if operation == "Div":
        edges = raw.next_functions
        divisor = private.saved_by_name(raw).get("other")
        is_constant = len(edges) < 2 or edges[1][0] is None
        if is_constant and (divisor is None or not divisor.dim()):
            return None
    return SINGULAR_NODES.get(operation)
