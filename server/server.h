#pragma once

#include <grpcpp/channel.h>

#include <functional>
#include <memory>
#include <stop_token>
#include <string>

#include "absl/time/time.h"
#include "core/engine/engine.h"
#include "server/call_manager.h"

namespace slideaug {

struct ServerOptions {
  EngineOptions engine;
  std::string listen_address;   // HOST:PORT or unix:PATH. If empty, only in-process channels work.
  std::string metrics_address;  // HOST:PORT, or empty to disable.
  std::string health_address;   // HOST:PORT of the HealthServer, or empty to disable.
  // By default, a `listen_address` that is not loopback requires TLS and a credential, and the
  // other two addresses must be loopback. `insecure` lifts both rules, `public_monitoring` the
  // second.
  bool insecure = false;
  bool public_monitoring = false;
  CallOptions calls;
  // Limits on the host and GPU memory that is shared with clients on this host. One caller may use
  // a quarter of each, and 0 disables that kind of region.
  int64_t shared_memory_bytes = int64_t{512} << 20;
  int64_t shared_gpu_memory_bytes = int64_t{1} << 30;
  // Clients reconnect after this time, and so discover new replicas. Their streams continue.
  absl::Duration max_connection_age = absl::Minutes(5);
  // Called with the HealthServer's address before the models are loaded.
  std::function<void(const std::string& health_address)> on_loading;
};

// Serves an Engine over gRPC, with health checks, reflection and metrics.
class Server {
 public:
  // Returns once the server accepts calls.
  static absl::StatusOr<std::unique_ptr<Server>> Start(ServerOptions options);
  // Cancels the remaining calls.
  ~Server();

  // Reports NOT_SERVING and rejects new calls. Active calls have `grace_period` to finish.
  void Stop(absl::Duration grace_period);

  // Not OK once a device has failed or a batch has hung. The server then reports NOT_SERVING, and
  // the process must be restarted.
  absl::Status GetFailureStatus() const;

  // Both include the bound port.
  const std::string& address() const { return address_; }
  const std::string& metrics_address() const { return metrics_address_; }

  Engine& engine() const;

  // A channel for a client in this process, which uses no socket.
  std::shared_ptr<grpc::Channel> CreateInProcessChannel() const;

 private:
  struct Components;

  Server();
  absl::Status StartListening(const ServerOptions& options);
  absl::Status StartMetricsExposer(const std::string& address);
  // Cancels idle streams and checks the engine's health until stopped.
  void RunWatchdog(const std::stop_token& stop_token);

  std::unique_ptr<Components> components_;
  std::string address_;
  std::string metrics_address_;
};

}  // namespace slideaug
