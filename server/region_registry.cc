#include "server/region_registry.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <openssl/crypto.h>
#include <openssl/rand.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <deque>
#include <ranges>
#include <stdexcept>

#include "absl/log/log.h"
#include "absl/strings/escaping.h"
#include "absl/time/clock.h"
#include "core/base/status.h"

namespace slideaug {
namespace {

constexpr size_t kSecretBytes = 16;
constexpr int kOwnersPerLimit = 4;
constexpr absl::Duration kTicketTimeout = absl::Seconds(10);
// Any local process can connect, so a new connection displaces the oldest that has sent no ticket.
constexpr size_t kMaxPendingConnectionCount = 64;
constexpr int kIdlePollTimeoutMs = 1000;
constexpr int kBusyPollTimeoutMs = 10;

std::string GenerateSecret() {
  std::string secret(kSecretBytes, '\0');
  if (RAND_bytes(reinterpret_cast<unsigned char*>(secret.data()), kSecretBytes) != 1)
    throw std::runtime_error("RAND_bytes failed");
  return secret;
}

// An access beyond the end of a file, or to a huge page that cannot be allocated, raises SIGBUS.
absl::Status ValidateRegionFile(const FileDescriptor& file, int64_t byte_count) {
  // First, because the other calls could block on a file of another file system.
  const int seals = fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0)
    return MakeInvalidArgumentError("the region must be a memfd with F_SEAL_SHRINK");
  struct statfs file_system{};
  if (fstatfs(file.get(), &file_system) != 0 || file_system.f_type != TMPFS_MAGIC)
    return MakeInvalidArgumentError("the region must be a memfd without huge pages");
  struct stat file_status{};
  if (fstat(file.get(), &file_status) == 0 && file_status.st_size == byte_count)
    return absl::OkStatus();
  return MakeInvalidArgumentError("the region must have byte_count (", byte_count, ") bytes; got ",
                                  file_status.st_size);
}

}  // namespace

struct RegionRegistry::Region {
  enum class State : uint8_t { kReserved, kAttaching, kAttached, kRevoked, kDetached };

  bool is_gpu() const { return gpu != nullptr; }

  const std::string id = GenerateSecret();
  const std::string ticket = GenerateSecret();
  const std::string proof = GenerateSecret();
  const absl::Time reservation_time = absl::Now();
  std::string owner;
  int64_t byte_count = 0;
  const SharedGpu* gpu = nullptr;

  State state = State::kReserved;  // Guarded by the registry's mutex.
  // Written in the state kAttaching.
  FileDescriptor socket;
  Buffer memory;
};

// A connection that has not sent its ticket.
struct RegionRegistry::Connection {
  FileDescriptor socket;
  absl::Time accept_time = absl::Now();
};

RegionRegistry::RegionRegistry(Options options)
    : options_(std::move(options)),
      socket_name_(absl::StrCat(kRegionSocketPrefix, absl::BytesToHexString(GenerateSecret()))) {}

RegionRegistry::~RegionRegistry() = default;

absl::StatusOr<v1::ReserveRegionResponse> RegionRegistry::ReserveRegion(
    const v1::ReserveRegionRequest& request, const std::string& owner) {
  if (request.host_id() != host_id_)
    return absl::FailedPreconditionError("host_id differs from the server's");
  if (request.byte_count() <= 0 || request.byte_count() % kRegionSizeMultiple != 0) {
    return MakeInvalidArgumentError("byte_count must be a positive multiple of ",
                                    kRegionSizeMultiple, "; got ", request.byte_count());
  }
  const auto region = std::make_shared<Region>();
  region->owner = owner;
  region->byte_count = request.byte_count();
  if (!request.gpu_uuid().empty()) {
    const auto gpu = std::ranges::find(options_.gpus, request.gpu_uuid(), &SharedGpu::uuid);
    if (gpu == options_.gpus.end())
      return absl::FailedPreconditionError("gpu_uuid is not one of the server's GPUs");
    region->gpu = &*gpu;
  }

  const absl::MutexLock lock(mutex_);
  ABSL_RETURN_IF_ERROR(CheckLimits(*region));
  if (!thread_.joinable()) {
    if (const absl::Status status = StartListening(); !status.ok())
      return absl::FailedPreconditionError(status.message());
  }
  regions_.emplace(region->id, region);
  v1::ReserveRegionResponse response;
  response.set_socket_name(socket_name_);
  response.set_ticket(region->ticket);
  response.set_proof(region->proof);
  return response;
}

