#pragma once

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_context.h>

#include <memory>
#include <string>

#include "core/base/files.h"
#include "core/base/status.h"

namespace slideaug {

// TLS and authentication settings. All paths name PEM files.
struct SecurityOptions {
  Path certificate_path;
  Path private_key_path;
  Path client_ca_path;  // If set, clients must present a certificate signed by this CA.
  std::string token;    // If set, every call must carry this bearer token.

  bool HasTls() const { return !certificate_path.empty(); }
  bool RequiresAuthentication() const { return !token.empty() || !client_ca_path.empty(); }
};

// Rejects a weak token, and PEM files that would fail every TLS handshake.
absl::Status ValidateSecurityOptions(const SecurityOptions& options);

// TLS credentials reload the PEM files periodically, so a renewed certificate needs no restart.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CreateServerCredentials(
    const SecurityOptions& options);

// Checks the call's bearer token. Client certificates are verified during the TLS handshake.
absl::Status AuthenticateCall(const SecurityOptions& options,
                              const grpc::CallbackServerContext& context);

}  // namespace slideaug
