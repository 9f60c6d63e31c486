"""The product of each block of a table with its row of a gradient, by a sparse kernel of the CPU.

`sampled_addmm` computes only those entries of a matrix product that a sparse matrix has. It writes them into that
matrix here, since making a new one each time adds a quarter to the time of a small table.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

_lock = threading.Lock()  # Passes in two threads may need the same workspace.


def is_fast_for(values: Tensor) -> bool:
    return values.is_cpu and values.dtype in (torch.float32, torch.float64) and len(values) > 0


class Workspace:
    """A sparse matrix of (rows, blocks), with an entry for each block in the row that it belongs to."""

    def __init__(self, values: Tensor, offsets: Tensor, blocks: Tensor) -> None:
        shape = len(offsets) - 1, len(values)
        # A tensor that was made in inference mode could not be written outside it.
        with torch.inference_mode(False), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")  # PyTorch gives notice that CSR is in beta.
            fields = offsets, blocks, values.new_zeros(len(values))
            self.matrix = torch.sparse_csr_tensor(*fields, shape, device="cpu", check_invariants=False)
            self.entries = self.matrix.values()
        self.transposed = values.T


def products(workspaces: Sequence[Workspace], gradients: Sequence[Tensor]) -> Tensor:
    """Each gradient is contiguous and has its own workspace. The products are joined in their order."""
    with _lock:
        for workspace in workspaces:
            workspace.entries.zero_()  # Even with beta=0, a NaN from an earlier pass would stay.
        # Each call drives everything else out of the processor's cache, so no other work is done between them.
        for workspace, gradient in zip(workspaces, gradients, strict=True):
            torch.sparse.sampled_addmm(workspace.matrix, gradient, workspace.transposed, beta=0, out=workspace.matrix)
        return torch.cat([workspace.entries for workspace in workspaces])
