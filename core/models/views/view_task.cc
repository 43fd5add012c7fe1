#include "core/models/views/view_task.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "core/io/images/tile_codec.h"
#include "core/io/images/transforms.h"
#include "core/models/style/geometry.h"
#include "core/models/tile_options.h"
#include "core/models/views/device_views.h"
#include "core/models/views/pixel_chunks.h"
#include "core/transforms/pixels/scratch_image.h"

namespace slideaug {
namespace {

struct ViewSettings {
  absl::StatusOr<ImageSize> ComputeOutputSize(ImageSize input_size) const {
    if (output_size == 0) return input_size;
    return ScaleToShortSide(input_size, output_size);
  }

  View view;
  int output_size;
  ImageEncoding output_encoding;
  std::shared_ptr<ViewRenderer> renderer;
};

class TileViewTask final : public Task {
 public:
  TileViewTask(ViewSettings settings, TileChunk chunk)
      : settings_(std::move(settings)), tile_(std::move(chunk.tile)) {
    result.first_index = chunk.index;
    result.status = ComputeByteCount();
  }

  absl::Status Preprocess() override {
    ABSL_ASSIGN_OR_RETURN(RgbImage image, DecodeTile(std::move(tile_)));
    ABSL_ASSIGN_OR_RETURN(const ImageSize output_size, settings_.ComputeOutputSize(image.size));
    ViewRenderer& renderer = *settings_.renderer;
    const uint64_t random_key = renderer.DeriveTileKey(image);
    ABSL_ASSIGN_OR_RETURN(result.parameters, renderer.RenderView(settings_.view, random_key,
                                                                 result.first_index, image));
    ABSL_ASSIGN_OR_RETURN(result.tile, EncodeTile(ResizeImage(std::move(image), output_size),
                                                  settings_.output_encoding));
    return absl::OkStatus();
  }

 private:
  absl::Status ComputeByteCount() {
    byte_count = std::ssize(tile_.bytes);
    ABSL_ASSIGN_OR_RETURN(const ImageSize input_size, ReadTileSize(tile_));
    ABSL_ASSIGN_OR_RETURN(const ImageSize output_size, settings_.ComputeOutputSize(input_size));
    byte_count += output_size.pixels() * 3;
    return absl::OkStatus();
  }

  const ViewSettings settings_;
  Tile tile_;
};

// A device processes a chunk in groups of tiles, which bounds its temporary memory.
constexpr int64_t kMaxGroupPixelCount = 16 << 20;
constexpr int64_t kMaxGroupTileCount = 4096;

class PixelViewTask final : public Task {
 public:
  PixelViewTask(ViewSettings settings, PixelChunk chunk)
      : settings_(std::move(settings)), chunk_(std::move(chunk)) {
    result.first_index = chunk_.first_index;
    result.item_count = chunk_.tile_count;
    result.status = ValidateChunk();
  }

  bool NeedsPreprocessing() const override { return !chunk_.input.is_on_device(); }

  absl::Status Preprocess() override {
    if (!NeedsPreprocessing()) return absl::OkStatus();
    AllocateResults();
    for (int64_t tile_index = 0; tile_index < chunk_.tile_count; ++tile_index)
      ABSL_RETURN_IF_ERROR(RenderHostTile(tile_index));
    return absl::OkStatus();
  }

  absl::Status RunOnDevice(DeviceExecutor& executor) {
    if (NeedsPreprocessing()) return absl::OkStatus();
    AllocateResults();
    const int64_t pixel_count = std::max(chunk_.size.pixels(), result.tile.size.pixels());
    const int64_t group_size =
        std::clamp<int64_t>(kMaxGroupPixelCount / pixel_count, 1, kMaxGroupTileCount);
    absl::Status status;
    for (int64_t group_start = 0; group_start < chunk_.tile_count; group_start += group_size) {
      executor.RunWithOomRetry(
          &GetViewModel(), std::min(group_size, chunk_.tile_count - group_start), pixel_count,
          [&](int64_t first_index, int64_t count) {
            if (status.ok()) status = RenderDeviceTiles(group_start + first_index, count, executor);
          });
    }
    return status;
  }

