// The Client methods that use the AugmentBag RPC.

#include "client/cpp/bag_calls.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <array>
#include <cstring>
#include <stop_token>
#include <utility>

#include "client/cpp/streaming_call.h"
#include "core/api/bag_key.h"
#include "proto/convert.h"
#include "proto/transport.h"

namespace slideaug {
namespace {

constexpr auto kAugmentBagMethod = &v1::Augmentation::Stub::PrepareAsyncAugmentBag;
// Larger results would not stay in the cache until the caller reads them.
constexpr int64_t kMaxCachedBytes = 16 << 20;

absl::Status MakeRowOrderError(int64_t expected_row_index, int64_t actual_row_index) {
  return absl::DataLossError(absl::StrCat("the server returned rows out of order: expected row ",
                                          expected_row_index, "; got row ", actual_row_index));
}

absl::Status CheckRowCount(int64_t expected_row_count, int64_t actual_row_count) {
  if (actual_row_count == expected_row_count) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("the server returned an incomplete bag: expected ",
                                          expected_row_count, " rows; got ", actual_row_count));
}

// memcpy with non-temporal stores, which neither read `destination` nor evict the region from the
// cache. The C library uses them only for copies that are larger than a range.
void CopyBypassingCache(char* destination, const char* source, int64_t byte_count) {
  int64_t offset = 0;
#ifdef __SSE2__
  constexpr int64_t kLineBytes = 64;
  offset = std::min<int64_t>(byte_count, -reinterpret_cast<uintptr_t>(destination) % kLineBytes);
  std::memcpy(destination, source, offset);
  for (; offset + kLineBytes <= byte_count; offset += kLineBytes) {
    const auto* input = reinterpret_cast<const __m128i*>(source + offset);
    auto* output = reinterpret_cast<__m128i*>(destination + offset);
    for (int i = 0; i < 4; ++i) _mm_stream_si128(output + i, _mm_loadu_si128(input + i));
  }
  _mm_sfence();
#endif
  std::memcpy(destination + offset, source + offset, byte_count - offset);
}

// Sends the rows of one partition and stores their results, through a region if the attempt has
// one.
//
// `input` and `output` point to the first row, and may be equal: a row is only overwritten by its
// own result, so a retry still finds the input of all missing rows.
class RowTransfer {
 public:
  RowTransfer(const BagRequest& partition, const char* input, char* output, const Gpu* gpu)
      : first_row_(partition.first_row),
        row_count_(partition.rows),
        row_bytes_(std::max<int64_t>(1, partition.width * Info(partition.dtype).size)),
        input_(input),
        output_(output),
        gpu_(gpu) {}

  int64_t GetReceivedRowCount() const { return received_bytes_ / row_bytes_; }

  void StartAttempt(SharedRegion* region, int64_t max_payload_bytes) {
    sent_bytes_ = received_bytes_;
    region_ = region != nullptr && row_bytes_ <= region->byte_count() ? region : nullptr;
    int64_t chunk_row_count = 0;
    if (region_ == nullptr) {
      chunk_row_count =
          ComputeChunkRowCount(row_count_, row_bytes_, std::min(max_payload_bytes, kMaxChunkBytes));
    } else {
      // The server works on some ranges while the client copies another.
      const int64_t range_count = region_->gpu_uuid().empty() ? 4 : 2;
      chunk_row_count = (region_->byte_count() / range_count - kRangeAlignment) / row_bytes_;
    }
    chunk_bytes_ = row_bytes_ * std::max<int64_t>(1, chunk_row_count);
  }

  absl::StatusOr<Production> ProduceRequest(v1::AugmentBagRequest& request) {
    const int64_t remaining_bytes = row_count_ * row_bytes_ - sent_bytes_;
    if (remaining_bytes == 0) return Production::kEnd;
    const int64_t byte_count = std::min(chunk_bytes_, remaining_bytes);
    if (region_ != nullptr) {
      const std::optional<int64_t> offset = region_->AllocateRange(byte_count);
      if (!offset) return Production::kWait;
      ABSL_RETURN_IF_ERROR(
          CopyBytes(region_->GetAddress(*offset), input_ + sent_bytes_, byte_count));
      SetRange(*offset, byte_count, *request.mutable_shared_rows());
    } else {
      // The rows are copied because gRPC may still reference them after a cancelled call returns.
      std::string rows;
      rows.resize_and_overwrite(byte_count, [](char* /*data*/, size_t size) { return size; });
      ABSL_RETURN_IF_ERROR(CopyBytes(rows.data(), input_ + sent_bytes_, byte_count));
      request.set_rows(absl::Cord(std::move(rows)));
    }
    sent_bytes_ += byte_count;
    return byte_count == remaining_bytes ? Production::kLastRequest : Production::kRequest;
  }