absl::Status RegionRegistry::CheckLimits(const Region& new_region) const {
  const char* flag = new_region.is_gpu() ? "--shared-gpu-memory" : "--shared-memory";
  const int64_t max_bytes = new_region.is_gpu() ? options_.max_gpu_bytes : options_.max_host_bytes;
  if (max_bytes == 0) return absl::FailedPreconditionError(absl::StrCat(flag, " is 0"));
  int64_t free_bytes = max_bytes;
  int64_t owner_free_bytes = max_bytes / kOwnersPerLimit;
  int owner_region_count = 0;
  for (const std::shared_ptr<Region>& region : regions_ | std::views::values) {
    const bool is_same_owner = region->owner == new_region.owner;
    if (is_same_owner) ++owner_region_count;
    if (region->is_gpu() != new_region.is_gpu()) continue;
    free_bytes -= region->byte_count;
    if (is_same_owner) owner_free_bytes -= region->byte_count;
  }
  if (regions_.size() >= kMaxRegionCount || owner_region_count >= kMaxRegionCountPerOwner) {
    return absl::ResourceExhaustedError(absl::StrCat("the server allows ", kMaxRegionCount,
                                                     " regions, and ", kMaxRegionCountPerOwner,
                                                     " for each caller"));
  }
  const int64_t available_bytes = std::min(free_bytes, owner_free_bytes);
  if (new_region.byte_count <= available_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("byte_count must be at most the ", available_bytes, " bytes of ", flag,
                   " that this caller has left; got ", new_region.byte_count));
}

absl::Status RegionRegistry::StartListening() {
  stop_event_ = FileDescriptor(eventfd(0, EFD_CLOEXEC));
  if (!stop_event_.is_valid()) return absl::ErrnoToStatus(errno, "eventfd failed");
  ABSL_ASSIGN_OR_RETURN(listener_, ListenOnRegionSocket(socket_name_));
  thread_ = std::jthread(std::bind_front(&RegionRegistry::ServeSocket, this));
  return absl::OkStatus();
}

std::optional<Buffer> RegionRegistry::FindRegion(const std::string& region_id,
                                                 const std::string& owner) {
  const absl::MutexLock lock(mutex_);
  const auto entry = regions_.find(region_id);
  if (entry == regions_.end()) return std::nullopt;
  const std::shared_ptr<Region>& region = entry->second;
  if (region->state != Region::State::kAttached || region->owner != owner) return std::nullopt;
  const Buffer& memory = region->memory;
  return Buffer(memory.GetBytes(), memory.GetMemoryKind(), region, memory.device_index());
}

void RegionRegistry::RevokeRegion(const std::string& region_id) {
  const absl::MutexLock lock(mutex_);
  const auto entry = regions_.find(region_id);
  if (entry == regions_.end() || entry->second->state != Region::State::kAttached) return;
  Region& region = *entry->second;
  region.state = Region::State::kRevoked;
  // SHUT_RDWR makes ServeSocket detach the region, even if the client is suspended. GPU memory must
  // not be freed while the client has it open.
  shutdown(region.socket.get(), region.is_gpu() ? SHUT_WR : SHUT_RDWR);
}

void RegionRegistry::ServeSocket(const std::stop_token& stop_token) {
  const std::stop_callback on_stop(stop_token, [&] { eventfd_write(stop_event_.get(), 1); });
  std::deque<Connection> connections;
  std::vector<std::shared_ptr<Region>> attached_regions;
  while (!stop_token.stop_requested()) {
    const int timeout_ms = FreeUnusedRegions() ? kBusyPollTimeoutMs : kIdlePollTimeoutMs;
    std::vector<pollfd> events = {{stop_event_.get(), POLLIN}, {listener_.get(), POLLIN}};
    for (const auto& region : attached_regions) events.push_back({region->socket.get(), POLLIN});
    for (const Connection& connection : connections)
      events.push_back({connection.socket.get(), POLLIN});
    poll(events.data(), events.size(), timeout_ms);

    auto event = events.begin() + 2;
    for (std::shared_ptr<Region>& region : attached_regions) {
      if (event++->revents != 0) DetachRegion(*std::exchange(region, nullptr));
    }
    for (Connection& connection : connections) {
      if (event++->revents != 0)
        attached_regions.push_back(AttachRegion(std::move(connection.socket)));
    }
    std::erase(attached_regions, nullptr);
    std::erase_if(connections, [](const Connection& connection) {
      return !connection.socket.is_valid() || absl::Now() - connection.accept_time > kTicketTimeout;
    });

    if (events[1].revents == 0) continue;
    FileDescriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    // Without a free descriptor, the listener stays readable.
    if (!socket.is_valid()) absl::SleepFor(absl::Milliseconds(kBusyPollTimeoutMs));
    if (socket.is_valid()) connections.push_back({std::move(socket)});
    if (connections.size() > kMaxPendingConnectionCount) connections.pop_front();
  }
}

