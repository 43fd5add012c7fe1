#include "core/engine/deferred_tasks.h"

#include "absl/strings/escaping.h"
#include "core/base/status.h"
#include "core/engine/prepared_request.h"

namespace slideaug {
namespace {

// Bounds the pinned memory that the tasks hold.
constexpr size_t kMaxEntryCount = 256;

}  // namespace

void DeferredTasks::Add(Entry entry) {
  const absl::MutexLock lock(mutex_);
  entries_.push_back(std::move(entry));
}

absl::Status DeferredTasks::CompleteFinishedTasks() {
  const absl::MutexLock lock(mutex_);
  while (!entries_.empty() &&
         (entries_.size() >= kMaxEntryCount || entries_.front().event->IsReached()))
    ABSL_RETURN_IF_ERROR(CompleteOldestTask());
  return absl::OkStatus();
}

absl::Status DeferredTasks::CompleteAllTasks() {
  const absl::MutexLock lock(mutex_);
  absl::Status first_error;
  int error_count = 0;
  while (!entries_.empty()) {
    const absl::Status status = CompleteOldestTask();
    first_error.Update(status);
    if (!status.ok()) ++error_count;
  }
  if (error_count <= 1) return first_error;
  return AnnotateStatus(absl::StrCat(error_count, " calls failed; the first"), first_error);
}

absl::Status DeferredTasks::CompleteOldestTask() {
  const Entry entry = std::move(entries_.front());
  entries_.pop_front();
  absl::Status& status = entry.task->result.status;
  status.Update(ConvertExceptionsToStatus(absl::StatusCode::kInternal, [&] {
    entry.event->Wait();
    return absl::OkStatus();
  }));
  RunHostStage(*entry.task, &Task::Postprocess);
  if (status.ok()) return status;
  const Randomness& randomness = entry.randomness;
  // Without a retry delay: the call that reports the error is not the one that failed.
  return {
      status.code(),
      absl::StrCat("the earlier call for ", entry.kind == ModelKind::kDenoiser ? "a bag" : "tiles",
                   " with seed ", randomness.seed.value_or(0), ", key '",
                   absl::CHexEscape(randomness.key), "' and epoch ", randomness.epoch,
                   " returned an invalid result: ", status.message())};
}

}  // namespace slideaug
