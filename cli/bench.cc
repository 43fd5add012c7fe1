#include <algorithm>
#include <future>
#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "cli/backend.h"
#include "cli/bundled_files.h"
#include "cli/commands.h"
#include "cli/flag_applicability.h"
#include "cli/workloads.h"
#include "core/io/bags/synthetic.h"
#include "core/training/diffusion/train_denoiser.h"

namespace slideaug {
namespace {

// A few steps suffice, because the architecture and hence the throughput do not depend on them.
absl::StatusOr<Path> TrainSyntheticDenoiser(const Path& directory, const BenchArgs& args) {
  const Path bag_path = directory / "bag.npy";
  Path model_path = directory / "synthetic.safetensors";
  ABSL_RETURN_IF_ERROR(WriteBag(GenerateSyntheticBag(4096, args.feature_width, 0), bag_path));
  const EngineOptions& engine = args.backend.engine;
  const TrainingOptions options{
      .device = engine.device, .thread_count = engine.thread_count, .max_step_count = 200};
  const DenoiserConfig config{.architecture = DenoiserConfig::Architecture::kMlp};
  ABSL_RETURN_IF_ERROR(TrainDenoiser({&bag_path, 1}, model_path, options, config).status());
  return model_path;
}

// If `view_name` is set, returns the description that the server reports for that view.
absl::StatusOr<v1::ModelInfo> GetBenchmarkModelInfo(const Backend& backend,
                                                    const std::string& view_name) {
  if (!view_name.empty()) {
    ABSL_ASSIGN_OR_RETURN(const View view, FindView(view_name));
    ABSL_ASSIGN_OR_RETURN(const v1::Accepted accepted,
                          backend.client.StylizeTiles({}, {.view = view}));
    return accepted.model();
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<v1::ModelInfo> models, backend.client.ListModels());
  std::vector<std::string> model_names;
  for (const v1::ModelInfo& model : models) {
    if (model.name() == backend.model_name || (backend.model_name.empty() && models.size() == 1))
      return model;
    model_names.push_back(model.name());
  }
  return absl::NotFoundError(absl::StrCat("--model must be one of the server's models (",
                                          absl::StrJoin(model_names, ", "), "); got '",
                                          backend.model_name, "'"));
}

// Rejects the flags that do not apply to the measured model or view.
absl::Status ValidateBenchFlags(const BenchArgs& args, v1::ModelKind model_kind) {
  const GivenFlags& flags = args.given_flags;
  if (model_kind == v1::MODEL_KIND_ENCODER)
    return MakeInvalidArgumentError("--model must be a denoiser or a style model; got an encoder");
  if (model_kind == v1::MODEL_KIND_DENOISER) {
    return flags.RejectFlags({"--tiles", "--tile-size", "--image", "--content-size"},
                             "to a style model or --view; got a denoiser");
  }
  if (args.transport == "engine")
    return MakeInvalidArgumentError("--via engine requires a denoiser; got a style model or view");
  ABSL_RETURN_IF_ERROR(flags.RejectFlags({"--rows", "--dtype", "--memory", "--strength", "--steps"},
                                         "to a denoiser; got a style model or view"));
  if (args.view_name.empty()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const View view, FindView(args.view_name));
  ABSL_RETURN_IF_ERROR(ValidateViewFlags(flags, {&view, 1}));
  return ValidateEngineFlagsForView(flags, args.backend.engine, view);
}

// Repeats every workload on a separate thread for at least `duration`. Returns the total number of
// rows or tiles per second.
absl::StatusOr<double> MeasureThroughput(std::vector<Workload>& workloads,
                                         absl::Duration duration) {
  const absl::Time start_time = absl::Now();
  const auto repeat_workload = [&](Workload* workload) -> absl::StatusOr<int64_t> {
    int64_t client_item_count = 0;
    while (client_item_count == 0 || absl::Now() - start_time < duration) {
      ABSL_ASSIGN_OR_RETURN(const int64_t item_count, (*workload)());
      client_item_count += item_count;
    }
    return client_item_count;
  };
  std::vector<std::future<absl::StatusOr<int64_t>>> results(workloads.size());
  std::ranges::transform(workloads, results.begin(), [&](Workload& workload) {
    return std::async(std::launch::async, repeat_workload, &workload);
  });
  int64_t total_item_count = 0;
  for (auto& result : results) {
    ABSL_ASSIGN_OR_RETURN(const int64_t item_count, result.get());
    total_item_count += item_count;
  }
  return static_cast<double>(total_item_count) / absl::ToDoubleSeconds(absl::Now() - start_time);
}

void PrintThroughputs(const v1::ModelInfo& model, std::vector<double> throughputs,
                      bool print_json) {
  const std::string unit = model.kind() == v1::MODEL_KIND_STYLE ? "tiles/s" : "rows/s";
  if (print_json) {
    std::cout << nlohmann::json{{"model", model.name()},
                                {"device", model.device()},
                                {"precision", model.precision()},
                                {"unit", unit},
                                {"rates", throughputs}}
              << '\n';
    return;
  }
  std::ranges::sort(throughputs);
  std::cout << absl::StrFormat("%s (%s, %s): %.2f %s (median of %d rounds; min %.2f, max %.2f)\n",
                               model.name(), model.device(), model.precision(),
                               throughputs[throughputs.size() / 2], unit, throughputs.size(),
                               throughputs.front(), throughputs.back());
}

// The transports "memory" and "engine" use no socket.
std::string GetListenAddress(const std::string& transport, const std::string& temp_directory) {
  if (transport == "tcp") return "127.0.0.1:0";
  if (transport == "unix") return "unix:" + temp_directory + "/socket";
  return "";
}

}  // namespace

absl::Status RunBenchCommand(BenchArgs args) {
  if (args.transport == "memory" || args.transport == "engine") {
    ABSL_RETURN_IF_ERROR(args.given_flags.RejectFlags(
        {"--connections"}, "to a transport with sockets; got --via " + args.transport));
  }
  if (args.transport == "engine") {
    ABSL_RETURN_IF_ERROR(args.given_flags.RejectFlags({"--memory", "--no-shared-memory"},
                                                      "to a client; got --via engine"));
  }
  std::string temp_directory =
      (std::filesystem::temp_directory_path() / "slideaug-XXXXXX").string();
  if (mkdtemp(temp_directory.data()) == nullptr) return absl::ErrnoToStatus(errno, temp_directory);
  const absl::Cleanup remove_temp_directory = [&] { std::filesystem::remove_all(temp_directory); };
  if (args.backend.server_address.empty() && args.backend.model.empty() && args.view_name.empty()) {
    ABSL_ASSIGN_OR_RETURN(args.backend.model, TrainSyntheticDenoiser(temp_directory, args));
  }
  if (args.backend.server_address.empty() && FindView(args.view_name).value_or(View()).HasStyle()) {
    args.backend.engine.default_style_model_path = GetBundledStyleModelPath();
    args.backend.engine.default_styles_path = GetBundledStyleBankPath();
  }
  ABSL_ASSIGN_OR_RETURN(
      const Backend backend,
      Backend::Create(args.backend, GetListenAddress(args.transport, temp_directory)));
  ABSL_ASSIGN_OR_RETURN(const v1::ModelInfo model, GetBenchmarkModelInfo(backend, args.view_name));
  ABSL_RETURN_IF_ERROR(ValidateBenchFlags(args, model.kind()));
  // Removed early, because a signal ends the process without running destructors.
  if (args.transport != "unix") std::filesystem::remove_all(temp_directory);

  std::vector<Workload> workloads(args.client_count);
  for (Workload& workload : workloads) {
    ABSL_ASSIGN_OR_RETURN(workload, CreateWorkload(backend, model, args));
  }
  const absl::Duration round_duration = absl::Seconds(args.duration_seconds) / args.round_count;
  ABSL_RETURN_IF_ERROR(MeasureThroughput(workloads, round_duration).status());  // Warm-up round.
  std::vector<double> throughputs(args.round_count);
  for (double& throughput : throughputs) {
    ABSL_ASSIGN_OR_RETURN(throughput, MeasureThroughput(workloads, round_duration));
  }
  PrintThroughputs(model, throughputs, args.print_json);
  return absl::OkStatus();
}

}  // namespace slideaug
