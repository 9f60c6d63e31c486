"""Computing a sparse Jacobian from a graph, and checking it against that graph's own backward.

With `g = grad(y, x, v, create_graph=True)`, `grad(g, v, e)` is a column. That needs every backward to be
differentiable, and one that is not may lose its term without a word. So each way of reading the
Jacobian is checked with a random product, and the next is tried: in the end rows, by plain backward.

A graph is called custom if a hook or a custom Function may take part in its backward. Such a graph is also checked
for a backward that is not linear, and for lost terms that are too small to show in that product.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradsan._primitives import flows, graphs, linearity, memory, outer_products, probing
from gradsan._primitives.probing import Blocks, Probe
from gradsan._primitives.progress import Progress
from gradsan._primitives.tables import Stack, Table, block_bytes, joined

_LARGE = 400  # With fewer columns than this, the search for a colouring costs more than it saves.
_MIX_FROM = 96  # With fewer columns than this, reading them one by one is as quick as any other way.
_COLOURING_DENSITY = 0.25  # In a denser Jacobian, too many columns share a row for colouring to pay.
_MIXING_DENSITY = 0.6  # In a denser Jacobian, mixing needs nearly as many passes as there are columns.
_MIXING_EPS = 1e-6  # Mixing solves linear systems, which takes float32 or better.
_ROWS_ADVANTAGE = 4  # Rows are read if there are this many times fewer of them, since columns may be read together.

# How many columns are read first, to choose the layout and foresee the size.
_SAMPLES = 2
_SAMPLES_IF_LARGE = 16

_ROUNDING = 100  # A right answer may be off by this many times the precision.
_LOOSEST = 0.05  # The careful check allows no more error than this, however low the precision.
_UNLIKE_SIZES = 1000  # Outputs whose derivatives differ by more than this factor can hide each other in a check.


def row_size(output: Tensor) -> int:
    """The elements of `output` that may share a block: those of one entry along its first dimension."""
    return math.prod(output.shape[1:]) if output.dim() > 1 else output.numel()


def _backward(output: Tensor, inputs: list[Tensor], vector: Tensor, create_graph: bool = False) -> Tensor:
    """The gradients of `inputs`, flattened and joined, if `vector` is the gradient of `output`."""
    parts = torch.autograd.grad(
        output,
        inputs,
        vector.clone(),  # A hook may overwrite it.
        retain_graph=True,
        create_graph=create_graph,
        allow_unused=True,
    )
    flat = []
    for part, tensor in zip(parts, inputs, strict=True):
        if part is None:
            flat.append(output.new_zeros(tensor.numel()))
        else:
            flat.append(part.to_dense().reshape(-1).to(output))
    return joined(flat)


def _column(gradient: Tensor, seed: Tensor, vector: Tensor) -> Tensor:
    return torch.autograd.grad(gradient, seed, vector, retain_graph=True)[0].contiguous()


def _table_dtype(output: Tensor, inputs: list[Tensor]) -> torch.dtype:
    """That of `output`, unless it is float16, whose range may not hold the derivatives by a wider input."""
    if output.dtype == torch.float16 and any(tensor.dtype != torch.float16 for tensor in inputs):
        return torch.float32
    return output.dtype


class _Reader:
    """The ways to read one Jacobian from a graph, and the checks of what was read."""

    def __init__(
        self, outputs: list[Tensor], inputs: list[Tensor], custom_nodes: set[Node], limit: float, progress: Progress
    ) -> None:
        self.row_size = row_size(outputs[0])
        self.output = joined([output.reshape(-1) for output in outputs]).to(_table_dtype(outputs[0], inputs))
        self.is_custom = bool(custom_nodes)
        self.recorder = flows.Recorder(self.output, inputs, custom_nodes)
        self.may_lose_small_terms = self.is_custom or self.output.dtype != outputs[0].dtype
        self.inputs = inputs
        # As a method it would make a cycle through the probe, and hold the graph until the garbage collector ran.
        self.backward = functools.partial(_backward, self.output, inputs)
        self.size = sum(tensor.numel() for tensor in inputs)
        self.samples = _SAMPLES_IF_LARGE if self.size >= _LARGE else _SAMPLES
        self.limit = limit
        self.progress = progress
        self.eps = max(torch.finfo(tensor.dtype).eps for tensor in (outputs[0], *inputs))
        # Dividing a gradient by less than this might overflow the graph, which may use float32 inside.
        self.least_divisor = math.sqrt(max(torch.finfo(dtype).tiny for dtype in (torch.float32, outputs[0].dtype)))
        self.cost = functools.partial(block_bytes, dtype=self.output.dtype)
        self.rows = Probe(self.backward, len(self.output), self.output, progress)
        # Every table is checked against this one product of the true backward.
        self.weights = self.rows.random(len(self.output))
        self.expected = self.backward(self.weights)

    def admit(self, nbytes: float) -> None:
        memory.admit(f"the Jacobian of {len(self.output):,} outputs by {self.size:,} inputs", nbytes, self.limit)

    def columns(self) -> tuple[Probe, list[Tensor]] | None:
        """A way to read columns, with the non-zero places of a few, unless the backward has no derivative."""
        seed = torch.zeros_like(self.output, requires_grad=True)
        try:
            if self.is_custom and not self.recorder.are_differentiable(self.weights):
                return None
            gradient = self.backward(seed, create_graph=True)
            if not gradient.requires_grad or graphs.is_once_differentiable([gradient]):
                return None
            outer_products.speed_up(gradient, self.output)
            probe = Probe(functools.partial(_column, gradient, seed), self.size, seed, self.progress)
            # With many columns, it is worth a pass to learn early that a term is lost.
            if self.size >= _LARGE and not self.passes_dot_product_test(probe):
                return None
            return probe, [probe.at(column)[:, 0].nonzero()[:, 0] for column in probe.some_columns(self.samples)]
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # There is no second derivative, or NumPy refuses a tensor that requires grad.
            return None

    def passes_dot_product_test(self, columns: Probe) -> bool:
        """Whether `w · (J v)`, computed by columns, equals `(w J) · v`, computed by the true backward."""
        vector = columns.random(self.size)
        terms = torch.cat([columns(vector)[:, 0] * self.weights, -self.expected * vector])
        return bool(terms.sum().abs() <= _ROUNDING * self.eps * terms.abs().sum())

    def gathered(self, blocks: Iterator[Blocks], width: int) -> list[Blocks]:
        """All of `blocks`, unless they outgrow the limit on the way."""
        pieces, count = [], 0
        for piece in blocks:
            pieces.append(piece)
            count += len(piece[0])
            self.admit(count * self.cost(width))
        return pieces

    def agrees(self, table: Table, by_column: bool = False) -> bool:
        """Whether `table` gives the gradient that backward gives, to within the rounding of one column or of any."""
        error, scale = self.compared(table, self.expected)
        if not by_column:
            scale = scale.max()
        return bool((error <= _ROUNDING * self.eps * scale).all())

    def compared(self, table: Table, expected: Tensor) -> tuple[Tensor, Tensor]:
        """For each input element, the error of `table`'s product, and its size if nothing in it cancelled."""
        found = Stack([table]).transposed_times(self.weights, [self.size])
        sizes = table.largest_by_block().to(torch.promote_types(found.dtype, torch.float32))
        scale = sizes.new_zeros(self.size).scatter_add_(0, table.columns, sizes)
        return (found - expected).abs(), scale

    def has_small_terms(self, table: Table) -> bool:
        """The careful check: like `agrees`, with every output scaled to one size and each column judged alone."""
        if not self.may_lose_small_terms:
            return True
        largest = table.largest_by_output()
        is_small = largest < self.least_divisor
        # Outputs too small to be scaled up fully are checked apart. Dividing by infinity leaves an output out.
        if not self.agrees_when_divided(table, largest.masked_fill(is_small, math.inf)):
            return False
        if not is_small.any():
            return True
        return self.agrees_when_divided(
            table, torch.full_like(largest, math.inf).masked_fill(is_small, self.least_divisor)
        )

    def agrees_when_divided(self, table: Table, divisors: Tensor) -> bool:
        divided = Table(table.values / divisors[table.row_of_blocks()], table.columns, table.offsets)
        weights = self.weights / divisors.view(-1)
        expected = self.backward(weights)
        error, scale = self.compared(divided, expected)
        underflow = torch.finfo(table.values.dtype).tiny / self.least_divisor
        tolerance = min(_ROUNDING * self.eps, _LOOSEST) * scale + underflow
        if (error <= tolerance).all():
            return True
        # A derivative that cancels to zero is all rounding error, which the scaling has made as large as the rest.
        again = self.backward(weights * linearity.ROUNDING_FACTOR) / linearity.ROUNDING_FACTOR
        tolerance += linearity.ROUNDING_MARGIN * (again - expected).abs()
        return bool((error <= tolerance).all() and error.isfinite().all())

    def require_linear_small_outputs(self, table: Table) -> None:
        """Where one custom Function gives outputs of unlike sizes, the large ones hide what it does to the small."""
        largest = table.largest_by_output()
        nonzero = largest[largest > 0]
        if len(nonzero) and nonzero.max() > _UNLIKE_SIZES * nonzero.min():
            divisors = largest.clamp(min=self.least_divisor).view(-1)
            linearity.require(self.recorder, self.weights / divisors)

    def by_columns(self, probe: Probe, entries: list[Tensor]) -> Table | None:
        """The table from the quickest way of reading columns that passes the checks, if any does."""
        probe.width, room = probing.best_width(self.row_size, entries, self.cost)
        self.admit(room * self.size)
        rows = len(self.output) // probe.width
        density = room / self.cost(probe.width) / rows

        # Each way comes with whether its table must be checked column by column.
        ways: list[tuple[Callable[[Probe], Iterator[Blocks]], bool]] = []
        if self.size >= _LARGE and density < _COLOURING_DENSITY:
            ways.append((probing.by_colouring, False))
        groups = {tensor.shape[-1] if tensor.dim() else 1 for tensor in self.inputs}
        are_points = groups in ({2}, {3})  # The inputs are coordinates in the plane or in space.
        if are_points and self.size >= _MIX_FROM and density < _MIXING_DENSITY and self.eps < _MIXING_EPS:
            # Mixing adds the rounding of large entries to small ones, so each column answers for itself.
            ways.append((functools.partial(probing.by_mixing, group=groups.pop()), True))
        for way, by_column in [*ways, (probing.one_by_one, False)]:
            if pieces := self.gathered(way(probe), probe.width):
                table = Table.from_blocks(pieces, rows)
                if self.agrees(table, by_column) and self.has_small_terms(table):
                    return table
                del table  # The next way needs its memory.
        return None

    def by_rows(self) -> Table:
        """The table from plain backward passes, which need no second derivative."""
        probe = self.rows
        counts = [int(probe.at(row).count_nonzero()) for row in probe.some_columns(self.samples)]
        self.admit(sum(counts) / len(counts) * probe.size * self.cost(1))
        if probe.size >= _LARGE and (pieces := self.gathered(probing.by_colouring(probe), 1)):
            table = self.transposed(pieces)
            if self.agrees(table):
                return table
        return self.transposed(self.gathered(probing.one_by_one(probe), 1))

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


def jacobian(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], custom_nodes: set[Node], limit: float, progress: Progress
) -> Table:
    """The Jacobian of `outputs` by `inputs`, each flattened and joined. The outputs share a dtype and `row_size`."""
    rows = sum(map(Tensor.numel, outputs))
    if not rows or not any(map(Tensor.numel, inputs)):
        offsets = outputs[0].new_zeros(rows + 1, dtype=torch.int64)
        return Table(outputs[0].new_empty(0, 1), offsets.new_empty(0), offsets)
    reader = _Reader(list(outputs), list(inputs), custom_nodes, limit, progress)
    if not reader.expected.isfinite().all():
        raise ValueError(
            "gradsan.linearize: the derivative of `fn` is NaN or infinite at this `x`. A common cause is the "
            "square root of zero, as in the distance from an atom to itself"
        )
    if reader.is_custom:
        linearity.require(reader.recorder, reader.weights)
    few_outputs = reader.size > max(_ROWS_ADVANTAGE * len(reader.output), _MIX_FROM)
    columns = None if few_outputs else reader.columns()
    table = None if columns is None else reader.by_columns(*columns)
    if table is None:
        table = reader.by_rows()
    if reader.is_custom:
        reader.require_linear_small_outputs(table)
    return table
