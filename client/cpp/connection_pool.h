#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/cpp/client.h"
#include "client/cpp/model_pins.h"
#include "client/cpp/region_pool.h"
#include "client/cpp/retry_state.h"
#include "slideaug/v1/augmentation.grpc.pb.h"

namespace slideaug {

// The channels, options and model pins that all copies of a Client share. Thread-safe.
class ConnectionPool {
 public:
  using Stub = v1::Augmentation::Stub;

  // Processes the items in [begin_index, end_index), and returns early once `stop_token` is set.
  using PartitionFunction = absl::FunctionRef<absl::StatusOr<v1::Accepted>(
      int64_t begin_index, int64_t end_index, std::stop_token stop_token)>;

  ConnectionPool(std::string address, ClientOptions options);
  ConnectionPool(std::shared_ptr<grpc::Channel> channel, ClientOptions options);

  const ClientOptions& options() const { return options_; }
  ModelPins& model_pins() { return model_pins_; }

  // Runs `attempt` under RetryState::RunAttempts, on the next connection each time. Adds the server
  // address to an UNAVAILABLE error from gRPC. Fails without an attempt if the options are invalid.
  absl::Status RunWithRetry(RetryState& retry_state,
                            absl::FunctionRef<absl::Status(Stub&)> attempt);

  // Also gives `attempt` a region: on `gpu` if possible, or else in host memory, or else null. An
  // attempt that leaves its region in the state kUnknown is repeated at once without one.
  absl::Status RunWithRegion(RetryState& retry_state, const Gpu* gpu,
                             absl::FunctionRef<absl::Status(Stub&, SharedRegion*)> attempt);

  // Splits `item_count` items of `byte_count` bytes in total into consecutive ranges, at most one
  // per connection, and runs `run_partition` on all of them concurrently. The first error cancels
  // the other partitions. `gpu` holds the items, unless it is null.
  absl::StatusOr<v1::Accepted> RunPartitioned(int64_t item_count, int64_t byte_count,
                                              const Gpu* gpu,
                                              PartitionFunction run_partition) const;

 private:
  struct Connection {
    std::shared_ptr<grpc::Channel> channel;
    std::unique_ptr<Stub> stub;
    std::shared_ptr<RegionPool> regions;  // The same for all connections to one address.
  };

  void AddConnection(std::shared_ptr<grpc::Channel> channel, std::shared_ptr<RegionPool> regions);
  absl::Status RunAttempts(RetryState& retry_state,
                           absl::FunctionRef<absl::Status(const Connection&)> attempt);
  int64_t GetMaxPartitionCount(int64_t byte_count, const Gpu* gpu) const;

  // Round robin, skipping channels in TRANSIENT_FAILURE unless all of them are.
  const Connection& SelectConnection();

  const std::string address_;
  const ClientOptions options_;
  const absl::Status options_status_;
  ModelPins model_pins_;
  std::vector<Connection> connections_;  // Constant after construction.
  std::atomic<size_t> round_robin_index_ = 0;
};

}  // namespace slideaug
