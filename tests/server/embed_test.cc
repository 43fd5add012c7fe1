#include <ATen/ops/cosine_similarity.h>

#include "client/cpp/client.h"
#include "core/io/bags/bag.h"
#include "core/io/bags/synthetic.h"
#include "core/io/images/synthetic.h"
#include "core/io/slides/tiff.h"
#include "core/runtime/aten.h"
#include "core/runtime/device.h"
#include "core/runtime/tensors.h"
#include "server/server.h"
#include "tests/support/fixtures.h"
#include "tests/support/small_resnet.h"

namespace slideaug {
namespace {

constexpr const char* kToken = "a-token-for-these-tests";

class EmbedSlideTest : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (const auto device = ResolveDevice(GetParam()); !device.ok())
      GTEST_SKIP() << device.status().message();
    RequireOk(
        WriteTiledTiff(GenerateSyntheticTissue({1024, 1024}, 0), 0.5, data_root_ / "slide.tiff"));
  }

  std::unique_ptr<Server> StartServer(const char* device, const char* precision) const {
    return RequireOk(
        Server::Start({.engine = {.model_paths = {GetTestDenoiserPath(), GetTestStyleModelPath()},
                                  .encoders = {{.name = WriteSmallResNet(), .input_size = 64}},
                                  .data_root = data_root_,
                                  .device = device,
                                  .precision = precision},
                       .calls = {.security = {.token = kToken}}}));
  }

  static at::Tensor EmbedTestSlide(const Server& server) {
    const EmbedOptions options{
        .views = {View::kOriginal, View::kHed, View::kStyle},
        .tiles = {.content_size = 64,
                  .styles = {Tile::Raw(GenerateSyntheticPainting({40, 30}, 0))},
                  .randomness = {.seed = 1}}};
    std::vector<at::Tensor> rows;
    RequireOk(Client(server.CreateInProcessChannel(), {.token = kToken})
                  .EmbedSlide({"slide.tiff", 21, {.size = 128}}, options,
                              [&](const v1::Accepted& /*accepted*/, const EmbeddedTile& tile) {
                                rows.push_back(at::tensor(RequireOk(tile.features)).view({3, 32}));
                                return absl::OkStatus();
                              }));
    return at::cat(rows);
  }

  Path data_root_ = CreateTempDirectory();
};

TEST_P(EmbedSlideTest, MatchesCpuInFp32) {
  const at::Tensor expected = EmbedTestSlide(*StartServer("cpu", "fp32"));
  ASSERT_EQ(expected.size(0), 21 * 3);
  for (const auto& [precision, min_cosine] : {std::pair{"fp32", 0.9999}, {"auto", 0.99}}) {
    EXPECT_GT(
        at::cosine_similarity(EmbedTestSlide(*StartServer(GetParam(), precision)), expected, 1)
            .min()
            .item<double>(),
        min_cosine);
  }
}

TEST_P(EmbedSlideTest, AbortedFileCallsReleaseMemory) {
  RequireOk(WriteBag(GenerateSyntheticBag(100'000, kTestWidth, 0), data_root_ / "bag.h5"));
  const std::unique_ptr<Server> server = StartServer(GetParam(), "auto");
  const Client client(server->CreateInProcessChannel(), {.token = kToken});
  const auto abort_call = [](const v1::Accepted& /*accepted*/, const auto& /*result*/) {
    return absl::AbortedError("aborted by the test");
  };
  for (int trial = 0; trial < 20; ++trial) {
    EXPECT_TRUE(absl::IsAborted(client.AugmentServerBag({"bag.h5"}, {}, abort_call).status()));
    EXPECT_TRUE(absl::IsAborted(
        client.EmbedSlide({"slide.tiff", 0, {.size = 32}}, {}, abort_call).status()));
    const Client short_deadline_client(
        server->CreateInProcessChannel(),
        {.deadline = absl::Microseconds(200 * trial), .token = kToken});
    EXPECT_FALSE(
        short_deadline_client.StylizeSlide({"slide.tiff"}, {.view = View::kBlur}, abort_call).ok());
  }
  for (int attempt = 0; attempt < 6000 && server->engine().budget().reserved_bytes() > 0; ++attempt)
    absl::SleepFor(absl::Milliseconds(10));
  EXPECT_EQ(server->engine().budget().reserved_bytes(), 0);
}

INSTANTIATE_TEST_SUITE_P(Devices, EmbedSlideTest, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace slideaug
