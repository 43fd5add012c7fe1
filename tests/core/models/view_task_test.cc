#include "core/models/views/view_task.h"

#include <ATen/ops/equal.h>

#include "absl/strings/str_join.h"
#include "core/io/images/synthetic.h"
#include "core/models/views/pixel_chunks.h"
#include "core/runtime/aten.h"
#include "core/runtime/device.h"
#include "core/runtime/device_executor.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

constexpr uint64_t kFirstIndex = 5;

// Tissue, except for one blank tile, to which no normalisation applies.
at::Tensor CreateTiles(int tile_count, ImageSize size) {
  std::vector<at::Tensor> tiles;
  for (int index = 0; index < tile_count; ++index) {
    RgbImage image = GenerateSyntheticTissue({64, 64}, index, 1);
    tiles.push_back(at::from_blob(image.bytes.data(), {64, 64, 3}, at::kByte)
                        .narrow(0, 0, size.height)
                        .narrow(1, 0, size.width)
                        .clone());
  }
  tiles[1].fill_(250);
  return at::stack(tiles);
}

TileOptions CreateOptions(std::string_view view_text, int output_size = 0) {
  return {.output_size = output_size,
          .randomness = {.key = "tiles"},
          .view = RequireOk(View::FromText(view_text))};
}

std::unique_ptr<Task> CreateTask(const TileOptions& options, Chunk chunk) {
  const auto budget = std::make_shared<MemoryBudget>(1 << 20);
  const auto find_model = [](const std::string&, ModelKind) -> absl::StatusOr<const Model*> {
    return absl::NotFoundError("no models");
  };
  const auto factory = RequireOk(CreateViewTaskFactory(options, {7, *budget, find_model}));
  return RequireOk(factory->CreateTask(std::move(chunk)));
}

Buffer ViewAsBuffer(const at::Tensor& tensor, MemoryKind kind = MemoryKind::kHost) {
  return {{static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()}, kind, nullptr};
}

struct Rendering {
  at::Tensor tiles;  // On the host, in the layout of the input.
  std::vector<float> parameters;
};

// Sends each of the uint8 (N, H, W, 3) tiles as a TileChunk.
Rendering RenderSingleTiles(const TileOptions& options, const at::Tensor& tiles) {
  std::vector<at::Tensor> results;
  std::vector<float> parameters;
  for (int index = 0; index < tiles.size(0); ++index) {
    const Tile tile{.size = {static_cast<int>(tiles.size(2)), static_cast<int>(tiles.size(1))},
                    .bytes = std::string(ViewAsBuffer(tiles[index]).ToStringView())};
    const auto task = CreateTask(options, TileChunk{kFirstIndex + index, tile});
    RequireOk(task->Preprocess());
    auto& [encoding, size, bytes] = task->result.tile;
    results.push_back(at::from_blob(bytes.data(), {size.height, size.width, 3}, at::kByte).clone());
    parameters.append_range(task->result.parameters);
  }
  return {at::stack(results), parameters};
}

