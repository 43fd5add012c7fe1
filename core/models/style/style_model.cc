#include "core/models/style/style_model.h"

#include <algorithm>

#include "core/base/digest.h"
#include "core/base/status.h"
#include "core/io/images/synthetic.h"
#include "core/models/pixel_chunk_task.h"
#include "core/models/style/style_chunk_task.h"
#include "core/models/style/style_files.h"
#include "core/models/style/stylizer.h"
#include "core/models/tile_options.h"

namespace slideaug {
namespace {

class StyleTaskFactory final : public TaskFactory {
 public:
  StyleTaskFactory(std::shared_ptr<const StyleSettings> settings, View view)
      : settings_(std::move(settings)), view_(std::move(view)) {}

  absl::StatusOr<std::unique_ptr<Task>> CreateTask(Chunk chunk) override {
    if (auto* pixels = std::get_if<PixelChunk>(&chunk))
      return CreateStyleChunkTask(settings_, view_, std::move(*pixels));
    ABSL_ASSIGN_OR_RETURN(TileChunk tile_chunk, GetChunkAs<TileChunk>(std::move(chunk)));
    return StyleTask::FromTileChunk(settings_, view_, std::move(tile_chunk));
  }

 private:
  const std::shared_ptr<const StyleSettings> settings_;
  const View view_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> StyleModel::Create(const ModelFile& file, ModelInfo info,
                                                          std::string_view precision,
                                                          DeviceExecutor& executor) {
  auto model = std::make_unique<StyleModel>();
  ABSL_ASSIGN_OR_RETURN(model->stylizer_, Stylizer::Create(file, precision, executor));
  info.kind = ModelKind::kStyle;
  info.precision = GetPrecisionName(model->stylizer_->placement());
  info.width = model->stylizer_->style_channel_count();
  model->info_ = std::move(info);
  return model;
}

absl::Status StyleModel::AttachStyles(std::span<Model* const> models, const Path& path,
                                      const StyleBankOptions& options,
                                      std::vector<absl::Status>& skipped_errors) {
  std::vector<StyleModel*> style_models;
  for (Model* model : models) {
    if (auto* style_model = dynamic_cast<StyleModel*>(model)) style_models.push_back(style_model);
  }
  const auto attach_to_matching_models = [&](StyleBank bank, const std::string& digest) {
    const auto shared_bank = std::make_shared<const StyleBank>(std::move(bank));
    bool attached = false;
    for (StyleModel* model : style_models) attached |= model->AttachStyleBank(shared_bank, digest);
    return attached;
  };

  if (GetExtension(path) == kStyleBankExtension) {
    ABSL_ASSIGN_OR_RETURN(StyleBank bank, StyleBank::Read(path));
    const std::string digest = ComputeDigest(bank.statistics.bytes);
    if (attach_to_matching_models(std::move(bank), digest)) return absl::OkStatus();
    return absl::FailedPreconditionError(
        absl::StrCat(path.string(),
                     ": the bank was built for a model with another encoder; run style-bank with "
                     "this model"));
  }
  for (const StyleModel* model : style_models) {
    if (model->bank_) continue;
    skipped_errors.clear();  // Each model would report the same images.
    ABSL_ASSIGN_OR_RETURN(StyleBank bank,
                          BuildStyleBank(path, *model->stylizer_, options, skipped_errors));
    ABSL_ASSIGN_OR_RETURN(const std::string digest, ComputeStylesDigest(path));
    attach_to_matching_models(std::move(bank), digest);
  }
  return absl::OkStatus();
}

bool StyleModel::AttachStyleBank(const std::shared_ptr<const StyleBank>& bank,
                                 const std::string& digest) {
  if (bank->encoder_digest != stylizer_->style_encoder_digest() ||
      bank->statistics.shape[1] != 2 * info_.width)
    return false;
  bank_ = bank;
  info_.style_count = bank->size();
  info_.styles_digest = digest;
  return true;
}

absl::Status StyleModel::WarmUpExecutor(DeviceExecutor& executor) const {
  const RgbImage tile = GenerateSyntheticTissue({256, 256}, 0);
  ABSL_ASSIGN_OR_RETURN(const StyleStatistics statistics,
                        stylizer_->ComputeStyleStatistics(tile, executor));
  ABSL_ASSIGN_OR_RETURN(const TileSizes sizes,
                        stylizer_->ComputeTileSizes(tile.size, TileOptions().content_size));
  const int64_t pixel_count = sizes.GetMaxPixelCount();
  // In descending order, so that the smaller batches reuse the memory of the first.
  for (int64_t count = stylizer_->GetMaxBatchSize(sizes); count > 0; count /= 2) {
    executor.RunWithOomRetry(
        stylizer_.get(), count, pixel_count, [&](int64_t /*first_index*/, int64_t part_count) {
          const std::vector requests(part_count, Stylizer::Request{&tile, {statistics}});
          stylizer_->StylizeImages(requests, sizes, executor);
        });
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const StyleSettings>> StyleModel::CreateSettings(
    TileOptions& options, std::shared_ptr<ViewRenderer> renderer, MemoryBudget& budget) const {
  if (options.styles.empty() && !bank_) {
    return absl::FailedPreconditionError(
        absl::StrCat("model '", info_.name,
                     "' has no styles; send one (--style), or start the server with --styles"));
  }
  auto settings = std::make_shared<StyleSettings>(StyleSettings{
      .stylizer = stylizer_.get(),
      .bank = bank_.get(),
      .renderer = std::move(renderer),
      .alpha = static_cast<float>(options.alpha),
      .content_size = options.content_size,
      .output_size = options.output_size,
      .output_encoding = options.output_encoding,
  });
  const int64_t statistics_bytes = 2 * info_.width * int64_t{sizeof(float)};
  int64_t byte_count = 0;
  for (Tile& style : options.styles) {
    byte_count += std::ssize(style.bytes) + statistics_bytes;
    settings->request_styles.push_back(
        std::make_unique<RequestStyle>(std::move(style), statistics_cache_));
    settings->max_decoded_style_bytes = std::max(
        settings->max_decoded_style_bytes, settings->request_styles.back()->decoded_byte_count());
  }
  ABSL_ASSIGN_OR_RETURN(settings->request_styles_reservation, budget.ReserveBytes(byte_count));
  return settings;
}

absl::StatusOr<std::unique_ptr<TaskFactory>> StyleModel::CreateTaskFactory(
    RequestOptions request, const RequestContext& context) const {
  auto& options = std::get<TileOptions>(request);
  ABSL_RETURN_IF_ERROR(ValidateTileOptions(options, std::array{options.view}));
  ABSL_ASSIGN_OR_RETURN(auto renderer, ViewRenderer::Create(options, context));
  ABSL_ASSIGN_OR_RETURN(auto settings,
                        CreateSettings(options, std::move(renderer), context.budget));
  return std::make_unique<StyleTaskFactory>(std::move(settings), options.view);
}

void StyleModel::RunBatch(std::span<Task* const> tasks, DeviceExecutor& executor) const {
  RunTileAndChunkTasks(tasks, executor, [&](std::span<Task* const> tile_tasks) {
    StyleTask::RunBatch(DowncastTasks<StyleTask>(tile_tasks), executor);
  });
}

}  // namespace slideaug
