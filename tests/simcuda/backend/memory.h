// Device memory, and the operations that make, resize and copy tensors in it.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <optional>

#include "state.h"

namespace simcuda {

// Host memory that is labelled as the current device's, and counted.
class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    auto* block = new Block{c10::alloc_cpu(bytes), bytes};
    long allocated = counters.allocated += bytes;
    if (allocated > counters.peak) {
      counters.peak = allocated;
    }
    return {block->data, block, &release, c10::Device(at::kCUDA, current_device)};
  }

  void copy_data(void* destination, const void* source, size_t bytes) const override {
    std::memcpy(destination, source, bytes);
  }

 private:
  struct Block {
    void* data;
    size_t bytes;
  };

  static void release(void* context) {
    auto* block = static_cast<Block*>(context);
    counters.allocated -= block->bytes;
    c10::free_cpu(block->data);
    delete block;
  }
};

inline Allocator allocator;

// Work on the host's side of a kernel is hidden from autograd and autocast, as the inside of a real kernel is.
struct InsideKernel {
  c10::impl::ExcludeDispatchKeyGuard no_autograd{c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

// A CPU tensor over the same memory, which it does not own. If a kernel enlarges it, it moves to memory of its own.
inline at::Tensor host_view(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) {
    return tensor;
  }
  const c10::Storage& memory = tensor.storage();
  c10::Storage borrowed(c10::Storage::use_byte_size_t(), memory.nbytes(), c10::DataPtr(memory.mutable_data(), at::kCPU),
                        c10::GetCPUAllocator(), /*resizable=*/true);
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(borrowed), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                       tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// ---- Making tensors

constexpr c10::DispatchKeySet CUDA_KEYS(c10::DispatchKey::CUDA);

inline at::ScalarType accepted_dtype(std::optional<at::ScalarType> requested) {
  at::ScalarType dtype = c10::dtype_or_default(requested);
  TORCH_CHECK_TYPE(dtype != at::kDouble || !switches.float64_refused,
                   "Cannot convert a Tensor to float64 dtype as the device doesn't support float64. "
                   "Please use float32 instead.");
  return dtype;
}

inline at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                        std::optional<at::Device> device, std::optional<bool> /*pin_memory*/,
                        std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(device.value_or(at::kCUDA));
  return at::detail::empty_generic(sizes, &allocator, CUDA_KEYS, accepted_dtype(dtype), format);
}

inline at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                                std::optional<at::Layout>, std::optional<at::Device> device,
                                std::optional<bool> /*pin_memory*/) {
  c10::DeviceGuard guard(device.value_or(at::kCUDA));
  return at::detail::empty_strided_generic(sizes, strides, &allocator, CUDA_KEYS, accepted_dtype(dtype));
}

// ---- Changing a tensor's size or storage

inline void grow_storage_to_fit(const at::Tensor& tensor) {
  size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  const c10::Storage& storage = tensor.storage();
  if (needed <= storage.nbytes()) {
    return;
  }
  c10::DeviceGuard guard(tensor.device());
  c10::DataPtr larger = allocator.allocate(needed);
  if (storage.nbytes() > 0) {
    std::memcpy(larger.get(), storage.data(), storage.nbytes());
  }
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(needed);
}

inline const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef sizes,
                                std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() != sizes) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  }
  if (format) {
    tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
  grow_storage_to_fit(tensor);
  return tensor;
}

inline at::Tensor& set_storage(at::Tensor& tensor, c10::Storage storage, int64_t offset, at::IntArrayRef sizes,
                               at::IntArrayRef strides) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  if (strides.empty()) {
    impl->set_sizes_contiguous(sizes);
  } else {
    impl->set_sizes_and_strides(sizes, strides);
  }
  grow_storage_to_fit(tensor);
  return tensor;
}

inline at::Tensor& set_whole_storage(at::Tensor& tensor, c10::Storage storage) {
  int64_t length = storage.nbytes() / tensor.itemsize();
  return set_storage(tensor, std::move(storage), /*offset=*/0, {length}, /*strides=*/{});
}

inline at::Tensor& set_tensor(at::Tensor& tensor, const at::Tensor& source) {
  return set_storage(tensor, source.storage(), source.storage_offset(), source.sizes(), source.strides());
}

// ---- Copying

inline at::Tensor& copy(at::Tensor& destination, const at::Tensor& source, bool non_blocking) {
  if (destination.numel() == 0) {
    return destination;
  }
  // CUDA waits after a blocking copy in either direction, to the host or from it.
  bool involves_host = destination.is_cpu() || source.is_cpu();
  if (involves_host && !non_blocking) {
    wait_for_device();
  }
  count_kernel();
  if (!destination.is_same(source)) {
    InsideKernel inside;
    host_view(destination).copy_(host_view(source));
  }
  return destination;
}

}  // namespace simcuda
