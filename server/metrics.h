#pragma once

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <string>
#include <vector>

#include "core/api/model_info.h"
#include "server/call_record.h"

namespace slideaug {

class Engine;
struct BatchStats;

// The server's Prometheus metrics. No label value comes from a request, so no slide name can appear
// in them. Thread-safe.
class Metrics : public prometheus::Collectable {
 public:
  // Call once, before the first scrape. `engine` must outlive the last scrape.
  void AttachEngine(const Engine& engine);

  void RecordCallStart(ModelKind kind);
  void RecordCallEnd(const CallRecord& call);
  void RecordBatch(ModelKind kind, const BatchStats& stats);
  void AddSharedBytes(bool is_gpu, int64_t byte_count);
  void SetReady(bool ready) { ready_.Set(ready ? 1 : 0); }

  // The counter of the rows or tiles that `model` has returned.
  prometheus::Counter& GetItemCounter(const ModelInfo& model);

  std::vector<prometheus::MetricFamily> Collect() const override;

 private:
  using Counters = prometheus::Family<prometheus::Counter>;
  using Gauges = prometheus::Family<prometheus::Gauge>;
  using Histograms = prometheus::Family<prometheus::Histogram>;

  prometheus::Counter& GetRequestCounter(ModelKind kind, absl::StatusCode code);

  template <typename Metric>
  prometheus::Family<Metric>& AddFamily(const std::string& name, const std::string& help) {
    return prometheus::detail::Builder<Metric>()
        .Name("slideaug_" + name)
        .Help(help)
        .Register(registry_);
  }
  Counters& AddCounters(const std::string& name, const std::string& help) {
    return AddFamily<prometheus::Counter>(name, help);
  }
  Gauges& AddGauges(const std::string& name, const std::string& help) {
    return AddFamily<prometheus::Gauge>(name, help);
  }
  Histograms& AddHistograms(const std::string& name, const std::string& help) {
    return AddFamily<prometheus::Histogram>(name, help);
  }

  const Engine* engine_ = nullptr;
  prometheus::Registry registry_;
  Counters& requests_ = AddCounters("requests_total", "Finished calls, by status code");
  Counters& transport_requests_ =
      AddCounters("transport_requests_total", "Finished calls, by what carried their data");
  Counters& rows_ = AddCounters("rows_total", "Augmented rows returned");
  Counters& tiles_ = AddCounters("tiles_total", "Tiles stylised or encoded");
  Gauges& active_requests_ = AddGauges("active_requests", "Calls in progress");
  Histograms& request_seconds_ = AddHistograms("request_seconds", "Duration of a call");
  Histograms& transfer_seconds_ =
      AddHistograms("transfer_seconds", "Time that a call spent writing responses");
  Histograms& queue_seconds_ =
      AddHistograms("queue_seconds", "Time that a batch's oldest task spent in the queue");
  Histograms& compute_seconds_ = AddHistograms("compute_seconds", "Execution time of a batch");
  Histograms& batch_fill_ = AddHistograms("batch_fill", "Batch size as a fraction of the maximum");
  Gauges& device_memory_bytes_ = AddGauges(
      "device_memory_bytes", "Memory reserved for tensors on a GPU, or resident memory on a CPU");
  Gauges& shared_bytes_ =
      AddGauges("shared_bytes", "Host or GPU memory that is shared with clients on this host");
  prometheus::Gauge& queued_batches_ =
      AddGauges("queued_batches", "Work that has not started, in full batches").Add({});
  prometheus::Gauge& buffered_bytes_ =
      AddGauges("buffered_bytes", "Bytes reserved for request data").Add({});
  prometheus::Gauge& ready_ = AddGauges("ready", "1 while the server accepts calls").Add({});
};

}  // namespace slideaug
