#include "server/grpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>

#include <mutex>
#include <utility>

#include "grpc/health/v1/health.pb.h"
#include "server/address.h"

namespace slideaug {

void EnableHealthAndReflection() {
  static std::once_flag once_flag;
  std::call_once(once_flag, [] {
    grpc::EnableDefaultHealthCheckService(true);
    // Forces the linker to keep the health descriptors, which reflection needs.
    static_cast<void>(grpc::health::v1::HealthCheckRequest::descriptor());
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  });
}

absl::StatusOr<StartedGrpcServer> StartGrpcServer(
    grpc::ServerBuilder& builder, const std::string& address,
    std::shared_ptr<grpc::ServerCredentials> credentials) {
  // With SO_REUSEPORT, gRPC's default, a second server would silently share the port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  int bound_port = 0;
  if (!address.empty()) builder.AddListeningPort(address, std::move(credentials), &bound_port);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (!server) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", address, "; the address may be in use"));
  }
  return StartedGrpcServer{
      .server = std::move(server),
      .bound_address = address.empty() ? "" : ReplacePort(address, bound_port)};
}

}  // namespace slideaug
