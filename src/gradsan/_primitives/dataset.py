"""A Dataset of samples that hold linearized features."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from gradsan._primitives import batches, files, linear, memory, nests, storage
from gradsan._primitives.progress import tracking
from gradsan._primitives.tables import Stack
from gradsan._torch import engine

_FORESEE_AFTER = 8  # After this many samples, their mean size is taken to hold for the rest.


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
                    # Samples that were made beforehand are in memory already.
                    are_made = prepare is None and total is not None
                    limit = float("inf") if are_made else memory.available(tables[0].values.device)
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
        files.write(self._stored(), path)

    @staticmethod
    def load(path: str | os.PathLike[str], device: torch.device | str | int = "cpu") -> LinearizedDataset:
        """Read what `save` wrote. Nothing in the file is run, and a damaged file raises ValueError."""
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
        return batches.collated(list(samples))


def _restored(stored: dict[str, Any]) -> LinearizedDataset:
    return LinearizedDataset(storage.unpacked(stored))


def _links(sample: Any) -> list[tuple[Tensor, linear.Link]]:
    tensors = nests.tensors(sample)
    links = [(tensor, link) for tensor in tensors if (link := batches.checked_link(tensor))]
    held = set(map(id, tensors))
    for _, link in links:
        for tensor in link.inputs:
            if id(tensor) not in held or not tensor.is_leaf:
                raise ValueError(batches.LACKS_INPUT)
    return links


def _moved(sample: Any, device: torch.device | None, dtype: torch.dtype | None) -> Any:
    links = _links(sample)
    old = nests.tensors(sample)
    new = {}
    for tensor in old:
        moved = tensor.detach().to(device, dtype if tensor.is_floating_point() else None)
        new[id(tensor)] = moved.requires_grad_(tensor.requires_grad)
    for tensor, link in links:
        inputs = [new[id(source)] for source in link.inputs]
        table = link.jacobian.table().to(device, dtype)
        new[id(tensor)] = linear.attached(new[id(tensor)].detach(), inputs, Stack([table]))
    return nests.replaced(sample, old, list(new.values()))
