"""A Dataset of samples that hold linearized features."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from gradsan._primitives import engine, linear, memory, nests, storage
from gradsan._primitives.progress import tracking
from gradsan._primitives.tables import Stack, joined

_FORESEE_AFTER = 8  # samples


class LinearizedDataset(Dataset[Any]):
    """Samples that hold results of `gradsan.linearize`, to be batched, moved, saved and loaded.

    A sample is any nest with the features, the inputs that they were linearized at, and whatever else
    belongs to them. If `prepare` is given, it makes a sample from each element of `samples`.

    Raises MemoryError as soon as it is foreseen that the Jacobians will take more than `max_bytes`, by
    default the free memory. Long work shows its progress on standard error, unless `progress` is false.
    """

    def __init__(
        self,
        samples: Iterable[Any],
        prepare: Callable[[Any], Any] | None = None,
        *,
        max_bytes: float | None = None,
        progress: bool = True,
    ) -> None:
        engine.require()
        memory.check_limit(max_bytes)
        if not isinstance(samples, Iterable | Dataset):
            raise TypeError(f"LinearizedDataset takes its samples first, not a {type(samples).__name__}")
        total = len(samples) if isinstance(samples, Sized) else None
        if total is not None and not isinstance(samples, Iterable):
            samples = map(samples.__getitem__, range(total))
        self._samples: list[Any] = []
        nbytes, limit = 0, max_bytes
        with tracking("samples", total, progress) as tracker:
            for count, sample in enumerate(map(prepare, samples) if prepare else samples, 1):
                links = _links(sample)
                if not links:
                    raise ValueError(f"sample {count - 1} holds no result of gradsan.linearize")
                tables = [table for _, link in links for table in link.jacobian.tables]
                nbytes += sum(table.nbytes for table in tables)
                if limit is None:
                    # Samples made beforehand have been paid for.
                    made = prepare is None and total is not None
                    limit = float("inf") if made else memory.available(tables[0].values.device)
                expected = total if total and count >= _FORESEE_AFTER else count
                memory.admit(f"the Jacobians of {expected:,} samples", nbytes / count * expected, limit)
                self._samples.append(sample)
                tracker.advance()

    def __len__(self) -> int:
        return len(self._samples)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._samples)

    def __getitem__(self, index: int) -> Any:
        if get_worker_info() is not None:
            raise RuntimeError(
                "a graph cannot pass between processes, so LinearizedDataset needs a DataLoader with num_workers=0"
            )
        return self._samples[index]

    def __repr__(self) -> str:
        return f"<LinearizedDataset of {len(self):,} samples>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._stored(),)

    def _stored(self) -> dict[str, Any]:
        return storage.packed([(sample, _links(sample)) for sample in self._samples])

    def to(
        self, device: torch.device | str | int | torch.dtype | None = None, dtype: torch.dtype | None = None
    ) -> LinearizedDataset:
        """A new dataset on `device`, with floating-point tensors and Jacobians in `dtype`."""
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"a Jacobian needs a floating-point dtype, not {dtype}")
        place = None if device is None else torch.device(device)
        return LinearizedDataset([_moved(sample, place, dtype) for sample in self._samples])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the samples and their Jacobians. A file already at `path` survives a failure."""
        storage.write(self._stored(), path)

    @staticmethod
    def load(path: str | os.PathLike[str], device: torch.device | str | int = "cpu") -> LinearizedDataset:
        """Read what `save` wrote. Nothing in the file is run."""
        stored = storage.read(path, torch.device(device))
        try:
            return _restored(stored)
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{os.fspath(path)} is damaged: its samples are not as they were saved") from error

    @staticmethod
    def collate(samples: Sequence[Any]) -> Any:
        """One batch, shaped like a sample, whose features depend on the batch's own inputs.

        Tensors are joined along their first dimension, and those with no dimension are stacked. Other values
        become lists. Pass this as a DataLoader's `collate_fn`.
        """
        if not len(samples):
            raise ValueError("LinearizedDataset.collate needs at least one sample")
        with torch.inference_mode(False):
            batch = _Collation().joined(list(samples))
        _links(batch)  # each input that the features depend on must be in it
        return batch


def _restored(stored: dict[str, Any]) -> LinearizedDataset:
    return LinearizedDataset(storage.unpacked(stored))


def _link(tensor: Tensor) -> linear.Link | None:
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


