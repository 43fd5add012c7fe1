// Compares each device and precision with fp32 on the CPU, which tests/python compares with
// PyTorch.

#include <c10/core/CPUAllocator.h>

#include "absl/cleanup/cleanup.h"
#include "core/base/status.h"
#include "core/io/bags/synthetic.h"
#include "core/io/images/synthetic.h"
#include "core/io/weights/model_file.h"
#include "core/models/model_factory.h"
#include "core/ops/noise.h"
#include "core/ops/placement.h"
#include "core/runtime/aten.h"
#include "core/runtime/device.h"
#include "core/runtime/device_executor.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

// Runs a model's stages on the calling thread, without an engine.
class ModelRunner {
 public:
  ModelRunner(const Path& path, c10::Device device, const std::string& precision)
      : executor_(device, 2), model_(RequireOk(CreateModel({path, precision}, executor_))) {
    if (device.is_cuda()) RequireOk(model_->WarmUpExecutor(executor_));
  }

  std::unique_ptr<TaskFactory> CreateTaskFactory(RequestOptions request) {
    const auto find_model = [](const std::string& /*name*/, ModelKind /*kind*/) {
      return absl::StatusOr<const Model*>(absl::NotFoundError("only one model is loaded"));
    };
    return RequireOk(model_->CreateTaskFactory(std::move(request), {1, *budget_, find_model}));
  }

  // Runs the tasks as one batch.
  std::vector<ChunkResult> RunTasks(std::span<const std::unique_ptr<Task>> tasks) {
    std::vector<Task*> batch;
    for (const std::unique_ptr<Task>& task : tasks) {
      RequireOk(task->Preprocess());
      batch.push_back(task.get());
    }
    model_->RunBatch(batch, executor_);
    std::vector<ChunkResult> results;
    for (Task* task : batch) {
      RequireOk(task->result.status);
      RequireOk(task->Postprocess());
      results.push_back(std::move(task->result));
    }
    return results;
  }

 private:
  std::shared_ptr<MemoryBudget> budget_ = std::make_shared<MemoryBudget>(1 << 30);
  DeviceExecutor executor_;
  std::unique_ptr<Model> model_;
};

struct PrecisionCase {
  std::string device;
  std::string precision;
  double max_feature_error;  // As a fraction of the distance that augmentation moves the rows.
  double min_psnr;
};

Array AugmentBag(c10::Device device, const std::string& precision, Array bag,
                 const BagOptions& options) {
  ModelRunner runner(GetTestDenoiserPath(), device, precision);
  const auto factory = runner.CreateTaskFactory(
      BagRequest{.options = options, .width = kTestWidth, .rows = bag.shape[0]});
  const Buffer buffer = Buffer::FromString(bag.bytes);
  runner.RunTasks(std::array{RequireOk(factory->CreateTask(RowChunk{buffer, buffer}))});
  bag.bytes = buffer.ToStringView();
  return bag;
}

TileOptions MakeStyleOptions(int content_size, double alpha = 1) {
  return {.alpha = alpha,
          .content_size = content_size,
          .styles = {Tile::Raw(GenerateSyntheticPainting({300, 200}, 0))}};
}

// Returns the pixels of three tiles with different alphas, which share one batch.
std::string StylizeTiles(c10::Device device, const std::string& precision, ImageSize size,
                         int content_size) {
  ModelRunner runner(GetTestStyleModelPath(), device, precision);
  std::vector<std::unique_ptr<Task>> tasks;
  for (const auto& [image, alpha] : {std::pair{GenerateSyntheticTissue(size, 0), 1.0},
                                     {GenerateSyntheticTissue(size, 1), 0.5},
                                     {GenerateSyntheticPainting(size, 2), 0.0}}) {
    const auto factory = runner.CreateTaskFactory(MakeStyleOptions(content_size, alpha));
    tasks.push_back(RequireOk(factory->CreateTask(TileChunk{0, Tile::Raw(image)})));
  }
  std::string pixels;
  for (const ChunkResult& result : runner.RunTasks(tasks)) pixels += result.tile.bytes;
  return pixels;
}

