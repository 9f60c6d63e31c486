"""The private names of torch's with which we look at a program, and what cannot be seen without each.

Importing this never fails for want of a name, so the primitives can use it too. The names with which they take part in
a backward pass are in `engine.py`.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from gradsan._model.errors import Error, error_in
from gradsan._ownership import blame

RawNode = Any  # a node of PyTorch's graph; they share no Python base class

_absent: dict[str, list[str]] = {}
EVERYTHING = "any backward pass"
OPERATIONS = "single operations"


def _find(path: str, loss: str, fallback: Any = None) -> Any:
    found: Any = torch
    try:
        for name in path.split("."):
            found = getattr(found, name)
    except AttributeError:
        _absent.setdefault(loss, []).append(f"torch.{path}")
        return fallback
    return found


def absent() -> dict[str, list[str]]:
    """What this torch does not let us see, with the names that it lacks."""
    return _absent


ENGINE_DOOR = "_engine_run_backward"  # in torch.autograd: `backward` and `grad` both pass through it
_find(f"autograd.{ENGINE_DOOR}", EVERYTHING)
BEFORE_ENGINE = "_make_grads"  # there too: both call it first
sequence_nr: Callable[[], int] = _find("autograd._get_sequence_nr", EVERYTHING)
unobserved: Callable[[], Any] = _find("_C.DisableTorchFunction", EVERYTHING)
AccumulateGrad: Any = _find("_C._functions.AccumulateGrad", EVERYTHING)
storage_address: Callable[[Tensor], int] = _find("_C._storage_address", EVERYTHING)
for _name in ("_version", "_base", "_is_view", "_backward_hooks"):
    _find(f"Tensor.{_name}", EVERYTHING)

mode_count: Callable[[], int] = _find("_C._len_torch_function_stack", OPERATIONS, int)
mode_at = _find("_C._get_function_stack_at", OPERATIONS)
push_mode = _find("_C._push_on_torch_function_stack", OPERATIONS)
pop_mode = _find("_C._pop_torch_function_stack", OPERATIONS)
_forward_grad_enabled = _find("_C._is_fwd_grad_enabled", OPERATIONS)
current_pass: Callable[[], int] = _find("_C._current_graph_task_id", "backward passes inside others", lambda: -1)
uses_device_threads: Callable[[], bool] = _find("_C._is_multithreading_enabled", "a device's threads", lambda: True)
transforming: Callable[[], bool] = _find("_C._are_functorch_transforms_active", "values", lambda: True)
_wrapped = _find("_C._functorch.is_functorch_wrapped_tensor", "values", lambda tensor: True)
_unwrap = _find("_C._functorch.get_unwrapped", "values")
is_batched = _find("_C._functorch.is_legacy_batchedtensor", "values", lambda tensor: True)
dispatch_modes = _find("_C._len_torch_dispatch_stack", "values", lambda: 1)
tracing = _find("_C._get_tracing_state", "values", lambda: True)
_eval_frame = _find("_C._dynamo.eval_frame", "programs under torch.compile")
_foreach_norm = getattr(torch, "_foreach_norm", None)

DEFAULT_DEVICE_MODULE = "torch.utils._device"
DEFAULT_DEVICE_MODE = "DeviceContext"  # there: the mode behind `torch.set_default_device`
COMPILER_PACKAGE = "torch._dynamo"
COMPILER_MODULE = "torch._dynamo.eval_frame"
COMPILER_DOOR = "_maybe_set_eval_frame"  # there: called with a callback on entering compiled code, and on leaving
COMPILER_ORDER = "OptimizeContext"  # there too: made for each function or module that is to be compiled
FILE_WRITER = "_C.PyTorchFileWriter"  # `torch.save` opens its file through this class, in compiled code
FILE_READER = "_C.PyTorchFileReader"
DDP_SINK = "_DDPSink"  # the custom Function through which DistributedDataParallel may pass its outputs
PARALLEL_FUNCTIONS = "torch.nn.parallel._functions"  # by which DataParallel copies between devices
SYNC_BATCH_NORM = "torch.nn.modules._functions.SyncBatchNorm"  # the custom Function behind the layer of that name


def has_compiled(compiler: ModuleType) -> bool:
    """Whether anything has been given to torch.compile. Contexts that only turn it off register None."""
    return any(backend is not None for backend in list(getattr(compiler, "cached_backends", {0: True}).values()))


def compiles_backward() -> bool:
    """Whether compiled autograd is on. It traces every hook on the graph's nodes into the code that it compiles."""
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def inside_backward() -> bool:
    return current_pass() != -1


def inside_custom_forward() -> bool:
    """With gradients off: whether that is because the `forward` of a custom Function is running."""
    return not _forward_grad_enabled() and not torch.is_inference_mode_enabled()


def intercepted(tensor: Tensor) -> bool:
    """Whether an operation of ours on this tensor would be recorded, transformed or counted by someone."""
    return bool(dispatch_modes() or tracing() or transforming() or _wrapped(tensor) or is_batched(tensor))


