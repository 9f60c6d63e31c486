"""Refusing a Jacobian that will not fit."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

import torch

from gradsan import _words


def available(device: torch.device) -> float:
    """Free bytes on `device`, as far as can be told."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limits = [math.inf]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, IndexError, ValueError):
        limits.append(1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]))
    for container in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(container).read_text()))
    return min(limits)


def check_limit(max_bytes: float | None) -> None:
    if max_bytes is not None and not (isinstance(max_bytes, int | float) and max_bytes > 0):
        raise ValueError(f"max_bytes must be a positive number or None, not {max_bytes!r}")


def admit(what: str, nbytes: float, limit: float) -> None:
    if nbytes > limit:
        raise MemoryError(
            f"gradsan.linearize: {what} would take about {_words.size(nbytes)}, and the limit is "
            f"{_words.size(limit)}. Recompute the features in each step, or raise the limit with max_bytes="
        )
