#include "core/models/encoders/embed_task.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/base/random.h"
#include "core/base/status.h"
#include "core/io/images/tile_codec.h"
#include "core/models/encoders/encoder.h"

namespace slideaug {
namespace {

// Stylised views have the size of their tile, so they are created and encoded in groups of about
// this many pixels. The other views were resized to the encoder's input size in Preprocess.
constexpr int64_t kMaxStylizedPixelCount = 16 << 20;

// Part of the seed contract: changing this label changes the result for every seed.
constexpr std::string_view kRepeatedViewKeyLabel = "again";

}  // namespace

uint64_t EmbedSettings::RepeatedView::DeriveKey(uint64_t tile_key) const {
  if (repetition_index == 0) return tile_key;
  return DeriveRandomKey(tile_key, kRepeatedViewKeyLabel, repetition_index);
}

int64_t EmbedSettings::CountParameters() const {
  int64_t parameter_count = 0;
  for (const RepeatedView& repeated_view : views)
    parameter_count += repeated_view.view.CountParameters();
  return parameter_count;
}

int64_t EmbedSettings::GetFeatureByteCount() const {
  return std::ssize(views) * encoder->width() * int64_t{sizeof(float)};
}

double EmbedSettings::GetBatchFraction() const {
  return static_cast<double>(views.size()) / static_cast<double>(encoder->GetMaxBatchSize());
}

int64_t EmbedSettings::ComputeTaskByteCount(ImageSize tile_size, int64_t encoded_byte_count) const {
  int64_t preprocessed_bytes = style ? tile_size.pixels() * 3 : 0;
  for (const auto& [view, repetition_index] : views) {
    if (view != View::kStyle)
      preprocessed_bytes += int64_t{3} * encoder->input_size() * encoder->input_size();
    if (!view.HasStyle()) continue;
    preprocessed_bytes += style->max_decoded_style_bytes;
    // The steps before the style step modify a copy of the tile.
    if (view.steps()[0].kind != StepKind::kStyle) preprocessed_bytes += tile_size.pixels() * 3;
  }
  return std::max(encoded_byte_count, preprocessed_bytes) + GetFeatureByteCount();
}

EmbedTask::EmbedTask(std::shared_ptr<const EmbedSettings> settings, TileChunk chunk)
    : settings_(std::move(settings)), views_(settings_->views.size()) {
  result.first_index = chunk.index;
  const absl::StatusOr<ImageSize> size = ReadTileSize(chunk.tile);
  result.status = size.status();
  if (!size.ok()) return;
  tile_ = std::move(chunk.tile);
  tile_size_ = *size;

  for (auto [view, repeated_view] : std::views::zip(views_, settings_->views)) {
    view.owner = this;
    if (repeated_view.view.HasStyle())
      view.style_task =
          std::make_unique<StyleTask>(settings_->style, repeated_view.view, chunk.index);
  }
  result.parameters.resize(settings_->CountParameters());
  byte_count = settings_->ComputeTaskByteCount(tile_size_, std::ssize(tile_.bytes));
  batch_fraction = settings_->GetBatchFraction();
}

absl::Status EmbedTask::Preprocess() {
  ABSL_ASSIGN_OR_RETURN(RgbImage decoded_tile, DecodeTile(std::move(tile_)));
  const auto tile = std::make_shared<RgbImage>(std::move(decoded_tile));
  const size_t row_bytes = settings_->encoder->width() * sizeof(float);
  result.rows = Buffer::Allocate(views_.size() * row_bytes);
  ViewRenderer& renderer = *settings_->renderer;
  const uint64_t tile_key = renderer.DeriveTileKey(*tile);
  std::span<float> remaining_parameters = result.parameters;
  for (const auto [index, repeated_view] : std::views::enumerate(settings_->views)) {
    TileView& view = views_[index];
    view.features = result.rows.GetBytes().subspan(index * row_bytes, row_bytes);
    view.parameters = remaining_parameters.first(repeated_view.view.CountParameters());
    remaining_parameters = remaining_parameters.subspan(view.parameters.size());
    const uint64_t random_key = repeated_view.DeriveKey(tile_key);
    if (view.style_task) {
      ABSL_RETURN_IF_ERROR(view.style_task->SetDecodedTile(tile, random_key));
      if (view.style_task->NeedsStylizing()) continue;
      ABSL_RETURN_IF_ERROR(FinishStyleTask(view));
    } else {
      const bool is_last_use = !settings_->style && index + 1 == std::ssize(views_);
      view.input.image = is_last_use ? std::move(*tile) : *tile;
      ABSL_ASSIGN_OR_RETURN(const std::vector<float> parameters,
                            renderer.RenderView(repeated_view.view, random_key, result.first_index,
                                                view.input.image));
      std::ranges::copy(parameters, view.parameters.begin());
    }
    view.input = settings_->encoder->TransformInput(std::move(view.input.image));
  }
  return absl::OkStatus();
}

bool EmbedTask::CanBatchWith(const Task& other) const {
  return dynamic_cast<const EmbedTask*>(&other) != nullptr || other.CanBatchWith(*this);
}

absl::Status EmbedTask::Postprocess() {
  views_.clear();
  const std::span<std::byte> bytes = result.rows.GetBytes();
  const std::span features(reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float));
  if (std::ranges::all_of(features, [](float value) { return std::isfinite(value); }))
    return absl::OkStatus();
  return MakeEncoderOverflowError();
}

