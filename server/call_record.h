#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "core/api/model_info.h"

namespace slideaug {

// What carries the data of a stream.
enum class Transport : uint8_t { kGrpc, kSharedMemory, kCudaIpc };

// The fields of a call that reach the log and the metrics. Request fields and error messages can
// contain slide names, so the only client-supplied value here is the validated `request_id`.
struct CallRecord {
  ModelKind kind = ModelKind::kDenoiser;
  Transport transport = Transport::kGrpc;
  std::string request_id;
  std::string peer;
  std::string model_name;
  absl::StatusCode status_code = absl::StatusCode::kOk;
  int64_t result_count = 0;  // Rows or tiles.
  absl::Duration total_duration;
  absl::Duration write_duration;  // Time during which a response write was in flight.
};

// Returns the name of the RPC method that serves models of `kind`.
inline const char* GetMethodName(ModelKind kind) {
  return std::array{"AugmentBag", "StylizeTile", "EmbedSlide"}.at(std::to_underlying(kind));
}

inline const char* GetTransportName(Transport transport) {
  return std::array{"grpc", "shared_memory", "cuda_ipc"}.at(std::to_underlying(transport));
}

}  // namespace slideaug
