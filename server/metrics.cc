#include "server/metrics.h"

#include <algorithm>
#include <utility>

#include "core/engine/engine.h"

namespace slideaug {
namespace {

prometheus::Labels MakeMethodLabel(ModelKind kind) { return {{"method", GetMethodName(kind)}}; }

const prometheus::Histogram::BucketBoundaries& GetDurationBuckets() {
  static const prometheus::Histogram::BucketBoundaries buckets = {
      0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100};
  return buckets;
}

void ObserveDuration(prometheus::Family<prometheus::Histogram>& family, ModelKind kind,
                     absl::Duration duration) {
  family.Add(MakeMethodLabel(kind), GetDurationBuckets()).Observe(absl::ToDoubleSeconds(duration));
}

}  // namespace

void Metrics::AttachEngine(const Engine& engine) {
  engine_ = &engine;
  AddGauges("buffer_limit_bytes", "Limit on the bytes reserved for request data")
      .Add({})
      .Set(static_cast<double>(engine.budget().limit_bytes()));
  // A series must exist with value 0 for rate() to count its first increment.
  for (const ModelKind kind : {ModelKind::kDenoiser, ModelKind::kStyle, ModelKind::kEncoder}) {
    active_requests_.Add(MakeMethodLabel(kind));
    for (int code = 0; code <= std::to_underlying(absl::StatusCode::kUnauthenticated); ++code)
      GetRequestCounter(kind, static_cast<absl::StatusCode>(code));
    compute_seconds_.Add(MakeMethodLabel(kind), GetDurationBuckets());
  }
  for (const Transport transport :
       {Transport::kGrpc, Transport::kSharedMemory, Transport::kCudaIpc})
    transport_requests_.Add({{"transport", GetTransportName(transport)}});
  for (const bool is_gpu : {false, true}) AddSharedBytes(is_gpu, 0);
  Gauges& model_gauges = AddGauges("model_info", "The loaded models");
  for (const auto& [name, model] : engine.registry().models()) {
    const ModelInfo& info = model->GetInfo();
    model_gauges
        .Add({{"model", name},
              {"digest", info.digest},
              {"device", info.device},
              {"precision", info.precision}})
        .Set(1);
    GetItemCounter(info);
  }
}

void Metrics::RecordCallStart(ModelKind kind) {
  active_requests_.Add(MakeMethodLabel(kind)).Increment();
}

void Metrics::RecordCallEnd(const CallRecord& call) {
  GetRequestCounter(call.kind, call.status_code).Increment();
  transport_requests_.Add({{"transport", GetTransportName(call.transport)}}).Increment();
  ObserveDuration(request_seconds_, call.kind, call.total_duration);
  ObserveDuration(transfer_seconds_, call.kind, call.write_duration);
  active_requests_.Add(MakeMethodLabel(call.kind)).Decrement();
}

void Metrics::RecordBatch(ModelKind kind, const BatchStats& stats) {
  ObserveDuration(queue_seconds_, kind, stats.queue_duration);
  ObserveDuration(compute_seconds_, kind, stats.compute_duration);
  static const prometheus::Histogram::BucketBoundaries buckets = {0.1, 0.25, 0.5, 0.75, 1};
  batch_fill_.Add(MakeMethodLabel(kind), buckets).Observe(std::min(1.0, stats.fill_fraction));
}

void Metrics::AddSharedBytes(bool is_gpu, int64_t byte_count) {
  shared_bytes_.Add({{"memory", is_gpu ? "gpu" : "host"}})
      .Increment(static_cast<double>(byte_count));
}

prometheus::Counter& Metrics::GetRequestCounter(ModelKind kind, absl::StatusCode code) {
  return requests_.Add({{"method", GetMethodName(kind)}, {"code", absl::StatusCodeToString(code)}});
}

prometheus::Counter& Metrics::GetItemCounter(const ModelInfo& model) {
  return (model.kind == ModelKind::kDenoiser ? rows_ : tiles_).Add({{"model", model.name}});
}

std::vector<prometheus::MetricFamily> Metrics::Collect() const {
  buffered_bytes_.Set(static_cast<double>(engine_->budget().reserved_bytes()));
  double queued_batch_count = 0;
  for (const std::unique_ptr<DeviceContext>& device : engine_->devices()) {
    device_memory_bytes_.Add({{"device", device->GetDeviceName()}})
        .Set(static_cast<double>(device->GetMemoryBytes()));
    queued_batch_count += device->GetQueueStats().queued_batch_count;
  }
  queued_batches_.Set(queued_batch_count);
  return registry_.Collect();
}

}  // namespace slideaug
