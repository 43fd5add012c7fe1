#include "server/server.h"

#include <grpcpp/grpcpp.h>
#include <prometheus/exposer.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "proto/transport.h"
#include "server/address.h"
#include "server/grpc_server.h"
#include "server/health_server.h"
#include "server/metrics.h"
#include "server/region_registry.h"
#include "server/service.h"

namespace slideaug {
namespace {

constexpr std::chrono::milliseconds kWatchdogInterval(100);

absl::Status ValidateExposure(const ServerOptions& options) {
  const SecurityOptions& security = options.calls.security;
  ABSL_RETURN_IF_ERROR(ValidateSecurityOptions(security));
  if (!options.listen_address.empty()) {
    ABSL_RETURN_IF_ERROR(ValidateListenAddress(
        options.listen_address,
        options.insecure || (security.HasTls() && security.RequiresAuthentication()),
        "enable TLS with a token or --tls-client-ca, or pass --insecure on a trusted network"));
  }
  for (const std::string& address : {options.metrics_address, options.health_address}) {
    if (address.empty()) continue;
    ABSL_RETURN_IF_ERROR(ValidateListenAddress(
        address, options.insecure || options.public_monitoring,
        "pass --public-monitoring to allow that for metrics and health, or --insecure to allow it "
        "for every address"));
  }
  if (options.engine.data_root.empty() || security.RequiresAuthentication())
    return absl::OkStatus();
  return absl::PermissionDeniedError(
      "--data-root lets clients read patient data, so it needs a token or client certificates; set "
      "--token-file, SLIDEAUG_TOKEN or --tls-client-ca");
}

}  // namespace

// Each member uses only the members declared before it.
struct Server::Components {
  void ReportNotServing() {
    const std::scoped_lock lock(mutex);
    grpc_server->GetHealthCheckService()->Shutdown();
    metrics->SetReady(false);
    if (health_server) health_server->SetServingStatus(/*ready=*/false, /*live=*/failure.ok());
  }

  std::unique_ptr<HealthServer> health_server;
  std::shared_ptr<Metrics> metrics = std::make_shared<Metrics>();
  std::unique_ptr<RegionRegistry> regions;  // Outlives the engine's tasks, which write to them.
  std::unique_ptr<Engine> engine;
  std::unique_ptr<prometheus::Exposer> metrics_exposer;
  std::unique_ptr<CallManager> call_manager;
  std::unique_ptr<grpc::Service> service;
  std::unique_ptr<grpc::Server> grpc_server;
  mutable std::mutex mutex;  // Guards `failure`.
  absl::Status failure;
  std::jthread watchdog;
};

Server::Server() : components_(std::make_unique<Components>()) {}
Server::~Server() { Stop(absl::ZeroDuration()); }

absl::StatusOr<std::unique_ptr<Server>> Server::Start(ServerOptions options) {
  ABSL_RETURN_IF_ERROR(ValidateExposure(options));
  std::unique_ptr<Server> server(new Server);
  Components& components = *server->components_;
  if (!options.health_address.empty()) {
    ABSL_ASSIGN_OR_RETURN(components.health_server, HealthServer::Start(options.health_address));
    if (options.on_loading) options.on_loading(components.health_server->address());
  }
  options.engine.on_batch = std::bind_front(&Metrics::RecordBatch, components.metrics);
  ABSL_ASSIGN_OR_RETURN(components.engine, Engine::Create(options.engine));
  components.metrics->AttachEngine(*components.engine);
  if (!options.metrics_address.empty()) {
    ABSL_RETURN_IF_ERROR(AnnotateStatus("cannot serve metrics on " + options.metrics_address,
                                        server->StartMetricsExposer(options.metrics_address)));
  }
  components.call_manager = std::make_unique<CallManager>(options.calls, *components.metrics);
  ABSL_ASSIGN_OR_RETURN(std::vector<SharedGpu> gpus, ListSharedGpus(*components.engine));
  components.regions = std::make_unique<RegionRegistry>(RegionRegistry::Options{
      .max_host_bytes = options.shared_memory_bytes,
      .max_gpu_bytes = options.shared_gpu_memory_bytes,
      .gpus = std::move(gpus),
      .on_size_change = std::bind_front(&Metrics::AddSharedBytes, components.metrics)});
  components.service =
      CreateAugmentationService(*components.engine, *components.call_manager, *components.regions);
  ABSL_RETURN_IF_ERROR(server->StartListening(options));
  components.metrics->SetReady(true);
  if (components.health_server)
    components.health_server->SetServingStatus(/*ready=*/true, /*live=*/true);
  components.watchdog = std::jthread(std::bind_front(&Server::RunWatchdog, server.get()));
  return server;
}

void Server::RunWatchdog(const std::stop_token& stop_token) {
  std::condition_variable_any stop_condition;
  for (absl::Status health; health.ok();) {
    components_->call_manager->CancelIdleStreams();
    health = components_->engine->CheckHealth();
    std::unique_lock lock(components_->mutex);
    components_->failure = health;
    if (health.ok() && stop_condition.wait_for(lock, stop_token, kWatchdogInterval,
                                               [&] { return stop_token.stop_requested(); }))
      return;
  }
  components_->ReportNotServing();
}

absl::Status Server::GetFailureStatus() const {
  const std::scoped_lock lock(components_->mutex);
  return components_->failure;
}

absl::Status Server::StartMetricsExposer(const std::string& address) {
  return ConvertExceptionsToStatus(absl::StatusCode::kUnavailable, [&] {
    components_->metrics_exposer = std::make_unique<prometheus::Exposer>(address);
    components_->metrics_exposer->RegisterCollectable(components_->metrics);
    metrics_address_ =
        ReplacePort(address, components_->metrics_exposer->GetListeningPorts().at(0));
    return absl::OkStatus();
  });
}

absl::Status Server::StartListening(const ServerOptions& options) {
  EnableHealthAndReflection();
  grpc::ServerBuilder builder;
  builder.RegisterService(components_->service.get());
  for (const auto& [name, value] : kCommonChannelArguments) builder.AddChannelArgument(name, value);
  if (!options.listen_address.empty()) {
    // With automatic window sizing, gRPC buffers tens of megabytes for each paused stream.
    builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kMaxChunkBytes);
    // The default of 16 KiB makes a client build 64 frames for each MiB.
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, kMaxChunkBytes);
    builder.AddChannelArgument(
        GRPC_ARG_MAX_CONNECTION_AGE_MS,
        static_cast<int>(absl::ToInt64Milliseconds(options.max_connection_age)));
  }
  ABSL_ASSIGN_OR_RETURN(auto credentials, CreateServerCredentials(options.calls.security));
  ABSL_ASSIGN_OR_RETURN(StartedGrpcServer started,
                        StartGrpcServer(builder, options.listen_address, std::move(credentials)));
  components_->grpc_server = std::move(started.server);
  address_ = std::move(started.bound_address);
  components_->grpc_server->GetHealthCheckService()->SetServingStatus(GetAugmentationServiceName(),
                                                                      true);
  return absl::OkStatus();
}

void Server::Stop(absl::Duration grace_period) {
  if (!components_->grpc_server) return;
  components_->ReportNotServing();
  components_->grpc_server->Shutdown(absl::ToChronoTime(absl::Now() + grace_period));
}

Engine& Server::engine() const { return *components_->engine; }

std::shared_ptr<grpc::Channel> Server::CreateInProcessChannel() const {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  return components_->grpc_server->InProcessChannel(arguments);
}

}  // namespace slideaug
