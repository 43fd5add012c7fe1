#include "client/cpp/connection_pool.h"

#include <grpcpp/create_channel.h>

#include <algorithm>
#include <future>
#include <thread>
#include <utility>

#include "absl/strings/str_split.h"
#include "core/base/random.h"
#include "core/base/status.h"
#include "proto/transport.h"

namespace slideaug {
namespace {

// A smaller partition does not amortize its thread and stream. The Python client uses this value
// too.
constexpr int64_t kMinPartitionBytes = 2 << 20;
// With shared memory, a second partition only adds a thread that copies.
constexpr int64_t kMinSharedPartitionBytes = 4 << 20;

std::vector<std::string> SplitTargets(const std::string& address) {
  // In these gRPC schemes, a comma is part of the target.
  for (const char* scheme : {"unix:", "ipv4:", "ipv6:"}) {
    if (address.starts_with(scheme)) return {address};
  }
  return absl::StrSplit(address, ',');
}

grpc::ChannelArguments CreateChannelArguments(const ClientOptions& options) {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : kCommonChannelArguments) arguments.SetInt(name, value);
  // With the global subchannel pool, all channels would share one socket.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // gRPC's built-in retries buffer a copy of every request.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // Clusters set http_proxy for downloads, and patient data must not pass through that proxy.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetLoadBalancingPolicyName("round_robin");
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  if (options.tls && !options.tls->server_name.empty())
    arguments.SetSslTargetNameOverride(options.tls->server_name);
  return arguments;
}

std::shared_ptr<grpc::ChannelCredentials> CreateChannelCredentials(const ClientOptions& options) {
  if (!options.tls) return grpc::InsecureChannelCredentials();
  return grpc::SslCredentials({.pem_root_certs = options.tls->authority,
                               .pem_private_key = options.tls->key,
                               .pem_cert_chain = options.tls->certificate});
}

absl::Status ValidateOptions(const ClientOptions& options) {
  if (options.connections < 1)
    return MakeInvalidArgumentError("connections must be positive; got ", options.connections);
  if (options.chunk_bytes < 1)
    return MakeInvalidArgumentError("chunk_bytes must be positive; got ", options.chunk_bytes);
  if (options.tls && options.tls->key.empty() != options.tls->certificate.empty())
    return MakeInvalidArgumentError("a TLS client certificate and its key must be set together");
  return absl::OkStatus();
}

absl::Status ValidateOptionsForChannel(const ClientOptions& options) {
  if (options.tls)
    return MakeInvalidArgumentError("tls requires a server address; got an existing channel");
  if (options.connections != 1 && options.connections != ClientOptions().connections) {
    return MakeInvalidArgumentError("connections requires a server address; got ",
                                    options.connections, " with an existing channel");
  }
  return ValidateOptions(options);
}

}  // namespace

ConnectionPool::ConnectionPool(std::string address, ClientOptions options)
    : address_(std::move(address)),
      options_(std::move(options)),
      options_status_(ValidateOptions(options_)),
      // A random start keeps the first calls of all processes from going to the same replica.
      round_robin_index_(GenerateSeed()) {
  if (!options_status_.ok()) return;
  const grpc::ChannelArguments arguments = CreateChannelArguments(options_);
  const std::shared_ptr<grpc::ChannelCredentials> credentials = CreateChannelCredentials(options_);
  const std::vector<std::string> targets = SplitTargets(address_);
  for (size_t index = 0; index < options_.connections * targets.size(); ++index) {
    const size_t target_index = index % targets.size();
    AddConnection(grpc::CreateCustomChannel(targets[target_index], credentials, arguments),
                  index == target_index ? std::make_shared<RegionPool>(options_.token)
                                        : connections_[target_index].regions);
  }
}

ConnectionPool::ConnectionPool(std::shared_ptr<grpc::Channel> channel, ClientOptions options)
    : address_("(caller-provided channel)"),
      options_(std::move(options)),
      options_status_(ValidateOptionsForChannel(options_)) {
  AddConnection(std::move(channel), std::make_shared<RegionPool>(options_.token));
}

void ConnectionPool::AddConnection(std::shared_ptr<grpc::Channel> channel,
                                   std::shared_ptr<RegionPool> regions) {
  std::unique_ptr<Stub> stub = v1::Augmentation::NewStub(channel);
  connections_.push_back({std::move(channel), std::move(stub), std::move(regions)});
}

