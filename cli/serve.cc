#include "cli/serve.h"

#include <malloc.h>
#include <semaphore.h>

#include <csignal>
#include <iostream>

#include "cli/bundled_files.h"
#include "cli/gpu_memory.h"
#include "cli/input_listing.h"
#include "cli/model_path.h"
#include "core/io/images/codec.h"

namespace slideaug {
namespace {

// The time after the grace period in which running batches can finish.
constexpr unsigned kExitTimeoutSeconds = 5;
constexpr absl::Duration kPollInterval = absl::Milliseconds(50);
constexpr int64_t kPollsPerHeapTrim = 200;

sem_t stop_requested;
std::atomic<bool> is_serving = false;

// Libraries start threads while they load, before signals could be blocked for sigwait, so this
// installs a handler. A second signal exits at once, as does the first before serving starts.
void InstallSignalHandlers() {
  sem_init(&stop_requested, 0, 0);
  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) {
    if (!is_serving.exchange(false)) _exit(0);
    sem_post(&stop_requested);
  };
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
  std::signal(SIGPIPE, SIG_IGN);  // The process that reads the log may exit.
}

// Ensures that neither a hung batch nor a blocked log write keeps the process alive.
void ScheduleForcedExit(absl::Duration grace_period) {
  struct sigaction action{};
  action.sa_handler = [](int /*signal*/) { _exit(1); };
  sigaction(SIGALRM, &action, nullptr);
  alarm(absl::ToInt64Seconds(grace_period) + kExitTimeoutSeconds);
}

void PrintStartupSummary(const Server& server) {
  const ModelRegistry& registry = server.engine().registry();
  for (const absl::Status& error : registry.skipped_style_errors())
    std::cerr << "skipped style " << error.message() << '\n';
  for (const auto& [name, model] : registry.models()) {
    const ModelInfo& info = model->GetInfo();
    std::cout << "model " << name << ": " << info.architecture << ", " << info.device << ", "
              << info.precision;
    if (info.kind == ModelKind::kStyle) std::cout << ", " << info.style_count << " styles";
    std::cout << '\n';
  }
  if (!server.metrics_address().empty())
    std::cout << "metrics on " << server.metrics_address() << '\n';
  std::cout << "listening on " << server.address() << '\n' << std::flush;
}

}  // namespace

absl::Status RunServeCommand(ServeArgs args) {
  EngineOptions& engine = args.server.engine;
  if (!args.models_directory.empty()) {
    // Other files are not listed, because they may be bags, whose names must stay out of the log.
    ABSL_ASSIGN_OR_RETURN(engine.model_paths, ListFiles(args.models_directory, kModelExtensions));
  }
  if (!engine.styles_path.empty()) {
    ABSL_RETURN_IF_ERROR(
        ReportSkippedFiles(ListDirectory(engine.styles_path, kImageExtensions)).status());
  }
  for (const std::string& name : args.encoder_names)
    engine.encoders.emplace_back(args.encoder_config).name = name;
  engine.default_style_model_path = GetBundledStyleModelPath();
  engine.default_styles_path = GetBundledStyleBankPath();
  args.server.on_loading = [](const std::string& address) {
    std::cout << "health on " << address << '\n' << std::flush;
  };

  InstallSignalHandlers();
  ABSL_RETURN_IF_ERROR(ApplyGpuMemoryLimit(engine.device, args.gpu_memory_bytes));
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Start(args.server));
  is_serving = true;
  PrintStartupSummary(*server);

  for (int64_t poll_count = 1; sem_trywait(&stop_requested) != 0 && server->GetFailureStatus().ok();
       ++poll_count) {
    absl::SleepFor(kPollInterval);
    // Requests of varying sizes fragment the heap, which would otherwise grow over days.
    if (poll_count % kPollsPerHeapTrim == 0) malloc_trim(0);
  }

  absl::Status failure = server->GetFailureStatus();
  const absl::Duration grace_period = failure.ok() ? args.grace_period : absl::Seconds(1);
  ScheduleForcedExit(grace_period);
  if (!failure.ok()) std::cerr << "stopping: " << failure.message() << '\n';
  server->Stop(grace_period);
  return failure;
}

}  // namespace slideaug