void EmbedTask::RunBatch(std::span<EmbedTask* const> tasks, DeviceExecutor& executor) {
  std::vector<TileView*> group;
  int64_t stylized_pixel_count = 0;
  const auto run_group = [&] {
    StylizeViews(group, executor);
    std::erase_if(group, [](const TileView* view) { return !view->owner->result.status.ok(); });
    EncodeViews(group, executor);
    group.clear();
    stylized_pixel_count = 0;
  };
  for (EmbedTask* task : tasks) {
    for (TileView& view : task->views_) {
      group.push_back(&view);
      if (view.style_task) stylized_pixel_count += task->tile_size_.pixels();
      if (stylized_pixel_count >= kMaxStylizedPixelCount) run_group();
    }
  }
  run_group();
}

void EmbedTask::StylizeViews(std::span<TileView* const> views, DeviceExecutor& executor) {
  std::vector<StyleTask*> batch;
  for (const TileView* view : views) {
    StyleTask* task = view->style_task.get();
    if (task == nullptr) continue;
    const bool is_full = static_cast<double>(batch.size() + 1) * task->batch_fraction > 1;
    if (!batch.empty() && (is_full || !task->CanBatchWith(*batch[0])))
      StyleTask::RunBatch(std::exchange(batch, {}), executor);
    batch.push_back(task);
  }
  if (!batch.empty()) StyleTask::RunBatch(batch, executor);

  for (TileView* view : views) {
    if (view->style_task) view->owner->result.status.Update(FinishStyleTask(*view));
  }
}

absl::Status EmbedTask::FinishStyleTask(TileView& view) {
  const std::unique_ptr<StyleTask> task = std::move(view.style_task);
  ABSL_RETURN_IF_ERROR(task->result.status);
  ABSL_RETURN_IF_ERROR(task->Postprocess());
  // The output encoding is raw RGB.
  view.input.image = {task->result.tile.size, std::move(task->result.tile.bytes)};
  std::ranges::copy(task->result.parameters, view.parameters.begin());
  return absl::OkStatus();
}

void EmbedTask::EncodeViews(std::span<TileView* const> views, DeviceExecutor& executor) {
  if (views.empty()) return;
  const Encoder& encoder = *views[0]->owner->settings_->encoder;
  const auto encode_range = [&](int64_t first_index, int64_t count) {
    const std::span<TileView* const> part = views.subspan(first_index, count);
    const auto get_input = [](const TileView* view) { return &view->input; };
    const at::Tensor features = encoder.EncodeImages(
        part | std::views::transform(get_input) | std::ranges::to<std::vector>(), executor);
    const auto* row = static_cast<const std::byte*>(features.data_ptr());
    for (TileView* view : part) {
      std::memcpy(view->features.data(), row, view->features.size());
      row += view->features.size();
      view->input = {};
    }
  };
  executor.RunWithOomRetry(&encoder, std::ssize(views), /*item_cost=*/1, encode_range);
}

}  // namespace slideaug
