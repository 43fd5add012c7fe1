#include "cli/backend.h"

#include "cli/gpu_memory.h"
#include "server/server.h"

namespace slideaug {

absl::StatusOr<Backend> Backend::Create(const BackendArgs& args,
                                        const std::string& listen_address) {
  if (!args.server_address.empty())
    return Backend{nullptr, Client(args.server_address, args.client), args.model};
  ABSL_RETURN_IF_ERROR(ApplyGpuMemoryLimit(args.engine.device, args.gpu_memory_bytes));
  ServerOptions options{.engine = args.engine, .listen_address = listen_address};
  if (!args.model.empty()) options.engine.model_paths = {args.model};
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Server> server, Server::Start(std::move(options)));
  const Client client = listen_address.empty()
                            ? Client(server->CreateInProcessChannel(), args.client)
                            : Client(server->address(), args.client);
  return Backend{std::move(server), client, Path(args.model).stem().string()};
}

std::vector<absl::Status> Backend::GetSkippedStyleErrors() const {
  if (!server) return {};
  return server->engine().registry().skipped_style_errors();
}

std::string FormatModelAndSeed(const v1::Accepted& accepted) {
  const v1::ModelInfo& model = accepted.model();
  return absl::StrCat("model ", model.name(), " (", model.device(), ", ", model.precision(),
                      "), seed ", accepted.seed());
}

bool IsServerUnreachable(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
}

}  // namespace slideaug
