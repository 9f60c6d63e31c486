// Each device has a random stream of its own, as a real one has. It uses the CPU's algorithm, so a seeded program
// that draws everything on one device gets the numbers that it gets on the CPU.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <mutex>
#include <vector>

#include "state.h"

namespace simcuda {

// By device index. Python makes them, because it must also offer them as torch.cuda.default_generators.
inline std::vector<at::Generator> generators;

inline void add_generator(c10::GeneratorImpl* generator) {
  generators.emplace_back(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

inline const at::Generator& generator_of(c10::DeviceIndex index) {
  return generators.at(index < 0 ? current_device : index);
}

// While this lives, CPU kernels draw from a device's stream. Some kernels, such as dropout's, take no generator as an
// argument, so the device's state is lent to the CPU's default generator.
class UseDeviceGenerator {
 public:
  explicit UseDeviceGenerator(c10::Device device) : device_generator_(generator_of(device.index())) { swap_states(); }
  ~UseDeviceGenerator() { swap_states(); }

 private:
  void swap_states() {
    at::Generator cpu_generator = at::detail::getDefaultCPUGenerator();
    at::Tensor cpu_state = cpu_generator.get_state();
    cpu_generator.set_state(device_generator_.get_state());
    device_generator_.set_state(cpu_state);
  }

  static inline std::mutex one_borrower_;
  std::lock_guard<std::mutex> lock_{one_borrower_};
  at::Generator device_generator_;
};

}  // namespace simcuda
