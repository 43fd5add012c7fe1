#include "core/engine/engine.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <future>
#include <random>
#include <semaphore>

#include "core/io/bags/synthetic.h"
#include "core/runtime/device.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

constexpr int64_t kRowBytes = kTestWidth * sizeof(float);

// The parameter is the device name.
class SessionTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const auto device = ResolveDevice(GetParam()); !device.ok())
      GTEST_SKIP() << device.status().message();
    engine_ = RequireOk(Engine::Create(
        {.model_paths = {GetTestDenoiserPath()}, .device = GetParam(), .precision = "fp32"}));
  }

  std::unique_ptr<Session> OpenBagSession(int64_t row_count, std::optional<double> strength = {}) {
    const BagRequest request{.options = {.strength = strength, .randomness = {.seed = 1}},
                             .width = kTestWidth,
                             .rows = row_count};
    return RequireOk(engine_->OpenSession({request}, [this] { result_signal_.release(); }));
  }

  ChunkResult WaitForResult(Session& session) {
    while (true) {
      if (std::optional<ChunkResult> result = RequireOk(session.PollResult()))
        return *std::move(result);
      if (!result_signal_.try_acquire_for(std::chrono::seconds(60)))
        throw std::runtime_error("no result within 60 s");
    }
  }

  std::counting_semaphore<> result_signal_{0};
  std::unique_ptr<Engine> engine_;
};

TEST_P(SessionTest, WritesResultIntoSubmittedBuffer) {
  const Array bag = GenerateSyntheticFeatures(100, kTestWidth, 1);
  const auto session = OpenBagSession(100);
  const Buffer buffer = session->AllocateBuffer(bag.bytes.size());
  EXPECT_EQ(buffer.GetMemoryKind(), GetParam() == "cpu" ? MemoryKind::kHost : MemoryKind::kPinned);
  std::ranges::copy(std::as_bytes(std::span(bag.bytes)), buffer.GetBytes().begin());
  RequireOk(session->SubmitChunk(RowChunk{buffer, buffer}));
  RequireOk(session->CloseInput());

  const ChunkResult result = WaitForResult(*session);
  RequireOk(result.status);
  EXPECT_EQ(result.rows.GetBytes().data(), buffer.GetBytes().data());
  EXPECT_EQ(result.item_count, 100);
  EXPECT_NE(buffer.ToStringView(), bag.bytes);
  EXPECT_FALSE(session->HasPendingResults());
}

TEST_P(SessionTest, ResultIsIndependentOfChunkSizesAndAliasing) {
  constexpr int64_t kRowCount = 5000;
  const Array bag = GenerateSyntheticFeatures(kRowCount, kTestWidth, 1);
  std::mt19937 generator(0);
  const auto augment = [&](double strength, int64_t max_chunk_row_count) {
    const auto session = OpenBagSession(kRowCount, strength);
    for (size_t offset = 0; offset < bag.bytes.size();) {
      const int64_t row_count = 1 + static_cast<int64_t>(generator() % max_chunk_row_count);
      const Buffer input = Buffer::FromString(bag.bytes.substr(offset, row_count * kRowBytes));
      const Buffer output = generator() % 2 == 0 ? input : Buffer::Allocate(input.byte_count());
      RequireOk(session->SubmitChunk(RowChunk{input, output}));
      offset += input.byte_count();
    }
    RequireOk(session->CloseInput());
    Array augmented{.shape = bag.shape};
    while (session->HasPendingResults()) {
      const ChunkResult result = WaitForResult(*session);
      RequireOk(result.status);
      EXPECT_EQ(result.first_index, augmented.bytes.size() / kRowBytes);
      augmented.bytes += result.rows.ToStringView();
    }
    return augmented;
  };
  // On a GPU, the default strength of 0.4 replays graphs and 0.2 runs eagerly.
  for (const double strength : {0.4, 0.2}) {
    const Array expected = augment(strength, 100'000);
    for (const int64_t max_chunk_row_count : {30, 300, 3000}) {
      EXPECT_LT(ComputeL2Distance(augment(strength, max_chunk_row_count), expected),
                1e-4 * ComputeL2Distance(expected, bag));
    }
  }
  EXPECT_EQ(augment(0, 300), bag);
}

TEST_P(SessionTest, RejectsInconsistentChunks) {
  const Buffer row = Buffer::FromString(std::string(kRowBytes, '\0'));
  EXPECT_THAT(OpenBagSession(1)->SubmitChunk(RowChunk{row, Buffer::Allocate(8)}),
              HasInvalidArgumentError("output buffer must have the size of the input"));
  EXPECT_THAT(OpenBagSession(1)->SubmitChunk(RowChunk{row, row, {1, 2}}),
              HasInvalidArgumentError("row_indices"));
  EXPECT_THAT(OpenBagSession(1)->SubmitChunk(TileChunk{}), HasInvalidArgumentError("got a tile"));
  const auto closed_session = OpenBagSession(0);
  RequireOk(closed_session->CloseInput());
  EXPECT_THAT(closed_session->SubmitChunk(RowChunk{row, row}),
              HasError(absl::StatusCode::kFailedPrecondition, "after CloseInput"));
}

INSTANTIATE_TEST_SUITE_P(Devices, SessionTest, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

TEST(EngineTest, LeavesProcessSettingsUnchanged) {
  const Path& model_path = GetTestDenoiserPath();
  at::Generator default_generator = at::globalContext().defaultGenerator(at::kCPU);
  const auto read_settings = [&] {
    return std::tuple(at::get_num_threads(),
                      std::async(std::launch::async, at::get_num_threads).get(),
                      at::globalContext().allowTF32CuDNN());
  };
  at::globalContext().setAllowTF32CuDNN(true);
  const auto expected_settings = read_settings();
  const at::Tensor expected_state = default_generator.get_state();

  const auto engine =
      RequireOk(Engine::Create({.model_paths = {model_path, GetTestStyleModelPath()},
                                .thread_count = 1 + at::get_num_threads()}));
  EXPECT_EQ(read_settings(), expected_settings);
  EXPECT_TRUE(default_generator.get_state().equal(expected_state));
  at::globalContext().setAllowTF32CuDNN(false);
}

// Two contexts on the CPU take the role of two GPUs.
TEST(EngineTest, AssignsSessionsToLeastLoadedDevice) {
  const auto engine = RequireOk(Engine::Create(
      {.model_paths = {GetTestDenoiserPath()}, .device = "cpu,cpu", .max_session_count = 1}));
  const auto first_session = RequireOk(engine->OpenSession({BagRequest()}, [] {}));
  const auto second_session = RequireOk(engine->OpenSession({BagRequest()}, [] {}));
  EXPECT_NE(RequireOk(first_session->PollInfo())->model,
            RequireOk(second_session->PollInfo())->model);
  EXPECT_TRUE(absl::IsResourceExhausted(engine->OpenSession({BagRequest()}, [] {}).status()));
}

}  // namespace
}  // namespace slideaug
