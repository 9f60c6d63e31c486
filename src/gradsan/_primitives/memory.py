"""Refusing a Jacobian that will not fit."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import platform
from pathlib import Path

import torch

from gradsan import _words

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available(device: torch.device) -> float:
    """Free bytes on `device`, as far as can be told."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if platform.system() == "Windows":
        return _free_on_windows()
    return _free_on_unix()


class _MemoryStatus(ctypes.Structure):
    """The MEMORYSTATUSEX structure of Windows."""

    _fields_ = (
        ("length", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("total_physical", ctypes.c_uint64),
        ("available_physical", ctypes.c_uint64),
        ("page_file_and_virtual", ctypes.c_uint64 * 5),
    )


def _free_on_windows() -> float:
    status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
    kernel = ctypes.WinDLL("kernel32")  # type: ignore[attr-defined, unused-ignore]
    if not kernel.GlobalMemoryStatusEx(ctypes.pointer(status)):
        return math.inf
    return int(status.available_physical)


def _free_on_unix() -> float:
    """The least of the limits that can be read. macOS tells only how much memory is installed."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        pages = os.sysconf("SC_PHYS_PAGES")
        if pages > 0:  # It is -1 where the system does not know.
            limits.append(pages * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, IndexError, ValueError):
        kibibytes = Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]
        limits.append(1024 * int(kibibytes))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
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
