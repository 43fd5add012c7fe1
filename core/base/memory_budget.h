#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "core/base/status.h"

namespace slideaug {

// Limits the bytes of request data that all sessions together hold in the engine. Thread-safe.
// Create it with std::make_shared, because reservations keep it alive.
class MemoryBudget : public std::enable_shared_from_this<MemoryBudget> {
 public:
  // Releases its bytes when the last copy is destroyed.
  using Reservation = std::shared_ptr<void>;

  explicit MemoryBudget(int64_t limit_bytes) : limit_bytes_(limit_bytes) {}

  int64_t reserved_bytes() const { return reserved_bytes_; }
  int64_t limit_bytes() const { return limit_bytes_; }

  // Rejects new sessions above 75% of `limit_bytes`, so active sessions can still reserve memory.
  absl::Status AdmitSession() const {
    if (reserved_bytes_ <= limit_bytes_ / 4 * 3) return absl::OkStatus();
    return MakeOverloadError(absl::StrCat("the server's buffers are nearly full (over 75% of ",
                                          limit_bytes_, " bytes)"));
  }

  // Sessions stop reading ahead above 50% of `limit_bytes`. The other half lets each session
  // proceed one chunk at a time.
  bool IsAboveSoftLimit() const { return reserved_bytes_ > limit_bytes_ / 2; }

  absl::StatusOr<Reservation> ReserveBytes(int64_t byte_count) {
    if (byte_count > limit_bytes_) {
      return absl::ResourceExhaustedError(
          absl::StrCat("a chunk must fit in the server's --buffer (", limit_bytes_, " bytes); got ",
                       byte_count, " bytes"));
    }
    const int64_t total_bytes = reserved_bytes_ += byte_count;
    Reservation reservation(this, [self = shared_from_this(), byte_count](void*) {
      self->reserved_bytes_ -= byte_count;
    });
    if (total_bytes <= limit_bytes_) return reservation;
    return MakeOverloadError(
        absl::StrCat("the server's buffers are full (limit ", limit_bytes_, " bytes)"));
  }

 private:
  const int64_t limit_bytes_;
  std::atomic<int64_t> reserved_bytes_ = 0;
};

}  // namespace slideaug