def unwrapped(tensor: Tensor) -> Tensor:
    """The ordinary tensor inside the wrappers of `torch.func`."""
    while _unwrap is not None and _wrapped(tensor):
        tensor = _unwrap(tensor)
    return tensor


def anyone_intercepts() -> bool:
    """Whether this thread has a mode, a tracer or a transform that would see an operation of ours."""
    return bool(mode_count() or dispatch_modes() or tracing() or transforming())


def norms(tensors: list[Tensor], order: float) -> Sequence[Tensor]:
    if _foreach_norm is None:
        return [torch.linalg.vector_norm(tensor, order) for tensor in tensors]
    found: Sequence[Tensor] = _foreach_norm(tensors, order)
    return found


def cuda_sync_debug_mode() -> int:
    """Not 0 if the program has asked for a warning, or an error, at each wait for a CUDA device."""
    return int(getattr(torch._C, "_cuda_get_sync_debug_mode", int)())


def modes() -> list[object]:
    """This thread's function modes, the outermost first."""
    return [mode_at(index) for index in range(mode_count())]


def set_modes(stack: list[object]) -> None:
    """Replace the stack within one call into C, so that no signal handler can run while it is half built."""
    pops = [pop_mode] * mode_count()
    pushes = [functools.partial(push_mode, mode) for mode in stack]
    list(map(operator.call, pops + pushes))


def script_as(function: Callable[..., object], builtin: str) -> None:
    """Let TorchScript compile a call of our stand-in as it compiles the original."""
    if register := getattr(sys.modules.get("torch.jit._builtins"), "_register_builtin", None):
        register(function, builtin)


def hide_from_compiler(code: CodeType) -> None:
    """Keep torch.compile from tracing this function of ours when a graph break calls it."""
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        skip = _eval_frame._FrameAction.SKIP
        _eval_frame.set_code_exec_strategy(code, _eval_frame._FrameExecStrategy(skip, _eval_frame._FrameAction.DEFAULT))
    elif hasattr(_eval_frame, "skip_code"):
        _eval_frame.skip_code(code)


# Called with None it stops the compiler's interception of frames, and it returns what to restore.
set_frame_compiler: Callable[[Any], Any] = getattr(_eval_frame, "set_eval_frame", lambda callback: None)


def parametrize_cache() -> dict[tuple[int, str], Any]:
    """What `parametrize.cached()` holds, by the module's id and the tensor's name."""
    return getattr(sys.modules.get("torch.nn.utils.parametrize"), "_cache", {})


def selective_checkpoint_mode() -> type | None:
    """The class of the mode under which a selective checkpoint is recomputed."""
    return getattr(sys.modules.get("torch.utils.checkpoint"), "_CachedTorchDispatchMode", None)


