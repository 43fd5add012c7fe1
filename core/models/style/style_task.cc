#include "core/models/style/style_task.h"

#include <algorithm>

#include "core/base/status.h"
#include "core/io/images/tile_codec.h"
#include "core/io/images/transforms.h"
#include "core/models/style/stylizer.h"

namespace slideaug {
namespace {

// A tile that skips the style step passes through the device stage without any work.
constexpr double kSkippedBatchFraction = 1.0 / 256;

}  // namespace

StyleTask::StyleTask(std::shared_ptr<const StyleSettings> settings, View view, uint64_t tile_index)
    : settings_(std::move(settings)), view_(std::move(view)) {
  result.first_index = tile_index;
  byte_count = settings_->max_decoded_style_bytes;
}

std::unique_ptr<StyleTask> StyleTask::FromTileChunk(std::shared_ptr<const StyleSettings> settings,
                                                    const View& view, TileChunk chunk) {
  auto task = std::make_unique<StyleTask>(std::move(settings), view, chunk.index);
  const absl::StatusOr<ImageSize> size = ReadTileSize(chunk.tile);
  task->result.status = size.ok() ? task->SetInputSize(*size) : size.status();
  if (!task->result.status.ok()) return task;
  task->byte_count += std::max(std::ssize(chunk.tile.bytes), size->pixels() * 3) +
                      task->sizes_.output_size.pixels() * 3;
  task->encoded_input_ = std::move(chunk.tile);
  return task;
}

absl::Status StyleTask::Preprocess() {
  ABSL_ASSIGN_OR_RETURN(RgbImage image, DecodeTile(std::move(encoded_input_)));
  const uint64_t random_key = settings_->renderer->DeriveTileKey(image);
  return SetDecodedTile(std::make_shared<const RgbImage>(std::move(image)), random_key);
}

absl::Status StyleTask::SetDecodedTile(std::shared_ptr<const RgbImage> image, uint64_t random_key) {
  // EXIF orientation may have swapped the sides since the tile was measured.
  ABSL_RETURN_IF_ERROR(SetInputSize(image->size));
  result.parameters = settings_->DrawParameters(view_, random_key, result.first_index, image->size);
  steps_ = StyleSteps::FromParameters(view_, result.parameters);
  result.style_index = steps_.style_index;

  input_ = std::move(image);
  if (!steps_.leading_steps.empty()) {
    RgbImage transformed_image = *input_;
    ABSL_RETURN_IF_ERROR(settings_->renderer->ApplySteps(steps_.leading_steps, transformed_image));
    input_ = std::make_shared<const RgbImage>(std::move(transformed_image));
  }
  if (!NeedsStylizing()) {
    batch_fraction = std::min(batch_fraction, kSkippedBatchFraction);
    return absl::OkStatus();
  }
  return settings_->PreprocessStyle(steps_.style_index);
}

bool StyleTask::CanBatchWith(const Task& other_task) const {
  const auto* other = dynamic_cast<const StyleTask*>(&other_task);
  if (other == nullptr) return other_task.CanBatchWith(*this);
  return settings_->stylizer == other->settings_->stylizer && sizes_ == other->sizes_;
}

absl::Status StyleTask::Postprocess() {
  if (!NeedsStylizing()) output_ = ResizeImage(*input_, sizes_.output_size);
  input_.reset();
  ABSL_RETURN_IF_ERROR(settings_->renderer->ApplySteps(steps_.trailing_steps, output_));
  ABSL_ASSIGN_OR_RETURN(result.tile, EncodeTile(std::move(output_), settings_->output_encoding));
  return absl::OkStatus();
}

void StyleTask::RunBatch(std::span<StyleTask* const> tasks, DeviceExecutor& executor) {
  const StyleTask& first_task = *tasks[0];
  const auto stylized_tasks =
      tasks | std::views::filter(&StyleTask::NeedsStylizing) | std::ranges::to<std::vector>();
  tasks = stylized_tasks;
  const auto run_next_tasks = [&](int64_t /*first_index*/, int64_t count) {
    RunForwardPass(tasks.first(count), executor);
    tasks = tasks.subspan(count);
  };
  while (!tasks.empty()) {
    const absl::Status status = ConvertExceptionsToStatus(absl::StatusCode::kInternal, [&] {
      executor.RunWithOomRetry(first_task.settings_->stylizer, std::ssize(tasks),
                               first_task.sizes_.GetMaxPixelCount(), run_next_tasks);
      return absl::OkStatus();
    });
    if (status.ok()) return;
    tasks[0]->result.status = status;
    tasks = tasks.subspan(1);
  }
}

void StyleTask::RunForwardPass(std::span<StyleTask* const> tasks, DeviceExecutor& executor) {
  const Stylizer& stylizer = *tasks[0]->settings_->stylizer;
  std::vector<StyleTask*> valid_tasks;
  std::vector<Stylizer::Request> requests;
  for (StyleTask* task : tasks) {
    const absl::StatusOr<std::span<const float>> statistics =
        task->settings_->GetStatistics(task->steps_.style_index, executor);
    task->result.status = statistics.status();
    if (!statistics.ok()) continue;
    valid_tasks.push_back(task);
    requests.push_back({task->input_.get(), {*statistics, task->steps_.alpha}});
  }
  if (requests.empty()) return;
  auto images = stylizer.StylizeImages(requests, tasks[0]->sizes_, executor);
  for (auto [task, image] : std::views::zip(valid_tasks, images)) {
    task->result.status = image.status();
    if (image.ok()) task->output_ = *std::move(image);
  }
}

absl::Status StyleTask::SetInputSize(ImageSize input_size) {
  ABSL_ASSIGN_OR_RETURN(sizes_, settings_->ComputeTileSizes(input_size));
  batch_fraction = settings_->stylizer->GetBatchFraction(sizes_);
  return absl::OkStatus();
}

}  // namespace slideaug
