#pragma once

#include <grpc/impl/channel_arg_names.h>
#include <grpcpp/support/status.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/status.h"

namespace slideaug {

inline constexpr int kMaxMessageBytes = 64 << 20;
inline constexpr const char* kRequestIdMetadataKey = "x-request-id";
// The server shares a device equally between callers. Streams from one host that have the same
// value for this key are one caller. Both clients send a random identifier of their process.
inline constexpr const char* kCallerMetadataKey = "x-slideaug-caller";
inline constexpr const char* kRetryDelayMetadataKey = "grpc-retry-pushback-ms";
inline constexpr int kKeepaliveIntervalMs = 10'000;

// Channel arguments of both the client and the server. Keepalive pings detect an unresponsive or
// disconnected peer within 30 seconds, provided that the peer permits pings at this rate.
inline constexpr auto kCommonChannelArguments = std::to_array<std::pair<const char*, int>>({
    {GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveIntervalMs},
    {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 2 * kKeepaliveIntervalMs},
    {"grpc.http2.ping_timeout_ms", 2 * kKeepaliveIntervalMs},
    {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
    {GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0},
    {GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, kMaxMessageBytes},
});

// Even a small bag is split into about four chunks, so that several cores can process it.
inline int64_t ComputeChunkRowCount(int64_t row_count, int64_t row_bytes, int64_t max_chunk_bytes) {
  // A quarter of the rows, rounded up to a multiple of 16.
  const int64_t preferred_row_count = std::max<int64_t>(48, (row_count + 63) / 64 * 16);
  return std::max<int64_t>(1, std::min(preferred_row_count, max_chunk_bytes / row_bytes));
}

// These convert only the code and the message. A call's retry delay travels as trailing metadata.
inline grpc::Status ToGrpcStatus(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

inline absl::Status FromGrpcStatus(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace slideaug