def buffers_of(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """The module's own table of buffers, and not a copy."""
    return module._buffers


MODULE_TABLES = ("_parameters", "_buffers", "_modules")
revive: Callable[[Tensor], object] = getattr(Tensor, "_fix_weakref", id)  # due after a weak reference is followed


def version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def is_plain_view(tensor: Tensor) -> bool:
    """Whether torch would rebuild this view's node after a write to its base. For other views it raises."""
    autograd: Any = torch._C._autograd
    return bool(autograd._get_creation_meta(tensor) == autograd.CreationMeta.DEFAULT)


def hooks_of(tensor: Tensor) -> dict[Any, Any] | None:
    """The table that `Tensor.register_hook` fills."""
    return tensor._backward_hooks


def has_hooks(tensor: Tensor) -> bool:
    return bool(hooks_of(tensor) or getattr(tensor, "_post_accumulate_grad_hooks", None))


def local_shard(tensor: Tensor | None) -> Tensor | None:
    """This rank's part of a distributed tensor, which can be read without a collective."""
    return getattr(tensor, "_local_tensor", None) if type(tensor).__name__ == "DTensor" else None


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values()


def output_metadata(node: RawNode) -> Sequence[Any]:
    """The `shape` and `dtype` of each tensor that this node's operation made. To backward, they are its inputs."""
    metadata: Sequence[Any] = node._input_metadata
    return metadata


def output_shapes(node: RawNode) -> list[tuple[int, ...]]:
    """The shapes of the tensors that this node's operation made."""
    try:
        return [tuple(metadata.shape) for metadata in output_metadata(node)]
    except (AttributeError, RuntimeError, TypeError) as error:
        if blame.is_the_programs(error):
            raise
        return []


def function_of(node: RawNode) -> type | None:
    """The custom Function behind the node."""
    return getattr(node, "_forward_cls", None)


def is_parallel_copy(node: RawNode) -> bool:
    """Whether DataParallel has built the node, to copy tensors between devices."""
    return getattr(function_of(node), "__module__", None) == PARALLEL_FUNCTIONS


def is_replication(node: RawNode) -> bool:
    """Whether it copies parameters. Its results are all of them for one device, then all for the next."""
    return type(node).__name__ == "BroadcastBackward" and is_parallel_copy(node)


def argument_shapes(node: RawNode) -> list[tuple[int, ...]]:
    """Of those arguments of the node's operation that require a gradient."""
    edges = [(output_shapes(child), position) for child, position in node.next_functions if child is not None]
    return [shapes[position] for shapes, position in edges if position < len(shapes)]


def serves_once(node: RawNode) -> bool:
    """Whether the custom Function drops its saved tensors as soon as anyone reads them."""
    return bool(getattr(function_of(node), "clear_saved_tensors_on_access", False))


def softmax_width(node: RawNode) -> int | None:
    """Over how many values a softmax's node normalises."""
    shapes, dim = output_shapes(node), getattr(node, "_saved_dim", None)
    if not shapes or not shapes[0] or dim is None:
        return None
    return shapes[0][ctypes.c_int64(dim).value]  # a negative one is shown without its sign


def ignores_running_statistics(node: RawNode) -> bool:
    """In training, a batch norm saves its running statistics, and its backward never reads them."""
    return "BatchNorm" in type(node).__name__ and bool(getattr(node, "_saved_training", True))


def skipped_by_scaler(optimizer: object) -> bool:
    """A fused optimizer is stepped even on overflow, and told to do nothing."""
    return vars(optimizer).get("found_inf") is not None


node_sequence_nr: Callable[[RawNode], int] = operator.methodcaller("_sequence_nr")


_slots: dict[type, tuple[str, ...]] = {}
Saved = tuple[Literal["held", "packed", "freed"], Tensor | None]
packing_seen = False  # whether the program has used saved-tensor hooks; matters before torch shows `unpack_hook`
SHOWS_SAVED = hasattr(_find("_C._autograd.SavedTensor", EVERYTHING), "unpack_hook")


def _slot_names(node: RawNode) -> tuple[str, ...]:
    kind = type(node)
    if kind not in _slots:
        if function_of(node):  # not remembered, since the class holds the program's globals
            return ("_saved_tensors",)
        _slots[kind] = tuple(name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_"))
    return _slots[kind]


def _unpack(node: RawNode, slot: str) -> list[Tensor | None]:
    """Read a slot as backward would. Under saved-tensor hooks this runs the program's code, so check first."""
    value = node.saved_tensors if slot == "_saved_tensors" and function_of(node) else getattr(node, slot)
    return list(value) if isinstance(value, tuple | list) else [value]


def is_unpacking(frame: FrameType) -> bool:
    """Whether the frame reads a slot, so that what it calls may be a saved-tensor hook."""
    return frame.f_code is _unpack.__code__


def _holders(node: RawNode, slot: str) -> list[Any]:
    holders = getattr(node, "_raw" + slot)
    return list(holders) if isinstance(holders, tuple | list) else [holders]


def _packed(holders: list[Any]) -> bool:
    return any(holder.unpack_hook is not None for holder in holders) if SHOWS_SAVED else packing_seen


def saved(node: RawNode) -> Iterator[Saved]:
    """What the node has saved for backward. A slot that was never used is left out."""
    for slot in _slot_names(node):
        try:
            holders = _holders(node, slot)
            if _packed(holders):
                yield "packed", None
                continue
            values = [holder.data for holder in holders] if SHOWS_SAVED else [None]
            if all(value is None for value in values):  # freed, or never used: only unpacking tells
                values = _unpack(node, slot)
            yield from (("held", value) for value in values if value is not None)
        except RuntimeError as error:
            if error_in(str(error)) is Error.FREED:
                yield "freed", None
            elif blame.is_the_programs(error):
                raise
            else:
                yield "held", None


def saved_by_name(node: RawNode) -> dict[str, Tensor]:
    """The tensors that one of torch's own nodes still holds, by names such as `self` and `result`."""
    found = {}
    for slot in () if function_of(node) else _slot_names(node):
        try:
            holders = _holders(node, slot)
            if len(holders) == 1 and not _packed(holders):
                (tensor,) = [holders[0].data] if SHOWS_SAVED else _unpack(node, slot)
                if isinstance(tensor, Tensor):
                    found[slot.removeprefix("_saved_")] = tensor
        except RuntimeError as error:  # it has been freed or overwritten
            if blame.is_the_programs(error):
                raise
    return found


def saved_number(node: RawNode, name: str) -> float | None:
    """A plain number that the operation was given, such as its `exponent`. No backward frees it."""
    slot = f"_saved_{name}"
    if function_of(node) or slot in _slot_names(node):
        return None
    number = getattr(node, slot, None)
    return number if isinstance(number, int | float) else None


def overwritten(node: RawNode) -> Iterator[tuple[Tensor | None, str]]:
    """The node's saved tensors that have changed since, each with PyTorch's complaint."""
    for slot in _slot_names(node):
        holders = []
        try:
            holders = _holders(node, slot)
            if not _packed(holders) and not serves_once(node):
                _unpack(node, slot)
        except RuntimeError as error:
            if error_in(str(error)) is Error.OVERWRITTEN:
                tensors = [getattr(holder, "data", None) for holder in holders]
                yield from ((tensor, str(error)) for tensor in tensors)
            elif blame.is_the_programs(error):
                raise
