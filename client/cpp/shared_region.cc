#include "client/cpp/shared_region.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/time/clock.h"
#include "core/base/status.h"

namespace slideaug {
namespace {

absl::StatusOr<FileDescriptor> CreateSealedFile(int64_t byte_count) {
  FileDescriptor file(memfd_create("slideaug", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  // Allocating here charges the pages to this process, and reports a shortage without a SIGBUS.
  if (!file.is_valid() || fallocate(file.get(), 0, 0, byte_count) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
    return absl::ErrnoToStatus(errno, "cannot create a memfd");
  return file;
}

bool WaitUntilReadable(const FileDescriptor& socket, absl::Time deadline) {
  pollfd event{socket.get(), POLLIN};
  while (true) {
    const int64_t timeout_ms =
        std::max<int64_t>(0, absl::ToInt64Milliseconds(deadline - absl::Now()));
    const int event_count = poll(&event, 1, static_cast<int>(timeout_ms));
    if (event_count >= 0 || errno != EINTR) return event_count != 0;
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<SharedRegion>> SharedRegion::Attach(
    const v1::ReserveRegionResponse& reservation, int64_t byte_count, const Gpu* gpu,
    absl::Time deadline) {
  std::unique_ptr<SharedRegion> region(new SharedRegion);
  ABSL_ASSIGN_OR_RETURN(region->socket_, ConnectToRegionSocket(reservation.socket_name()));
  FileDescriptor file;
  if (gpu == nullptr) {
    ABSL_ASSIGN_OR_RETURN(file, CreateSealedFile(byte_count));
  }
  ABSL_RETURN_IF_ERROR(SendPacket(region->socket_, reservation.ticket(), file));
  if (!WaitUntilReadable(region->socket_, deadline))
    return absl::DeadlineExceededError("the server did not attach the region in time");
  v1::AttachedRegion reply;
  if (!reply.ParseFromString(ReceivePacket(region->socket_)) || reply.proof().empty() ||
      reply.proof() != reservation.proof())
    return absl::PermissionDeniedError("the socket's peer is not the server");
  if (reply.region_id().empty()) return absl::FailedPreconditionError(reply.error());

  ABSL_ASSIGN_OR_RETURN(region->memory_,
                        gpu == nullptr ? MapSharedFile(file, byte_count)
                                       : gpu->OpenIpcHandle(reply.cuda_ipc_handle(), byte_count));
  region->id_ = reply.region_id();
  if (gpu != nullptr) region->gpu_uuid_ = gpu->GetUuid();
  region->process_id_ = getpid();
  return region;
}

void SharedRegion::SetState(State state) {
  state_ = state;
  ranges_.clear();
}

bool SharedRegion::IsAttached() const {
  return process_id_ == getpid() && !WaitUntilReadable(socket_, absl::InfinitePast());
}

std::optional<int64_t> SharedRegion::AllocateRange(int64_t byte_count) {
  // An empty ring restarts at offset 0, which is the most likely to be in the cache.
  int64_t offset = 0;
  int64_t end_offset = memory_.byte_count();
  if (!ranges_.empty()) {
    const Range& newest = ranges_.back();
    offset = AlignRangeOffset(newest.offset + newest.byte_count);
    const int64_t oldest_offset = ranges_.front().offset;
    if (newest.offset < oldest_offset) {
      end_offset = oldest_offset;
    } else if (offset + byte_count > end_offset) {
      offset = 0;
      end_offset = oldest_offset;
    }
  }
  if (offset + byte_count > end_offset) return std::nullopt;
  ranges_.push_back({offset, byte_count});
  return offset;
}

std::optional<SharedRegion::Range> SharedRegion::FreeOldestRange() {
  if (ranges_.empty()) return std::nullopt;
  const Range range = ranges_.front();
  ranges_.pop_front();
  return range;
}

}  // namespace slideaug
