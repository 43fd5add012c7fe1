#include "server/health_server.h"

#include <grpcpp/grpcpp.h>

#include <utility>

#include "absl/time/clock.h"
#include "server/grpc_server.h"

namespace slideaug {

absl::StatusOr<std::unique_ptr<HealthServer>> HealthServer::Start(const std::string& address) {
  EnableHealthAndReflection();
  auto health_server = std::make_unique<HealthServer>();
  grpc::ServerBuilder builder;
  builder.RegisterCallbackGenericService(&health_server->unimplemented_service_);
  ABSL_ASSIGN_OR_RETURN(StartedGrpcServer started_server,
                        StartGrpcServer(builder, address, grpc::InsecureServerCredentials()));
  health_server->server_ = std::move(started_server.server);
  health_server->address_ = std::move(started_server.bound_address);
  health_server->SetServingStatus(/*ready=*/false, /*live=*/true);
  return health_server;
}

HealthServer::~HealthServer() {
  // Without a deadline, an open Health.Watch stream would block the shutdown.
  if (server_) server_->Shutdown(absl::ToChronoTime(absl::Now()));
}

void HealthServer::SetServingStatus(bool ready, bool live) {
  server_->GetHealthCheckService()->SetServingStatus("", ready);
  server_->GetHealthCheckService()->SetServingStatus("liveness", live);
}

}  // namespace slideaug