const ConnectionPool::Connection& ConnectionPool::SelectConnection() {
  for (size_t candidate_count = 1;; ++candidate_count) {
    const Connection& connection = connections_[round_robin_index_++ % connections_.size()];
    if (candidate_count == connections_.size() ||
        connection.channel->GetState(/*try_to_connect=*/true) != GRPC_CHANNEL_TRANSIENT_FAILURE)
      return connection;
  }
}

absl::Status ConnectionPool::RunWithRetry(RetryState& retry_state,
                                          absl::FunctionRef<absl::Status(Stub&)> attempt) {
  return RunAttempts(retry_state,
                     [&](const Connection& connection) { return attempt(*connection.stub); });
}

absl::Status ConnectionPool::RunWithRegion(
    RetryState& retry_state, const Gpu* gpu,
    absl::FunctionRef<absl::Status(Stub&, SharedRegion*)> attempt) {
  return RunAttempts(retry_state, [&](const Connection& connection) {
    Stub& stub = *connection.stub;
    if (!options_.shared_memory) return attempt(stub, nullptr);
    const absl::Time deadline =
        std::min(retry_state.deadline(), absl::Now() + options_.stall_timeout);
    std::unique_ptr<SharedRegion> region = connection.regions->AcquireRegion(stub, gpu, deadline);
    if (!region && gpu != nullptr)
      region = connection.regions->AcquireRegion(stub, nullptr, deadline);
    absl::Status status = attempt(stub, region.get());
    if (!region) return status;
    const bool is_unknown = region->state() == SharedRegion::State::kUnknown;
    connection.regions->ReleaseRegion(std::move(region));
    return is_unknown ? attempt(stub, nullptr) : status;
  });
}

absl::Status ConnectionPool::RunAttempts(
    RetryState& retry_state, absl::FunctionRef<absl::Status(const Connection&)> attempt) {
  ABSL_RETURN_IF_ERROR(options_status_);
  absl::Status status = retry_state.RunAttempts([&] { return attempt(SelectConnection()); });
  if (!absl::IsUnavailable(status) || retry_state.is_aborted()) return status;
  return AnnotateStatus("no response from server " + address_, status);
}

int64_t ConnectionPool::GetMaxPartitionCount(int64_t byte_count, const Gpu* gpu) const {
  // Partitions also spread a call over several addresses.
  if (options_.shared_memory && !connections_.empty() &&
      connections_.front().regions == connections_.back().regions) {
    RegionPool& regions = *connections_.front().regions;
    if (gpu != nullptr && regions.ExpectsRegion(gpu)) return 1;
    static const int64_t core_count = std::thread::hardware_concurrency();
    if (regions.ExpectsRegion(nullptr))
      return std::min(byte_count / kMinSharedPartitionBytes, core_count);
  }
  return byte_count / kMinPartitionBytes;
}

absl::StatusOr<v1::Accepted> ConnectionPool::RunPartitioned(int64_t item_count, int64_t byte_count,
                                                            const Gpu* gpu,
                                                            PartitionFunction run_partition) const {
  const int64_t partition_count = std::max<int64_t>(
      1, std::min({GetMaxPartitionCount(byte_count, gpu), item_count, std::ssize(connections_)}));
  if (partition_count == 1) return run_partition(0, item_count, std::stop_token());

  std::stop_source stop_source;
  absl::Status first_error;  // Written only by the thread whose request_stop() returns true.
  const auto run_or_cancel = [&](int64_t index) {
    absl::StatusOr<v1::Accepted> accepted =
        run_partition(item_count * index / partition_count,
                      item_count * (index + 1) / partition_count, stop_source.get_token());
    if (!accepted.ok() && stop_source.request_stop()) first_error = accepted.status();
    return accepted;
  };
  std::vector<std::future<absl::StatusOr<v1::Accepted>>> futures;
  for (int64_t index = 1; index < partition_count; ++index)
    futures.push_back(std::async(std::launch::async, run_or_cancel, index));
  absl::StatusOr<v1::Accepted> accepted = run_or_cancel(0);
  for (auto& future : futures) future.get().IgnoreError();
  ABSL_RETURN_IF_ERROR(first_error);
  return accepted;
}

}  // namespace slideaug
