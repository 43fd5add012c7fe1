#include "proto/shared_memory.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "core/base/status.h"

namespace slideaug {
namespace {

// The ancillary data of a packet with one descriptor.
struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

// `set_address` is bind or connect.
absl::StatusOr<FileDescriptor> OpenRegionSocket(std::string_view name,
                                                int (*set_address)(int, const sockaddr*,
                                                                   socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (!name.starts_with(kRegionSocketPrefix) || name.size() >= sizeof(address.sun_path)) {
    return MakeInvalidArgumentError("socket_name must start with '", kRegionSocketPrefix,
                                    "' and be shorter than ", sizeof(address.sun_path), " bytes");
  }
  std::ranges::copy(name, address.sun_path + 1);
  FileDescriptor result(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!result.is_valid() || set_address(result.get(), reinterpret_cast<const sockaddr*>(&address),
                                        offsetof(sockaddr_un, sun_path) + 1 + name.size()) != 0)
    return absl::ErrnoToStatus(errno, "cannot open a Unix socket");
  return result;
}

}  // namespace

FileDescriptor::~FileDescriptor() {
  if (is_valid()) close(descriptor_);
}

std::string ReadHostId() {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  std::error_code ignored_error;
  return boot_id + std::filesystem::read_symlink("/proc/self/ns/net", ignored_error).string();
}

absl::StatusOr<FileDescriptor> ListenOnRegionSocket(std::string_view name) {
  ABSL_ASSIGN_OR_RETURN(FileDescriptor socket, OpenRegionSocket(name, bind));
  if (listen(socket.get(), SOMAXCONN) != 0) return absl::ErrnoToStatus(errno, "listen failed");
  return socket;
}

absl::StatusOr<FileDescriptor> ConnectToRegionSocket(std::string_view name) {
  return OpenRegionSocket(name, connect);
}

absl::Status SendPacket(const FileDescriptor& socket, std::string packet,
                        const FileDescriptor& file) {
  iovec data{packet.data(), packet.size()};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  ControlBuffer control;
  if (const int descriptor = file.get(); file.is_valid()) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = control.bytes.size();
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    *header = {
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(header), &descriptor, sizeof(int));
  }
  if (sendmsg(socket.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0) return absl::OkStatus();
  return absl::ErrnoToStatus(errno, "sendmsg failed");
}

std::string ReceivePacket(const FileDescriptor& socket, FileDescriptor* file, int flags) {
  std::string packet(kMaxPacketBytes, '\0');
  iovec data{packet.data(), packet.size()};
  ControlBuffer control;
  // The padding of CMSG_SPACE would admit a second descriptor.
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.bytes.data(),
                 .msg_controllen = file == nullptr ? 0 : CMSG_LEN(sizeof(int))};
  const ssize_t byte_count =
      recvmsg(socket.get(), &message, flags | MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (byte_count < 0) return "";
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message); file != nullptr && header != nullptr &&
                                                       header->cmsg_type == SCM_RIGHTS &&
                                                       header->cmsg_len == CMSG_LEN(sizeof(int))) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(header), sizeof(int));
    *file = FileDescriptor(descriptor);
  }
  packet.resize(byte_count);
  return packet;
}

absl::StatusOr<Buffer> MapSharedFile(const FileDescriptor& file, int64_t byte_count) {
  void* address =
      mmap(nullptr, byte_count, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file.get(), 0);
  if (address == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map the region");
  return Buffer({static_cast<std::byte*>(address), static_cast<size_t>(byte_count)},
                MemoryKind::kHost,
                {address, [byte_count](void* start) { munmap(start, byte_count); }});
}

}  // namespace slideaug
