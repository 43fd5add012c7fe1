#pragma once

#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/support/async_stream.h>

#include <memory>
#include <stop_token>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/time/clock.h"
#include "client/cpp/call_metadata.h"
#include "client/cpp/connection_pool.h"
#include "client/cpp/retry_state.h"
#include "core/base/status.h"
#include "slideaug/v1/augmentation.grpc.pb.h"

namespace slideaug {

// One of the stub's PrepareAsync methods.
template <typename Request, typename Response>
using StreamingMethod = std::unique_ptr<grpc::ClientAsyncReaderWriter<Request, Response>> (
    v1::Augmentation::Stub::*)(grpc::ClientContext*, grpc::CompletionQueue*);

// What a RequestProducer did.
enum class Production : uint8_t {
  kRequest,
  kLastRequest,  // Saves the separate write that kEnd causes.
  kWait,         // It has no request until the next response.
  kEnd,
};

// One attempt of a call: a bidirectional stream that the calling thread drives. It reads while it
// writes, so flow control cannot deadlock it, and every wait is bounded by `stall_timeout`.
template <typename Request, typename Response>
class StreamingCall {
 public:
  // Fills in the next request. An error cancels the call and is never retried.
  using RequestProducer = absl::FunctionRef<absl::StatusOr<Production>(Request&)>;
  // Receives each response after Accepted. An error cancels the call and is never retried.
  using ResponseConsumer = absl::FunctionRef<absl::Status(Response&)>;

  // The arguments must outlive this object. It sets the state of `region`, which may be null.
  StreamingCall(v1::Augmentation::Stub& stub, StreamingMethod<Request, Response> method,
                ConnectionPool& pool, RetryState& retry_state, SharedRegion* region = nullptr)
      : model_pins_(pool.model_pins()),
        retry_state_(retry_state),
        region_(region),
        stall_timeout_(pool.options().stall_timeout) {
    context_.set_deadline(absl::ToChronoTime(retry_state.deadline()));
    context_.set_initial_metadata_corked(true);  // Sends the metadata with the header.
    AddCallMetadata(pool.options().token, context_);
    stream_ = (stub.*method)(&context_, &completion_queue_);
  }

  // Drains the operations that are still pending if a callback threw an exception.
  ~StreamingCall() {
    context_.TryCancel();
    completion_queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; completion_queue_.Next(&tag, &ok);) continue;
  }

  StreamingCall(const StreamingCall&) = delete;
  StreamingCall& operator=(const StreamingCall&) = delete;

  // Sends `header_request` with the region's identifier, and then the produced requests, until the
  // stream ends. Call it once.
  absl::Status RunToCompletion(Request& header_request, RequestProducer produce_request,
                               ResponseConsumer consume_response) {
    const std::stop_callback on_stop(retry_state_.stop_token(), [&] { context_.TryCancel(); });
    header_request.mutable_header()->set_region_id(region_ == nullptr ? "" : region_->id());
    SetRegionState(SharedRegion::State::kInUse);
    stream_->StartCall(/*tag=*/nullptr);  // Has no event, because the metadata is corked.
    stream_->Write(header_request, &request_);
    stream_->Read(&response_, &response_);
    bool can_write = false;
    for (bool finishing = false;;) {
      const auto [tag, ok] = WaitForEvent();
      if (tag == &grpc_status_) break;
      if (tag == &request_) {
        can_write = ok;
      } else if (tag == &response_ && ok && local_error_.ok()) {
        if (const absl::Status status = HandleResponse(header_request, consume_response);
            !status.ok())
          CancelWithError(status);
        stream_->Read(&response_, &response_);
      } else if (tag == &response_) {
        finishing = true;
        stream_->Finish(&grpc_status_, &grpc_status_);
      }
      // A retry sends no data until the server accepts the header, because an overloaded server
      // would have to receive the data only to discard it.
      if (can_write && !finishing && local_error_.ok() && (accepted_ || !retry_state_.is_retry()))
        can_write = !StartNextWrite(produce_request);
    }
    if (local_error_.ok() && (grpc_status_.ok() || (!accepted_ && IsStatusFromServer(context_))))
      SetRegionState(SharedRegion::State::kIdle);
    ABSL_RETURN_IF_ERROR(local_error_);
    ABSL_RETURN_IF_ERROR(ClassifyGrpcStatus(grpc_status_, context_));
    if (accepted_) return absl::OkStatus();
    return absl::DataLossError("the server ended the stream without an Accepted message");
  }

 private:
  // The tag of an operation is the address of the member that it reads or writes.
  struct Event {
    void* tag = nullptr;
    bool ok = false;
  };

  Event WaitForEvent() {
    Event event;
    if (completion_queue_.AsyncNext(&event.tag, &event.ok,
                                    absl::ToChronoTime(absl::Now() + stall_timeout_)) ==
        grpc::CompletionQueue::TIMEOUT) {
      CancelWithError(absl::DeadlineExceededError(
          absl::StrCat("the server made no progress for ", absl::FormatDuration(stall_timeout_))));
      completion_queue_.Next(&event.tag, &event.ok);
    }
    return event;
  }

  void SetRegionState(SharedRegion::State state) {
    if (region_ != nullptr) region_->SetState(state);
  }

  // Returns false if there is nothing to write yet.
  bool StartNextWrite(RequestProducer produce_request) {
    const absl::StatusOr<Production> production = produce_request(request_);
    if (!production.ok()) {
      CancelWithError(production.status());
    } else if (*production == Production::kRequest) {
      stream_->Write(request_, &request_);
    } else if (*production == Production::kLastRequest) {
      stream_->WriteLast(request_, grpc::WriteOptions(), &stream_);
    } else if (*production == Production::kEnd) {
      stream_->WritesDone(&stream_);
    }
    return production.value_or(Production::kWait) != Production::kWait;
  }

  absl::Status HandleResponse(const Request& header_request, ResponseConsumer consume_response) {
    // gRPC may deliver an empty message for a proxy's error page, before the status that reports
    // it.
    if (response_.part_case() == Response::PART_NOT_SET) return absl::OkStatus();
    if (response_.has_accepted() == accepted_) {
      return absl::DataLossError(
          "responses are out of order: expected exactly one Accepted message, as response 0");
    }
    if (!std::exchange(accepted_, true)) {
      if (region_ != nullptr && !response_.accepted().uses_region()) {
        // ConnectionPool::RunWithRegion repeats the attempt, so retries are not aborted.
        SetRegionState(SharedRegion::State::kUnknown);
        local_error_ = absl::NotFoundError("the server does not have the region");
        context_.TryCancel();
        return absl::OkStatus();
      }
      ABSL_RETURN_IF_ERROR(model_pins_.PinAccepted(header_request.header(), response_.accepted()));
      return retry_state_.RecordAcceptance(std::move(*response_.mutable_accepted()));
    }
    retry_state_.RecordProgress();
    return consume_response(response_);
  }

  void CancelWithError(const absl::Status& status) {
    local_error_.Update(status);
    retry_state_.AbortRetries();
    context_.TryCancel();
  }

  ModelPins& model_pins_;
  RetryState& retry_state_;
  SharedRegion* const region_;
  const absl::Duration stall_timeout_;
  grpc::CompletionQueue completion_queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Request, Response>> stream_;
  Request request_;
  Response response_;
  grpc::Status grpc_status_;
  absl::Status local_error_;  // The first client-side error. Takes precedence over `grpc_status_`.
  bool accepted_ = false;
};

}  // namespace slideaug
