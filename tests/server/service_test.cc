// Tests the C++ client with a real server over each transport, on a GPU if one is present.

#include <future>
#include <set>

#include "client/cpp/client.h"
#include "core/io/bags/synthetic.h"
#include "core/io/images/codec.h"
#include "core/io/images/synthetic.h"
#include "core/io/images/tile_codec.h"
#include "server/server.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

using absl::StatusCode;

absl::StatusOr<Array> AugmentBag(const Client& client, Array bag,
                                 const BagOptions& options = {.randomness = {.seed = 1}}) {
  ABSL_RETURN_IF_ERROR(client
                           .AugmentBag({bag.dtype, bag.shape[0], bag.shape[1], bag.bytes.data()},
                                       bag.bytes.data(), options)
                           .status());
  return bag;
}

Array GenerateBag(int64_t row_count, uint64_t slide_index = 1) {
  return GenerateSyntheticFeatures(row_count, kTestWidth, slide_index);
}

TileOptions MakeSmallTileOptions() {
  return {.content_size = 64,
          .styles = {Tile::Raw(GenerateSyntheticPainting({40, 30}, 0)),
                     Tile::Raw(GenerateSyntheticPainting({30, 40}, 1))},
          .randomness = {.seed = 1}};
}

std::vector<StylizedTile> StylizeTiles(const Client& client, const std::vector<Tile>& tiles,
                                       const TileOptions& options, uint64_t first_index = 0) {
  std::vector<StylizedTile> results;
  uint64_t next_index = first_index;
  const auto source = [&] {
    return next_index < tiles.size() ? std::optional(IndexedTile{next_index, tiles[next_index++]})
                                     : std::nullopt;
  };
  const auto sink = [&](StylizedTile tile) {
    results.push_back(std::move(tile));
    return absl::OkStatus();
  };
  RequireOk(client.StylizeTiles(source, sink, options));
  return results;
}

class ServiceTest : public testing::TestWithParam<std::string> {
 protected:
  ServiceTest() {
    const std::string listen_address = GetParam() == "unix"
                                           ? "unix:" + (CreateTempDirectory() / "socket").string()
                                           : "127.0.0.1:0";
    server_ = RequireOk(
        Server::Start({.engine = {.model_paths = {GetTestDenoiserPath(), GetTestStyleModelPath()},
                                  .precision = "fp32"},
                       .listen_address = listen_address}));
  }

  Client CreateClient(const ClientOptions& options = {}) const {
    return GetParam() == "memory" ? Client(server_->CreateInProcessChannel(), options)
                                  : Client(server_->address(), options);
  }

  std::unique_ptr<Server> server_;
};

