// Compares a PixelChunk with one TileChunk for each of its tiles. On the CPU, host memory that is
// labelled as device memory exercises the device path.

#include "core/io/images/synthetic.h"
#include "core/models/model_factory.h"
#include "core/ops/images.h"
#include "core/runtime/aten.h"
#include "core/runtime/device.h"
#include "tests/support/fixtures.h"
#include "tests/support/small_resnet.h"

namespace slideaug {
namespace {

constexpr ImageSize kTileSize = {48, 40};
constexpr int64_t kTileCount = 11;
constexpr uint64_t kFirstIndex = 100;

struct MemoryCase {
  std::string device;
  MemoryKind memory_kind;
};

class PixelChunkTaskTest : public testing::TestWithParam<MemoryCase> {
 protected:
  void SetUp() override {
    const absl::StatusOr<c10::Device> device = ResolveDevice(GetParam().device);
    if (!device.ok()) GTEST_SKIP() << device.status().message();
    executor_.emplace(*device, 2);
    style_model_ = RequireOk(CreateModel({GetTestStyleModelPath(), "fp32"}, *executor_));
    for (int i = 0; i < kTileCount; ++i) tiles_.push_back(GenerateSyntheticTissue(kTileSize, i));
  }

  void LoadStudent(const std::string& precision) {
    const Path directory = std::filesystem::read_symlink("/proc/self/exe").parent_path();
    style_model_ = RequireOk(
        CreateModel({directory / "../share/slideaug/strap.safetensors", precision}, *executor_));
  }

  static TileOptions MakeOptions(const std::string& view, const std::string& key = "slide") {
    return {.content_size = 64,
            .styles = {Tile::Raw(GenerateSyntheticPainting({32, 32}, 0)),
                       Tile::Raw(GenerateSyntheticPainting({32, 32}, 1))},
            .randomness = {.key = key},
            .view = RequireOk(View::FromText(view))};
  }

  std::unique_ptr<TaskFactory> CreateFactory(const Model& model, RequestOptions request) {
    const auto find_model = [&](const std::string& /*name*/, ModelKind /*kind*/) {
      return absl::StatusOr<const Model*>(style_model_.get());
    };
    return RequireOk(model.CreateTaskFactory(std::move(request), {1, *budget_, find_model}));
  }

  ChunkResult RunChunk(const Model& model, const RequestOptions& request, Chunk chunk) {
    const std::unique_ptr<Task> task =
        RequireOk(CreateFactory(model, request)->CreateTask(std::move(chunk)));
    absl::Status& status = task->result.status;
    if (task->NeedsPreprocessing()) status.Update(task->Preprocess());
    if (status.ok()) model.RunBatch(std::array{task.get()}, *executor_);
    executor_->SynchronizeStream();
    if (status.ok()) status = task->Postprocess();
    return std::move(task->result);
  }

  // Concatenates the results of one TileChunk for each tile.
  std::pair<std::string, ChunkResult> RunTileChunks(const Model& model,
                                                    const RequestOptions& request) {
    std::string bytes;
    ChunkResult combined;
    for (const auto& [index, tile] : std::views::enumerate(tiles_)) {
      const ChunkResult result =
          RunChunk(model, request, TileChunk{kFirstIndex + index, Tile::Raw(tile)});
      RequireOk(result.status);
      absl::StrAppend(&bytes, result.tile.bytes, result.rows.ToStringView());
      combined.tile.size = result.tile.size;
      combined.parameters.append_range(result.parameters);
      combined.style_indices.push_back(result.style_index);
    }
    return {bytes, combined};
  }

  bool is_device_memory() const { return GetParam().memory_kind == MemoryKind::kDevice; }

  Buffer ToBuffer(const at::Tensor& tensor) const {
    const auto owner = std::make_shared<at::Tensor>(
        tensor.contiguous().to(is_device_memory() ? executor_->device() : c10::kCPU));
    return {{static_cast<std::byte*>(owner->data_ptr()), owner->nbytes()},
            GetParam().memory_kind,
            owner};
  }

