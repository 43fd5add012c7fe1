#include "core/engine/inline_engine.h"

#include <cstring>
#include <limits>

#include "core/engine/engine.h"
#include "core/io/bags/synthetic.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

constexpr int64_t kRowCount = 40;

// A CPU takes the deferred path of a GPU for host memory that is marked as device memory.
Buffer MarkAsDeviceMemory(std::string& bytes, int device_index = 0) {
  return {std::as_writable_bytes(std::span(bytes)), MemoryKind::kDevice, nullptr, device_index};
}

BagRequest CreateRequest(const std::string& key) {
  return {
      .options = {.randomness = {.seed = 1, .key = key}}, .width = kTestWidth, .rows = kRowCount};
}

class InlineEngineTest : public testing::Test {
 protected:
  absl::Status Augment(const std::string& key, const Buffer& rows) {
    return engine_->AugmentRows(CreateRequest(key), {rows, rows}, {}).status();
  }

  // Returns the status of the call itself.
  absl::Status AugmentNonFiniteBag(const std::string& key) {
    std::string rows = bag_.bytes;
    constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
    std::memcpy(&rows[7 * kTestWidth * sizeof(float)], &kNan, sizeof(kNan));
    return Augment(key, MarkAsDeviceMemory(rows));
  }

  const EngineOptions options_{
      .model_paths = {GetTestDenoiserPath()}, .device = "cpu", .precision = "fp32"};
  std::unique_ptr<InlineEngine> engine_ = RequireOk(InlineEngine::Create(options_, 1));
  const Array bag_ = GenerateSyntheticFeatures(kRowCount, kTestWidth, 1);
};

TEST_F(InlineEngineTest, DeviceBagEqualsHostBag) {
  Array host_result = bag_, device_result = bag_;
  RequireOk(Augment("a", {std::as_writable_bytes(std::span(host_result.bytes)), {}, nullptr}));
  RequireOk(Augment("a", MarkAsDeviceMemory(device_result.bytes)));
  RequireOk(engine_->Synchronize());
  EXPECT_LT(ComputeL2Distance(device_result, host_result),
            1e-4 * ComputeL2Distance(host_result, bag_));
}

TEST_F(InlineEngineTest, NextCallReportsDeferredErrorOnceAndDoesNoWork) {
  RequireOk(AugmentNonFiniteBag("first"));
  const Buffer rows = Buffer::FromString(bag_.bytes);
  EXPECT_THAT(Augment("second", rows),
              HasInvalidArgumentError("key 'first' and epoch 0 returned an invalid result: row 7"));
  EXPECT_EQ(rows.ToStringView(), bag_.bytes);
  RequireOk(Augment("second", rows));
  RequireOk(engine_->Synchronize());
}

TEST_F(InlineEngineTest, SynchronizeReportsErrorOfLastCall) {
  RequireOk(AugmentNonFiniteBag("last"));
  EXPECT_THAT(engine_->Synchronize(), HasInvalidArgumentError("key 'last'"));
  RequireOk(engine_->Synchronize());
}

TEST_F(InlineEngineTest, RejectsMemoryOfAnotherDevice) {
  std::string rows = bag_.bytes;
  EXPECT_THAT(Augment("a", MarkAsDeviceMemory(rows, 3)), HasInvalidArgumentError("GPU 3"));

  const auto engine = RequireOk(Engine::Create(options_));
  EXPECT_THAT(
      engine->OpenSession({.request = CreateRequest("a"), .device_index = 0}, [] {}).status(),
      HasError(absl::StatusCode::kFailedPrecondition, "got cuda:0"));
  const auto session = RequireOk(engine->OpenSession({CreateRequest("a")}, [] {}));
  EXPECT_THAT(session->SubmitChunk(RowChunk{MarkAsDeviceMemory(rows), MarkAsDeviceMemory(rows)}),
              HasInvalidArgumentError("must be in host memory"));
}

}  // namespace
}  // namespace slideaug
