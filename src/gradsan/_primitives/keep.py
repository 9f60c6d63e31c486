"""keep: a part of a graph that survives backward.

The outer graph never points at the kept one, so no outer pass can free it. In its place stand

    KeepOutput (one per kept tensor)  ->  KeepGate (one per group of ends)  ->  the ends

where an end is a leaf or another kept tensor, and a group is the ends that the same kept tensors
lead to, so that the engine reaches exactly the leaves that it would have reached. The edges to a gate
carry empty tokens and only order the work: outputs hand their gradients to the `Pass`, and the first
gate to run takes them all through the kept graph at once. This file builds that; `keep_pass` runs it.
"""

from __future__ import annotations

import graphlib
from collections import defaultdict
from typing import Any, TypeVar, overload

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from gradsan._primitives import graphs, nests, replicas, tangents
from gradsan._primitives.keep_pass import End, Gate, KeepGate, KeepOutput, Kept, Root
from gradsan._primitives.stamps import Stamp
from gradsan._torch import engine, private

Nest = TypeVar("Nest")

_REFUSED = {
    "CheckpointFunctionBackward": (
        "gradsan.keep cannot see inside a checkpoint made with use_reentrant=True: pass use_reentrant=False"
    ),
    f"{private.DDP_SINK}Backward": replicas.KEPT_OUTPUT,
}


@overload
def keep(first: Nest, /) -> Nest: ...
@overload
def keep(first: Any, second: Any, /, *more: Any) -> tuple[Any, ...]: ...
def keep(*tensors: Any) -> Any:
    """The same tensors, with a graph that survives any number of backward passes.

    Use the results in place of the arguments: `features = gradsan.keep(features)`. Each argument may
    be a nest; several arguments give a tuple. Whatever is computed from the results is freed by
    backward as usual. To differentiate with respect to an intermediate tensor, keep it in the same call.

    A backward pass raises RuntimeError if something that the tensors came from has changed since.
    """
    engine.require()
    found = nests.tensors(tensors)
    if not found:
        raise TypeError("gradsan.keep takes tensors or nests of them, and was given none")
    result = tensors
    # The graph that a torch.func transform builds lasts as long as the transform needs it.
    if not private.transforming():
        with torch.inference_mode(False), torch.enable_grad():
            old = [tensor for tensor in found if _needs_stand_in(tensor)]
            result = nests.replaced(tensors, old, _stand_ins_with_tangents(old))
    return result[0] if len(result) == 1 else result


def _needs_stand_in(tensor: Tensor) -> bool:
    return tensor.grad_fn is not None and not _kept_earlier(tensor.grad_fn)


def _stand_ins_with_tangents(tensors: list[Tensor]) -> list[Tensor]:
    """A tangent has a graph of its own, which runs into that of its tensor, so the two are kept together."""
    if not tensors:
        return []
    old_tangents = [tangents.of(tensor) for tensor in tensors]
    with_graph = [tangent for tangent in old_tangents if tangent is not None and _needs_stand_in(tangent)]
    everything = nests.tensors([tensors, with_graph])
    stand_ins = dict(zip(map(id, everything), _stand_ins(everything), strict=True))
    for tensor, tangent in zip(tensors, old_tangents, strict=True):
        if tangent is not None:
            blank_tangent = tangents.of(stand_ins[id(tensor)])
            assert blank_tangent is not None
            blank_tangent.copy_(stand_ins.get(id(tangent), tangent))
    return [stand_ins[id(tensor)] for tensor in tensors]


def _kept_earlier(node: Node) -> Root | None:
    """The kept tensor that `node` stands for, if an earlier call of `keep` made it."""
    if type(node).__name__ != f"{KeepOutput.__name__}Backward":
        return None
    root: Root = node.root  # type: ignore[attr-defined]
    return root


def _stand_ins(tensors: list[Tensor]) -> list[Tensor]:
    places = {graphs.edge_of(tensor): index for index, tensor in enumerate(tensors)}
    upstream = graphs.reach(tensors, lambda edge: edge in places or _kept_earlier(edge.node) is not None)
    for node in upstream.nodes:
        if type(node).__name__ in _REFUSED:
            raise RuntimeError(_REFUSED[type(node).__name__])

    has_custom_functions = any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in upstream.nodes)
    kept = Kept(has_custom_functions)
    roots = [Root(kept, tensor) for tensor in tensors]
    _share_out_nodes(kept, upstream.nodes, roots)
    blank = torch.empty(0, dtype=torch.float32, device=tensors[0].device)

    def add_gate(ends: list[End], mask: int) -> None:
        gate = Gate(kept, ends, blank)
        with engine.ignoring_tangents():
            token = KeepGate.apply(gate, *(end.outer for end in ends))  # type: ignore[no-untyped-call]
        for index in graphs.bits(mask):
            roots[index].gates[gate] = token

    # The engine runs later nodes first. Gates are made before outputs, so that the first gate to run
    # finds every gradient waiting, and the kept graph is crossed once.
    order: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter(dict.fromkeys(range(len(roots)), ()))
    for mask, ends in _leaves_by_mask(upstream.ends).items():
        add_gate(ends, mask)
    for edge, mask in upstream.ends.items():
        if earlier := _kept_earlier(edge.node):
            tensor = earlier.output()
            add_gate([End(edge, tensor, tensor, root=earlier)], mask)
        elif edge in places:
            for index in graphs.bits(mask):
                order.add(index, places[edge])

    outputs: dict[int, Tensor] = {}
    order.prepare()
    while level := order.get_ready():
        order.done(*level)
        outputs |= {index: roots[index].output() for index in level}
        for index in level:
            edge = graphs.edge_of(tensors[index])
            if edge in upstream.ends:
                add_gate([End(edge, tensors[index], outputs[index], root=roots[index])], upstream.ends[edge])
    return [outputs[index] for index in range(len(roots))]


def _share_out_nodes(kept: Kept, nodes: dict[Node, int], roots: list[Root]) -> None:
    """Guard the kept nodes, and tell each root which of them it leads to. `nodes` gives that as a bit for each root."""
    groups = defaultdict(list)
    for node, mask in nodes.items():
        if type(node).__name__ != f"{KeepGate.__name__}Backward":  # A gate serves any number of passes.
            groups[mask].append(node)
    for mask, group in groups.items():
        kept.guard(group)
        for index in graphs.bits(mask):
            roots[index].nodes.append(group)


def _leaves_by_mask(ends: dict[GradientEdge, int]) -> dict[int, list[End]]:
    leaves = {edge: leaf for edge in ends if (leaf := graphs.leaf_of(edge.node)) is not None and leaf.requires_grad}
    owners = replicas.replicas_of(leaves.values())
    groups = defaultdict(list)
    for edge, leaf in leaves.items():
        groups[ends[edge]].append(End(edge, leaf, leaf, stamp=Stamp(leaf), replica=owners.get(id(leaf))))
    return groups
