"""Reading a sparse matrix from its products with vectors, in as few products as its pattern allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradsan._primitives.progress import Progress

Blocks = tuple[Tensor, Tensor, Tensor]  # The rows, the columns and the values of some blocks.

_SEED = 0x5EED_CAFE  # It is unusual, so that no probe repeats data that the program drew from a seed
_SPARE_EQUATIONS = 3  # These keep the systems of `by_mixing` well conditioned.
_RUNS_PER_COLOUR = 3  # With fewer runs to a colour, `by_colouring` would hardly win back the passes of its search.
_MIXING_WASTE = 4  # `by_mixing` gives up if its products hold this many times more blocks than the Jacobian does.

# How often `by_colouring` probes a run for its rows. Among millions of sums some cancel by chance, and in 16 bits
# about one in a few hundred does.
_REPEATS = 2
_REPEATS_IN_HALF_PRECISION = 5


class Probe:
    """A matrix of `size` columns known by its `product`, whose result is read as rows of `width`."""

    def __init__(self, product: Callable[[Tensor], Tensor], size: int, like: Tensor, progress: Progress) -> None:
        self.size = size
        self.width = 1
        self.progress = progress
        self.like = like
        self._product = product
        self._generator = torch.Generator().manual_seed(_SEED)

    def __call__(self, vector: Tensor) -> Tensor:
        self.progress.advance()
        return self._product(vector).view(-1, self.width)

    def at(self, columns: Tensor | slice | int, weights: Tensor | float = 1.0) -> Tensor:
        """The sum of `columns`, with these weights."""
        vector = self.like.new_zeros(self.size)
        vector[columns] = weights
        return self(vector)

    def random(self, *shape: int) -> Tensor:
        return _like(torch.randn(shape, generator=self._generator, dtype=torch.float64, device="cpu"), self.like)

    def some_columns(self, count: int) -> list[int]:
        return torch.randperm(self.size, generator=self._generator, device="cpu")[:count].tolist()


def _like(values: Tensor, like: Tensor) -> Tensor:
    """`values`, computed on the CPU, with the dtype and device of `like`."""
    return values.to(like.dtype).to(like.device)  # In this order, because some devices have no float64.


def _nonzero_rows(result: Tensor) -> Tensor:
    return result.abs().amax(1).nonzero()[:, 0]


def best_width(size: int, entries: list[Tensor], cost: Callable[[int], int]) -> tuple[int, float]:
    """The divisor of `size` that stores columns with these non-zero `entries` in least room, and their mean room."""
    small = [width for width in range(1, math.isqrt(size) + 1) if size % width == 0]
    large = [size // width for width in small]
    rooms = {}
    for width in sorted({*small, *large}, reverse=True):
        blocks = sum(len((column // width).unique_consecutive()) for column in entries)
        rooms[width] = blocks * cost(width) / len(entries)
    width = min(rooms, key=rooms.__getitem__)
    return width, rooms[width]


def one_by_one(probe: Probe) -> Iterator[Blocks]:
    probe.progress.expect(probe.size)
    for column in range(probe.size):
        result = probe.at(column)
        rows = _nonzero_rows(result)
        yield rows, torch.full_like(rows, column), result.index_select(0, rows)


class _Colour(NamedTuple):
    """Runs of columns that share no row."""

    starts: list[int]  # The first column of each run.
    owners: Tensor  # For each row, the first column of the run that touches it, or -1.


def by_colouring(probe: Probe) -> Iterator[Blocks]:
    """Read at once columns that share no row, as those of different samples in a batch do.

    Runs of consecutive columns are probed for the rows that they touch. Runs that touch different
    rows get one colour, and are read together. Yields nothing if that would save little.
    """
    length = math.isqrt(probe.size)
    starts = range(0, probe.size, length)
    repeats = _REPEATS if probe.like.element_size() > 2 else _REPEATS_IN_HALF_PRECISION
    probe.progress.expect(repeats * len(starts))
    colours: list[_Colour] = []
    for start in starts:
        count = min(length, probe.size - start)
        sizes = torch.stack([probe.at(slice(start, start + count), probe.random(count)) for _ in range(repeats)]).abs()
        rows = _nonzero_rows(sizes.amax(0))
        colour = next((colour for colour in colours if (colour.owners[rows] < 0).all()), None)
        if colour is None:
            if _RUNS_PER_COLOUR * len(colours) > len(starts):
                return
            colour = _Colour([], rows.new_full((sizes.shape[1],), -1))
            colours.append(colour)
        colour.starts.append(start)
        colour.owners[rows] = start

    probe.progress.expect(len(colours) * length)
    for runs, owners in colours:
        firsts = torch.tensor(runs, device=owners.device)
        for place in range(length):
            result = probe.at(firsts[firsts + place < probe.size] + place)
            rows = _nonzero_rows(result)
            rows = rows[(owners[rows] >= 0) & (owners[rows] + place < probe.size)]
            yield rows, owners[rows] + place, result.index_select(0, rows)


def by_mixing(probe: Probe, group: int) -> Iterator[Blocks]:
    """Read columns that come in groups with one pattern, as the coordinates of a point do.

    One product for each group, along a direction that involves all its columns, shows which rows it
    touches. If no row is touched by more than K groups, each other direction then takes little more
    than K products, all groups moving by random amounts: a row's blocks solve a small linear system.
    """
    groups = probe.size // group
    probe.progress.expect(groups)
    basis = _like(_reflection(group), probe.like)
    touched, leading = [], []
    for start in range(0, probe.size, group):
        result = probe.at(slice(start, start + group), basis[0])
        touched.append(_nonzero_rows(result))
        leading.append(result.index_select(0, touched[-1]))
    rows = torch.cat(touched)
    owners = torch.cat([torch.full_like(part, index) for index, part in enumerate(touched)])
    counts = rows.bincount(minlength=len(result))
    most = int(counts.max())
    equations = most + _SPARE_EQUATIONS
    if equations >= groups or equations * len(counts) > _MIXING_WASTE * len(rows):
        return

    order = rows.argsort(stable=True)
    row_starts = counts.cumsum(0) - counts
    places = torch.empty_like(rows)  # Each block's place among those of its row.
    places[order] = torch.arange(len(rows), device=rows.device) - row_starts[rows[order]]
    amounts = probe.random(groups, equations)
    solver = _solver(amounts, rows, places, owners, (len(counts), most))

    probe.progress.expect((group - 1) * equations)
    along = [torch.cat(leading)]
    for direction in basis[1:]:
        results = torch.stack([probe(amount.outer(direction).view(-1)) for amount in amounts.T], 1)
        along.append((solver @ results)[rows, places])
    for index in range(group):
        # The derivatives along the directions are turned back into those along one coordinate.
        values = basis[0, index] * along[0]
        for turn in range(1, group):
            values = values + basis[turn, index] * along[turn]
        yield rows, owners * group + index, values


def _reflection(size: int) -> Tensor:
    """A Householder matrix, which is its own inverse, whose first row has no small entry."""
    normal = torch.arange(size, 2 * size, dtype=torch.float64, device="cpu").sqrt()
    normal[0] += normal.norm()
    identity = torch.eye(size, dtype=torch.float64, device="cpu")
    return identity - 2 * normal.outer(normal) / normal.dot(normal)


def _solver(amounts: Tensor, rows: Tensor, places: Tensor, owners: Tensor, shape: tuple[int, int]) -> Tensor:
    """(rows, places, equations): for each row, the pseudo-inverse of the amounts of the groups that touch it."""
    equations = amounts.shape[1]
    at = rows.cpu(), places.cpu()
    # A place that a row does not use gets an equation of its own, which sets it to zero.
    systems = torch.zeros(*shape, equations + shape[1], dtype=torch.float64, device="cpu")
    is_unused = systems[:, :, equations:].diagonal(dim1=1, dim2=2)
    is_unused.fill_(1)
    is_unused[at] = 0
    systems[:, :, :equations][at] = amounts[owners].cpu().double()
    orthogonal, triangular = torch.linalg.qr(systems.mT)
    inverse: Tensor = torch.linalg.solve_triangular(triangular, orthogonal[:, :equations].mT, upper=True)
    return _like(inverse, amounts)
