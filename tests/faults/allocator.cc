// Under LD_PRELOAD, replaces LibTorch's CPU allocator with one whose faults are toggled by signals:
//
//   SIGUSR1  large allocations fail, as on a GPU that is out of memory
//   SIGUSR2  all allocations fail, as after a CUDA error
//   SIGURG   all allocations hang

#include <c10/core/CPUAllocator.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

namespace {

constexpr size_t kLargeAllocationBytes = 100'000;

std::atomic<int> active_fault_signal = 0;

void ToggleFault(int signal) { active_fault_signal = active_fault_signal == signal ? 0 : signal; }

class FaultInjectingAllocator final : public c10::Allocator {
 public:
  FaultInjectingAllocator() noexcept {
    c10::SetCPUAllocator(this, /*priority=*/1);
    for (const int signal : {SIGUSR1, SIGUSR2, SIGURG}) std::signal(signal, ToggleFault);
  }

  c10::DataPtr allocate(size_t byte_count) override {
    while (active_fault_signal == SIGURG) sleep(1);
    TORCH_CHECK(active_fault_signal != SIGUSR2,
                "CUDA error: an illegal memory access was encountered");
    TORCH_CHECK_WITH(OutOfMemoryError,
                     active_fault_signal != SIGUSR1 || byte_count < kLargeAllocationBytes,
                     "CUDA out of memory");
    return c10::GetDefaultCPUAllocator()->allocate(byte_count);
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return c10::GetDefaultCPUAllocator()->raw_deleter();
  }

  void copy_data(void* destination, const void* source, size_t byte_count) const override {
    default_copy_data(destination, source, byte_count);
  }
};

FaultInjectingAllocator allocator;

}  // namespace
