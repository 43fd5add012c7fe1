// Gpu through the CUDA driver API. The declarations repeat those of cuda.h, whose ABI is stable.

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <utility>

#include "client/cpp/gpu.h"
#include "core/base/status.h"

namespace slideaug {
namespace {

constexpr int kHostMemoryType = 1;          // CU_MEMORYTYPE_HOST
constexpr int kDeviceMemoryType = 2;        // CU_MEMORYTYPE_DEVICE
constexpr int kMemoryTypeAttribute = 2;     // CU_POINTER_ATTRIBUTE_MEMORY_TYPE
constexpr int kDeviceOrdinalAttribute = 9;  // CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
constexpr unsigned kLazyPeerAccess = 1;     // CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
constexpr size_t kUuidBytes = 16;

using IpcHandle = std::array<char, 64>;  // CUipcMemHandle

// CUDA_MEMCPY2D
struct MatrixCopy {
  struct Matrix {
    size_t x_bytes = 0;
    size_t y = 0;
    int memory_type = 0;
    const void* host_address = nullptr;
    const void* device_address = nullptr;
    void* array = nullptr;
    int64_t pitch = 0;
  };

  Matrix source;
  Matrix destination;
  int64_t width_bytes = 0;
  int64_t height = 0;
};

// `arguments` must have the sizes of the function's parameters; a CUdeviceptr is a pointer.
template <typename... Arguments>
absl::Status CallDriver(const char* function_name, Arguments... arguments) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = library == nullptr ? nullptr : dlsym(library, function_name);
  if (function == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("cannot load ", function_name, " from the NVIDIA driver, libcuda.so.1"));
  }
  const int error = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  if (error == 0) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(function_name, " failed with CUDA error ", error));
}

absl::Status RunInContext(const std::shared_ptr<void>& context,
                          absl::FunctionRef<absl::Status()> body) {
  ABSL_RETURN_IF_ERROR(CallDriver("cuCtxPushCurrent_v2", context.get()));
  absl::Status status = body();
  void* popped_context = nullptr;
  status.Update(CallDriver("cuCtxPopCurrent_v2", &popped_context));
  return status;
}

absl::StatusOr<int> FindDeviceOrdinal(const void* address, const char* parameter_name) {
  int memory_type = 0;
  int ordinal = 0;
  if (CallDriver("cuPointerGetAttribute", &memory_type, kMemoryTypeAttribute, address).ok() &&
      CallDriver("cuPointerGetAttribute", &ordinal, kDeviceOrdinalAttribute, address).ok() &&
      memory_type == kDeviceMemoryType)
    return ordinal;
  return MakeInvalidArgumentError(parameter_name, " must point to GPU memory");
}

class CudaGpu final : public Gpu {
 public:
  CudaGpu(std::string uuid, std::shared_ptr<void> context, void* stream)
      : uuid_(std::move(uuid)), context_(std::move(context)), stream_(stream) {}

  const std::string& GetUuid() const override { return uuid_; }

  absl::Status CopyBytes(void* destination, const void* source, int64_t byte_count) const override {
    return RunOnStream("cuMemcpyAsync", destination, source, byte_count);
  }

  absl::StatusOr<std::string> ReadRowPrefixes(const void* rows, int64_t row_count,
                                              int64_t row_bytes,
                                              int64_t prefix_bytes) const override {
    std::string prefixes(row_count * prefix_bytes, '\0');
    const MatrixCopy copy{
        .source = {.memory_type = kDeviceMemoryType, .device_address = rows, .pitch = row_bytes},
        .destination = {.memory_type = kHostMemoryType,
                        .host_address = prefixes.data(),
                        .pitch = prefix_bytes},
        .width_bytes = prefix_bytes,
        .height = row_count};
    ABSL_RETURN_IF_ERROR(RunOnStream("cuMemcpy2DAsync_v2", &copy));
    return prefixes;
  }

  absl::StatusOr<Buffer> OpenIpcHandle(std::string_view handle, int64_t byte_count) const override {
    IpcHandle handle_bytes{};
    if (handle.size() != handle_bytes.size()) {
      return MakeInvalidArgumentError("cuda_ipc_handle must have ", handle_bytes.size(),
                                      " bytes; got ", handle.size());
    }
    std::ranges::copy(handle, handle_bytes.begin());
    void* address = nullptr;
    ABSL_RETURN_IF_ERROR(RunInContext(context_, [&] {
      return CallDriver("cuIpcOpenMemHandle_v2", &address, handle_bytes, kLazyPeerAccess);
    }));
    const auto close_handle = [context = context_](void* start) {
      RunInContext(context, [&] { return CallDriver("cuIpcCloseMemHandle", start); }).IgnoreError();
    };
    return Buffer({static_cast<std::byte*>(address), static_cast<size_t>(byte_count)},
                  MemoryKind::kDevice, {address, close_handle});
  }

 private:
  // Calls a function whose last parameter is a stream, and waits for it.
  template <typename... Arguments>
  absl::Status RunOnStream(const char* function_name, Arguments... arguments) const {
    return RunInContext(context_, [&]() -> absl::Status {
      ABSL_RETURN_IF_ERROR(CallDriver(function_name, arguments..., stream_));
      return CallDriver("cuStreamSynchronize", stream_);
    });
  }

  const std::string uuid_;
  const std::shared_ptr<void> context_;
  void* const stream_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Gpu>> OpenCudaGpu(const void* input, const void* output,
                                                 void* cuda_stream) {
  if (const absl::Status status = CallDriver("cuInit", 0U); !status.ok())
    return absl::FailedPreconditionError(status.message());
  ABSL_ASSIGN_OR_RETURN(const int ordinal, FindDeviceOrdinal(input, "bag.data"));
  ABSL_ASSIGN_OR_RETURN(const int output_ordinal, FindDeviceOrdinal(output, "output"));
  if (output_ordinal != ordinal) {
    return MakeInvalidArgumentError("output must be on the GPU of bag.data, ", ordinal,
                                    "; got GPU ", output_ordinal);
  }
  int device = 0;
  ABSL_RETURN_IF_ERROR(CallDriver("cuDeviceGet", &device, ordinal));
  std::string uuid(kUuidBytes, '\0');
  ABSL_RETURN_IF_ERROR(CallDriver("cuDeviceGetUuid_v2", uuid.data(), device));
  void* context = nullptr;
  ABSL_RETURN_IF_ERROR(CallDriver("cuDevicePrimaryCtxRetain", &context, device));
  const auto release_context = [device](void* /*context*/) {
    CallDriver("cuDevicePrimaryCtxRelease_v2", device).IgnoreError();
  };
  return std::make_unique<CudaGpu>(std::move(uuid), std::shared_ptr<void>(context, release_context),
                                   cuda_stream);
}

}  // namespace slideaug
