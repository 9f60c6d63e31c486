"""Joining samples into a batch, with one graph node for all their Jacobians."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradsan import _words
from gradsan._primitives import linear, nests
from gradsan._primitives.tables import Stack, joined

LACKS_INPUT = "a sample must hold the inputs of its features, as leaves: make it like `(x, gradsan.linearize(fn, x))`"


def checked_link(tensor: Tensor) -> linear.Link | None:
    """The link of a tensor of a sample, if it has any history."""
    if tensor.grad_fn is None:
        return None
    link = linear.link_of(tensor)
    if link is None:
        raise ValueError(
            f"a sample holds {nests.described(tensor)} with a history that is not stored. Inputs must be leaves, and "
            "features must be as gradsan.linearize returned them: scale them inside `fn`, or in the model"
        )
    link.check()
    return link


def collated(samples: list[Any]) -> Any:
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return collated(samples)
    collation = _Collation()
    batch = collation.nest(samples)
    if collation.made.keys() - collation.placed:
        raise ValueError(LACKS_INPUT)
    return batch


class _Collation:
    def __init__(self) -> None:
        self.made: dict[tuple[int, ...], Tensor] = {}  # The keys are the ids of the tensors that were joined.
        self.placed: set[tuple[int, ...]] = set()  # The keys of those that have a place in the batch.

    def nest(self, items: Sequence[Any]) -> Any:
        first = items[0]
        if all(isinstance(item, Tensor) for item in items):
            self.placed.add(tuple(map(id, items)))
            return self._tensor(items)
        if not any(map(nests.tensors, items)):
            return list(items)
        parts = [_parts_in_order(item, first) for item in items if _are_alike(item, first)]
        if len(parts) < len(items) or len(set(map(len, parts))) > 1:
            raise ValueError(
                "LinearizedDataset.collate joins samples that are nested alike, and these differ. To get a list of "
                "samples from a DataLoader, pass collate_fn=list"
            )
        return nests.rebuilt(first, [self.nest(column) for column in zip(*parts, strict=True)])

    def _tensor(self, tensors: Sequence[Tensor]) -> Tensor:
        key = tuple(map(id, tensors))
        if key in self.made:
            return self.made[key]
        links = [link for tensor in tensors if (link := checked_link(tensor))]
        batch = _values(tensors)
        if not links:
            if any(isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad for tensor in tensors):
                raise ValueError("a batch is a copy, so a parameter in a sample would not be trained through it")
            batch.requires_grad = any(tensor.requires_grad for tensor in tensors)
        elif len(links) < len(tensors) or len({len(link.inputs) for link in links}) > 1:
            raise ValueError("LinearizedDataset.collate cannot join features that depend on different inputs")
        else:
            sources = list(zip(*(link.inputs for link in links), strict=True))
            batch = linear.attached(batch, [self._tensor(source) for source in sources], _stacked(links, sources))
        self.made[key] = batch
        return batch


def _are_alike(item: Any, first: Any) -> bool:
    if isinstance(first, dict):
        return isinstance(item, dict) and item.keys() == first.keys()
    return type(item) is type(first)


def _parts_in_order(item: Any, first: Any) -> list[Any]:
    """The parts of `item`. The values of a dict come in the order of the keys of `first`."""
    parts = nests.parts(item)
    if isinstance(first, dict):
        parts[: len(first)] = [item[key] for key in first]
    return parts


def _values(tensors: Sequence[Tensor]) -> Tensor:
    try:
        with torch.no_grad():
            return torch.cat(tuple(tensors)) if tensors[0].dim() else torch.stack(tuple(tensors))
    except RuntimeError as error:
        if len({(tensor.dim(), tensor.shape[1:]) for tensor in tensors}) == 1:
            raise
        shapes = _words.listed(list(dict.fromkeys(str(tuple(tensor.shape)) for tensor in tensors)))
        raise ValueError(
            f"LinearizedDataset.collate joins tensors along their first dimension, and cannot join {shapes}. "
            "Leave them out of the samples, or put first the dimension that varies"
        ) from error


def _stacked(links: list[linear.Link], sources: list[tuple[Tensor, ...]]) -> Stack:
    """The samples' Jacobians, with columns that count through the batch's first input, then its second."""
    starts = list(itertools.accumulate((tensor.numel() for source in sources for tensor in source), initial=0))
    tables = [link.jacobian.table() for link in links]
    columns = []
    for index, table in enumerate(tables):
        if len(sources) == 1:
            columns.append(table.columns + starts[index])
        else:
            spans = range(index, len(starts) - 1, len(links))
            places = [torch.arange(starts[span], starts[span + 1], device=table.columns.device) for span in spans]
            columns.append(torch.cat(places)[table.columns])
    return Stack(tables, joined(columns))
