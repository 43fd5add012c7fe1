#pragma once

#include <grpcpp/support/server_callback.h>

#include <memory>
#include <optional>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "core/engine/engine.h"
#include "server/call_manager.h"
#include "server/metrics.h"
#include "server/protocols.h"
#include "server/region_registry.h"
#include "server/shared_request_queue.h"

namespace slideaug {

// Connects one gRPC stream to one Session. `Protocol` is a struct from protocols.h.
//
// It never blocks: each event updates the state and calls StartOperations, which starts every read
// or write that has become possible. Reading pauses while the session has no capacity, so a slow
// client delays only itself.
template <typename Protocol>
class StreamReactor final
    : public grpc::ServerBidiReactor<typename Protocol::Request, typename Protocol::Response>,
      public CallManager::Stream {
 public:
  // A call that is not admitted finishes at once, and none of its messages is read.
  static StreamReactor* Start(Engine& engine, CallManager& call_manager, RegionRegistry& regions,
                              grpc::CallbackServerContext& context) {
    const std::shared_ptr<StreamReactor> reactor(
        new StreamReactor(engine, call_manager, regions, context));
    reactor->HandleEvent([&] {
      reactor->self_ = reactor;
      reactor->record_ = call_manager.RegisterStream(Protocol::kKind, context, reactor);
      reactor->status_ = call_manager.AdmitCall(context);
    });
    return reactor.get();
  }

  void CancelIfIdleSince(absl::Time cutoff_time) override {
    const absl::MutexLock lock(mutex_);
    const bool waits_for_engine = !write_pending_ && session_ && session_->HasPendingResults();
    if (finished_ || waits_for_engine || last_activity_time_ >= cutoff_time) return;
    timed_out_ = true;
    // Finish would queue its status behind the write that the client is not reading.
    context_.TryCancel();
  }

 private:
  StreamReactor(Engine& engine, CallManager& call_manager, RegionRegistry& regions,
                grpc::CallbackServerContext& context)
      : engine_(engine), call_manager_(call_manager), regions_(regions), context_(context) {}

  void OnReadDone(bool ok) override {
    HandleEvent([&] {
      read_pending_ = false;
      if (!write_pending_) last_activity_time_ = absl::Now();
      input_closed_ = !ok;
      if (!finished_) UpdateStatus([&] { return ok ? HandleRequest() : CloseInput(); });
    });
  }

  void OnWriteDone(bool ok) override {
    HandleEvent([&] {
      write_pending_ = false;
      const absl::Time write_start_time = std::exchange(last_activity_time_, absl::Now());
      record_.write_duration += last_activity_time_ - write_start_time;
      response_.Clear();
      response_reservation_.reset();
      if (!ok) status_.Update(absl::CancelledError());
    });
  }

  void OnCancel() override {
    HandleEvent([&] {
      cancelled_ = true;
      status_.Update(absl::CancelledError());
    });
  }

  void OnDone() override {
    std::shared_ptr<StreamReactor> self;  // Released after the lock.
    const absl::MutexLock lock(mutex_);
    record_.status_code = cancelled_ ? absl::StatusCode::kCancelled : status_.code();
    if (timed_out_) record_.status_code = absl::StatusCode::kDeadlineExceeded;
    record_.total_duration = absl::Now() - start_time_;
    call_manager_.UnregisterStream(*this, record_);
    self.swap(self_);
  }

  void HandleEvent(absl::FunctionRef<void()> update_state) {
    const absl::MutexLock lock(mutex_);
    update_state();
    if (!finished_) StartOperations();
  }

  // Runs `step` unless the call has already failed.
  void UpdateStatus(absl::FunctionRef<absl::Status()> step) {
    if (status_.ok()) status_ = ConvertExceptionsToStatus(absl::StatusCode::kInternal, step);
  }

  absl::Status HandleRequest() {
    const int64_t message_index = message_count_++;
    if (request_.has_header() != (message_index == 0)) {
      return MakeInvalidArgumentError("expected exactly one header, as message 0; got ",
                                      request_.has_header() ? "a header" : "data", " as message ",
                                      message_index);
    }
    if (!session_) return OpenSession();
    ABSL_ASSIGN_OR_RETURN(const bool is_shared, requests_->PushRequest(request_));
    if (is_shared) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(Chunk chunk, Protocol::ParseChunk(request_, *session_));
    return session_->SubmitChunk(std::move(chunk));
  }

  absl::Status OpenSession() {
    region_id_ = request_.header().region_id();
    ABSL_ASSIGN_OR_RETURN(SessionOptions options,
                          Protocol::ParseHeader(std::move(*request_.mutable_header())));
    std::optional<Buffer> region;
    if (!region_id_.empty()) {
      if (options.file)
        return MakeInvalidArgumentError("region_id must be unset in a header that names a file");
      region = regions_.FindRegion(region_id_, GetRegionOwner(context_));
    }
    if (region) {
      record_.transport = region->is_on_device() ? Transport::kCudaIpc : Transport::kSharedMemory;
      if (region->is_on_device()) options.device_index = region->device_index();
    }
    requests_.emplace(region.value_or(Buffer()), options.request);
    options.caller_id = GetCallerId(context_);
    // The engine may call back after the call has ended, so it holds the reactor weakly.
    auto on_result = [weak_self = std::weak_ptr(self_)] {
      if (const auto reactor = weak_self.lock()) reactor->HandleEvent([] {});
    };
    ABSL_ASSIGN_OR_RETURN(session_, engine_.OpenSession(std::move(options), std::move(on_result)));
    return absl::OkStatus();
  }

  bool UsesRegion() const { return record_.transport != Transport::kGrpc; }

  absl::Status SubmitSharedChunks() {
    while (requests_->HasChunks() && session_->HasCapacity()) {
      ABSL_RETURN_IF_ERROR(session_->SubmitChunk(requests_->PopChunk()));
    }
    return absl::OkStatus();
  }

  absl::Status CloseInput() {
    if (session_) return session_->CloseInput();
    return MakeInvalidArgumentError("expected a header as message 0; got the end of the stream");
  }

  absl::Status WriteAcceptance() {
    ABSL_ASSIGN_OR_RETURN(const SessionInfo* info, session_->PollInfo());
    if (info == nullptr) return absl::OkStatus();
    item_counter_ = &call_manager_.metrics().GetItemCounter(*info->model);
    record_.model_name = info->model->name;
    *response_.mutable_accepted() = ToProto(*info);
    response_.mutable_accepted()->set_uses_region(UsesRegion());
    StartResponseWrite();
    return absl::OkStatus();
  }

  absl::Status WriteNextResponse() {
    for (bool is_complete = false; !is_complete;) {
      ABSL_ASSIGN_OR_RETURN(std::optional<ChunkResult> result, session_->PollResult());
      if (!result) return absl::OkStatus();
      if (requests_->PopUnsharedRequest()) {
        ABSL_RETURN_IF_ERROR(Protocol::FillResponse(*result, response_));
        response_reservation_ = std::move(result->reservation);
        is_complete = true;
      } else {
        ABSL_ASSIGN_OR_RETURN(is_complete, requests_->MergeResult(*result, response_));
      }
      if (result->status.ok()) response_item_count_ += result->item_count;
    }
    item_counter_->Increment(static_cast<double>(response_item_count_));
    record_.result_count += std::exchange(response_item_count_, 0);
    StartResponseWrite();
    return absl::OkStatus();
  }

  void StartResponseWrite() {
    write_pending_ = true;
    last_activity_time_ = absl::Now();
    this->StartWrite(&response_);
  }

  void StartOperations() {
    if (session_ && !write_pending_)
      UpdateStatus(
          [&] { return item_counter_ == nullptr ? WriteAcceptance() : WriteNextResponse(); });
    if (session_) UpdateStatus([&] { return SubmitSharedChunks(); });
    if (!status_.ok() || (input_closed_ && !session_->HasPendingResults())) {
      if (!write_pending_) FinishCall();
    } else if (!read_pending_ && !input_closed_ &&
               (!session_ || (!requests_->HasChunks() && session_->HasCapacity()))) {
      read_pending_ = true;
      this->StartRead(&request_);
    }
  }

  void FinishCall() {
    finished_ = true;
    if (!status_.ok() && session_ && UsesRegion()) regions_.RevokeRegion(region_id_);
    session_.reset();
    requests_.reset();
    this->Finish(ConvertToGrpcStatus(status_, context_));
  }

  Engine& engine_;
  CallManager& call_manager_;
  RegionRegistry& regions_;
  grpc::CallbackServerContext& context_;  // Valid until OnDone.
  const absl::Time start_time_ = absl::Now();

  absl::Mutex mutex_;                    // Guards the fields below.
  std::shared_ptr<StreamReactor> self_;  // Keeps the reactor alive until OnDone.
  typename Protocol::Request request_;
  typename Protocol::Response response_;
  std::shared_ptr<void> response_reservation_;  // Held while `response_` is being written.
  int64_t response_item_count_ = 0;  // Rows or tiles merged into an incomplete `response_`.
  std::unique_ptr<Session> session_;
  std::optional<SharedRequestQueue> requests_;  // Set while `session_` is.
  std::string region_id_;
  prometheus::Counter* item_counter_ = nullptr;  // Null until the acceptance is written.
  int64_t message_count_ = 0;
  CallRecord record_;
  // The start of the pending write if there is one, or else the time of the last read or write.
  absl::Time last_activity_time_ = start_time_;
  absl::Status status_;
  bool read_pending_ = false;
  bool write_pending_ = false;
  bool input_closed_ = false;
  bool cancelled_ = false;
  bool timed_out_ = false;
  bool finished_ = false;
};

}  // namespace slideaug
