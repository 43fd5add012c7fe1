#include "core/runtime/device.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "absl/log/log.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "core/base/resources.h"
#include "core/base/status.h"

// Null unless LibTorch uses MKL and exports it.
extern "C" [[gnu::weak]] int MKL_Set_Num_Threads_Local(int thread_count);
// Null unless the wheel has substituted stubs for CUDA's libraries; see deploy/wheel/relocate.py.
extern "C" [[gnu::weak]] void SlideaugCudaStubMarker();

namespace slideaug {
namespace {

struct GpuSupport {
  int gpu_count = 0;
  std::string_view unavailable_reason;  // Empty if this installation can use CUDA.
};

GpuSupport GetGpuSupport() {
#ifdef SLIDEAUG_CUDA
  // A PyTorch for another CUDA release counts GPUs that the stubs cannot use.
  if (SlideaugCudaStubMarker != nullptr) {
    return {.unavailable_reason =
                "a GPU requires a CUDA 13 build of PyTorch, such as PyPI's; the installed PyTorch "
                "is for the CPU or for another CUDA release"};
  }
  return {.gpu_count = static_cast<int>(at::getNumGPUs())};
#else
  return {.unavailable_reason =
              "it was built without CUDA; `make wheel` and `make build PRESET=cuda` include CUDA"};
#endif
}

// Otherwise "auto" would leave a GPU idle without notice.
void WarnAboutUnusableGpu(const GpuSupport& support) {
  if (support.unavailable_reason.empty() || access("/dev/nvidiactl", F_OK) != 0) return;
  LOG_FIRST_N(WARNING, 1) << "slideaug uses the CPU although this host has an NVIDIA driver: "
                          << support.unavailable_reason;
}

// at::set_num_threads would also change the default of every other thread, so this sets the
// thread-local state of OpenMP and MKL directly.
ScopedParallelism::Settings ExchangeSettings(const ScopedParallelism::Settings& settings) {
  // Each of these resets the count to LibTorch's default on its first call in a thread.
  ScopedParallelism::Settings previous{at::get_num_threads(), omp_get_dynamic(),
                                       omp_get_max_active_levels()};
  at::internal::lazy_init_num_threads();
  omp_set_dynamic(settings.is_dynamic);
  omp_set_max_active_levels(settings.max_active_level_count);
  omp_set_num_threads(settings.thread_count);
  if (MKL_Set_Num_Threads_Local != nullptr)
    previous.mkl_thread_count = MKL_Set_Num_Threads_Local(settings.mkl_thread_count);
  return previous;
}

// Returns the previous settings.
ScopedParallelism::Settings SetParallelism(int requested_count) {
  const int thread_count = std::min(ResolveThreadCount(requested_count), omp_get_thread_limit());
  // oneDNN partitions its work for a thread count, and skips partitions if OMP_DYNAMIC or nesting
  // makes OpenMP start fewer threads.
  return ExchangeSettings({.thread_count = thread_count,
                           .is_dynamic = 0,
                           .max_active_level_count = 1,
                           .mkl_thread_count = thread_count});
}

}  // namespace

absl::StatusOr<c10::Device> ResolveDevice(const std::string& name) {
  if (name == "cpu") return c10::Device(c10::kCPU);
  const GpuSupport support = GetGpuSupport();
  if (name == "auto" && support.gpu_count == 0) {
    WarnAboutUnusableGpu(support);
    return c10::Device(c10::kCPU);
  }
  int index = 0;
  std::string_view index_text = name;
  if (name != "auto" && name != "cuda" &&
      !(absl::ConsumePrefix(&index_text, "cuda:") && absl::SimpleAtoi(index_text, &index))) {
    return MakeInvalidArgumentError("device must be auto, cpu, cuda or cuda:N; got '", name, "'");
  }
  if (index < 0 || index >= support.gpu_count) {
    constexpr std::string_view kDriverHint =
        "check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows CUDA 13 or later";
    return absl::FailedPreconditionError(absl::StrCat(
        "cannot use device ", name, ": this build sees ", support.gpu_count, " GPUs (",
        support.unavailable_reason.empty() ? kDriverHint : support.unavailable_reason, ")"));
  }
  return c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
}

int64_t GetDeviceMemoryBytes(c10::Device device) {
  if (device.is_cpu()) return GetResidentBytes();
  return c10::getDeviceAllocator(device.type())
      ->getDeviceStats(device.index())
      .reserved_bytes[0]
      .current;
}

void ReleaseCachedDeviceMemory(c10::Device device) {
  if (!device.is_cpu()) c10::getDeviceAllocator(device.type())->emptyCache();
}

int ResolveThreadCount(int requested_count) {
  static const int core_count = std::min(at::get_num_threads(), GetCpuQuota().value_or(INT_MAX));
  return requested_count > 0 ? requested_count : core_count;
}

void SetCurrentThreadParallelism(int requested_count) { SetParallelism(requested_count); }

ScopedParallelism::ScopedParallelism(int requested_count)
    : previous_settings_(SetParallelism(requested_count)) {}

ScopedParallelism::~ScopedParallelism() { ExchangeSettings(previous_settings_); }

}  // namespace slideaug