// The parameter is where the chunks are. With "cpu", the device's code runs on host memory.
class PixelViewTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "host") return;
    const absl::StatusOr<c10::Device> device = ResolveDevice(GetParam());
    if (!device.ok()) GTEST_SKIP() << device.status();
    executor_.emplace(*device, 1);
  }

  absl::StatusOr<Rendering> RenderChunks(const TileOptions& options, const at::Tensor& tiles,
                                         PixelFormat format = {}, int64_t chunk_size = 100) {
    const int height_axis = format.is_channels_first ? 2 : 1;
    const ImageSize size{static_cast<int>(tiles.size(height_axis + 1)),
                         static_cast<int>(tiles.size(height_axis))};
    const MemoryKind kind = executor_ ? MemoryKind::kDevice : MemoryKind::kHost;
    const at::Tensor device_tiles = executor_ ? tiles.to(executor_->device()) : tiles;
    std::vector<at::Tensor> results;
    std::vector<float> parameters;
    uint64_t first_index = kFirstIndex;
    for (const at::Tensor& input : device_tiles.split(chunk_size)) {
      const int64_t count = input.size(0);
      const at::Tensor output = at::full({input.numel() * 5}, 77, input.options());
      const auto task =
          CreateTask(options, PixelChunk{first_index, count, size, format,
                                         ViewAsBuffer(input, kind), ViewAsBuffer(output, kind)});
      ABSL_RETURN_IF_ERROR(RunTask(*task));
      std::vector<int64_t> shape = input.sizes().vec();
      shape[height_axis] = task->result.tile.size.height;
      shape[height_axis + 1] = task->result.tile.size.width;
      const int64_t value_count = task->result.rows.byte_count() / output.element_size();
      EXPECT_TRUE(output.slice(0, value_count).eq(77).all().item<bool>());
      results.push_back(output.slice(0, 0, value_count).view(shape).cpu());
      parameters.append_range(task->result.parameters);
      first_index += count;
    }
    return Rendering{at::cat(results), parameters};
  }

  absl::Status RunTask(Task& task) {
    ABSL_RETURN_IF_ERROR(task.result.status);
    ABSL_RETURN_IF_ERROR(task.Preprocess());
    if (executor_) {
      GetViewModel().RunBatch(std::array{&task}, *executor_);
      executor_->SynchronizeStream();
      ABSL_RETURN_IF_ERROR(task.result.status);
    }
    return task.Postprocess();
  }

  // A host chunk must equal single tiles. On a device, floating-point arithmetic may round the
  // other way for a fraction of the levels.
  void CompareWithSingleTiles(const TileOptions& options, ImageSize size, int max_error,
                              double max_mean_error) {
    SCOPED_TRACE(absl::StrCat(options.view.text(), " at ", size.width, " x ", size.height));
    const at::Tensor tiles = CreateTiles(6, size);
    const Rendering expected = RenderSingleTiles(options, tiles);
    const Rendering actual = RequireOk(RenderChunks(options, tiles));
    EXPECT_EQ(actual.parameters, expected.parameters);
    const at::Tensor errors = (actual.tiles.to(at::kFloat) - expected.tiles).abs();
    EXPECT_LE(errors.max().item<float>(), executor_ ? max_error : 0);
    EXPECT_LE(errors.mean().item<float>(), max_mean_error);
    EXPECT_TRUE(at::equal(RequireOk(RenderChunks(options, tiles, {}, 1)).tiles, actual.tiles));
  }

  std::optional<DeviceExecutor> executor_;
};

TEST_P(PixelViewTest, EachStepMatchesSingleTiles) {
  for (const ImageSize size : {ImageSize{64, 64}, {37, 21}, {1, 9}}) {
    for (const char* text : {"original", "rotation", "affine", "warp@zoom=0.25..4",
                             "blur@radius=0..4", "sharpness@factor=0..8", "colour"})
      CompareWithSingleTiles(CreateOptions(text), size, 0, 0);
    for (const char* text : {"hsv", "stain", "macenko", "reinhard"})
      CompareWithSingleTiles(CreateOptions(text), size, 1, 0.002);
    CompareWithSingleTiles(CreateOptions("elastic"), size, 2, 0.002);
  }
}

// Covers the ways in which steps share a pass. Later steps amplify a rounding difference.
TEST_P(PixelViewTest, RandomPipelinesMatchSingleTiles) {
  CompareWithSingleTiles(CreateOptions("composed"), {64, 64}, 4, 0.005);
  std::vector<std::string> steps = {"rotation", "elastic",   "affine",  "warp",
                                    "blur",     "sharpness", "colour",  "hsv",
                                    "hed",      "macenko",   "reinhard"};
  std::mt19937 generator(1);
  for (int index = 0; index < 40; ++index) {
    std::ranges::shuffle(steps, generator);
    std::vector<std::string> selection(steps.begin(), steps.begin() + 3);
    if (!std::ranges::contains(selection, "rotation")) selection[index % 3] = "rotation";
    const std::string text = absl::StrJoin(selection, index % 2 == 0 ? "+" : "@p=0.6+");
    CompareWithSingleTiles(CreateOptions(text), {31 + index % 2, 31 + index % 2}, 4, 0.02);
  }
}

TEST_P(PixelViewTest, RequestOptionsMatchSingleTiles) {
  TileOptions options = CreateOptions("rotation+blur");
  options.randomness.key.clear();
  CompareWithSingleTiles(options, {32, 32}, 0, 0);
  for (const int output_size : {7, 15, 22, 50})
    CompareWithSingleTiles(CreateOptions("rotation", output_size), {40, 30}, 1, 0.25);
  options = CreateOptions("reinhard");
  for (const double density : {0.6, 1.3}) {
    const at::Tensor tiles = CreateTiles(2, {32, 32});
    const at::Tensor previous = RequireOk(RenderChunks(options, tiles)).tiles;
    options.reference = Tile::Raw(GenerateSyntheticTissue({48, 48}, 9, density));
    CompareWithSingleTiles(options, {32, 32}, 1, 0.002);
    EXPECT_FALSE(at::equal(RequireOk(RenderChunks(options, tiles)).tiles, previous));
  }
}