class PrecisionTest : public testing::TestWithParam<PrecisionCase> {
 protected:
  void SetUp() override {
    const absl::StatusOr<c10::Device> device = ResolveDevice(GetParam().device);
    if (!device.ok()) GTEST_SKIP() << device.status().message();
    device_ = *device;
    const auto placement =
        ChoosePlacement(device_, GetParam().precision, 1, [](Placement) { return true; });
    if (!placement.ok()) GTEST_SKIP() << placement.status().message();
  }

  c10::Device device_ = c10::kCPU;
};

TEST_P(PrecisionTest, DenoiserMatchesReference) {
  for (const auto& [row_count, strength, step_count] :
       {std::tuple{1, 0.4, 20}, {300, 0.05, 20}, {5000, 0.4, 20}, {70, 1.0, 30}}) {
    const Array bag = GenerateSyntheticFeatures(row_count, kTestWidth, 1);
    const BagOptions options{.strength = strength, .steps = step_count};
    const Array expected = AugmentBag(c10::kCPU, "fp32", bag, options);
    const Array actual = AugmentBag(device_, GetParam().precision, bag, options);
    EXPECT_LT(ComputeL2Distance(actual, expected),
              GetParam().max_feature_error * ComputeL2Distance(expected, bag))
        << row_count;
  }
}

TEST_P(PrecisionTest, StyleModelMatchesReference) {
  for (const auto& [size, content_size] :
       {std::pair{ImageSize{64, 64}, 256}, {{51, 37}, 103}, {{90, 120}, 33}}) {
    EXPECT_GT(ComputePsnr(StylizeTiles(device_, GetParam().precision, size, content_size),
                          StylizeTiles(c10::kCPU, "fp32", size, content_size)),
              GetParam().min_psnr)
        << size.width;
  }
}

TEST_P(PrecisionTest, NoiseIsStandardNormalAndUncorrelated) {
  const at::Tensor counters =
      at::stack({at::full({20'000}, 7, at::kLong), at::arange(20'000, at::kLong)}, 1);
  const at::Tensor noise = GenerateRowNoise(counters.to(device_), 30).cpu().to(at::kDouble);
  EXPECT_LT(noise.mean(0).abs().max().item<double>(), 0.03);
  EXPECT_LT((noise.t().mm(noise) / 20'000 - at::ones({30}).diag()).abs().max().item<double>(),
            0.04);
  EXPECT_NEAR(noise.pow(4).mean().item<double>(), 3, 0.05);
}

INSTANTIATE_TEST_SUITE_P(
    Devices, PrecisionTest,
    testing::Values(PrecisionCase{"cpu", "auto", 0.05, 35}, PrecisionCase{"cpu", "int8", 0.05, 35},
                    PrecisionCase{"cpu", "bf16", 0.05, 35}, PrecisionCase{"cuda", "auto", 0.05, 35},
                    PrecisionCase{"cuda", "fp32", 0.001, 55},
                    PrecisionCase{"cuda", "fp16", 0.01, 45},
                    PrecisionCase{"cuda", "bf16", 0.05, 35}),
    [](const auto& test) { return test.param.device + "_" + test.param.precision; });

// While installed, makes the CPU allocations with the given indices fail.
class FailingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t byte_count) override {
    const int index = allocation_count_++;
    if (index >= first_failing_index_ && index < end_failing_index_) throw std::bad_alloc();
    return c10::GetDefaultCPUAllocator()->allocate(byte_count);
  }
  void copy_data(void* destination, const void* source, size_t byte_count) const override {
    default_copy_data(destination, source, byte_count);
  }

  // Calls `body` with this allocator installed.
  static absl::Status RunWithFailures(int first_index, int end_index,
                                      absl::FunctionRef<void()> body) {
    static FailingAllocator allocator;  // Tensors keep a pointer to it.
    allocator.allocation_count_ = 0;
    allocator.first_failing_index_ = first_index;
    allocator.end_failing_index_ = end_index;
    c10::SetCPUAllocator(&allocator);
    const absl::Cleanup restore = [] { c10::SetCPUAllocator(c10::GetDefaultCPUAllocator()); };
    return ConvertExceptionsToStatus(absl::StatusCode::kInternal, [&] {
      body();
      return absl::OkStatus();
    });
  }

 private:
  std::atomic<int> allocation_count_ = 0;
  int first_failing_index_ = 0;
  int end_failing_index_ = 0;
};

