"""The functions and attributes that only ask a tensor about itself."""

from gradsan._model.operations.spelling import name_set

_SIZES = name_set("dim size numel")
_ATTRIBUTES = name_set("shape ndim dtype device layout is_cuda is_sparse")
_LAYOUT_METHODS = _SIZES | name_set("nelement ndimension stride element_size data_ptr get_device")
_PROFILER_MARKS = name_set("_record_function_enter_new _record_function_exit")

# The result describes the tensor.
METADATA = _LAYOUT_METHODS | _ATTRIBUTES | name_set("is_contiguous is_floating_point is_leaf grad_fn equal allclose")
# These neither make a tensor nor hand its values out.
PASSIVE = _LAYOUT_METHODS | _PROFILER_MARKS
PASSIVE |= name_set(
    """backward grad storage_offset untyped_storage storage register_hook register_post_accumulate_grad_hook
    retain_grad __len__ __hash__ __bool__ __repr__ __format__ __dir__ __contains__ __index__ __reduce_ex__ __setstate__
    device _parse_to _typed_storage _is_view _has_compatible_shallow_copy_type record_stream share_memory_
    _RecordFunction result_type _fix_weakref"""
)
# These are sure never to warn.
SILENT = _SIZES | _ATTRIBUTES | _PROFILER_MARKS | {"set grad"}
SILENT |= name_set("requires_grad is_nested is_floating_point is_complex __len__ __hash__")
# Unlike other attributes, these give a tensor.
TENSOR_PROPERTIES = name_set("data grad T mT H mH real imag")
