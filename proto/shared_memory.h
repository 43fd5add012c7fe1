#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "core/base/buffer.h"

// What both ends of the same-host transport need. slideaug/v1/shared_memory.proto defines it.

namespace slideaug {

inline constexpr std::string_view kRegionSocketPrefix = "slideaug-";
inline constexpr int64_t kRegionSizeMultiple = 2 << 20;
inline constexpr int64_t kRangeAlignment = 64;
inline constexpr int64_t kMaxPacketBytes = 4096;

inline int64_t AlignRangeOffset(int64_t offset) {
  return (offset + kRangeAlignment - 1) / kRangeAlignment * kRangeAlignment;
}

// Closes the descriptor, unless it is negative, on destruction.
class FileDescriptor {
 public:
  explicit FileDescriptor(int descriptor = -1) : descriptor_(descriptor) {}
  FileDescriptor(FileDescriptor&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~FileDescriptor();

  int get() const { return descriptor_; }
  bool is_valid() const { return descriptor_ >= 0; }

 private:
  int descriptor_;
};

// The value of ReserveRegionRequest.host_id for this process.
std::string ReadHostId();

// Non-blocking sockets of type SOCK_SEQPACKET, with `name` in the abstract namespace.
absl::StatusOr<FileDescriptor> ListenOnRegionSocket(std::string_view name);
absl::StatusOr<FileDescriptor> ConnectToRegionSocket(std::string_view name);

// Passes `file` along with `packet` if it is valid. Never blocks or raises SIGPIPE.
absl::Status SendPacket(const FileDescriptor& socket, std::string packet,
                        const FileDescriptor& file = FileDescriptor());

// Returns an empty string if there is no packet. Never blocks. With a null `file`, the kernel
// discards any descriptor in the packet. `flags` are those of recvmsg.
std::string ReceivePacket(const FileDescriptor& socket, FileDescriptor* file = nullptr,
                          int flags = 0);

// Maps `file` for reading and writing, with its page tables filled.
absl::StatusOr<Buffer> MapSharedFile(const FileDescriptor& file, int64_t byte_count);

}  // namespace slideaug
