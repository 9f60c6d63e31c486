"""What each torch function means to the watcher, judged once from its name."""

from __future__ import annotations

from dataclasses import dataclass

from gradsan._model.events import Cut


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They neither make a tensor nor hand its values out.
_PASSIVE = _names(
    """backward grad dim ndimension size numel nelement stride storage_offset element_size data_ptr untyped_storage
    storage get_device register_hook register_post_accumulate_grad_hook retain_grad __len__ __hash__ __bool__
    __repr__ __format__ __dir__ __contains__ __index__ __reduce_ex__ __setstate__ device _parse_to _typed_storage
    _is_view _has_compatible_shallow_copy_type record_stream share_memory_ _record_function_enter_new
    _record_function_exit _RecordFunction result_type _fix_weakref"""
)
_SILENT = _names(
    """dim size numel shape ndim dtype device layout requires_grad is_sparse is_cuda is_nested is_floating_point
    is_complex __len__ __hash__ _record_function_enter_new _record_function_exit"""
) | {"set grad"}
_MOST_ROLES = 10_000  # torch has fewer functions; a program that makes new ones all the time must not fill the memory
_TENSOR_PROPERTIES = _names("data grad T mT H mH real imag")
_CUTS: dict[str, Cut] = {
    **dict.fromkeys(_names("detach detach_ data"), "detach"),
    **dict.fromkeys(_names("item numpy tolist __float__ __int__ __complex__ __array__ __dlpack__"), "escape"),
    **dict.fromkeys(_names("tensor new_tensor __deepcopy__"), "rebuilt"),
    "set data": "assigned",
}
_IN_PLACE_OPERATORS = _names(
    "__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ "
    "__ifloordiv__ __imod__ __ipow__ __iand__ __ior__ __ixor__"
)
_COMPARISONS = _names(
    "sub __sub__ subtract sub_ mse_loss l1_loss smooth_l1_loss dist allclose equal isclose lerp_ add_"
)
# Short of overflow, finite arguments give these a finite result and a finite gradient.
HARMLESS = _names(
    """add sub rsub mul neg abs sum matmul mm bmm addmm linear bilinear einsum conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d relu leaky_relu gelu silu elu tanh sigmoid sin cos dropout embedding lstm gru lstm_cell gru_cell
    rnn_tanh rnn_tanh_cell max_pool1d max_pool2d avg_pool2d adaptive_avg_pool2d layer_norm batch_norm group_norm pad
    view view_as reshape flatten unflatten squeeze unsqueeze transpose t T mT permute expand expand_as repeat cat stack
    split chunk unbind narrow select getitem setitem gather index_select contiguous clone detach data grad to float
    double cpu cuda type_as requires_grad clamp max min zero fill copy zeros ones empty full rand randn arange linspace
    eye uniform normal kaiming_uniform new_zeros new_ones new_empty zeros_like ones_like empty_like rand_like randn_like
    masked_fill where triu tril lerp addcmul square tensor as_tensor new_full full_like empty_strided new"""
)


@dataclass(frozen=True, slots=True)
class Role:
    name: str
    passive: bool
    silent: bool  # passive, and sure never to warn
    writes: bool
    cut: Cut | None
    shape_only: bool  # the result takes its argument's shape, and nothing of its values
    compares: bool
    risky: bool
    ordinary: bool  # it computes a new tensor from the values of its arguments


class _Roles(dict[object, Role]):
    def __missing__(self, function: object) -> Role:
        if len(self) > _MOST_ROLES:
            self.clear()
        role = self[function] = _judge(function)
        return role


ROLES = _Roles()  # by function


def _judge(function: object) -> Role:
    name = str(getattr(function, "__name__", "")).split(".")[0]
    passive = name in _PASSIVE or name.startswith(("is_", "_record_function"))
    if name in ("__get__", "__set__", "__delete__"):
        attribute = str(getattr(getattr(function, "__self__", None), "__name__", ""))
        passive = attribute not in _TENSOR_PROPERTIES if name == "__get__" else attribute != "data"
        name = attribute if name == "__get__" else f"set {attribute}"
    underscored = name.endswith("_") and not name.endswith("__") and name not in ("requires_grad_", "detach_")
    writes = underscored or name in _IN_PLACE_OPERATORS or name == "set data"
    shape_only = name.endswith("_like") or (name.startswith("new") and name != "new_tensor") or name == "grad"
    return Role(
        name=name,
        passive=passive,
        silent=name in _SILENT and passive,
        writes=writes,
        cut=_CUTS.get(name),
        shape_only=shape_only,
        compares=name in _COMPARISONS,
        risky=name.strip("_") not in HARMLESS and name != "set data",
        ordinary=not (passive or writes or shape_only or name in _CUTS or name == "_set_grad_enabled"),
    )
