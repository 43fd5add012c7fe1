#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "client/cpp/gpu.h"
#include "proto/shared_memory.h"
#include "slideaug/v1/shared_memory.pb.h"

namespace slideaug {

// Memory that is shared with a server on this host, as slideaug/v1/shared_memory.proto defines it,
// and used as a ring buffer by one stream at a time. Not thread-safe.
class SharedRegion {
 public:
  enum class State : uint8_t {
    kIdle,
    kInUse,    // The server may write to it, also after the stream has failed.
    kUnknown,  // The stream reached a server that does not have it.
  };

  // Completes a reservation of `byte_count` bytes, on `gpu` unless that is null.
  static absl::StatusOr<std::unique_ptr<SharedRegion>> Attach(
      const v1::ReserveRegionResponse& reservation, int64_t byte_count, const Gpu* gpu,
      absl::Time deadline);

  const std::string& id() const { return id_; }
  const std::string& gpu_uuid() const { return gpu_uuid_; }  // Empty for host memory.
  int64_t byte_count() const { return memory_.byte_count(); }
  State state() const { return state_; }
  void SetState(State state);

  // False once the server has closed the socket, and in a forked child.
  bool IsAttached() const;

  // Returns the offset of `byte_count` consecutive bytes, or nullopt until more are freed.
  std::optional<int64_t> AllocateRange(int64_t byte_count);

  struct Range {
    int64_t offset;
    int64_t byte_count;
  };
  // Returns nullopt if no range is allocated. The bytes stay intact until the next allocation.
  std::optional<Range> FreeOldestRange();

  std::byte* GetAddress(int64_t offset) const { return memory_.GetBytes().data() + offset; }

 private:
  SharedRegion() = default;

  std::string id_;
  std::string gpu_uuid_;
  int process_id_ = 0;
  FileDescriptor socket_;
  Buffer memory_;  // Released before the socket closes, when the server frees GPU memory.
  State state_ = State::kIdle;
  std::deque<Range> ranges_;
};

inline void SetRange(int64_t offset, int64_t byte_count, v1::RegionRange& range) {
  range.set_offset(offset);
  range.set_length(byte_count);
}

}  // namespace slideaug