TEST_P(ServiceTest, SeedDeterminesResultForAnyChunkSizeAndConnectionCount) {
  const Array bag = GenerateBag(25'000);
  const Array expected = RequireOk(AugmentBag(Client(server_->CreateInProcessChannel()), bag));
  const double displacement = ComputeL2Distance(expected, bag);
  EXPECT_GT(displacement, 100);
  for (const ClientOptions& options :
       {ClientOptions{},
        {.connections = 1, .chunk_bytes = 7001, .shared_memory = false},
        {.chunk_bytes = 1 << 30, .shared_memory = false}}) {
    EXPECT_LT(ComputeL2Distance(RequireOk(AugmentBag(CreateClient(options), bag)), expected),
              1e-4 * displacement)
        << options.chunk_bytes;
  }
}

// Two device contexts on the CPU take the role of two GPUs.
TEST(MultiDeviceTest, MatchesSingleDevice) {
  const auto start_server = [](const std::string& devices) {
    return RequireOk(
        Server::Start({.engine = {.model_paths = {GetTestDenoiserPath()}, .device = devices}}));
  };
  const std::unique_ptr<Server> two_device_server = start_server("cpu,cpu");
  const Array bag = GenerateBag(3000);
  const std::unique_ptr<Server> one_device_server = start_server("cpu");
  const Array expected =
      RequireOk(AugmentBag(Client(one_device_server->CreateInProcessChannel()), bag));
  // At the default precision, where rounding to int8 would magnify any dependence on the batch.
  for (const int64_t chunk_bytes : {1 << 20, 7001, 300}) {
    EXPECT_LT(ComputeL2Distance(
                  RequireOk(AugmentBag(Client(two_device_server->CreateInProcessChannel(),
                                              {.chunk_bytes = chunk_bytes, .shared_memory = false}),
                                       bag)),
                  expected),
              1e-4 * ComputeL2Distance(expected, bag));
  }
}

TEST_P(ServiceTest, ConcurrentCallsAreIsolated) {
  const Array bag = GenerateBag(300);
  const Array expected = RequireOk(AugmentBag(CreateClient(), bag));
  std::vector<std::future<absl::StatusOr<Array>>> calls;
  for (int i = 0; i < 24; ++i) {
    Array call_bag = i % 3 == 1 ? GenerateBag(10 + i, i) : bag;
    if (i % 3 == 2) call_bag.As<float>()[kTestWidth * 123 + 4] = i % 2 == 0 ? NAN : INFINITY;
    calls.push_back(std::async(std::launch::async,
                               [call_bag, client = CreateClient({.chunk_bytes = 1 + 500 * i,
                                                                 .shared_memory = i % 2 == 0})] {
                                 return AugmentBag(client, call_bag);
                               }));
  }
  for (int i = 0; i < 24; i += 3) {
    EXPECT_LT(ComputeL2Distance(RequireOk(calls[i].get()), expected),
              1e-4 * ComputeL2Distance(expected, bag));
    RequireOk(calls[i + 1].get());
    EXPECT_THAT(calls[i + 2].get().status(),
                HasInvalidArgumentError("row 123 holds NaN or infinity"));
  }
}

TEST_P(ServiceTest, SeedKeyAndEpochEachChangeResult) {
  std::set<std::string> results;
  for (const Randomness& randomness :
       std::vector<Randomness>{{1}, {2}, {1, "slide"}, {1, "", 1}, {}, {}}) {
    results.insert(
        RequireOk(AugmentBag(CreateClient(), GenerateBag(5), {.randomness = randomness})).bytes);
  }
  EXPECT_EQ(results.size(), 6);
}

TEST_P(ServiceTest, ReportsGeneratedSeed) {
  const Array bag = GenerateBag(5);
  Array first_result = bag;
  const v1::Accepted accepted = RequireOk(CreateClient().AugmentBag(
      {bag.dtype, 5, kTestWidth, bag.bytes.data()}, first_result.bytes.data(), {}));
  EXPECT_EQ(accepted.model().digest().size(), 64);
  EXPECT_EQ(RequireOk(AugmentBag(CreateClient(), bag, {.randomness = {accepted.seed()}})),
            first_result);
}

TEST_P(ServiceTest, StrengthZeroIsIdentityForAnyRowCount) {
  for (const int64_t row_count : {0, 1, 3000}) {
    const Array bag = GenerateBag(row_count);
    EXPECT_EQ(RequireOk(AugmentBag(CreateClient(), bag, {.strength = 0})), bag);
    EXPECT_EQ(RequireOk(AugmentBag(CreateClient(), bag)) == bag, row_count == 0);
  }
}

TEST_P(ServiceTest, RejectsInvalidBagRequestsAndKeepsServing) {
  const Client client = CreateClient();
  const Array bag = GenerateBag(3);
  EXPECT_THAT(AugmentBag(client, GenerateSyntheticFeatures(100'000, 7, 0)).status(),
              HasInvalidArgumentError("model 'bags' expects 56 features per row; got 7"));
  EXPECT_THAT(AugmentBag(client, bag, {.model = "lung"}).status(),
              HasError(StatusCode::kNotFound, "available denoisers: bags"));
  EXPECT_THAT(AugmentBag(client, bag, {.model = "tiles"}).status(),
              HasInvalidArgumentError("not a denoiser"));
  EXPECT_THAT(AugmentBag(client, bag, {.encoder = "uni"}).status(),
              HasInvalidArgumentError("trained on encoder 'synthetic'"));
  for (const double strength : {-0.1, 1.1, 0.01, double{NAN}})
    EXPECT_THAT(AugmentBag(client, bag, {.strength = strength}).status(),
                HasInvalidArgumentError("strength"));
  for (const int steps : {0, -1, 251})
    EXPECT_THAT(AugmentBag(client, bag, {.steps = steps}).status(),
                HasInvalidArgumentError("steps"));
  Array overflowing_bag = bag;
  std::ranges::fill(overflowing_bag.As<float>(), 3e38F);
  EXPECT_THAT(AugmentBag(client, overflowing_bag, {.skip_distribution_check = true}).status(),
              HasError(StatusCode::kOutOfRange, "row 0 overflowed"));
  EXPECT_TRUE(AugmentBag(client, bag).ok());
}

TEST_P(ServiceTest, TileResultDependsOnIndexNotOnBatch) {
  std::vector<Tile> tiles(12);
  for (int i = 0; i < 12; ++i)
    tiles[i] =
        Tile::Raw(GenerateSyntheticTissue(i % 4 == 0 ? ImageSize{37, 51} : ImageSize{32, 32}, i));
  const std::vector<StylizedTile> full_results =
      StylizeTiles(CreateClient(), tiles, MakeSmallTileOptions());
  std::set<int64_t> styles;
  for (const StylizedTile& resumed_result :
       StylizeTiles(CreateClient(), tiles, MakeSmallTileOptions(), 5)) {
    EXPECT_EQ(RequireOk(resumed_result.tile).size, tiles[resumed_result.index].size);
    EXPECT_GT(ComputePsnr(RequireOk(resumed_result.tile).bytes,
                          RequireOk(full_results[resumed_result.index].tile).bytes),
              55);
    styles.insert(resumed_result.style_index);
  }
  EXPECT_THAT(styles, testing::ElementsAre(0, 1));
}

TEST_P(ServiceTest, AcceptsAllEncodingsAndIsolatesInvalidTiles) {
  const RgbImage image = GenerateSyntheticTissue({48, 32}, 0);
  const Tile png = RequireOk(EncodeTile(image, ImageEncoding::kPng));
  Tile truncated_png = png;
  truncated_png.bytes.resize(truncated_png.bytes.size() / 2);
  Tile oversized_png = png;
  oversized_png.bytes[17] = oversized_png.bytes[21] = 1;
  TileOptions options = MakeSmallTileOptions();
  options.styles.pop_back();
  options.output_encoding = ImageEncoding::kPng;
  options.output_size = 20;
  const auto results = StylizeTiles(
      CreateClient(),
      {Tile::Raw(image), truncated_png, oversized_png, {.size = {4, 4}, .bytes = "short"}, png},
      options);
  ASSERT_EQ(results.size(), 5);
  EXPECT_THAT(results[1].tile.status(), HasInvalidArgumentError("truncated"));
  EXPECT_THAT(results[2].tile.status(), HasInvalidArgumentError("20 megapixels"));
  EXPECT_THAT(results[3].tile.status(), HasInvalidArgumentError("must have 48 bytes; got 5"));
  const RgbImage decoded = RequireOk(DecodeImage(RequireOk(results[4].tile).bytes));
  EXPECT_EQ(decoded.size, (ImageSize{30, 20}));
  EXPECT_GT(
      ComputePsnr(decoded.bytes, RequireOk(DecodeImage(RequireOk(results[0].tile).bytes)).bytes),
      55);
}

TEST_P(ServiceTest, RejectsInvalidTileOptions) {
  const auto open_call = [&](const TileOptions& options) {
    return CreateClient().StylizeTiles({}, options).status();
  };
  for (const double alpha : {-0.1, 1.5, double{NAN}})
    EXPECT_THAT(open_call({.alpha = alpha}), HasInvalidArgumentError("alpha must be in [0, 1]"));
  for (const int size : {0, 31, 2049})
    EXPECT_THAT(open_call({.content_size = size}), HasInvalidArgumentError("content size"));
  EXPECT_THAT(open_call({}), HasError(StatusCode::kFailedPrecondition, "has no styles"));
  EXPECT_THAT(open_call({.styles = {{.encoding = ImageEncoding::kPng, .bytes = "text"}}}),
              HasInvalidArgumentError("style 0"));
  EXPECT_TRUE(open_call(MakeSmallTileOptions()).ok());
}

TEST_P(ServiceTest, RejectsTileOptionsThatTheViewDoesNotUse) {
  const Tile tile = Tile::Raw(GenerateSyntheticTissue({32, 32}, 0));
  const auto open_call = [&](const TileOptions& options) {
    return CreateClient().StylizeTiles({}, options).status();
  };
  EXPECT_THAT(
      open_call({.alpha = 0.3, .view = View::kStain}),
      HasInvalidArgumentError("alpha applies only to the view 'style'; got the view stain"));
  EXPECT_THAT(open_call({.content_size = 64, .view = View::kBlur}),
              HasInvalidArgumentError("content size applies only"));
  EXPECT_THAT(open_call({.model = "tiles", .view = View::kBlur}),
              HasInvalidArgumentError("style model applies only"));
  EXPECT_THAT(open_call({.styles = {tile}, .reference = tile}),
              HasInvalidArgumentError("reference applies only"));
  EXPECT_TRUE(open_call({.view = View::kMacenko, .reference = tile}).ok());
}

TEST_P(ServiceTest, RejectsBagFromAnotherDistribution) {
  for (const float factor : {0.05F, 20.F}) {
    Array bag = GenerateBag(500);
    for (float& value : bag.As<float>()) value *= factor;
    EXPECT_THAT(AugmentBag(CreateClient({.chunk_bytes = 7001}), bag).status(),
                HasInvalidArgumentError("does not match the model"));
    EXPECT_TRUE(AugmentBag(CreateClient(), bag, {.skip_distribution_check = true}).ok());
  }
}

INSTANTIATE_TEST_SUITE_P(Transports, ServiceTest, testing::Values("memory", "tcp", "unix"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace slideaug
