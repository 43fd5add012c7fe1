#pragma once

#include <grpcpp/generic/callback_generic_service.h>
#include <grpcpp/server.h>

#include <memory>
#include <string>

#include "core/base/status.h"

namespace slideaug {

// Serves only the gRPC health service, in plaintext on a separate port, because Kubernetes probes
// do not support TLS. The service "" reports readiness. The service "liveness" reports whether the
// process should keep running, which includes model loading and draining. Thread-safe.
class HealthServer {
 public:
  // The initial state is live but not ready.
  static absl::StatusOr<std::unique_ptr<HealthServer>> Start(const std::string& address);
  ~HealthServer();

  void SetServingStatus(bool ready, bool live);

  // Includes the bound port.
  const std::string& address() const { return address_; }

 private:
  grpc::CallbackGenericService unimplemented_service_;
  std::unique_ptr<grpc::Server> server_;
  std::string address_;
};

}  // namespace slideaug
