"""What differs on macOS and Windows, with the system's part mocked."""

import ctypes
import math
import os
import platform
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

import gradsan
from gradsan._primitives import memory

from .common import same
from .test_custom_backward import by_tensor_hook
from .test_linearize import force_step, neighbours

CPU = torch.device("cpu")


def test_free_memory_on_windows(monkeypatch):
    def fill(pointer):
        fields = ctypes.cast(pointer, ctypes.POINTER(ctypes.c_uint64))
        assert fields[0] == 64  # The caller must give the size of MEMORYSTATUSEX.
        fields[1], fields[2] = 9000, 3000  # The total and the available physical memory.
        return 1

    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(ctypes, "WinDLL", lambda name: SimpleNamespace(GlobalMemoryStatusEx=fill), raising=False)
    with pytest.raises(MemoryError, match=r"the limit is 1\.0 kB"):
        gradsan.linearize(lambda x: x / x.norm(), torch.randn(50, requires_grad=True))


@pytest.mark.parametrize(("pages", "expected"), [(10, 40_960), (-1, math.inf)])
def test_free_memory_without_proc(pages, expected, monkeypatch):
    def missing(path):
        raise FileNotFoundError(path)

    with monkeypatch.context() as patch:
        patch.setattr(platform, "system", lambda: "Darwin")
        patch.setattr(os, "sysconf", {"SC_PHYS_PAGES": pages, "SC_PAGE_SIZE": 4096}.get, raising=False)
        patch.setattr(Path, "read_text", missing)
        assert memory.available(CPU) == expected


def test_free_memory_on_mps(monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 1000)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 300)
    assert memory.available(torch.device("mps")) == 700


class LikeMps(TorchFunctionMode):
    """Takes every tensor to be on a device without float64, unless it was explicitly made on the CPU or moved there."""

    def __init__(self):
        super().__init__()
        self.on_host = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        moves = function is torch.Tensor.to and any(isinstance(to, torch.Tensor | torch.device) for to in args[1:])
        asks_for_host = kwargs.get("device") == "cpu" or function is torch.Tensor.cpu
        stays_on_host = given and id(given[0]) in self.on_host and not moves
        if moves:
            assert args[0].dtype != torch.float64
        for tensor in result if isinstance(result, tuple) else [result]:
            if not isinstance(tensor, torch.Tensor):
                continue
            if asks_for_host or stays_on_host:
                self.on_host[id(tensor)] = tensor
            else:
                assert tensor.dtype != torch.float64, function
        return result


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: neighbours(150, 9), id="mixing"),
        pytest.param(lambda: torch.sin, id="colouring"),
        pytest.param(lambda: lambda x: by_tensor_hook(x.sin(), torch.clone), id="custom"),
    ],
)
def test_linearize_needs_neither_float64_nor_embedding_bag_on_mps(make, monkeypatch):
    torch.set_default_dtype(torch.float32)
    fn, x, weight = make(), torch.randn(150, 3, requires_grad=True), torch.tensor(0.7, requires_grad=True)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.delattr(torch, "embedding_bag")
    with LikeMps():
        features = gradsan.linearize(fn, x)
    same(force_step([features], [x], weight), force_step([fn(x)], [x], weight), 1e-4)
