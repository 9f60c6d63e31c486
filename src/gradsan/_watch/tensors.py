"""Ways to look at a tensor that leave the program as it was."""

from __future__ import annotations

import gc
import math
import operator
import weakref
from collections.abc import Iterable, Sequence
from itertools import chain, compress, repeat, tee

import torch
from torch import Tensor, strided
from torch.nn import Parameter

from gradsan import _deep
from gradsan._model.magnitudes import is_bad
from gradsan._ownership import blame
from gradsan._torch import private
from gradsan._torch.private import RawNode

PLAIN = (Tensor, Parameter)
REAL_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
EAGER_DEVICES = ("cuda", "mps", "xpu")  # on a lazy device, such as XLA's, a read would change what is compiled
_LONG_LIST = 64  # one of this length that starts with a number is data, such as that for `torch.tensor`
requires_grad = operator.attrgetter("requires_grad")


class Ref(weakref.ref[Tensor]):
    """Our weak reference to a tensor. `swap_tensors` is made to overlook this type."""

    __slots__ = ()

    def get(self) -> Tensor | None:
        tensor = self()
        if tensor is not None:
            private.revive(tensor)
        return tensor

    def grad(self) -> Tensor | None:
        """The gradient, if the tensor is alive and still a leaf."""
        tensor = self()
        if tensor is None:
            return None
        private.revive(tensor)
        return tensor.grad if (type(tensor) is Parameter and tensor.is_leaf) or is_leaf(tensor) else None


def is_tensor(value: object) -> bool:
    """`isinstance` could run a proxy's `__class__` property."""
    return issubclass(type(value), Tensor)


def tensors_in(values: Iterable[object], depth: int = 3) -> list[Tensor]:
    """The tensors among arguments or results, also inside lists and tuples."""
    found: list[Tensor] = []
    for value in values:
        kind = type(value)
        if kind is int or kind is float or value is None:  # for these, `issubclass` is slow
            continue
        if kind is Tensor or kind is Parameter or issubclass(kind, Tensor):
            found.append(value)  # type: ignore[arg-type]
        elif depth and issubclass(kind, (list, tuple)):
            items = list.copy(value) if issubclass(kind, list) else tuple.__getitem__(value, slice(None))  # type: ignore[call-overload,arg-type]
            if len(items) < _LONG_LIST or type(items[0]) not in (int, float):
                found += tensors_in(items, depth - 1)
    return found


def all_alive() -> list[Tensor]:
    """Every plain tensor that Python knows, which takes some tens of milliseconds.

    It is all one call into C, so no other thread runs while we hold its objects: a tuple that is being built must have
    a single owner.
    """
    objects, twins = tee(chain.from_iterable(map(operator.call, [gc.get_objects])))
    found = list(compress(objects, map(operator.is_, map(type, twins), repeat(Tensor))))
    for tensor in found:
        private.revive(tensor)
    return found


def node_of(tensor: Tensor, current: bool = False) -> RawNode | None:
    """The tensor's node, or its base's where reading a view's own could rebuild it.

    A rebuilt node runs in another order, which changes gradient bits. `current` vouches that the
    tensor has not been written since its node was made.
    """
    if not tensor.requires_grad:
        return None
    base = private.base(tensor)
    if base is None or current or private.version(tensor) == 0 or not base.requires_grad:
        return _deep.seen(tensor.grad_fn)
    return _deep.seen(base.grad_fn)


def is_leaf(tensor: Tensor) -> bool:
    """Whether backward would fill `.grad` of this tensor, which requires a gradient, unasked."""
    base = private.base(tensor)
    return (base is None or not base.requires_grad) and tensor.is_leaf


def address(tensor: Tensor) -> int | None:
    """A number shared by all tensors that share memory with this one."""
    if type(tensor) not in PLAIN or tensor.layout is not strided:
        return None
    try:
        return private.storage_address(tensor) or None
    except RuntimeError as error:  # a tensor with no memory of its own
        if blame.is_the_programs(error):
            raise
        return None


def same_memory(first: Tensor, second: Tensor) -> bool:
    """Whether the two are the same elements, so that they can never differ."""
    shared = address(first)
    if shared is None or shared != address(second) or first.is_nested or second.is_nested:
        return False
    return (first.shape, first.stride(), first.storage_offset()) == (
        second.shape,
        second.stride(),
        second.storage_offset(),
    )


def is_borrowed(tensor: Tensor) -> bool:
    """Whether the memory belongs to someone else, such as NumPy, who can change it without torch knowing."""
    return address(tensor) is not None and tensor.is_cpu and not tensor.untyped_storage().resizable()


