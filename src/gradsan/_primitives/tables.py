"""Sparse Jacobians and their two products."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradsan._primitives import sparse_dots
from gradsan._torch import engine

_INDEX_BYTES = 12  # A block has a column in 64 bits, and its own number in 32 for the kernels.


def block_bytes(width: int, dtype: torch.dtype) -> int:
    """The memory of one block, with its share of the indices and of the space for products."""
    return (width + 1) * dtype.itemsize + _INDEX_BYTES


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """The Jacobian of an output seen as (rows, width), with respect to a flat input.

    A block is the derivative of one row by one input element. Only blocks that are not all zero are stored.
    """

    values: Tensor  # (blocks, width), row by row
    columns: Tensor  # (blocks,) the input element of each block
    offsets: Tensor  # (rows + 1,) where each row's blocks start

    @classmethod
    def from_blocks(cls, pieces: list[tuple[Tensor, Tensor, Tensor]], rows: int) -> Table:
        """From pieces of (rows, columns, values), in any order. Empties `pieces`, to free them as it goes."""
        row_of = torch.cat([piece[0] for piece in pieces])
        order = row_of.argsort(stable=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        columns = torch.cat([piece[1] for piece in pieces])[order]
        values = pieces[0][2].new_empty(len(order), pieces[0][2].shape[1])
        for place in reversed(places.split([len(piece[0]) for piece in pieces])):
            values.index_copy_(0, place, pieces.pop()[2])
        row_ends = row_of.bincount(minlength=rows).cumsum(0)
        return cls(values, columns, torch.nn.functional.pad(row_ends, (1, 0)))

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        """(rows, width)"""
        return self.offsets.shape[0] - 1, self.values.shape[1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.values.shape[0] * block_bytes(self.values.shape[1], self.values.dtype) + self.offsets.nbytes

    def row_of_blocks(self) -> Tensor:
        """(blocks,) the row that each block belongs to."""
        return torch.repeat_interleave(self.offsets.diff())

    def largest_by_output(self) -> Tensor:
        """(rows, width): the size of the largest derivative of each element of the output."""
        rows = self.row_of_blocks()[:, None].expand_as(self.values)
        return self.values.new_zeros(self.shape).scatter_reduce_(0, rows, self.values.abs(), "amax")

    def largest_by_block(self) -> Tensor:
        """(blocks,) the size of the largest derivative in each block."""
        return torch.maximum(self.values.amax(1), -self.values.amin(1))

    def rows(self, start: int, stop: int) -> Table:
        first, last = self.offsets[start].item(), self.offsets[stop].item()
        return Table(self.values[first:last], self.columns[first:last], self.offsets[start : stop + 1] - first)

    def to(self, device: torch.device | None, dtype: torch.dtype | None) -> Table:
        return Table(self.values.to(device, dtype), self.columns.to(device), self.offsets.to(device))

    @functools.cached_property
    def _indices(self) -> tuple[Tensor, Tensor]:
        dtype = torch.int32 if self.values.numel() < 2**31 else torch.int64
        with torch.inference_mode(False):  # A workspace is built on these, and is written outside that mode too.
            blocks = torch.arange(len(self.values), dtype=dtype, device=self.values.device)
            return self.offsets.to(dtype, copy=True), blocks

    def new_workspace(self) -> sparse_dots.Workspace:
        return sparse_dots.Workspace(self.values, *self._indices)

    @functools.cached_property
    def workspace(self) -> sparse_dots.Workspace | None:
        return self.new_workspace() if sparse_dots.is_fast_for(self.values) else None

    def weighted_sums(self, weights: Tensor) -> Tensor:
        """(rows, width): the sum of each row's blocks, with a weight for each block."""
        if self.values.is_mps:  # It lacks embedding_bag in some versions of torch.
            return self.values.new_zeros(self.shape).index_add_(0, self.row_of_blocks(), self.values * weights[:, None])
        offsets, blocks = self._indices
        # The wrapper in torch.nn.functional adds checks, and this runs for each sample in each step.
        results = torch.embedding_bag(
            self.values, blocks, offsets, per_sample_weights=weights, include_last_offset=True
        )
        return results[0]

    def dots(self, rows: Tensor) -> Tensor:
        """The product of each block with its row of `rows`. Unlike `sparse_dots`, this serves any tensor."""
        return (rows.repeat_interleave(self.offsets.diff(), 0, output_size=len(self.values)) * self.values).sum(1)


def joined(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(tuple(pieces))


class Stack:
    """Tables one above another, as one matrix. Their values are not copied."""

    def __init__(self, tables: Sequence[Table], columns: Tensor | None = None) -> None:
        self.tables = tables
        self._columns = joined([table.columns for table in tables]) if columns is None else columns
        self._blocks = [table.values.shape[0] for table in tables]
        widths = {table.shape[1] for table in tables}
        self._width = widths.pop() if len(widths) == 1 else None  # It is None if the tables differ in width.

    def table(self) -> Table:
        """The whole as one table, which is a copy if there are several."""
        if self.tables[0].columns is self._columns:
            return self.tables[0]
        width = math.gcd(*(table.values.shape[1] for table in self.tables))
        pieces, row = [], 0
        for table, columns in zip(self.tables, self._columns.split_with_sizes(self._blocks), strict=True):
            cuts = table.values.shape[1] // width
            rows = table.row_of_blocks()[:, None] * cuts + torch.arange(cuts, device=columns.device)
            pieces.append((rows.view(-1) + row, columns.repeat_interleave(cuts), table.values.reshape(-1, width)))
            row += table.size // width
        return Table.from_blocks(pieces, row)

    def times(self, vector: Tensor) -> Tensor:
        """The product with a flat `vector`, in the order of the output but in any shape."""
        weights = vector.index_select(0, self._columns)
        if len(self.tables) == 1:
            return self.tables[0].weighted_sums(weights)
        # The other product has just read the tables, so the last ones are likeliest to be in the processor's cache.
        parts = weights.split_with_sizes(self._blocks)
        sums = list(map(Table.weighted_sums, reversed(self.tables), reversed(parts)))
        sums.reverse()
        if self._width is None:
            sums = [part.view(-1) for part in sums]
        return torch.cat(sums)

    def transposed_times(self, vector: Tensor, shape: Sequence[int]) -> Tensor:
        """The product of the transpose with `vector`, which may have any shape. The result has `shape`."""
        if self._workspaces and not engine.is_batched(vector):
            dots = sparse_dots.products(self._workspaces, self._split(vector.contiguous()))
        else:
            dots = joined(list(map(Table.dots, self.tables, self._split(vector))))
        result = dots.new_zeros(shape)
        result.view(-1).scatter_add_(0, self._columns, dots)
        return result

    def _split(self, vector: Tensor) -> Sequence[Tensor]:
        """Each table's part of a vector in the order of the output, as (rows, width)."""
        if len(self.tables) == 1:
            shape = self.tables[0].shape
            return [vector if vector.shape == shape else vector.reshape(shape)]
        if self._width is not None:
            return vector.reshape(-1, self._width).split_with_sizes([table.shape[0] for table in self.tables])
        parts = vector.reshape(-1).split_with_sizes([table.size for table in self.tables])
        return [part.reshape(table.shape) for part, table in zip(parts, self.tables, strict=True)]

    @functools.cached_property
    def _workspaces(self) -> list[sparse_dots.Workspace]:
        """One for each table, or none if the sparse kernel is not for these."""
        found = []
        seen = set()
        for table in self.tables:
            if table.workspace is None:
                return []
            # A batch may hold a sample twice.
            found.append(table.new_workspace() if table in seen else table.workspace)
            seen.add(table)
        return found
