"""Where the way from an output to a tensor is cut, as far as the live tensors tell."""

from __future__ import annotations

from functools import cached_property

from torch import Tensor

from gradsan._inspect.history import History
from gradsan._torch.private import RawNode
from gradsan._watch import tensors
from gradsan._watch.graph import LiveGraph

_CAUSES = "`.detach()`, `.item()`, `.data`, NumPy, `torch.tensor`, `argmax` or `torch.no_grad()`"


class Cuts:
    def __init__(self, history: History, output: str) -> None:
        self.history = history
        self.output = output

    def explain(self, tensor: Tensor, node: RawNode) -> str:
        """`tensor`, with this node, is not in the output's graph."""
        start = self._others.index.get(node)
        made = self._others.above([start]) - {start} if start is not None else set()
        results = [result for result, raw in self.history.live_nodes if self._others.index[raw] in made]
        results.sort(key=lambda result: self._others.seq[self._others.index[result.grad_fn]], reverse=True)
        for result in (*results, tensor):
            user = self._users.get(tensors.address(result))
            if user is not None:
                subject = "its values" if result is tensor else f"the values of `{self.history.names.of(result)}`"
                return (
                    f"{self.history.title(user)} uses {subject} without their history, as after `.detach()` or `.data`"
                )
        for result in results:
            name = self.history.names.of(result)
            if name:
                return f"its graph gets as far as `{name}`, which {self.output} does not use, or only through {_CAUSES}"
        return f"it is not in the graph of {self.output}: it was not used, or only through {_CAUSES}"

    @cached_property
    def _others(self) -> LiveGraph:
        return LiveGraph(raw for _, raw in self.history.live_nodes)

    @cached_property
    def _users(self) -> dict[int | None, int]:
        """A node of the output's graph that holds each piece of memory. Its own tensors are left out."""
        history = self.history
        users = {tensors.address(tensor): node for node in history.order for tensor in history.held(node)}
        users.pop(None, None)
        for tensor, raw in history.live_nodes:
            if raw in history.graph.index:
                users.pop(tensors.address(tensor), None)
        return users
