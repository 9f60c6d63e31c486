// What tests can count and switch, and the two events that they count: a kernel's launch, and a wait for the device.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>
#include <c10/util/thread_name.h>

#include <atomic>
#include <string>

namespace simcuda {

// The fewest with which a program can move a tensor between devices.
constexpr c10::DeviceIndex DEVICE_COUNT = 2;

// CUDA's own numbers, which torch.AcceleratorError carries as `error_code`.
constexpr int CUDA_ERROR_ASSERT = 710;
constexpr int CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900;

struct Counters {
  std::atomic<long> syncs;
  std::atomic<long> kernels;
  std::atomic<long> backward_kernels;
  std::atomic<long> captured;
  std::atomic<long> allocated;
  std::atomic<long> peak;
};

struct Switches {
  std::atomic<bool> capturing;
  std::atomic<bool> syncs_forbidden;
  std::atomic<bool> float64_refused;
  std::atomic<bool> failed;
};

inline Counters counters;
inline Switches switches;
inline std::string failure_message;
inline thread_local c10::DeviceIndex current_device = 0;

// As on a real device, the first failure is the one that every later wait reports.
inline void fail_asynchronously(const char* message) {
  if (!switches.failed) {
    failure_message = message;
    switches.failed = true;
  }
}

[[noreturn]] inline void raise_cuda_error(int code, const std::string& message) {
  c10::SourceLocation here{__func__, __FILE__, __LINE__};
#ifdef HAS_ACCELERATOR_ERROR
  throw c10::AcceleratorError(here, code, "CUDA error: " + message);
#else
  throw c10::Error(here, "CUDA error: " + message);
#endif
}

// Kernels finish at once, so there is nothing to wait for. What remains of a wait is its count and its errors.
inline void wait_for_device() {
  if (switches.failed) {
    raise_cuda_error(CUDA_ERROR_ASSERT, failure_message);
  }
  if (switches.capturing) {
    raise_cuda_error(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing");
  }
  TORCH_CHECK(!switches.syncs_forbidden, "called a synchronizing CUDA operation");
  ++counters.syncs;
}

inline bool on_engine_thread() {
  // The autograd engine names its device threads pt_autograd_0, pt_autograd_1 and so on.
  static thread_local bool answer = c10::getThreadName().starts_with("pt_autograd_");
  return answer;
}

inline void count_kernel() {
  ++counters.kernels;
  if (on_engine_thread()) {
    ++counters.backward_kernels;
  }
  if (switches.capturing) {
    ++counters.captured;
  }
}

}  // namespace simcuda