TEST_P(PixelViewTest, FormatsConvertLikeThePythonClient) {
  const TileOptions options = CreateOptions("rotation");
  at::manual_seed(1);
  for (const auto& [dtype, scalar_type] : {std::pair{DType::kUInt8, at::kByte},
                                           {DType::kFloat16, at::kHalf},
                                           {DType::kBFloat16, at::kBFloat16},
                                           {DType::kFloat32, at::kFloat},
                                           {DType::kFloat64, at::kDouble}}) {
    const at::Tensor values = at::rand({3, 33, 33, 3}, at::kFloat);
    const at::Tensor tiles = (IsFloat(dtype) ? values * 1.4 - 0.2 : values * 255).to(scalar_type);
    const at::Tensor levels =
        IsFloat(dtype) ? (tiles.to(at::kFloat).clamp(0, 1) * 255).round().to(at::kByte) : tiles;
    at::Tensor expected = RenderSingleTiles(options, levels).tiles;
    if (IsFloat(dtype)) expected = expected.to(scalar_type) / 255;
    EXPECT_TRUE(at::equal(RequireOk(RenderChunks(options, tiles, {dtype})).tiles, expected));
    const at::Tensor planes = tiles.permute({0, 3, 1, 2}).contiguous();
    EXPECT_TRUE(at::equal(RequireOk(RenderChunks(options, planes, {dtype, true}, 2)).tiles,
                          expected.permute({0, 3, 1, 2})));
  }
}

TEST_P(PixelViewTest, InvalidTileFailsTheChunk) {
  for (const float value : {-0.26F, 1.26F, NAN, INFINITY}) {
    const at::Tensor tiles = at::zeros({4, 20, 20, 3}, at::kFloat);
    tiles[2][19][19][2] = value;
    EXPECT_THAT(RenderChunks(CreateOptions("hsv"), tiles, {DType::kFloat32}).status(),
                HasInvalidArgumentError("in tile 7"));
  }
  EXPECT_THAT(RenderChunks(CreateOptions("rotation@turns=1"), CreateTiles(2, {8, 6})).status(),
              HasInvalidArgumentError("turns must include 0 or 2"));
}

TEST_P(PixelViewTest, ChunkOfSeveralGroupsEqualsItsParts) {
  const TileOptions options = CreateOptions("rotation+colour");
  const at::Tensor tiles = at::randint(256, {4100, 2, 2, 3}, at::kByte);
  const Rendering whole = RequireOk(RenderChunks(options, tiles, {}, 4100));
  const Rendering parts = RequireOk(RenderChunks(options, tiles, {}, 1000));
  EXPECT_TRUE(at::equal(whole.tiles, parts.tiles));
  EXPECT_EQ(whole.parameters, parts.parameters);
}

INSTANTIATE_TEST_SUITE_P(Devices, PixelViewTest, testing::Values("host", "cpu", "cuda"),
                         [](const auto& info) { return info.param; });

TEST(PixelChunkTest, MalformedChunksAreRefused) {
  const Buffer memory = Buffer::Allocate(1000);
  const PixelChunk valid{
      0, 2, {4, 3}, {DType::kFloat32}, memory.Slice(0, 288), memory.Slice(288, 288)};
  const auto expect_error = [&](auto modify_chunk, const std::string& message) {
    PixelChunk chunk = valid;
    modify_chunk(chunk);
    EXPECT_THAT(CreateTask(CreateOptions("blur"), chunk)->result.status,
                HasInvalidArgumentError(message));
  };
  RequireOk(CreateTask(CreateOptions("blur"), valid)->result.status);
  expect_error([](PixelChunk& chunk) { chunk.tile_count = 0; }, "tiles; got 0");
  expect_error([](PixelChunk& chunk) { chunk.tile_count += int64_t{1} << 60; }, "1 to 1048576");
  expect_error([](PixelChunk& chunk) { chunk.tile_count = 3; }, "432 bytes; got 288");
  expect_error([](PixelChunk& chunk) { chunk.size = {-4, -3}; }, "must be positive");
  expect_error([](PixelChunk& chunk) { chunk.size = {INT32_MAX, INT32_MAX}; }, "megapixels");
  expect_error([](PixelChunk& chunk) { chunk.format.dtype = DType::kInt32; }, "got int32");
  expect_error([&](PixelChunk& chunk) { chunk.output = memory.Slice(288, 287); }, "at least 288");
  expect_error([&](PixelChunk& chunk) { chunk.output = memory.Slice(284, 288); }, "overlap");
  expect_error([&](PixelChunk& chunk) { chunk.output = memory.Slice(290, 288); }, "multiples of 4");
  expect_error(
      [](PixelChunk& chunk) { chunk.output = {chunk.output.GetBytes(), MemoryKind::kDevice, {}}; },
      "must be on the host");
}

}  // namespace
}  // namespace slideaug