def _links(sample: Any) -> list[tuple[Tensor, linear.Link]]:
    tensors = nests.tensors(sample)
    links = [(tensor, link) for tensor in tensors if (link := _link(tensor))]
    held = set(map(id, tensors))
    for _, link in links:
        for tensor in link.inputs:
            if id(tensor) not in held or not tensor.is_leaf:
                raise ValueError(
                    f"a sample must hold the inputs of its features, as leaves, and lacks {nests.described(tensor)}: "
                    "make it like `(x, gradsan.linearize(fn, x))`"
                )
    return links


def _moved(sample: Any, device: torch.device | None, dtype: torch.dtype | None) -> Any:
    links = _links(sample)
    old = nests.tensors(sample)
    new = {
        id(tensor): tensor.detach()
        .to(device, dtype if tensor.is_floating_point() else None)
        .requires_grad_(tensor.requires_grad)
        for tensor in old
    }
    for tensor, link in links:
        inputs = [new[id(source)] for source in link.inputs]
        table = link.jacobian.table().to(device, dtype)
        new[id(tensor)] = linear.attached(new[id(tensor)], inputs, Stack([table], sum(map(Tensor.numel, inputs))))
    return nests.replaced(sample, old, list(new.values()))


class _Collation:
    def __init__(self) -> None:
        self._batches: dict[tuple[int, ...], Tensor] = {}

    def joined(self, items: list[Any]) -> Any:
        first = items[0]
        if all(isinstance(item, Tensor) for item in items):
            return self._tensor(items)
        if not nests.tensors(items):
            return items
        if isinstance(first, dict) and all(isinstance(item, dict) and item.keys() == first.keys() for item in items):
            columns = [[item[key] for item in items] for key in first]
            extra = zip(*(nests.attributes(item).values() for item in items), strict=True)
            return nests.rebuilt(first, [self.joined(list(column)) for column in (*columns, *extra)])
        parts = [nests.parts(item) for item in items]
        if isinstance(first, dict) or len({(type(item), len(own)) for item, own in zip(items, parts, strict=True)}) > 1:
            raise ValueError(
                "LinearizedDataset.collate joins samples that are nested alike, and these differ. To get a list of "
                "samples from a DataLoader, pass collate_fn=list"
            )
        return nests.rebuilt(first, [self.joined(list(column)) for column in zip(*parts, strict=True)])

    def _tensor(self, tensors: Sequence[Tensor]) -> Tensor:
        key = tuple(map(id, tensors))
        if key in self._batches:
            return self._batches[key]
        shapes = {tensor.shape[1:] if tensor.dim() else None for tensor in tensors}
        if len(shapes) > 1:
            found = " and ".join(map(str, list(dict.fromkeys(tuple(tensor.shape) for tensor in tensors))[:4]))
            raise ValueError(
                f"LinearizedDataset.collate joins tensors along their first dimension, and cannot join {found}. "
                "Leave them out of the samples, or put first the dimension that varies"
            )
        with torch.no_grad():
            batch = torch.stack(tuple(tensors)) if None in shapes else torch.cat(tuple(tensors))
        links = [link for tensor in tensors if (link := _link(tensor))]
        if not links:
            if any(isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad for tensor in tensors):
                raise ValueError("a batch is a copy, so a parameter in a sample would not be trained through it")
            batch.requires_grad_(any(tensor.requires_grad for tensor in tensors))
        elif len(links) < len(tensors) or len({len(link.inputs) for link in links}) > 1:
            raise ValueError("LinearizedDataset.collate cannot join features that depend on different inputs")
        else:
            batch = self._features(batch, links)
        self._batches[key] = batch
        return batch

    def _features(self, value: Tensor, links: list[linear.Link]) -> Tensor:
        sources = list(zip(*(link.inputs for link in links), strict=True))
        inputs = [self._tensor(source) for source in sources]
        sizes = [tensor.numel() for source in sources for tensor in source]
        starts = list(itertools.accumulate(sizes, initial=0))
        tables = [link.jacobian.table() for link in links]
        columns = []
        for index, table in enumerate(tables):
            if len(sources) == 1:
                columns.append(table.columns + starts[index])
            else:
                spans = range(index, len(sizes), len(links))
                places = [torch.arange(starts[span], starts[span + 1], device=value.device) for span in spans]
                columns.append(torch.cat(places)[table.columns])
        return linear.attached(value, inputs, Stack(tables, starts[-1], joined(columns)))
