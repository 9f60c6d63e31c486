"""linearize: a function's value, with its Jacobian computed once."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradsan._primitives import graphs, jacobians, linear, memory, nests, tangents
from gradsan._primitives.progress import Progress, tracking
from gradsan._primitives.tables import Stack, Table
from gradsan._torch import engine, private

Input = TypeVar("Input")
Output = TypeVar("Output")

_MEMORY_DIVISOR = 3  # A Jacobian gets a third of the free memory, since it is held twice while it is put together.


def linearize(
    fn: Callable[[Input], Output], x: Input, *, max_bytes: float | None = None, progress: bool = True
) -> Output:
    """`fn(x)`, joined to `x` by a stored sparse Jacobian in place of its graph.

    The result serves any number of backward passes, and derivatives with respect to `x` can be trained on.
    `x` and the result may be nests; the inputs are the tensors of `x` that require grad. `fn` is called once.
    Second derivatives with respect to `x` are not stored: asking for one raises RuntimeError, and a plain
    `backward()` that would need one leaves `x.grad` as it was.

    Raises MemoryError if the Jacobian would take more than `max_bytes`, by default a third of the free
    memory. Long work shows its progress on standard error, unless `progress` is false.
    """
    engine.require()
    if not callable(fn):
        raise TypeError(f"gradsan.linearize(fn, x) takes a function first, not a {type(fn).__name__}")
    memory.check_limit(max_bytes)
    if private.transforming() or tangents.on_any(nests.tensors(x)):
        # These may call for derivatives that no Jacobian holds, so the graph of `fn` is left in place.
        return fn(x)

    inputs = [tensor for tensor in nests.tensors(x) if tensor.requires_grad]
    if not inputs:
        raise ValueError("gradsan.linearize: no tensor in `x` requires grad. Call `x.requires_grad_()` first")
    _check_kinds(inputs)

    with torch.inference_mode(False), torch.enable_grad(), tracking("passes", None, progress) as tracker:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        hooks_before = engine.hooks_registered()
        result = fn(nests.replaced(x, inputs, leaves))
        has_hooks = engine.hooks_registered() != hooks_before
        outputs = [tensor for tensor in nests.tensors(result) if tensor.requires_grad]
        _check_kinds(outputs)
        if tangents.on_any(outputs):
            raise ValueError(
                "gradsan.linearize: `fn` uses a tensor that has a forward-mode tangent and is not its argument, and "
                "that tangent would be lost. Pass the tensor in `x`"
            )
        graph = graphs.reach(outputs)
        sources = _sources(graph, outputs, leaves)
        custom_nodes = _custom_nodes(graph, has_hooks)

        tables = _tables(outputs, leaves, sources, custom_nodes, max_bytes, tracker)

    values = []
    for index, output in enumerate(outputs):
        own = [inputs[source] for source in sources[index]]
        # The value is cloned, as the output may be a view of an input.
        values.append(linear.attached(output.detach().clone(), own, Stack([tables[index]])))
    return nests.replaced(result, outputs, values)


def _check_kinds(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_complex():
            raise TypeError("gradsan.linearize takes and gives real tensors: wrap complex ones in torch.view_as_real")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError("gradsan.linearize takes and gives dense tensors, not sparse or nested ones")


def _custom_nodes(graph: graphs.Reach, has_hooks: bool) -> set[Node]:
    """The nodes at which backward may run code other than PyTorch's own derivatives."""
    if has_hooks:  # They could be on any node.
        return {*graph.nodes, *(edge.node for edge in graph.ends)}
    return {node for node in graph.nodes if not engine.is_built_in(node)}


def _sources(graph: graphs.Reach, outputs: list[Tensor], leaves: list[Tensor]) -> list[list[int]]:
    """For each output, which of `leaves` it is computed from."""
    if not outputs:
        raise ValueError(
            "gradsan.linearize: nothing that `fn` returns has a gradient with respect to `x`. Look for NumPy, "
            ".detach(), .item() or torch.no_grad() inside it"
        )
    places = {id(leaf): index for index, leaf in enumerate(leaves)}
    sources: list[list[int]] = [[] for _ in outputs]
    for edge, mask in graph.ends.items():
        leaf = graphs.leaf_of(edge.node)
        assert leaf is not None
        if id(leaf) not in places:
            raise ValueError(
                f"gradsan.linearize: `fn` also uses {nests.described(leaf)} that requires grad and is not its "
                "argument, and that gradient would be lost. If it is fixed, call `.requires_grad_(False)` on it; "
                "if it is an input, pass it in `x`; if it is trained, recompute the features in each step"
            )
        for index in graphs.bits(mask):
            sources[index].append(places[id(leaf)])
    return [sorted(found) for found in sources]


def _tables(
    outputs: list[Tensor],
    leaves: list[Tensor],
    sources: list[list[int]],
    custom_nodes: set[Node],
    max_bytes: float | None,
    progress: Progress,
) -> dict[int, Table]:
    """The Jacobian of each output, by its index. Outputs that are alike are read in the same passes."""
    groups = defaultdict(list)
    for index, output in enumerate(outputs):
        groups[jacobians.row_size(output), output.dtype, output.device].append(index)

    tables: dict[int, Table] = {}
    for (_, _, device), group in groups.items():
        if max_bytes is None:
            limit = memory.available(device) / _MEMORY_DIVISOR
        else:
            limit = max_bytes - sum(table.nbytes for table in tables.values())
        members = [outputs[index] for index in group]
        member_sources = [sources[index] for index in group]
        used = sorted(set().union(*member_sources))
        with torch.autocast(device.type, enabled=False):
            table = jacobians.jacobian(members, [leaves[source] for source in used], custom_nodes, limit, progress)
        sizes = {source: leaves[source].numel() for source in used}
        tables.update(zip(group, _divided(table, members, member_sources, sizes), strict=True))
    return tables


def _divided(table: Table, outputs: list[Tensor], sources: list[list[int]], sizes: dict[int, int]) -> Iterator[Table]:
    """A table for each output, whose columns count only that output's sources."""
    if len(outputs) == 1:
        yield table
        return
    starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
    row = 0
    for output, own in zip(outputs, sources, strict=True):
        count = output.numel() // table.values.shape[1]
        part = table.rows(row, row + count)
        row += count
        device = table.columns.device
        kept = torch.cat(
            [torch.arange(starts[source], starts[source] + sizes[source], device=device) for source in own]
        )
        yield Table(part.values, torch.searchsorted(kept, part.columns), part.offsets)