  absl::Status Postprocess() override { return readback_.RunCallbacks(); }

 private:
  absl::Status ValidateChunk() {
    ABSL_RETURN_IF_ERROR(ValidatePixelChunk(chunk_));
    if (settings_.output_encoding != ImageEncoding::kRgb) {
      return MakeInvalidArgumentError(
          "the output encoding must be raw RGB for a batch of raw tiles; got PNG or JPEG");
    }
    ABSL_ASSIGN_OR_RETURN(result.tile.size, settings_.ComputeOutputSize(chunk_.size));
    ABSL_ASSIGN_OR_RETURN(
        result.rows, SliceChunkOutput(chunk_, GetTileByteCount(result.tile.size, chunk_.format)));
    byte_count = chunk_.tile_count * (settings_.view.CountParameters() * int64_t{sizeof(float)} +
                                      int64_t{sizeof(int64_t)});
    return absl::OkStatus();
  }

  void AllocateResults() {
    result.parameters.resize(chunk_.tile_count * settings_.view.CountParameters());
    result.style_indices.resize(chunk_.tile_count);
  }

  // Whether the steps can write to the chunk's output.
  bool HasDirectOutput() const {
    return chunk_.format == PixelFormat() && result.tile.size == chunk_.size;
  }

  // Stores the tile's parameters in the result, to which the returned steps refer.
  std::vector<SelectedStep> DrawSteps(int64_t tile_index, uint64_t random_key) {
    const std::vector<float> values =
        DrawViewParameters(settings_.view, random_key, chunk_.first_index + tile_index,
                           {.is_square = chunk_.size.width == chunk_.size.height});
    const std::span parameters =
        std::span(result.parameters).subspan(tile_index * values.size(), values.size());
    std::ranges::copy(values, parameters.begin());
    return ListSelectedSteps(settings_.view, parameters);
  }

  absl::Status RenderHostTile(int64_t tile_index) {
    const auto view_tile = [&](const Buffer& buffer) -> PixelSpan {
      return {reinterpret_cast<uint8_t*>(GetTileData(chunk_, buffer, chunk_.size, tile_index)),
              chunk_.size};
    };
    ScratchImage input(chunk_.size);
    const bool has_direct_input = chunk_.format == PixelFormat();
    const PixelSpan source = has_direct_input ? view_tile(chunk_.input) : input.GetPixels();
    if (!has_direct_input) {
      ABSL_RETURN_IF_ERROR(ReadChunkTile(chunk_, tile_index, source));
    }

    ViewRenderer& renderer = *settings_.renderer;
    const uint64_t random_key = settings_.view.IsRandom() ? renderer.DeriveTileKey(source) : 0;
    const std::vector<SelectedStep> steps = DrawSteps(tile_index, random_key);
    if (HasDirectOutput()) return renderer.ApplySteps(steps, source, view_tile(chunk_.output));

    ScratchImage output(chunk_.size);
    ABSL_RETURN_IF_ERROR(renderer.ApplySteps(steps, source, output.GetPixels()));
    if (result.tile.size == chunk_.size) {
      WriteChunkTile(output.GetPixels(), chunk_, tile_index);
    } else {
      const RgbImage image = ResizeImage(output.GetPixels().ToImage(), result.tile.size);
      WriteChunkTile(image, chunk_, tile_index);
    }
    return absl::OkStatus();
  }

