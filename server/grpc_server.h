#pragma once

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <memory>
#include <string>

#include "core/base/status.h"

namespace slideaug {

// Affects every grpc::ServerBuilder that is constructed afterwards. Idempotent and thread-safe.
void EnableHealthAndReflection();

struct StartedGrpcServer {
  std::unique_ptr<grpc::Server> server;
  std::string bound_address;  // Empty for an in-process server.
};

// Builds and starts a server on `address`. With an empty `address`, the server accepts only
// in-process channels.
absl::StatusOr<StartedGrpcServer> StartGrpcServer(
    grpc::ServerBuilder& builder, const std::string& address,
    std::shared_ptr<grpc::ServerCredentials> credentials);

}  // namespace slideaug