  std::string ReadBuffer(const Buffer& buffer) const {
    const at::Tensor bytes =
        at::from_blob(
            buffer.GetBytes().data(), {buffer.byte_count()},
            at::device(is_device_memory() ? executor_->device() : c10::kCPU).dtype(at::kByte))
            .cpu();
    return {static_cast<const char*>(bytes.data_ptr()), bytes.nbytes()};
  }

  at::Tensor StackTiles() const {
    return at::cat(tiles_ | std::views::transform(ViewImageAsTensor) |
                   std::ranges::to<std::vector>());
  }

  PixelChunk MakeChunk(const at::Tensor& pixels, PixelFormat format = {}) const {
    return {kFirstIndex, pixels.size(0),   kTileSize,
            format,      ToBuffer(pixels), ToBuffer(at::zeros({1 << 20}, at::kByte))};
  }

  // A GPU selects kernels by batch size, and its views round differently from the host's.
  void ExpectSamePixels(const std::string& actual, const std::string& expected,
                        bool has_other_steps) const {
    ASSERT_EQ(actual.size(), expected.size());
    if (executor_->device().is_cuda() || (has_other_steps && is_device_memory())) {
      EXPECT_GT(ComputePsnr(actual, expected), 45);
    } else {
      EXPECT_TRUE(actual == expected);
    }
  }

