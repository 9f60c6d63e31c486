"""Reading a sparse matrix from its products with vectors, in as few products as its pattern allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gradsan._primitives.progress import Progress

Blocks = tuple[Tensor, Tensor, Tensor]  # rows, columns, values

_SEED = 0x5EED_CAFE  # unusual, so that no probe repeats data that the program drew from a seed
_SPARE_EQUATIONS = 3  # keep the systems of `by_mixing` well conditioned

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
    rooms = {
        width: sum(len((column // width).unique_consecutive()) for column in entries) * cost(width) / len(entries)
        for width in sorted({*small, *(size // width for width in small)}, reverse=True)
    }
    width = min(rooms, key=rooms.__getitem__)
    return width, rooms[width]


def one_by_one(probe: Probe) -> Iterator[Blocks]:
    probe.progress.expect(probe.size)
    for column in range(probe.size):
        result = probe.at(column)
        rows = _nonzero_rows(result)
        yield rows, torch.full_like(rows, column), result.index_select(0, rows)


def by_colouring(probe: Probe) -> Iterator[Blocks]:
    """Read at once columns that share no row, as those of different samples in a batch do.

    Runs of consecutive columns are probed for the rows that they touch. Runs that touch different
    rows get one colour, and are read together. Yields nothing if that would save little.
    """
    length = math.isqrt(probe.size)
    starts = range(0, probe.size, length)
    repeats = _REPEATS if probe.like.element_size() > 2 else _REPEATS_IN_HALF_PRECISION
    probe.progress.expect(repeats * len(starts))
    colours: list[tuple[list[int], Tensor]] = []  # its runs, and the run that owns each row
    for start in starts:
        count = min(length, probe.size - start)
        sizes = torch.stack([probe.at(slice(start, start + count), probe.random(count)) for _ in range(repeats)]).abs()
        rows = _nonzero_rows(sizes.amax(0))
        colour = next((colour for colour in colours if (colour[1][rows] < 0).all()), None)
        if colour is None:
            if 3 * len(colours) > len(starts):
                return
            colours.append(colour := ([], rows.new_full((sizes.shape[1],), -1)))
        colour[0].append(start)
        colour[1][rows] = start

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
    # A reflection, so its own inverse, whose first row has no small entry.
    normal = torch.arange(group, 2 * group, dtype=torch.float64, device="cpu").sqrt()
    normal[0] += normal.norm()
    identity = torch.eye(group, dtype=torch.float64, device="cpu")
    basis = _like(identity - 2 * normal.outer(normal) / normal.dot(normal), probe.like)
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
    if equations >= groups or equations * len(counts) > 4 * len(rows):
        return

    order = rows.argsort(stable=True)
    places = torch.empty_like(rows)  # each block's place among those of its row
    places[order] = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[rows[order]]
    amounts = probe.random(groups, equations)
    solver = _solver(amounts, rows, places, owners, (len(counts), most))

    probe.progress.expect((group - 1) * equations)
    along = [torch.cat(leading)]
    for direction in basis[1:]:
        results = torch.stack([probe(amount.outer(direction).view(-1)) for amount in amounts.T], 1)
        along.append((solver @ results)[rows, places])
    for index in range(group):
        values = sum((basis[turn, index] * part for turn, part in enumerate(along[1:], 1)), basis[0, index] * along[0])
        yield rows, owners * group + index, values


def _solver(amounts: Tensor, rows: Tensor, places: Tensor, owners: Tensor, shape: tuple[int, int]) -> Tensor:
    """(rows, places, equations): for each row, the pseudo-inverse of the amounts of the groups that touch it."""
    equations = amounts.shape[1]
    at = rows.cpu(), places.cpu()
    # A place that a row does not use gets an equation of its own, which sets it to zero.
    systems = torch.zeros(*shape, equations + shape[1], dtype=torch.float64, device="cpu")
    systems[:, :, equations:].diagonal(dim1=1, dim2=2).fill_(1)[at] = 0
    systems[:, :, :equations][at] = amounts[owners].cpu().double()
    orthogonal, triangular = torch.linalg.qr(systems.mT)
    inverse: Tensor = torch.linalg.solve_triangular(triangular, orthogonal[:, :equations].mT, upper=True)
    return _like(inverse, amounts)
