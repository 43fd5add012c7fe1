#pragma once

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/base/status.h"

namespace slideaug {

// Calls `body` for each index in [0, iteration_count) on up to `thread_count` threads, including
// the calling thread. No iteration starts after one has failed.
inline absl::Status ParallelFor(int64_t iteration_count, int thread_count,
                                absl::FunctionRef<absl::Status(int64_t)> body) {
  std::atomic<int64_t> next_index = 0;
  const auto run_worker = [&] {
    absl::Status status;
    for (int64_t index = next_index++; index < iteration_count; index = next_index++) {
      status = ConvertExceptionsToStatus(absl::StatusCode::kInternal, [&] { return body(index); });
      if (!status.ok()) next_index = iteration_count;
    }
    return status;
  };
  std::vector<std::future<absl::Status>> workers;
  while (std::ssize(workers) + 1 < std::min<int64_t>(thread_count, iteration_count))
    workers.push_back(std::async(std::launch::async, run_worker));
  absl::Status status = run_worker();
  for (std::future<absl::Status>& worker : workers) status.Update(worker.get());
  return status;
}

}  // namespace slideaug
