#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/runtime/device_executor.h"

namespace slideaug {

// Captured graphs that share their memory, so the caller must not let two replays overlap. Not
// thread-safe; any thread may destroy it.
class GraphCache {
 public:
  virtual ~GraphCache() = default;

  // False if the current stream is itself being captured, or the allocator has no private pools.
  virtual bool CanUseCurrentStream() const = 0;

  // An estimate of the device memory that the graphs hold.
  virtual int64_t GetByteCount() const = 0;

  // Calls `function` on the current stream, then captures it. Throws if it cannot be captured.
  virtual void CaptureGraph(const GraphKey& key, std::span<const at::Tensor> inputs,
                            const TensorFunction& function) = 0;

  // Launches the graph on the current stream, or returns nullopt if `key` was not captured. The
  // next replay of any graph overwrites the outputs.
  virtual std::optional<std::vector<at::Tensor>> ReplayGraph(
      const GraphKey& key, std::span<const at::Tensor> inputs) = 0;
};

// Defined only in builds with CUDA.
std::shared_ptr<GraphCache> CreateCudaGraphCache(c10::Device device);

}  // namespace slideaug