def stored_bytes(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() if address(tensor) else 0


def is_readable(tensor: Tensor) -> bool:
    """Whether the tensor's values can be read without anyone noticing, and without failing."""
    if type(tensor) not in PLAIN or private.intercepted(tensor) or tensor.is_nested:
        return False
    if not tensor.is_cpu and not _may_wait_for(tensor.device.type):
        return False
    # FSDP frees the memory of tensors that live on.
    return not (tensor.layout is strided and tensor.numel() and not tensor.untyped_storage().nbytes())


def _may_wait_for(device_type: str) -> bool:
    """A wait breaks the capture of a graph of kernels, and a program can ask to be warned of every wait."""
    if device_type not in EAGER_DEVICES:
        return False
    if device_type == "cuda" and private.cuda_sync_debug_mode():
        return False
    is_capturing = getattr(torch.get_device_module(device_type), "is_current_stream_capturing", None)
    return is_capturing is None or not is_capturing()


def values_of(tensor: Tensor) -> Tensor | None:
    """The tensor's real numbers without history, or None where they are not readable."""
    if not is_readable(tensor):
        return None
    values = tensor.detach()
    if values.dtype in REAL_TYPES and values.layout is strided:
        return values
    if values.is_sparse:
        values = private.sparse_values(values)
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    usable = values.layout is strided and values.is_floating_point() and values.element_size() > 1
    return values if usable else None


def magnitude(tensor: Tensor | None) -> float | None:
    """The largest absolute value: NaN if there is one, and None where the values cannot be read."""
    values = None if tensor is None else values_of(tensor)
    if values is None:
        shard = private.local_shard(tensor)
        size = None if shard is None else magnitude(shard)
        return size if is_bad(size) else None  # one rank's share proves a NaN, but no zero
    if not values.numel():
        return 0.0
    if not values.dim():
        return abs(values.item())
    low, high = extremes(values)
    return max(abs(low.item()), abs(high.item()))


def extremes(values: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest. `aminmax` would first copy values that are not contiguous."""
    return torch.aminmax(values) if values.is_contiguous() else (values.amin(), values.amax())


def result_size(tensor: Tensor) -> float | None:
    """`magnitude`, for a tensor that has just been computed and is often a loss."""
    number = free_number(tensor)
    return magnitude(tensor) if number is None else abs(number)


def is_plain_number(tensor: object) -> bool:
    """Whether it is a tensor of one number, on which nobody would see an operation of ours. Call it under the guard."""
    if type(tensor) is not Tensor or private.intercepted(tensor) or tensor.is_nested:
        return False
    return tensor.layout is strided and tensor.shape in ((), (1,))


def free_number(tensor: object) -> float | None:
    """A single number on the CPU, which can be read without waiting for a device or copying a tensor."""
    if type(tensor) is not Tensor or private.anyone_intercepts() or private.is_batched(tensor):
        return None
    if not tensor.is_cpu or tensor.dim():
        return None
    number = tensor.item()
    return number if type(number) is float else None


def equal(first: Tensor, second: Tensor) -> bool:
    left, right = values_of(first), values_of(second)
    return left is not None and right is not None and left.device == right.device and torch.equal(left, right)


def checksums(given: Sequence[Tensor | None]) -> list[int | None]:
    """For values that can be read, a number that changes when any bit does, but for a rare coincidence.

    Each device is waited for once.
    """
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    for index, values in enumerate(given):
        if values is not None:
            by_device.setdefault(values.device, {})[index] = _sum_of_bits(values)
    found: dict[int, int] = {}
    for sums in by_device.values():
        found.update(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True))
    return list(map(found.get, range(len(given))))


def _sum_of_bits(values: Tensor) -> Tensor:
    """A sum in a wider type would first copy the values, so their bytes are read as whole words."""
    as_stored = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True)).contiguous()
    octets = as_stored.as_strided([as_stored.numel()], [1]).view(torch.uint8)
    word = torch.int64.itemsize
    start = -int(octets.storage_offset()) % word
    if len(octets) < start + word:
        return octets.sum()
    stop = len(octets) - (len(octets) - start) % word
    return octets[:start].sum() + octets[start:stop].view(torch.int64).sum() + octets[stop:].sum()


def local_part(tensor: Tensor) -> Tensor:
    shard = private.local_shard(tensor)
    return tensor if shard is None else shard


def sample(tensor: Tensor | None, most: int) -> Tensor | None:
    """Evenly spread values of the tensor, or of this rank's shard of it. They may share its memory."""
    values = None if tensor is None or tensor.is_sparse else values_of(local_part(tensor))
    count = 0 if values is None else values.numel()
    if values is None or not count:
        return None
    if count <= most:
        return values.flatten()
    odd_stride = math.ceil(count / most) | 1  # an even one would often meet a single column
    if values.is_contiguous():
        return values.as_strided([math.ceil(count / odd_stride)], [odd_stride])
    # `flatten` would copy them all, and `unravel_index` waits for the device.
    positions = torch.arange(0, count, odd_stride, device=values.device)
    indices = [positions // math.prod(values.shape[dim + 1 :]) % size for dim, size in enumerate(values.shape)]
    return values[tuple(indices)]
