#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/base/buffer.h"

namespace slideaug {

// The GPU that holds a caller's data, and the stream on which the caller uses it. Thread-safe.
class Gpu {
 public:
  virtual ~Gpu() = default;

  virtual const std::string& GetUuid() const = 0;

  // Each pointer is in host or GPU memory. The copy is complete on return.
  virtual absl::Status CopyBytes(void* destination, const void* source,
                                 int64_t byte_count) const = 0;

  // Returns the first `prefix_bytes` of each row of a matrix in GPU memory.
  virtual absl::StatusOr<std::string> ReadRowPrefixes(const void* rows, int64_t row_count,
                                                      int64_t row_bytes,
                                                      int64_t prefix_bytes) const = 0;

  // Opens another process's memory. The buffer may outlive this object.
  virtual absl::StatusOr<Buffer> OpenIpcHandle(std::string_view handle,
                                               int64_t byte_count) const = 0;
};

// Returns the GPU that holds `input` and `output`. It calls the NVIDIA driver, which it loads at
// run time, so that the client links no CUDA library.
absl::StatusOr<std::unique_ptr<Gpu>> OpenCudaGpu(const void* input, const void* output,
                                                 void* cuda_stream);

}  // namespace slideaug
