#include "client/cpp/region_pool.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "client/cpp/call_metadata.h"

namespace slideaug {
namespace {

constexpr absl::Duration kAttachTimeout = absl::Seconds(5);
constexpr absl::Duration kLongSuspension = absl::Minutes(1);

absl::Duration GetSuspensionAfterRefusal(const grpc::Status& status) {
  switch (status.error_code()) {
    case grpc::StatusCode::UNAVAILABLE:
    case grpc::StatusCode::CANCELLED: return absl::ZeroDuration();
    case grpc::StatusCode::RESOURCE_EXHAUSTED:
    case grpc::StatusCode::DEADLINE_EXCEEDED: return absl::Seconds(1);
    default: return kLongSuspension;
  }
}

std::string GetUuidOrEmpty(const Gpu* gpu) { return gpu == nullptr ? "" : gpu->GetUuid(); }

}  // namespace

std::unique_ptr<SharedRegion> RegionPool::AcquireRegion(v1::Augmentation::Stub& stub,
                                                        const Gpu* gpu, absl::Time deadline) {
  const std::string gpu_uuid = GetUuidOrEmpty(gpu);
  while (true) {
    std::unique_ptr<SharedRegion> region;  // Closed after the lock is released.
    const absl::MutexLock lock(mutex_);
    Kind& kind = kinds_[gpu_uuid];
    if (kind.idle_regions.empty()) {
      if (absl::Now() < kind.resume_time) return nullptr;
      break;
    }
    region = std::move(kind.idle_regions.back());
    kind.idle_regions.pop_back();
    if (region->IsAttached()) return region;
  }

  deadline = std::min(deadline, absl::Now() + kAttachTimeout);
  v1::ReserveRegionRequest request;
  request.set_host_id(ReadHostId());
  request.set_byte_count(gpu == nullptr ? kHostRegionBytes : kGpuRegionBytes);
  request.set_gpu_uuid(gpu_uuid);
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(deadline));
  AddCallMetadata(token_, context);
  v1::ReserveRegionResponse reservation;
  if (const grpc::Status status = stub.ReserveRegion(&context, request, &reservation);
      !status.ok()) {
    SetResumeTime(gpu_uuid, absl::Now() + GetSuspensionAfterRefusal(status));
    return nullptr;
  }
  auto region = SharedRegion::Attach(reservation, request.byte_count(), gpu, deadline);
  SetResumeTime(gpu_uuid, region.ok() ? absl::InfinitePast() : absl::Now() + kLongSuspension);
  return std::move(region).value_or(nullptr);
}

void RegionPool::ReleaseRegion(std::unique_ptr<SharedRegion> region) {
  if (region->state() == SharedRegion::State::kIdle) {
    const absl::MutexLock lock(mutex_);
    kinds_[region->gpu_uuid()].idle_regions.push_back(std::move(region));
  } else if (region->state() == SharedRegion::State::kUnknown && region->IsAttached()) {
    // The region's server has not restarted, so the address has several replicas.
    SetResumeTime(region->gpu_uuid(), absl::Now() + kLongSuspension);
  }
}

bool RegionPool::ExpectsRegion(const Gpu* gpu) {
  const absl::MutexLock lock(mutex_);
  const Kind& kind = kinds_[GetUuidOrEmpty(gpu)];
  return !kind.idle_regions.empty() || kind.resume_time == absl::InfinitePast();
}

void RegionPool::SetResumeTime(const std::string& gpu_uuid, absl::Time time) {
  const absl::MutexLock lock(mutex_);
  kinds_[gpu_uuid].resume_time = time;
}

}  // namespace slideaug