// Rows are augmented in place, so repeating a batch that has written its output would augment
// twice.
TEST(OutOfMemoryTest, AnyFailedAllocationGivesCorrectRowsOrError) {
  const Array bag = GenerateSyntheticFeatures(40, kTestWidth, 1);
  const BagOptions options{.strength = 0.05};
  const Array expected = AugmentBag(c10::kCPU, "fp32", bag, options);
  ModelRunner runner(GetTestDenoiserPath(), c10::kCPU, "fp32");
  int success_count = 0;
  for (int index = 0; index < 150; ++index) {
    const auto factory =
        runner.CreateTaskFactory(BagRequest{.options = options, .width = kTestWidth, .rows = 40});
    const Buffer buffer = Buffer::FromString(bag.bytes);
    const std::array tasks = {RequireOk(factory->CreateTask(RowChunk{buffer, buffer}))};
    if (!FailingAllocator::RunWithFailures(index, index + 1, [&] { runner.RunTasks(tasks); }).ok())
      continue;
    ++success_count;
    const Array actual{.shape = bag.shape, .bytes = std::string(buffer.ToStringView())};
    EXPECT_LT(ComputeL2Distance(actual, expected), 1e-3 * ComputeL2Distance(expected, bag))
        << index;
  }
  EXPECT_GT(success_count, 100);
}

TEST(OutOfMemoryTest, RequestStyleRecoversForLaterTiles) {
  ModelRunner runner(GetTestStyleModelPath(), c10::kCPU, "fp32");
  const auto factory = runner.CreateTaskFactory(MakeStyleOptions(64));
  const auto create_task = [&] {
    const Tile tile = Tile::Raw(GenerateSyntheticTissue({32, 32}, 0));
    return std::array{RequireOk(factory->CreateTask(TileChunk{0, tile}))};
  };
  const std::array failing_tasks = create_task();
  const auto run_failing_task = [&] { runner.RunTasks(failing_tasks); };
  // The first failures are in resizing the style image, and the later ones in encoding it.
  EXPECT_THAT(FailingAllocator::RunWithFailures(0, INT_MAX, run_failing_task),
              HasError(absl::StatusCode::kResourceExhausted, "out of memory"));
  RequireOk(create_task()[0]->Preprocess());
  const std::array encoding_tasks = create_task();
  EXPECT_FALSE(
      FailingAllocator::RunWithFailures(0, INT_MAX, [&] { runner.RunTasks(encoding_tasks); }).ok());
  EXPECT_THAT(encoding_tasks[0]->result.status,
              HasError(absl::StatusCode::kResourceExhausted, "out of memory"));
  EXPECT_EQ(runner.RunTasks(create_task())[0].tile.size, (ImageSize{32, 32}));
}

TEST(ModelFactoryTest, ListsSupportedTypesForUnknownFile) {
  const Path path = CreateTempDirectory() / "classifier.safetensors";
  RequireOk(WriteModelFile({.metadata = {{"kind", "mil"}, {"architecture", "amil"}}}, path));
  DeviceExecutor executor(c10::kCPU, 0);
  EXPECT_THAT(CreateModel({path}, executor).status(),
              HasInvalidArgumentError("style (adain-student); got mil (amil)"));
}

}  // namespace
}  // namespace slideaug
