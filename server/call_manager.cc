#include "server/call_manager.h"

#include <re2/re2.h>

#include <algorithm>
#include <optional>
#include <ranges>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "core/base/random.h"
#include "core/base/retry.h"
#include "proto/convert.h"
#include "proto/transport.h"

namespace slideaug {
namespace {

// The client's ID is logged, so only a hexadecimal string or a UUID is accepted.
std::string GetOrGenerateRequestId(const grpc::CallbackServerContext& context) {
  static const RE2 request_id_pattern("[0-9a-fA-F-]{8,64}");
  if (const auto entry = context.client_metadata().find(kRequestIdMetadataKey);
      entry != context.client_metadata().end()) {
    std::string request_id(entry->second.data(), entry->second.size());
    if (RE2::FullMatch(request_id, request_id_pattern)) return request_id;
  }
  return absl::StrFormat("%014x", GenerateSeed());
}

std::optional<std::string_view> FindCallerMetadata(const grpc::CallbackServerContext& context) {
  constexpr size_t kMaxIdentifierBytes = 64;
  const auto entry = context.client_metadata().find(kCallerMetadataKey);
  if (entry == context.client_metadata().end()) return std::nullopt;
  return std::string_view(entry->second.data(), entry->second.size())
      .substr(0, kMaxIdentifierBytes);
}

}  // namespace

absl::Status CallManager::AdmitCall(const grpc::CallbackServerContext& context) {
  // A burst may contain as many calls as the rate limit allows in this interval.
  constexpr absl::Duration kBurstInterval = absl::Seconds(1);
  ABSL_RETURN_IF_ERROR(AuthenticateCall(options_.security, context));
  const absl::Time now = absl::Now();
  const absl::MutexLock lock(mutex_);
  if (next_admission_time_ >= now + kBurstInterval) {
    return MakeOverloadError(absl::StrCat("rate limit of ", options_.max_calls_per_second,
                                          " calls per second exceeded"));
  }
  next_admission_time_ =
      std::max(next_admission_time_, now) + absl::Seconds(1) / options_.max_calls_per_second;
  return absl::OkStatus();
}

CallRecord CallManager::RegisterStream(ModelKind kind, grpc::CallbackServerContext& context,
                                       const std::shared_ptr<Stream>& stream) {
  CallRecord record{
      .kind = kind, .request_id = GetOrGenerateRequestId(context), .peer = context.peer()};
  context.AddTrailingMetadata(kRequestIdMetadataKey, record.request_id);
  metrics_.RecordCallStart(kind);
  const absl::MutexLock lock(mutex_);
  active_streams_.emplace(stream.get(), stream);
  return record;
}

void CallManager::UnregisterStream(const Stream& stream, const CallRecord& record) {
  call_log_.AppendRecord(record);
  metrics_.RecordCallEnd(record);
  const absl::MutexLock lock(mutex_);
  active_streams_.erase(&stream);
}

void CallManager::CancelIdleStreams() {
  // Streams call this class while holding their own mutex, so they are called without `mutex_`.
  std::vector<std::weak_ptr<Stream>> streams;
  {
    const absl::MutexLock lock(mutex_);
    streams = active_streams_ | std::views::values | std::ranges::to<std::vector>();
  }
  for (const std::weak_ptr<Stream>& weak_stream : streams) {
    if (const std::shared_ptr<Stream> stream = weak_stream.lock())
      stream->CancelIfIdleSince(absl::Now() - options_.idle_timeout);
  }
}

std::string GetCallerId(const grpc::CallbackServerContext& context) {
  std::string peer = context.peer();
  const std::optional<std::string_view> identifier = FindCallerMetadata(context);
  if (!identifier) return peer;
  return absl::StrCat(peer.substr(0, peer.rfind(':')), " ", *identifier);
}

// The peer's host is omitted, because one client may connect over both IPv4 and IPv6.
std::string GetRegionOwner(const grpc::CallbackServerContext& context) {
  const std::optional<std::string_view> identifier = FindCallerMetadata(context);
  std::string owner = identifier ? std::string(*identifier) : context.peer();
  if (const std::shared_ptr<const grpc::AuthContext> auth_context = context.auth_context()) {
    for (const grpc::string_ref& name : auth_context->GetPeerIdentity())
      absl::StrAppend(&owner, "\n", std::string_view(name.data(), name.size()));
  }
  return owner;
}

grpc::Status ConvertToGrpcStatus(const absl::Status& status, grpc::CallbackServerContext& context) {
  if (const std::optional<absl::Duration> retry_delay = GetRetryDelay(status)) {
    context.AddTrailingMetadata(kRetryDelayMetadataKey,
                                absl::StrCat(absl::ToInt64Milliseconds(*retry_delay)));
  }
  return ToGrpcStatus(status);
}

}  // namespace slideaug
