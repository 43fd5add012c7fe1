#include "core/models/encoders/encoder_model.h"

#include <algorithm>
#include <map>

#include "core/base/status.h"
#include "core/io/images/synthetic.h"
#include "core/models/encoders/embed_chunk_task.h"
#include "core/models/encoders/encoder.h"
#include "core/models/pixel_chunk_task.h"
#include "core/models/style/style_model.h"
#include "core/models/tile_options.h"

namespace slideaug {
namespace {

constexpr size_t kMaxViewCount = 32;

std::vector<EmbedSettings::RepeatedView> NumberRepetitions(std::span<const View> views) {
  std::map<View, int> occurrence_counts;
  std::vector<EmbedSettings::RepeatedView> repeated_views;
  for (const View& view : views) repeated_views.push_back({view, occurrence_counts[view]++});
  return repeated_views;
}

class EmbedTaskFactory final : public TaskFactory {
 public:
  EmbedTaskFactory(EmbedSettings settings, const ModelInfo* style_model)
      : settings_(std::make_shared<const EmbedSettings>(std::move(settings))),
        style_model_(style_model) {}

  absl::StatusOr<std::unique_ptr<Task>> CreateTask(Chunk chunk) override {
    if (auto* pixels = std::get_if<PixelChunk>(&chunk))
      return CreateEmbedChunkTask(settings_, std::move(*pixels));
    ABSL_ASSIGN_OR_RETURN(TileChunk tile_chunk, GetChunkAs<TileChunk>(std::move(chunk)));
    return std::make_unique<EmbedTask>(settings_, std::move(tile_chunk));
  }

  void FillSessionInfo(SessionInfo& info) const override { info.style_model = style_model_; }

 private:
  const std::shared_ptr<const EmbedSettings> settings_;
  const ModelInfo* const style_model_;
};

class EncoderModel final : public Model {
 public:
  EncoderModel(ModelInfo info, std::unique_ptr<const Encoder> encoder)
      : info_(std::move(info)), encoder_(std::move(encoder)) {}

  const ModelInfo& GetInfo() const override { return info_; }

  absl::Status WarmUpExecutor(DeviceExecutor& executor) const override {
    const EncoderInput input = encoder_->TransformInput(GenerateSyntheticTissue({256, 256}, 0));
    // In descending order, so that the smaller batches reuse the memory of the first.
    for (int64_t count = encoder_->GetMaxBatchSize(); count > 0; count /= 2) {
      executor.RunWithOomRetry(encoder_.get(), count, /*item_cost=*/1,
                               [&](int64_t /*first_index*/, int64_t part_count) {
                                 encoder_->EncodeImages(std::vector(part_count, &input), executor);
                               });
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<TaskFactory>> CreateTaskFactory(
      RequestOptions request, const RequestContext& context) const override {
    auto& [encoder_name, views, options] = std::get<EmbedOptions>(request);
    if (views.empty() || views.size() > kMaxViewCount) {
      return MakeInvalidArgumentError("views must have 1 to ", kMaxViewCount, " elements; got ",
                                      views.size());
    }
    options.output_size = 0;
    options.output_encoding = ImageEncoding::kRgb;
    const bool uses_style = std::ranges::any_of(views, &View::HasStyle);
    ABSL_RETURN_IF_ERROR(ValidateTileOptions(options, views));

    EmbedSettings settings{.encoder = encoder_.get(), .views = NumberRepetitions(views)};
    ABSL_ASSIGN_OR_RETURN(settings.renderer, ViewRenderer::Create(options, context));
    const Model* style_model = nullptr;
    if (uses_style) {
      ABSL_ASSIGN_OR_RETURN(style_model, context.find_model(options.model, ModelKind::kStyle));
      ABSL_ASSIGN_OR_RETURN(settings.style,
                            dynamic_cast<const StyleModel&>(*style_model)
                                .CreateSettings(options, settings.renderer, context.budget));
    }
    return std::make_unique<EmbedTaskFactory>(std::move(settings),
                                              uses_style ? &style_model->GetInfo() : nullptr);
  }

  void RunBatch(std::span<Task* const> tasks, DeviceExecutor& executor) const override {
    RunTileAndChunkTasks(tasks, executor, [&](std::span<Task* const> tile_tasks) {
      EmbedTask::RunBatch(DowncastTasks<EmbedTask>(tile_tasks), executor);
    });
  }

 private:
  const ModelInfo info_;
  const std::unique_ptr<const Encoder> encoder_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> CreateEncoderModel(const EncoderConfig& config,
                                                          std::string_view precision,
                                                          DeviceExecutor& executor) {
  ABSL_ASSIGN_OR_RETURN(auto encoder, Encoder::Create(config, precision, executor));
  ModelInfo info{.name = encoder->name(),
                 .kind = ModelKind::kEncoder,
                 .architecture = encoder->architecture(),
                 .digest = encoder->digest(),
                 .provenance = encoder->DescribeInput(),
                 .device = executor.device().str(),
                 .precision = std::string(GetPrecisionName(encoder->placement())),
                 .width = encoder->width()};
  return std::make_unique<EncoderModel>(std::move(info), std::move(encoder));
}

}  // namespace slideaug
