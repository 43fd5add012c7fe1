#pragma once

#include <grpcpp/client_context.h>
#include <grpcpp/support/status.h>

#include <string>

#include "absl/status/status.h"

namespace slideaug {

// Adds this process's caller ID and, unless `token` is empty, the "authorization" metadata.
void AddCallMetadata(const std::string& token, grpc::ClientContext& context);

// Converts the final status of a call. Using the trailing metadata in `context`, it marks transient
// errors as retryable and adds the request ID to INTERNAL errors.
absl::Status ClassifyGrpcStatus(const grpc::Status& grpc_status,
                                const grpc::ClientContext& context);

// Whether the final status of a stream came from the server, and not from gRPC or a proxy.
bool IsStatusFromServer(const grpc::ClientContext& context);

}  // namespace slideaug
