#include "server/address.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdint>

#include "absl/strings/numbers.h"

namespace slideaug {
namespace {

constexpr std::string_view kUnixScheme = "unix:";

bool IsLoopback(const std::string& host) {
  in_addr ipv4_address{};
  if (inet_pton(AF_INET, host.c_str(), &ipv4_address) == 1)
    return ntohl(ipv4_address.s_addr) >> 24 == IN_LOOPBACKNET;
  return host == "localhost" || host == "[::1]";
}

// gRPC unlinks an existing socket file before it binds, which would silently redirect the clients
// of a running server.
absl::Status CheckSocketPathAvailable(const std::string& path) {
  sockaddr_un socket_address{.sun_family = AF_UNIX};
  constexpr size_t kMaxPathBytes = sizeof(socket_address.sun_path) - 1;
  if (path.empty() || path.size() > kMaxPathBytes) {
    return MakeInvalidArgumentError("Unix socket path length must be in [1, ", kMaxPathBytes,
                                    "] bytes; got ", path.size());
  }
  path.copy(socket_address.sun_path, path.size());
  const int socket_fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
  const bool connected = connect(socket_fd, reinterpret_cast<const sockaddr*>(&socket_address),
                                 sizeof(socket_address)) == 0;
  close(socket_fd);
  if (connected)
    return absl::UnavailableError(absl::StrCat("another server is listening on ", path));
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidateListenAddress(const std::string& address, bool allow_public,
                                   std::string_view remedy) {
  if (address.starts_with(kUnixScheme))
    return CheckSocketPathAvailable(address.substr(kUnixScheme.size()));
  const size_t colon_index = address.rfind(':');
  uint32_t port = 0;
  if (colon_index == std::string::npos || colon_index == 0 ||
      !absl::SimpleAtoi(address.substr(colon_index + 1), &port) || port > UINT16_MAX) {
    return MakeInvalidArgumentError("address must be HOST:PORT or unix:PATH; got '", address, "'");
  }
  if (allow_public || IsLoopback(address.substr(0, colon_index))) return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat("address ", address, " is reachable from other hosts; ", remedy));
}

std::string ReplacePort(const std::string& address, int bound_port) {
  if (address.starts_with(kUnixScheme)) return address;
  return absl::StrCat(address.substr(0, address.rfind(':') + 1), bound_port);
}

}  // namespace slideaug
