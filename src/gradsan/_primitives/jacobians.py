"""Computing a sparse Jacobian from a graph, and checking it against that graph's own backward.

With `g = grad(y, x, v, create_graph=True)`, `grad(g, v, e)` is a column. That needs every backward to be
differentiable, and one that is not may lose its term without a word. So each way of reading the
Jacobian is checked with a random product, and the next is tried: in the end rows, by plain backward.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from gradsan._primitives import graphs, memory, outer_products, probing
from gradsan._primitives.probing import Blocks, Probe
from gradsan._primitives.progress import Progress
from gradsan._primitives.tables import Stack, Table, block_bytes, joined

_LARGE = 400  # columns; with fewer, the search for a colouring costs more than it saves
_MIX_FROM = 96
_ROUNDING = 100  # how many times the precision a right answer may be off


def row_size(output: Tensor) -> int:
    """The elements of `output` that may share a block: those of one entry along its first dimension."""
    return math.prod(output.shape[1:]) if output.dim() > 1 else output.numel()


def _backward(output: Tensor, inputs: list[Tensor], vector: Tensor, record: bool = False) -> Tensor:
    parts = torch.autograd.grad(output, inputs, vector, True, record, allow_unused=True)
    return joined(
        [
            output.new_zeros(tensor.numel()) if part is None else part.to_dense().reshape(-1).to(output)
            for part, tensor in zip(parts, inputs, strict=True)
        ]
    )


def _column(gradient: Tensor, seed: Tensor, vector: Tensor) -> Tensor:
    return torch.autograd.grad(gradient, seed, vector, True)[0].contiguous()


class _Reader:
    def __init__(self, outputs: list[Tensor], inputs: list[Tensor], limit: float, progress: Progress) -> None:
        self.row_size = row_size(outputs[0])
        self.output = joined([output.reshape(-1) for output in outputs])
        self.inputs = inputs
        # Not a method: a cycle through the probe would hold the graph until the garbage collector ran.
        self.backward = functools.partial(_backward, self.output, inputs)
        self.size = sum(tensor.numel() for tensor in inputs)
        self.samples = 16 if self.size >= _LARGE else 2  # read first, to choose the layout and foresee the size
        self.limit = limit
        self.progress = progress
        self.eps = max(torch.finfo(tensor.dtype).eps for tensor in (self.output, *inputs))
        self.cost = functools.partial(block_bytes, dtype=self.output.dtype)
        self.rows = Probe(self.backward, len(self.output), self.output, progress)
        self.weights = self.rows.random(len(self.output)).to(self.output)
        self.expected = self.backward(self.weights)

    def admit(self, nbytes: float) -> None:
        memory.admit(f"the Jacobian of {len(self.output):,} outputs by {self.size:,} inputs", nbytes, self.limit)

    def columns(self) -> tuple[Probe, list[Tensor]] | None:
        """A way to read columns, with the non-zero places of a few, unless the backward has no derivative."""
        seed = torch.zeros_like(self.output, requires_grad=True)
        try:
            gradient = self.backward(seed, record=True)
            if not gradient.requires_grad or graphs.is_once_differentiable([gradient]):
                return None
            outer_products.speed_up(gradient, self.output)
            probe = Probe(functools.partial(_column, gradient, seed), self.size, seed, self.progress)
            if self.size >= _LARGE:  # then it is worth a pass to learn early that a term is lost
                vector = probe.random(self.size).to(seed)
                terms = torch.cat([probe(vector)[:, 0] * self.weights, -self.expected * vector])
                if not terms.sum().abs() <= _ROUNDING * self.eps * terms.abs().sum():
                    return None
            return probe, [probe.at(column)[:, 0].nonzero()[:, 0] for column in probe.some_columns(self.samples)]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # no second derivative, or NumPy refusing a tensor that requires grad
            return None

    def gathered(self, blocks: Iterator[Blocks], width: int) -> list[Blocks]:
        pieces, count = [], 0
        for piece in blocks:
            pieces.append(piece)
            count += len(piece[0])
            self.admit(count * self.cost(width))
        return pieces

    def agrees(self, table: Table, tolerance: float, by_column: bool = False) -> bool:
        found = Stack([table]).transposed_times(self.weights, [self.size])
        # The size that each element would have if nothing in it cancelled.
        squares = torch.linalg.vector_norm(table.values, dim=1, dtype=torch.promote_types(found.dtype, torch.float32))
        scale = squares.new_zeros(self.size).scatter_add_(0, table.columns, squares)
        return bool(((found - self.expected).abs() <= tolerance * (scale if by_column else scale.max())).all())

    def by_columns(self, probe: Probe, entries: list[Tensor]) -> Table | None:
        probe.width, room = probing.best_width(self.row_size, entries, self.cost)
        self.admit(room * self.size)
        rows = len(self.output) // probe.width
        density = room / self.cost(probe.width) / rows

        ways: list[tuple[Callable[[Probe], Iterator[Blocks]], bool]] = []
        if self.size >= _LARGE and density < 0.25:
            ways.append((probing.by_colouring, False))
        groups = {tensor.shape[-1] if tensor.dim() else 1 for tensor in self.inputs}
        if self.size >= _MIX_FROM and density < 0.6 and self.eps < 1e-6 and groups in ({2}, {3}):
            # Mixing adds the rounding of large entries to small ones, so each column answers for itself.
            ways.append((functools.partial(probing.by_mixing, group=groups.pop()), True))
        for way, by_column in [*ways, (probing.one_by_one, False)]:
            if pieces := self.gathered(way(probe), probe.width):
                table = Table.from_blocks(pieces, rows)
                if self.agrees(table, _ROUNDING * self.eps, by_column):
                    return table
                del table
        return None

    def by_rows(self) -> Table:
        probe = self.rows
        counts = [int(probe.at(row).count_nonzero()) for row in probe.some_columns(self.samples)]
        self.admit(sum(counts) / len(counts) * probe.size * self.cost(1))
        if probe.size >= _LARGE and (pieces := self.gathered(probing.by_colouring(probe), 1)):
            table = self.transposed(pieces)
            if self.agrees(table, _ROUNDING * self.eps):
                return table
        table = self.transposed(self.gathered(probing.one_by_one(probe), 1))
        # The graph may use less precision inside, and a derivative that cancels to zero is all rounding error.
        # Scaling by a power of two changes no rounding, so that test tells both from a backward that is not linear.
        if self.agrees(table, _ROUNDING * self.eps):
            return table
        if (self.backward(self.weights * -4) / -4 - self.expected).abs().max() <= 0.001 * self.expected.abs().max():
            return table
        raise ValueError(
            "gradsan.linearize: the backward of `fn` is not a fixed linear map, so no Jacobian can stand for it. "
            "Look for a hook or a custom Function that clips gradients or adds noise to them"
        )

    def transposed(self, pieces: list[Blocks]) -> Table:
        """The table of entries that were read with rows and columns exchanged."""
        columns, places, values = (torch.cat(part) for part in zip(*pieces, strict=True))
        pieces.clear()
        keys = columns * len(self.output) + places
        width, _ = probing.best_width(self.row_size, [keys.sort().values], self.cost)
        rows = len(self.output) // width
        blocks, block_of = (keys // width).unique(return_inverse=True)
        packed = values.new_zeros(len(blocks), width).index_put_((block_of, places % width), values[:, 0])
        return Table.from_blocks([(blocks % rows, blocks // rows, packed)], rows)


def jacobian(outputs: Sequence[Tensor], inputs: Sequence[Tensor], limit: float, progress: Progress) -> Table:
    """The Jacobian of `outputs` by `inputs`, each flattened and joined. The outputs share a dtype and `row_size`."""
    rows = sum(map(Tensor.numel, outputs))
    if not rows or not any(map(Tensor.numel, inputs)):
        offsets = outputs[0].new_zeros(rows + 1, dtype=torch.int64)
        return Table(outputs[0].new_empty(0, 1), offsets.new_empty(0), offsets)
    reader = _Reader(list(outputs), list(inputs), limit, progress)
    if not reader.expected.isfinite().all():
        raise ValueError(
            "gradsan.linearize: the derivative of `fn` is NaN or infinite at this `x`. A common cause is the "
            "square root of zero, as in the distance from an atom to itself"
        )
    few_outputs = reader.size > max(4 * len(reader.output), _MIX_FROM)
    columns = None if few_outputs else reader.columns()
    return (columns and reader.by_columns(*columns)) or reader.by_rows()