  absl::Status ConsumeResponse(const v1::AugmentBagResponse& response) {
    const v1::BagChunk& chunk = response.chunk();
    const int64_t expected_row_index = first_row_ + GetReceivedRowCount();
    if (chunk.first_row() != expected_row_index)
      return MakeRowOrderError(expected_row_index, chunk.first_row());
    if (region_ != nullptr) {
      const SharedRegion::Range range = region_->FreeOldestRange().value_or(SharedRegion::Range());
      ABSL_RETURN_IF_ERROR(CheckRowCount(range.byte_count / row_bytes_, chunk.shared_row_count()));
      return StoreResult(region_->GetAddress(range.offset), range.byte_count);
    }
    if (std::cmp_greater(chunk.rows().size(), sent_bytes_ - received_bytes_)) {
      return absl::DataLossError(
          absl::StrCat("the server returned rows out of order: expected at most ",
                       sent_bytes_ - received_bytes_, " bytes; got ", chunk.rows().size()));
    }
    // Each copy to a GPU waits for it.
    if (gpu_ != nullptr) {
      const std::string rows(chunk.rows());
      return StoreResult(rows.data(), std::ssize(rows));
    }
    for (const std::string_view fragment : chunk.rows().Chunks()) {
      ABSL_RETURN_IF_ERROR(StoreResult(fragment.data(), std::ssize(fragment)));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status CopyBytes(void* destination, const void* source, int64_t byte_count) const {
    if (gpu_ != nullptr) return gpu_->CopyBytes(destination, source, byte_count);
    std::memcpy(destination, source, byte_count);
    return absl::OkStatus();
  }

  absl::Status StoreResult(const void* source, int64_t byte_count) {
    if (gpu_ == nullptr && region_ != nullptr && row_count_ * row_bytes_ > kMaxCachedBytes) {
      CopyBypassingCache(output_ + received_bytes_, static_cast<const char*>(source), byte_count);
    } else {
      ABSL_RETURN_IF_ERROR(CopyBytes(output_ + received_bytes_, source, byte_count));
    }
    received_bytes_ += byte_count;
    return absl::OkStatus();
  }

  const int64_t first_row_;
  const int64_t row_count_;
  const int64_t row_bytes_;
  const char* const input_;
  char* const output_;
  const Gpu* const gpu_;
  SharedRegion* region_ = nullptr;
  int64_t chunk_bytes_ = 0;
  int64_t sent_bytes_ = 0;
  int64_t received_bytes_ = 0;
};

absl::StatusOr<v1::Accepted> AugmentPartition(ConnectionPool& pool, const BagRequest& partition,
                                              const char* input, char* output, const Gpu* gpu,
                                              std::stop_token stop_token) {
  RowTransfer transfer(partition, input, output, gpu);
  v1::AugmentBagRequest header_request;
  v1::BagHeader& header = *header_request.mutable_header() = ToProto(partition);
  RetryState retry_state(pool.options(), std::move(stop_token));
  const auto attempt = [&](ConnectionPool::Stub& stub, SharedRegion* region) {
    transfer.StartAttempt(region, pool.options().chunk_bytes);
    header.set_first_row(partition.first_row + transfer.GetReceivedRowCount());
    header.set_rows(partition.rows - transfer.GetReceivedRowCount());
    return StreamingCall(stub, kAugmentBagMethod, pool, retry_state, region)
        .RunToCompletion(header_request, std::bind_front(&RowTransfer::ProduceRequest, &transfer),
                         std::bind_front(&RowTransfer::ConsumeResponse, &transfer));
  };
  ABSL_RETURN_IF_ERROR(partition.rows > 0
                           ? pool.RunWithRegion(retry_state, gpu, attempt)
                           : pool.RunWithRetry(retry_state, std::bind_back(attempt, nullptr)));
  ABSL_RETURN_IF_ERROR(CheckRowCount(partition.rows, transfer.GetReceivedRowCount()));
  return retry_state.accepted();
}

absl::StatusOr<std::string> DeriveKey(const BagView& bag, const Gpu* gpu) {
  const int64_t element_bytes = Info(bag.dtype).size;
  if (gpu == nullptr) {
    return DeriveBagKey(bag.rows, bag.width, bag.dtype,
                        {static_cast<const char*>(bag.data),
                         static_cast<size_t>(bag.rows * bag.width * element_bytes)});
  }
  const int64_t column_count = CountHashedColumns(bag.rows, bag.width);
  ABSL_ASSIGN_OR_RETURN(const std::string columns,
                        gpu->ReadRowPrefixes(bag.data, bag.rows, bag.width * element_bytes,
                                             column_count * element_bytes));
  return DeriveBagKey(bag.rows, column_count, bag.dtype, columns);
}

}  // namespace

absl::StatusOr<v1::Accepted> AugmentBagInMemory(ConnectionPool& pool, BagView bag, void* output,
                                                BagOptions options, const Gpu* gpu) {
  if (!IsFloat(bag.dtype)) {
    return MakeInvalidArgumentError("bag dtype must be floating-point; got ", Info(bag.dtype).name);
  }
  ABSL_ASSIGN_OR_RETURN(const int64_t byte_count,
                        ByteSize(bag.dtype, std::array{bag.rows, bag.width}));
  if (byte_count == 0 && bag.rows > 0)
    return MakeInvalidArgumentError("bag width must be positive; got ", bag.width);
  const auto* input = static_cast<const char*>(bag.data);
  const int64_t row_bytes = bag.rows == 0 ? 0 : byte_count / bag.rows;
  EnsureSeed(options.randomness);
  if (options.randomness.key.empty()) {
    ABSL_ASSIGN_OR_RETURN(options.randomness.key, DeriveKey(bag, gpu));
  }
  return pool.RunPartitioned(
      bag.rows, byte_count, gpu,
      [&](int64_t begin_index, int64_t end_index, std::stop_token stop_token) {
        const BagRequest partition{.options = options,
                                   .dtype = bag.dtype,
                                   .width = bag.width,
                                   .rows = end_index - begin_index,
                                   .first_row = bag.first_row + begin_index};
        const int64_t byte_offset = begin_index * row_bytes;
        return AugmentPartition(pool, partition, input + byte_offset,
                                static_cast<char*>(output) + byte_offset, gpu,
                                std::move(stop_token));
      });
}

absl::StatusOr<v1::Accepted> Client::AugmentBag(BagView bag, void* output,
                                                BagOptions options) const {
  return AugmentBagInMemory(*pool_, bag, output, std::move(options), /*gpu=*/nullptr);
}

absl::StatusOr<v1::Accepted> Client::AugmentDeviceBag(BagView bag, void* output, BagOptions options,
                                                      void* cuda_stream) const {
  // An empty tensor has no address.
  if (bag.rows == 0) return AugmentBag(bag, output, std::move(options));
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Gpu> gpu, OpenCudaGpu(bag.data, output, cuda_stream));
  return AugmentBagInMemory(*pool_, bag, output, std::move(options), gpu.get());
}

absl::StatusOr<v1::Accepted> Client::AugmentServerBag(const ServerFile& bag,
                                                      const BagOptions& options,
                                                      FileSink<std::string_view> sink) const {
  BagRequest request{.options = options};
  EnsureSeed(request.options.randomness);
  v1::AugmentBagRequest header_request;
  v1::BagHeader& header = *header_request.mutable_header() = ToProto(request);
  header.clear_element_type();
  *header.mutable_file() = ToProto(bag);

  RetryState retry_state(pool_->options());
  int64_t received_row_count = bag.skip;
  const auto produce_no_request = [](v1::AugmentBagRequest& /*request*/) {
    return Production::kEnd;
  };
  const auto consume_response = [&](const v1::AugmentBagResponse& response) -> absl::Status {
    const v1::Contents& contents = retry_state.accepted().contents();
    ABSL_ASSIGN_OR_RETURN(const DType dtype, FromProto(contents.element_type()));
    if (response.chunk().first_row() != received_row_count)
      return MakeRowOrderError(received_row_count, response.chunk().first_row());
    const std::string rows(response.chunk().rows());
    const int64_t row_bytes = std::max<int64_t>(1, contents.width() * Info(dtype).size);
    received_row_count += std::ssize(rows) / row_bytes;
    return sink(retry_state.accepted(), rows);
  };
  ABSL_RETURN_IF_ERROR(pool_->RunWithRetry(retry_state, [&](ConnectionPool::Stub& stub) {
    header.mutable_file()->set_skip(received_row_count);
    return StreamingCall(stub, kAugmentBagMethod, *pool_, retry_state)
        .RunToCompletion(header_request, produce_no_request, consume_response);
  }));
  ABSL_RETURN_IF_ERROR(
      CheckRowCount(retry_state.accepted().contents().chosen_size(), received_row_count));
  return retry_state.accepted();
}

}  // namespace slideaug
