#pragma once

#include <grpcpp/server_context.h>

#include <memory>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "core/api/model_info.h"
#include "core/base/status.h"
#include "server/call_log.h"
#include "server/call_record.h"
#include "server/metrics.h"
#include "server/security.h"

namespace slideaug {

struct CallOptions {
  SecurityOptions security;
  // A stream is cancelled if its client neither writes nor reads for this long.
  absl::Duration idle_timeout = absl::Minutes(5);
  double max_calls_per_second = 20'000;  // Summed over all clients.
  CallLog::Level log_level = CallLog::Level::kNone;
};

// Authenticates and rate-limits calls, tracks the active streams, and reports each finished stream
// to the call log and the metrics. Thread-safe.
class CallManager {
 public:
  class Stream {
   public:
    virtual ~Stream() = default;
    // Cancels the call if it has been waiting for its client since before `cutoff_time`.
    virtual void CancelIfIdleSince(absl::Time cutoff_time) = 0;
  };

  // `metrics` must outlive this object.
  CallManager(CallOptions options, Metrics& metrics)
      : options_(std::move(options)), metrics_(metrics), call_log_(options_.log_level) {}

  // Authenticates before rate limiting, so unauthenticated calls consume no quota.
  absl::Status AdmitCall(const grpc::CallbackServerContext& context) ABSL_LOCKS_EXCLUDED(mutex_);

  // Holds a weak reference to `stream` until UnregisterStream. The record's `request_id` is the
  // client's x-request-id if that is well formed, and random otherwise; it is also returned to the
  // client as trailing metadata.
  CallRecord RegisterStream(ModelKind kind, grpc::CallbackServerContext& context,
                            const std::shared_ptr<Stream>& stream) ABSL_LOCKS_EXCLUDED(mutex_);

  // Logs `record` and adds it to the metrics.
  void UnregisterStream(const Stream& stream, const CallRecord& record) ABSL_LOCKS_EXCLUDED(mutex_);

  // Cancels the streams that have exceeded `idle_timeout`.
  void CancelIdleStreams() ABSL_LOCKS_EXCLUDED(mutex_);

  const SecurityOptions& security() const { return options_.security; }
  Metrics& metrics() const { return metrics_; }

 private:
  const CallOptions options_;
  Metrics& metrics_;
  CallLog call_log_;

  absl::Mutex mutex_;
  absl::flat_hash_map<const Stream*, std::weak_ptr<Stream>> active_streams_ ABSL_GUARDED_BY(mutex_);
  // The earliest time of the next call if all admitted calls were evenly spaced at
  // `max_calls_per_second`.
  absl::Time next_admission_time_ ABSL_GUARDED_BY(mutex_);
};

// Identifies the process that makes a call, for fair scheduling: its host and the identifier that
// the client sends, or without one, its connection.
std::string GetCallerId(const grpc::CallbackServerContext& context);

// Identifies who may use a shared memory region: the client's certificate, if it has one, and the
// identifier that it sends, or without one, its connection. All clients have the same token.
std::string GetRegionOwner(const grpc::CallbackServerContext& context);

// Also adds the retry delay of `status`, if it has one, to the trailing metadata of `context`.
grpc::Status ConvertToGrpcStatus(const absl::Status& status, grpc::CallbackServerContext& context);

}  // namespace slideaug
