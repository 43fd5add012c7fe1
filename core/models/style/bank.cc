#include "core/models/style/bank.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <mutex>
#include <ranges>

#include "core/base/status.h"
#include "core/io/images/codec.h"
#include "core/models/style/stylizer.h"
#include "core/runtime/device.h"

namespace slideaug {
namespace {

constexpr std::string_view kKind = "style-bank";
constexpr std::string_view kArchitecture = "mean-deviation";

absl::StatusOr<StyleBank> ParseStyleBank(ModelFile file) {
  ABSL_RETURN_IF_ERROR(file.ValidateKind(kKind, kArchitecture));
  StyleBank bank{file.GetMetadata("style_encoder_digest"), std::move(file.tensors["statistics"]),
                 std::move(file.tensors["names"]), file.GetMetadata("command_digest")};
  const Array& statistics = bank.statistics;
  if (statistics.dtype != DType::kFloat32 || statistics.shape.size() != 2 ||
      statistics.bytes.empty())
    return MakeInvalidArgumentError("tensor 'statistics' must be a non-empty float32 matrix");
  const std::span<const float> values = statistics.As<float>();
  const auto invalid_value =
      std::ranges::find_if(values, [](float value) { return !std::isfinite(value) || value < 0; });
  if (invalid_value != values.end()) {
    return MakeInvalidArgumentError("tensor 'statistics' must be finite and non-negative; got ",
                                    *invalid_value);
  }
  return bank;
}

absl::StatusOr<StyleStatistics> ComputeFileStatistics(const Path& path, const Stylizer& stylizer,
                                                      DeviceExecutor& executor) {
  ABSL_ASSIGN_OR_RETURN(const RgbImage image, ReadImage(path));
  return AnnotateStatus(path.string(), stylizer.ComputeStyleStatistics(image, executor));
}

// Returns one result per path, in the order of `paths`.
std::vector<absl::StatusOr<StyleStatistics>> ComputeStatisticsInParallel(
    const std::vector<Path>& paths, const Stylizer& stylizer, const StyleBankOptions& options) {
  std::vector<absl::StatusOr<StyleStatistics>> results(paths.size());
  std::atomic<size_t> next_index = 0;
  std::mutex progress_mutex;
  int64_t completed_count = 0;
  const auto run_worker = [&] {
    DeviceExecutor executor(stylizer.placement().device, /*thread_count=*/1);
    for (size_t i = next_index++; i < paths.size(); i = next_index++) {
      results[i] = ComputeFileStatistics(paths[i], stylizer, executor);
      const std::scoped_lock lock(progress_mutex);
      if (options.on_progress) options.on_progress(++completed_count, std::ssize(paths));
    }
  };
  std::vector<std::future<void>> workers(
      std::min<size_t>(ResolveThreadCount(options.thread_count), paths.size()));
  for (std::future<void>& worker : workers) worker = std::async(std::launch::async, run_worker);
  for (std::future<void>& worker : workers) worker.get();
  return results;
}

}  // namespace

absl::StatusOr<StyleBank> StyleBank::Read(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(ModelFile file, ReadModelFile(path, DigestMode::kSkip));
  return AnnotateStatus(path.string(), ParseStyleBank(std::move(file)));
}

absl::Status StyleBank::Write(const Path& path) const {
  return WriteModelFile({.metadata = {{"kind", std::string(kKind)},
                                      {"architecture", std::string(kArchitecture)},
                                      {"styles", absl::StrCat(size())},
                                      {"style_encoder_digest", encoder_digest},
                                      {"command_digest", command_digest}},
                         .tensors = {{"statistics", statistics}, {"names", names}}},
                        path);
}

absl::StatusOr<StyleBank> BuildStyleBank(const Path& images_path, const Stylizer& stylizer,
                                         const StyleBankOptions& options,
                                         std::vector<absl::Status>& skipped_errors) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<Path> paths, ListFiles(images_path, kImageExtensions));
  const std::vector<absl::StatusOr<StyleStatistics>> results =
      ComputeStatisticsInParallel(paths, stylizer, options);
  StyleBank bank{.encoder_digest = stylizer.style_encoder_digest(),
                 .statistics = {.shape = {0, 2 * stylizer.style_channel_count()}}};
  for (const auto& [path, statistics] : std::views::zip(paths, results)) {
    if (!statistics.ok()) {
      skipped_errors.push_back(statistics.status());
      continue;
    }
    ++bank.statistics.shape[0];
    bank.statistics.bytes += FloatArray({std::ssize(*statistics)}, *statistics).bytes;
    const Path name = path == images_path ? path.filename() : path.lexically_relative(images_path);
    bank.names.bytes += name.string() + '\0';
  }
  if (bank.size() == 0) return AnnotateStatus("no usable style image", skipped_errors.back());
  bank.names.shape = {std::ssize(bank.names.bytes)};
  return bank;
}

}  // namespace slideaug
