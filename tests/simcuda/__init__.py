"""A simulated CUDA device for a CPU-only torch. See docs/simulated-device.md.

A process has the device if the folder SITE is on its PYTHONPATH. It can then import this module for the counters and
switches. Counters cover all threads and both devices, from the start of the process.
"""

import ctypes
import sys
from pathlib import Path

from simcuda import build

SITE = Path(__file__).parent / "site"

_backend = None


def install():
    """Give this process the device."""
    global _backend
    if "torch" in sys.modules:
        raise RuntimeError("simcuda must be installed before torch is imported, which looks for CUDA only once")
    _backend = ctypes.CDLL(str(build.library()))

    from simcuda import frontend

    frontend.install()


def call(name, *arguments):
    """Call one of the functions that backend/simcuda.cpp exports."""
    if _backend is None:
        raise RuntimeError(f"this process has no simulated device: put {SITE} on its PYTHONPATH")
    function = getattr(_backend, f"simcuda_{name}")
    function.restype = ctypes.c_long
    return function(*arguments)


def syncs():
    """How often the host has waited for the device."""
    return call("syncs")


def kernels():
    """How many kernels and copies have run."""
    return call("kernels")


def backward_kernels():
    """How many of the kernels were launched by the autograd engine's device threads."""
    return call("backward_kernels")


def captured():
    """How many of the kernels were launched during the capture of a CUDA graph."""
    return call("captured")


def allocated():
    """The bytes of device memory in use."""
    return call("allocated")


def peak():
    """The most bytes that were in use at once, since the last `reset_peak`."""
    return call("peak")


def reset_peak():
    call("reset_peak")


def fail_asynchronously(message):
    """From now on every wait for the device raises "CUDA error: MESSAGE", as it does after a device-side assert."""
    call("fail_asynchronously", message.encode())


def refuse_float64():
    """From now on making a float64 tensor on the device raises TypeError, as it does on MPS."""
    call("refuse_float64")


def allow_data_parallel():
    """A CPU-only torch lacks the functions by which `nn.DataParallel` copies between devices."""
    import torch

    def broadcast(tensors, devices, buffer_size):
        return [[tensor.detach().to(f"cuda:{device}") for tensor in tensors] for device in devices]

    def scatter(tensor, devices, sizes, dim, streams):
        parts = tensor.chunk(len(devices), dim)
        return [part.to(f"cuda:{device}") for part, device in zip(parts, devices, strict=False)]

    def gather(tensors, dim, device):
        return torch.cat([tensor.to(f"cuda:{device}") for tensor in tensors], dim)

    torch._C._broadcast_coalesced = broadcast
    torch._C._scatter = scatter
    torch._C._gather = gather
    torch.cuda.nccl.is_available = lambda tensors: False
