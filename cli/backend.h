#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cli/common_args.h"
#include "core/base/status.h"

namespace slideaug {

class Server;

// A client and the server that it calls. Without --server, the server runs in this process, so
// local and remote runs share one code path.
struct Backend {
  // An in-process server listens on `listen_address`, or uses no socket if that is empty.
  static absl::StatusOr<Backend> Create(const BackendArgs& args,
                                        const std::string& listen_address = "");

  // The errors of the style images that an in-process server could not load.
  std::vector<absl::Status> GetSkippedStyleErrors() const;

  // Null for a remote server. Declared first, so that it outlives `client`. A shared_ptr can be
  // destroyed without the definition of Server.
  std::shared_ptr<Server> server;
  Client client;
  std::string model_name;  // For the `model` field of requests.
};

// Returns text such as "model lung (cpu, bf16), seed 7".
std::string FormatModelAndSeed(const v1::Accepted& accepted);

// Whether `status` means that calls for the remaining files would fail too.
bool IsServerUnreachable(const absl::Status& status);

}  // namespace slideaug
