"""Stand-ins for the Python side of CUDA, which a CPU-only build of torch leaves out."""

import contextlib
import ctypes
import types
import warnings

import torch

import simcuda

# Any size would do. It is only reported, and allocation never fails.
TOTAL_MEMORY = 8 * 2**30
# Compute capability 8.0 is the first with bfloat16.
PROPERTIES = types.SimpleNamespace(
    name="simulated device", major=8, minor=0, total_memory=TOTAL_MEMORY, multi_processor_count=1
)


def install():
    simcuda.call("register_allocator")
    torch.cuda.default_generators = tuple(_new_generator() for _ in range(device_count()))
    torch.cuda._initialized = True
    for function in STAND_INS:
        setattr(torch.cuda, function.__name__, function)
    # These modules hold the originals under names of their own.
    torch.cuda.random.current_device = current_device
    torch.cuda.random.device_count = device_count
    torch.cuda.graphs.is_current_stream_capturing = is_current_stream_capturing
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)


def make_default():
    """Make the device the default for new tensors.

    torch.set_default_device would do it through a function mode, which most programs do not have, and which sends
    gradsan down other paths. The older set_default_tensor_type needs none.
    """
    with _passing_as_cpu_type(torch.cuda.FloatTensor), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*set_default_tensor_type.*deprecated")
        torch.set_default_tensor_type(torch.cuda.FloatTensor)


@contextlib.contextmanager
def _passing_as_cpu_type(tensor_type):
    """Clear `is_cuda` for a moment, because a CPU-only build refuses a default type that has it.

    The flag is read-only from Python. In torch's struct PyTensorType it follows the pointers to the dtype and layout.
    """
    pointers = bytes((ctypes.c_void_p * 2)(id(tensor_type.dtype), id(tensor_type.layout)))
    struct = ctypes.string_at(id(tensor_type), type.__basicsize__)
    is_cuda = ctypes.c_bool.from_address(id(tensor_type) + struct.index(pointers) + len(pointers))
    is_cuda.value = False
    try:
        yield
    finally:
        is_cuda.value = True


def _new_generator():
    generator = torch.Generator()
    simcuda.call("add_generator", ctypes.c_void_p(generator._cdata))
    return generator


def _new_storage(cls, *arguments, **options):
    """deepcopy and torch.load ask for device storage by its size, and a CPU-only build has no such constructor."""
    device = options.get("device")
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *arguments, **options)
    size = arguments[0] if arguments else 0
    # The real constructor calls no operation that a mode could see.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()


# What follows replaces the functions of the same names in torch.cuda.


def is_available():
    return True


def device_count():
    return simcuda.call("device_count")


def current_device():
    return simcuda.call("current_device")


def set_device(device):
    _exchange_device(torch.cuda._get_device_index(device))


def _exchange_device(index):
    """A negative index means no change."""
    if index < 0:
        return -1
    previous = current_device()
    simcuda.call("set_device", index)
    return previous


def _maybe_exchange_device(index):
    return _exchange_device(index)


def get_device_properties(device=None):
    return PROPERTIES


def synchronize(device=None):
    # An error cannot cross ctypes, so this goes through torch.
    torch.Stream(device="cuda").synchronize()


def set_sync_debug_mode(debug_mode):
    if debug_mode not in ("default", "error"):
        raise NotImplementedError("the simulated device has the modes 'default' and 'error' only")
    simcuda.call("forbid_syncs", debug_mode == "error")


@contextlib.contextmanager
def graph(cuda_graph=None, **options):
    """During capture a wait raises, as on CUDA. Unlike there, kernels run, and nothing is kept to be replayed."""
    simcuda.call("set_capturing", True)
    try:
        yield
    finally:
        simcuda.call("set_capturing", False)


def is_current_stream_capturing():
    return bool(simcuda.call("is_capturing"))


def memory_allocated(device=None):
    return simcuda.allocated()


def max_memory_allocated(device=None):
    return simcuda.peak()


def memory_reserved(device=None):
    return simcuda.allocated()


def mem_get_info(device=None):
    return TOTAL_MEMORY - simcuda.allocated(), TOTAL_MEMORY


def empty_cache():
    """The allocator caches nothing."""


STAND_INS = [
    is_available,
    device_count,
    current_device,
    set_device,
    _exchange_device,
    _maybe_exchange_device,
    get_device_properties,
    synchronize,
    set_sync_debug_mode,
    graph,
    is_current_stream_capturing,
    memory_allocated,
    max_memory_allocated,
    memory_reserved,
    mem_get_info,
    empty_cache,
]
