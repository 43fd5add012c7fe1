// Captures with the CUDA runtime API. at::cuda::CUDAGraph would register each graph with the
// device's default random generator, which the caller's training loop shares and which needs a
// process-wide lock around every replay. The captured functions use counter-based noise instead.

#include <ATen/cuda/CUDAGraph.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <map>
#include <ranges>
#include <tuple>

#include "absl/cleanup/cleanup.h"
#include "core/runtime/graph_cache.h"

namespace slideaug {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

// Memory that only captured work may use. The graphs of one cache never run concurrently, so
// they share one pool, whose size is that of the largest graph.
class GraphMemoryPool {
 public:
  explicit GraphMemoryPool(c10::DeviceIndex device_index) : device_index_(device_index) {}
  ~GraphMemoryPool() {
    // The allocator counts one reference for each BeginAllocation.
    for (int i = 0; i < reference_count_; ++i) allocator::releasePool(device_index_, id_);
  }
  GraphMemoryPool(const GraphMemoryPool&) = delete;
  GraphMemoryPool& operator=(const GraphMemoryPool&) = delete;

  // Routes the allocations on `stream` to this pool until EndAllocation.
  void BeginAllocation(cudaStream_t stream) {
    allocator::beginAllocateToPool(device_index_, id_,
                                   [stream](cudaStream_t other) { return other == stream; });
    ++reference_count_;
  }
  void EndAllocation() { allocator::endAllocateToPool(device_index_, id_); }

 private:
  const c10::DeviceIndex device_index_;
  const c10::cuda::MempoolId_t id_ = at::cuda::graph_pool_handle();
  int reference_count_ = 0;
};

// The allocator of LibTorch 2.14 avoids the calls that would invalidate a capture only between
// these marks. That of 2.11 infers the capture from beginAllocateToPool.
void MarkCapture(auto& device_allocator, c10::DeviceIndex device_index, bool is_capturing) {
  if constexpr (requires { device_allocator.markCaptureBegin(device_index); }) {
    is_capturing ? device_allocator.markCaptureBegin(device_index)
                 : device_allocator.markCaptureEnd(device_index);
  }
}

// A stream of LibTorch's pool may also be in use elsewhere, and the capture would record that work.
std::shared_ptr<CUstream_st> CreateCaptureStream(c10::DeviceIndex device_index) {
  const c10::cuda::CUDAGuard device_guard(device_index);
  cudaStream_t stream = nullptr;
  C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

class CudaGraphCache final : public GraphCache {
 public:
  explicit CudaGraphCache(c10::Device device)
      : device_index_(device.index()),
        capture_stream_(CreateCaptureStream(device_index_)),
        pool_(std::make_shared<GraphMemoryPool>(device_index_)) {}

  bool CanUseCurrentStream() const override {
    return allocator::name() == "native" &&
           c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::None;
  }

  int64_t GetByteCount() const override { return byte_count_; }

  void CaptureGraph(const GraphKey& key, std::span<const at::Tensor> inputs,
                    const TensorFunction& function) override {
    Graph graph{.function = function};
    for (const auto& [index, input] : std::views::enumerate(inputs)) {
      at::Tensor& shared_input = shared_inputs_[{index, input.scalar_type(), input.sizes().vec()}];
      if (!shared_input.defined()) shared_input = at::empty_like(input);
      graph.inputs.push_back(shared_input.copy_(input));
    }
    // An eager run creates this thread's cuBLAS handle and cuDNN plans, which a capture cannot do.
    function(graph.inputs);
    const int64_t previous_bytes = GetReservedBytes();
    RecordGraph(graph);
    byte_count_ += std::max<int64_t>(0, GetReservedBytes() - previous_bytes);
    graphs_.insert_or_assign(key, std::move(graph));
  }

  std::optional<std::vector<at::Tensor>> ReplayGraph(const GraphKey& key,
                                                     std::span<const at::Tensor> inputs) override {
    const auto found = graphs_.find(key);
    if (found == graphs_.end()) return std::nullopt;
    const Graph& graph = found->second;
    for (const auto& [graph_input, input] : std::views::zip(graph.inputs, inputs))
      graph_input.copy_(input, /*non_blocking=*/true);
    C10_CUDA_CHECK(
        cudaGraphLaunch(graph.executable.get(), c10::cuda::getCurrentCUDAStream(device_index_)));
    return graph.outputs;
  }

 private:
  struct Graph {
    TensorFunction function;  // Keeps alive the tensors that it owns.
    std::vector<at::Tensor> inputs;
    std::vector<at::Tensor> outputs;
    std::shared_ptr<CUgraphExec_st> executable;
  };

  int64_t GetReservedBytes() const {
    return allocator::getDeviceStats(device_index_).reserved_bytes[0].current;
  }

  // Sets the graph's `outputs` and `executable`. cuBLAS gets a workspace for the capture stream
  // from the pool, so the graph stays valid if the process clears LibTorch's workspaces.
  void RecordGraph(Graph& graph) {
    cudaGraph_t recording = nullptr;
    const absl::Cleanup destroy_recording = [&] {
      if (recording != nullptr) cudaGraphDestroy(recording);
    };
    std::vector<at::Tensor> outputs;
    cudaError_t capture_result = cudaSuccess;
    {
      cudaStream_t stream = capture_stream_.get();
      const c10::cuda::CUDAStreamGuard stream_guard(
          c10::cuda::getStreamFromExternal(stream, device_index_));
      pool_->BeginAllocation(stream);
      const absl::Cleanup end_allocation = [&] { pool_->EndAllocation(); };
      C10_CUDA_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
      MarkCapture(*allocator::get(), device_index_, /*is_capturing=*/true);
      const absl::Cleanup end_capture = [&] {
        capture_result = cudaStreamEndCapture(stream, &recording);
        MarkCapture(*allocator::get(), device_index_, /*is_capturing=*/false);
        // The next kernel launch of this thread would otherwise report a failed capture's error.
        if (capture_result != cudaSuccess) std::ignore = cudaGetLastError();
      };
      outputs = graph.function(graph.inputs);
    }
    C10_CUDA_CHECK(capture_result);
    cudaGraphExec_t executable = nullptr;
    C10_CUDA_CHECK(cudaGraphInstantiate(&executable, recording));
    graph.executable.reset(executable, cudaGraphExecDestroy);
    // The outputs return to the pool, so that later captures reuse their memory. The aliases keep
    // the pool itself alive.
    for (const at::Tensor& output : outputs) {
      graph.outputs.push_back(at::from_blob(
          output.data_ptr(), output.sizes(), output.strides(), [pool = pool_](void*) {},
          output.options()));
    }
  }

  const c10::DeviceIndex device_index_;
  const std::shared_ptr<CUstream_st> capture_stream_;
  const std::shared_ptr<GraphMemoryPool> pool_;
  // Graphs share the input tensors of equal position, type and shape.
  std::map<std::tuple<int64_t, at::ScalarType, std::vector<int64_t>>, at::Tensor> shared_inputs_;
  std::map<GraphKey, Graph> graphs_;
  int64_t byte_count_ = 0;
};

}  // namespace

std::shared_ptr<GraphCache> CreateCudaGraphCache(c10::Device device) {
  return std::make_shared<CudaGraphCache>(device);
}

}  // namespace slideaug
