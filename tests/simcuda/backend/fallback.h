// Every operation without a kernel of its own runs the CPU's kernel, on host views of its arguments.
//
// torch has such a fallback too (at::native::cpu_fallback), but it works on copies. That is slower, and it loses the
// writes that a schema does not declare, such as those of batch normalisation to its running statistics.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "memory.h"
#include "random.h"
#include "state.h"

namespace simcuda {

// The host must wait for these, because it needs their value, or the size of their result.
inline const std::unordered_set<std::string> OPERATIONS_THAT_WAIT = {
    "aten::_local_scalar_dense",  // item()
    "aten::_unique",
    "aten::_unique2",
    "aten::bincount",
    "aten::equal",
    "aten::masked_select",
    "aten::nonzero",
    "aten::repeat_interleave",
    "aten::unique_consecutive",
    "aten::unique_dim",
};

// Applies `convert` to a tensor, or to each tensor of a list. Any other value stays as it is.
inline c10::IValue map_tensors(const c10::IValue& value, c10::function_ref<at::Tensor(const at::Tensor&)> convert) {
  if (value.isTensor() && value.toTensor().defined()) {
    return convert(value.toTensor());
  }
  if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList converted(value.toList().elementType());
    for (const c10::IValue& element : value.toListRef()) {
      converted.push_back(map_tensors(element, convert));
    }
    return converted;
  }
  return value;
}

// One call of a CPU kernel: it lends the arguments to the host, and brings the results back.
class HostCall {
 public:
  c10::Device device() const { return device_.value_or(c10::Device(at::kCUDA, current_device)); }

  c10::IValue to_host(const c10::IValue& argument) {
    if (argument.isDevice() && argument.toDevice().is_cuda()) {
      return c10::Device(at::kCPU);
    }
    // CUDA takes indices from the host, and they are the only lists of optional tensors.
    bool may_be_on_host = argument.isOptionalTensorList();
    return map_tensors(argument, [&](const at::Tensor& tensor) { return lend(tensor, may_be_on_host); });
  }

  // A kernel resizes its `out` arguments as it needs.
  void adopt_new_sizes() const {
    for (const auto& [original, view] : loans_) {
      if (view.sizes() != original.sizes() || view.strides() != original.strides()) {
        original.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides());
      }
      bool outgrew_device_memory = view.storage().nbytes() > original.storage().nbytes();
      if (outgrew_device_memory) {
        grow_storage_to_fit(original);
        host_view(original).copy_(view);
      }
    }
  }

  c10::IValue to_device(const c10::IValue& result) const {
    return map_tensors(result, [&](const at::Tensor& tensor) { return bring_back(tensor); });
  }

 private:
  struct Loan {
    at::Tensor original;
    at::Tensor view;
  };

  at::Tensor lend(const at::Tensor& tensor, bool may_be_on_host) {
    if (!tensor.is_cuda()) {
      TORCH_CHECK(may_be_on_host || tensor.dim() == 0, MIXED_DEVICES, device(), " and ", tensor.device(), "!");
      return tensor;
    }
    if (!device_) {
      device_ = tensor.device();
    }
    TORCH_CHECK(tensor.device() == device(), MIXED_DEVICES, device(), " and ", tensor.device(), "!");
    // Kernels tell that they work in place by comparing their arguments, so one tensor gets one view.
    for (const auto& [original, view] : loans_) {
      if (original.is_same(tensor)) {
        return view;
      }
    }
    loans_.push_back({tensor, host_view(tensor)});
    return loans_.back().view;
  }

  at::Tensor bring_back(const at::Tensor& result) const {
    for (const auto& [original, view] : loans_) {
      if (view.is_same(result)) {
        return original;
      }
    }
    at::Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
    at::Tensor on_device = empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, device(), {});
    host_view(on_device).copy_(dense);
    return on_device;
  }

  static constexpr const char* MIXED_DEVICES =
      "Expected all tensors to be on the same device, but found at least two devices, ";

  std::optional<c10::Device> device_;
  std::vector<Loan> loans_;
};

inline void run_cpu_kernel(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = operation.schema();
  if (OPERATIONS_THAT_WAIT.contains(schema.name())) {
    wait_for_device();
  }
  count_kernel();

  InsideKernel inside;
  HostCall call;
  size_t first = stack->size() - schema.arguments().size();
  for (size_t index = first; index < stack->size(); ++index) {
    (*stack)[index] = call.to_host((*stack)[index]);
  }

  std::optional<UseDeviceGenerator> random_stream;
  if (operation.hasTag(at::Tag::nondeterministic_seeded)) {
    random_stream.emplace(call.device());
  }
  // This replaces the arguments on the stack by the results.
  operation.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);

  call.adopt_new_sizes();
  for (size_t index = first; index < stack->size(); ++index) {
    (*stack)[index] = call.to_device((*stack)[index]);
  }
}

}  // namespace simcuda