  absl::Status RenderDeviceTiles(int64_t first_index, int64_t count, DeviceExecutor& executor) {
    ViewRenderer& renderer = *settings_.renderer;
    const at::Tensor source = ReadChunkPixels(chunk_, first_index, count, executor, readback_);
    const std::vector<uint64_t> random_keys = settings_.view.IsRandom()
                                                  ? DeriveTileKeys(renderer, source, executor)
                                                  : std::vector<uint64_t>(count);
    std::vector<std::vector<SelectedStep>> steps(count);
    for (int64_t index = 0; index < count; ++index)
      steps[index] = DrawSteps(first_index + index, random_keys[index]);
    at::Tensor output;
    if (HasDirectOutput()) {
      output = ViewChunkPixels(chunk_, chunk_.output, chunk_.size, first_index, count,
                               executor.device());
    }
    ABSL_ASSIGN_OR_RETURN(output, ApplyStepsOnDevice(renderer, settings_.view, steps, source,
                                                     executor, readback_, output));
    if (!HasDirectOutput())
      WriteChunkPixels(ResizeTiles(output, result.tile.size), chunk_, first_index);
    return absl::OkStatus();
  }

  const ViewSettings settings_;
  const PixelChunk chunk_;
  DeviceReadback readback_;
};

class ViewTaskFactory final : public TaskFactory {
 public:
  explicit ViewTaskFactory(ViewSettings settings) : settings_(std::move(settings)) {}

  absl::StatusOr<std::unique_ptr<Task>> CreateTask(Chunk chunk) override {
    if (auto* pixels = std::get_if<PixelChunk>(&chunk))
      return std::make_unique<PixelViewTask>(settings_, std::move(*pixels));
    ABSL_ASSIGN_OR_RETURN(TileChunk tile, GetChunkAs<TileChunk>(std::move(chunk)));
    return std::make_unique<TileViewTask>(settings_, std::move(tile));
  }

 private:
  const ViewSettings settings_;
};

class ViewModel final : public Model {
 public:
  const ModelInfo& GetInfo() const override { return GetViewInfo(View::kOriginal); }

  absl::Status WarmUpExecutor(DeviceExecutor& /*executor*/) const override {
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<TaskFactory>> CreateTaskFactory(
      RequestOptions request, const RequestContext& context) const override {
    return CreateViewTaskFactory(std::get<TileOptions>(std::move(request)), context);
  }

  void RunBatch(std::span<Task* const> tasks, DeviceExecutor& executor) const override {
    for (Task* task : tasks) {
      auto* pixel_task = dynamic_cast<PixelViewTask*>(task);
      if (pixel_task == nullptr || !task->result.status.ok()) continue;
      task->result.status = ConvertExceptionsToStatus(
          absl::StatusCode::kInternal, [&] { return pixel_task->RunOnDevice(executor); });
    }
  }
};

}  // namespace

const Model& GetViewModel() {
  static constinit const ViewModel model;
  return model;
}

const ModelInfo& GetViewInfo(const View& view) {
  static constexpr auto create_info = [](std::string_view name) {
    return ModelInfo{.name = std::string(name),
                     .kind = ModelKind::kStyle,
                     .architecture = "view",
                     .device = "cpu",
                     .precision = "fp32"};
  };
  static const ModelInfo original_info = create_info(View::kOriginal.text());
  static const ModelInfo composed_info = create_info("composed");
  static const auto step_infos = ListStepInfos() | std::views::transform(&StepInfo::name) |
                                 std::views::transform(create_info) |
                                 std::ranges::to<std::vector>();
  if (view.steps().empty()) return original_info;
  if (view.steps().size() > 1) return composed_info;
  return step_infos.at(std::to_underlying(view.steps()[0].kind));
}

absl::StatusOr<std::unique_ptr<TaskFactory>> CreateViewTaskFactory(TileOptions options,
                                                                   const RequestContext& context) {
  ABSL_RETURN_IF_ERROR(ValidateTileOptions(options, std::array{options.view}));
  ABSL_ASSIGN_OR_RETURN(auto renderer, ViewRenderer::Create(options, context));
  return std::make_unique<ViewTaskFactory>(ViewSettings{
      options.view, options.output_size, options.output_encoding, std::move(renderer)});
}

}  // namespace slideaug