std::shared_ptr<RegionRegistry::Region> RegionRegistry::AttachRegion(FileDescriptor socket) {
  // Closing a file can block, so none is received from a peer that has no ticket.
  const std::string ticket = ReceivePacket(socket, /*file=*/nullptr, MSG_PEEK);
  if (ticket.size() != kSecretBytes) return nullptr;
  std::shared_ptr<Region> region;
  {
    const absl::MutexLock lock(mutex_);
    for (const std::shared_ptr<Region>& candidate : regions_ | std::views::values) {
      if (candidate->state == Region::State::kReserved &&
          CRYPTO_memcmp(candidate->ticket.data(), ticket.data(), kSecretBytes) == 0)
        region = candidate;
    }
    if (!region) return nullptr;
    region->state = Region::State::kAttaching;
  }
  FileDescriptor file;
  ReceivePacket(socket, &file);
  region->socket = std::move(socket);

  v1::AttachedRegion reply;
  reply.set_proof(region->proof);
  const absl::Status status = CreateMemory(*region, file, reply);
  if (status.ok()) {
    options_.on_size_change(region->is_gpu(), region->byte_count);
    reply.set_region_id(region->id);
    const absl::MutexLock lock(mutex_);
    region->state = Region::State::kAttached;
  } else {
    reply.set_error(status.message());
  }
  if (SendPacket(region->socket, reply.SerializeAsString()).ok() && status.ok()) return region;
  DetachRegion(*region);
  return nullptr;
}

absl::Status RegionRegistry::CreateMemory(Region& region, const FileDescriptor& file,
                                          v1::AttachedRegion& reply) const {
  if (region.is_gpu()) {
    ABSL_ASSIGN_OR_RETURN(ExportedGpuMemory memory, region.gpu->allocate_memory(region.byte_count));
    region.memory = std::move(memory.buffer);
    reply.set_cuda_ipc_handle(std::move(memory.ipc_handle));
    return absl::OkStatus();
  }
  ABSL_RETURN_IF_ERROR(ValidateRegionFile(file, region.byte_count));
  ABSL_ASSIGN_OR_RETURN(region.memory, MapSharedFile(file, region.byte_count));
  if (options_.gpus.empty()) return absl::OkStatus();
  if (absl::StatusOr<Buffer> pinned = options_.gpus[0].pin_host_buffer(region.memory);
      pinned.ok()) {
    region.memory = *std::move(pinned);
  } else {
    LOG_FIRST_N(WARNING, 1)
        << "shared memory is not page-locked, which slows transfers to the GPU: "
        << pinned.status().message();
  }
  return absl::OkStatus();
}

void RegionRegistry::DetachRegion(Region& region) {
  shutdown(region.socket.get(), SHUT_RDWR);
  const absl::MutexLock lock(mutex_);
  region.state = Region::State::kDetached;
}

bool RegionRegistry::FreeUnusedRegions() {
  std::vector<std::shared_ptr<Region>> unused_regions;  // Destroyed after the lock is released.
  bool is_any_in_use = false;
  const absl::MutexLock lock(mutex_);
  absl::erase_if(regions_, [&](const auto& entry) {
    const std::shared_ptr<Region>& region = entry.second;
    if (region->state == Region::State::kReserved)
      return absl::Now() - region->reservation_time > kTicketTimeout;
    if (region->state != Region::State::kDetached) return false;
    // FindRegion creates no new reference to a detached region.
    if (region.use_count() > 1) {
      is_any_in_use = true;
      return false;
    }
    options_.on_size_change(region->is_gpu(), -region->memory.byte_count());
    unused_regions.push_back(region);
    return true;
  });
  return is_any_in_use;
}

}  // namespace slideaug
