// A CUDA backend for a CPU-only torch. Its tensors have the device type "cuda", its memory is the host's, and its
// kernels are the CPU's.
//
// This is the only translation unit, because each one would parse torch's headers again. It registers the parts with
// torch, and exports what simcuda/__init__.py calls through ctypes.

#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "device.h"
#include "fallback.h"
#include "memory.h"
#include "random.h"
#include "recurrent.h"
#include "state.h"

namespace simcuda {

C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuardImpl)

torch::CppFunction cpu_kernel() {
  return torch::CppFunction::makeFromBoxedFunction<&run_cpu_kernel>();
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(cpu_kernel());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", set_whole_storage);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Tensor", set_tensor);
  library.impl("copy_", copy);

  // A view changes only sizes and strides, so torch's own code serves any device.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);

  // There is one stream, so memory is never reused too early.
  library.impl("record_stream", [](at::Tensor&, at::Stream) {});

  library.impl("_thnn_fused_lstm_cell", lstm_cell);
  library.impl("_thnn_fused_lstm_cell_backward_impl", lstm_cell_backward);
  library.impl("_thnn_fused_gru_cell", gru_cell);
  library.impl("_thnn_fused_gru_cell_backward", gru_cell_backward);

  // These have generic versions, which torch would prefer to the fallback.
  // The generic normalisations are chains of other kernels, which a real device does not run.
  library.impl("native_layer_norm", cpu_kernel());
  library.impl("native_group_norm", cpu_kernel());
  // The generic convolution can choose kernels that only CUDA has.
  library.impl("convolution", cpu_kernel());
  library.impl("convolution_backward", cpu_kernel());
  // The generic losses warn that their output was resized.
  library.impl("mse_loss", cpu_kernel());
  library.impl("smooth_l1_loss", cpu_kernel());
}

}  // namespace simcuda

// torch looks the hooks up by this class name, from inside its own namespace.
namespace at {
using CUDAHooks = simcuda::Hooks;
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

#pragma GCC visibility push(default)
extern "C" {

void simcuda_register_allocator() { c10::SetAllocator(at::kCUDA, &simcuda::allocator); }
void simcuda_add_generator(c10::GeneratorImpl* generator) { simcuda::add_generator(generator); }

long simcuda_device_count() { return simcuda::DEVICE_COUNT; }
long simcuda_current_device() { return simcuda::current_device; }
void simcuda_set_device(int index) { simcuda::current_device = index; }

long simcuda_syncs() { return simcuda::counters.syncs; }
long simcuda_kernels() { return simcuda::counters.kernels; }
long simcuda_backward_kernels() { return simcuda::counters.backward_kernels; }
long simcuda_captured() { return simcuda::counters.captured; }
long simcuda_allocated() { return simcuda::counters.allocated; }
long simcuda_peak() { return simcuda::counters.peak; }
void simcuda_reset_peak() { simcuda::counters.peak = simcuda::counters.allocated.load(); }

long simcuda_is_capturing() { return simcuda::switches.capturing; }
void simcuda_set_capturing(int on) { simcuda::switches.capturing = on; }
void simcuda_forbid_syncs(int on) { simcuda::switches.syncs_forbidden = on; }
void simcuda_refuse_float64() { simcuda::switches.float64_refused = true; }
void simcuda_fail_asynchronously(const char* message) { simcuda::fail_asynchronously(message); }
}
#pragma GCC visibility pop