  std::shared_ptr<MemoryBudget> budget_ = std::make_shared<MemoryBudget>(1 << 30);
  std::optional<DeviceExecutor> executor_;
  std::unique_ptr<Model> style_model_;
  std::vector<RgbImage> tiles_;
};

TEST_P(PixelChunkTaskTest, StylizedChunkEqualsTileChunks) {
  for (const auto& [view, key, output_size] :
       {std::tuple{"style", "", 0},
        {"style@p=0.5@alpha=0.2..1", "slide", 0},
        {"stain@p=0.7+style@p=0.5+hsv@p=0.7", "slide", 24}}) {
    SCOPED_TRACE(view);
    TileOptions options = MakeOptions(view, key);
    options.output_size = output_size;
    const auto [expected_bytes, expected] = RunTileChunks(*style_model_, options);
    const ChunkResult actual = RunChunk(*style_model_, options, MakeChunk(StackTiles()));
    RequireOk(actual.status);
    EXPECT_EQ(actual.first_index, kFirstIndex);
    EXPECT_EQ(actual.item_count, kTileCount);
    EXPECT_EQ(actual.tile.size, expected.tile.size);
    EXPECT_EQ(actual.parameters, expected.parameters);
    EXPECT_EQ(actual.style_indices, expected.style_indices);
    EXPECT_THAT(actual.style_indices, testing::IsSupersetOf({0, 1}));
    ExpectSamePixels(ReadBuffer(actual.rows), expected_bytes, output_size != 0);
  }
}

// On a GPU, the first two calls run eagerly and the others replay a graph.
TEST_P(PixelChunkTaskTest, StudentGivesEqualResultsOnRepeatedCalls) {
  LoadStudent(executor_->device().is_cuda() ? "fp16" : "fp32");
  TileOptions options = MakeOptions("style");
  options.styles.resize(1);
  const std::string expected = RunTileChunks(*style_model_, options).first;
  const auto stylize = [&](const at::Tensor& pixels) {
    const ChunkResult result = RunChunk(*style_model_, options, MakeChunk(pixels));
    RequireOk(result.status);
    return ReadBuffer(result.rows);
  };
  const std::string first_result = stylize(StackTiles());
  ExpectSamePixels(first_result, expected, /*has_other_steps=*/false);
  for (int call = 0; call < 2; ++call) {
    EXPECT_FALSE(stylize(StackTiles().flip(0)) == first_result);
    EXPECT_TRUE(stylize(StackTiles()) == first_result);
  }
}

TEST_P(PixelChunkTaskTest, EmbeddedChunkEqualsTileChunks) {
  const auto encoder = RequireOk(CreateModel(
      {EncoderConfig{.name = WriteSmallResNet(), .input_size = 32}, "fp32"}, *executor_));
  const EmbedOptions options{
      .views = RequireOk(FindViews({{"original", "2xstyle@p=0.6", "rotation"}})),
      .tiles = MakeOptions("style")};
  const auto [expected_bytes, expected] = RunTileChunks(*encoder, options);
  const at::Tensor float_pixels = StackTiles().permute({0, 3, 1, 2}).to(at::kFloat) / 255;
  const ChunkResult actual =
      RunChunk(*encoder, options, MakeChunk(float_pixels, {DType::kFloat32, true}));
  RequireOk(actual.status);
  EXPECT_EQ(actual.parameters, expected.parameters);
  const at::Tensor features = at::tensor(ToFloats(DType::kFloat32, ReadBuffer(actual.rows)));
  const at::Tensor expected_features = at::tensor(ToFloats(DType::kFloat32, expected_bytes));
  ASSERT_EQ(features.numel(), kTileCount * 4 * encoder->GetInfo().width);
  EXPECT_LE((features - expected_features).abs().max().item<float>(),
            executor_->device().is_cuda() ? 1e-3 : 1e-5);
}

TEST_P(PixelChunkTaskTest, NonFiniteInputFailsWithItsTileIndex) {
  const at::Tensor pixels = StackTiles().to(at::kFloat) / 255;
  pixels[7][3][2].fill_(NAN);
  EXPECT_THAT(
      RunChunk(*style_model_, MakeOptions("style"), MakeChunk(pixels, {DType::kFloat32})).status,
      HasInvalidArgumentError("107"));
}

TEST_P(PixelChunkTaskTest, RejectsShortOutputAndEncodedOutput) {
  PixelChunk chunk = MakeChunk(StackTiles());
  TileOptions options = MakeOptions("style");
  options.output_encoding = ImageEncoding::kPng;
  EXPECT_THAT(CreateFactory(*style_model_, options)->CreateTask(chunk).status(),
              HasInvalidArgumentError("output encoding"));
  chunk.output = chunk.output.Slice(0, chunk.input.byte_count() - 1);
  EXPECT_THAT(CreateFactory(*style_model_, MakeOptions("style"))->CreateTask(chunk).status(),
              HasInvalidArgumentError("output"));
}

TEST_P(PixelChunkTaskTest, HostChunkBatchesWithTilesAndDeviceChunkRunsAlone) {
  const auto factory = CreateFactory(*style_model_, MakeOptions("style"));
  const auto create_task = [&](Chunk chunk) {
    std::unique_ptr<Task> task = RequireOk(factory->CreateTask(std::move(chunk)));
    if (task->NeedsPreprocessing()) RequireOk(task->Preprocess());
    return task;
  };
  const auto chunk_task = create_task(MakeChunk(StackTiles()));
  const auto tile_task = create_task(TileChunk{0, Tile::Raw(tiles_[0])});
  const auto other_size_task =
      create_task(TileChunk{0, Tile::Raw(GenerateSyntheticTissue({32, 32}, 0))});
  EXPECT_EQ(chunk_task->CanBatchWith(*create_task(MakeChunk(StackTiles()))), !is_device_memory());
  EXPECT_EQ(chunk_task->CanBatchWith(*tile_task), !is_device_memory());
  EXPECT_EQ(tile_task->CanBatchWith(*chunk_task), !is_device_memory());
  EXPECT_FALSE(other_size_task->CanBatchWith(*chunk_task));
}

INSTANTIATE_TEST_SUITE_P(
    Devices, PixelChunkTaskTest,
    testing::Values(MemoryCase{"cpu", MemoryKind::kHost}, MemoryCase{"cpu", MemoryKind::kDevice},
                    MemoryCase{"cuda", MemoryKind::kHost}, MemoryCase{"cuda", MemoryKind::kDevice}),
    [](const auto& test) {
      return test.param.device +
             (test.param.memory_kind == MemoryKind::kHost ? "_host" : "_device");
    });

}  // namespace
}  // namespace slideaug
