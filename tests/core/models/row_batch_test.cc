// Tests every path of a bag's rows through a denoiser. On a CPU, "device memory" is host memory
// that takes the code path of a GPU.

#include "core/models/diffusion/row_batch.h"

#include <ATen/CPUGeneratorImpl.h>

#include <random>

#include "core/io/bags/synthetic.h"
#include "core/models/diffusion/denoiser.h"
#include "core/models/diffusion/denoiser_network.h"
#include "core/models/diffusion/paired.h"
#include "core/models/diffusion/paired_device_pass.h"
#include "core/models/diffusion/sampler.h"
#include "core/models/histaug/architecture.h"
#include "core/models/histaug/weights.h"
#include "core/models/site/site_shift.h"
#include "core/ops/noise.h"
#include "core/runtime/device.h"
#include "tests/support/fixtures.h"

namespace slideaug {
namespace {

constexpr uint64_t kRandomKey = 0x123456789ABCDEF;

enum class Memory : uint8_t { kHost, kDevice, kStaged };

// A model with random weights. Its first feature is constant.
struct TestModel {
  DenoiserArchitecture architecture;
  ModelFile file;
  TensorMap tensors;

  at::Tensor DrawRows(int64_t row_count) const {
    const at::Tensor& mean = tensors.at("mean");
    return mean + tensors.at("scale") *
                      at::randn({row_count, mean.numel()}, at::detail::createCPUGenerator(2));
  }
};

TensorMap CreateStandardization(int64_t width, const at::Generator& generator) {
  const at::Tensor scale = at::rand({width}, generator) * 3 + 0.1;
  scale[0] = 0;
  return {{"mean", at::randn({width}, generator)}, {"scale", scale}};
}

TestModel CreateSiteModel(int64_t width) {
  const at::Generator generator = at::detail::createCPUGenerator(0);
  TensorMap tensors = CreateStandardization(width, generator);
  tensors.insert({{"axes", at::ones({width, 1})},
                  {"variance", at::ones({1})},
                  {"tail_variance", at::ones({1})},
                  {kShiftFactorName, at::randn({7, width}, generator) / 4}});
  return {GetSiteArchitecture(), {.tensors = ToArrays(tensors)}, tensors};
}

TestModel CreatePairedModel(int64_t width) {
  const at::Generator generator = at::detail::createCPUGenerator(0);
  const std::vector views = {View::kColour, View::kStyle};
  const ViewEncoder encoder(views);
  TensorMap weights = PairedNetwork::InitializeWeights({width, encoder.code_width(), 3}, generator);
  weights["output"] = weights.at("input.weight").t();
  for (auto& [name, weight] : weights)
    weight = at::randn(weight.sizes(), generator) / std::sqrt(3 * weight.size(-1));
  weights["view_scales"] = at::zeros({encoder.code_width(), 2});
  weights["view_scales"][encoder.GetViewColumn(0)] = at::tensor({0.5F, 0.8F});
  weights["view_scales"][encoder.GetViewColumn(1)] = at::tensor({0.9F, 0.4F});
  TensorMap tensors = CreateStandardization(width, generator);
  tensors.merge(AddNamePrefix(weights, PairedNetwork::kTensorPrefix));
  ModelFile file{.metadata = {{"kind", std::string(Denoiser::kKind)},
                              {"architecture", std::string(PairedNetwork::kArchitecture)}},
                 .tensors = ToArrays(tensors)};
  WriteModelViews(views, file);
  return {GetPairedArchitecture(), file, tensors};
}

// One block, with three tokens of two heads. tests/python/test_histaug.py checks the equations.
TestModel CreateHistAugModel() {
  const at::Generator generator = at::detail::createCPUGenerator(0);
  TensorMap weights = {{"chunk_pos_embeddings_buffer", at::randn({3, 16}, generator)},
                       {"sequence_pos_embedding", at::randn({2, 16}, generator)},
                       {"transform_embeddings.crop.weight", at::randn({6, 16}, generator)}};
  const auto add_layers = [&](std::initializer_list<std::string> names, at::IntArrayRef shape) {
    for (const std::string& name : names) {
      weights[name + ".weight"] = at::randn(shape, generator) / 4;
      weights[name + ".bias"] = at::randn({shape[0]}, generator) / 4;
    }
  };
  add_layers({"norm", "blocks.0.x_norm", "blocks.0.z_norm", "blocks.0.norm2"}, {16});
  add_layers({"blocks.0.attn.q_norm", "blocks.0.attn.k_norm"}, {8});
  add_layers({"blocks.0.attn.q", "blocks.0.attn.proj"}, {16, 16});
  add_layers({"blocks.0.attn.kv", "blocks.0.mlp.fc1"}, {32, 16});
  add_layers({"blocks.0.mlp.fc2", "transform_embeddings.hue.2"}, {16, 32});
  add_layers({"transform_embeddings.hue.0"}, {32, 1});
  add_layers({"head.0"}, {48, 48});
  TensorMap tensors = RequireOk(histaug::EstimateStandardization(weights));
  tensors.merge(AddNamePrefix(weights, histaug::kTensorPrefix));
  return {histaug::GetArchitecture(),
          {.metadata = {{"transforms", "crop@p=0.75,hue=-0.5..0.5"}}, .tensors = ToArrays(tensors)},
          tensors};
}

TestModel ReadDiffusionModel() {
  const ModelFile file = RequireOk(ReadModelFile(GetTestDenoiserPath()));
  return {
      {LoadWhitenedSampler, Sampler::kInt8GroupCount}, file, RequireOk(ToTensors(file.tensors))};
}

// The equations of docs/methods.md in float64, without the effect of the strength.
at::Tensor ComputePairedResidual(const TensorMap& tensors, const at::Tensor& standardized_rows,
                                 const at::Tensor& view_codes, const at::Tensor& counters) {
  const auto get_tensor = [&](const std::string& name) {
    return tensors.at("paired." + name).to(at::kDouble);
  };
  const auto multiply = [&](const std::string& name, const at::Tensor& input) {
    const at::Tensor product = input.mm(get_tensor(name + ".weight").t());
    return tensors.contains("paired." + name + ".bias") ? product + get_tensor(name + ".bias")
                                                        : product;
  };
  const at::Tensor codes = view_codes.to(at::kDouble);
  const at::Tensor styles = get_tensor("styles").index_select(0, codes.select(1, 0).to(at::kLong));
  codes.select(1, 0).zero_();
  const at::Tensor embeddings = (multiply("embedding", codes) + styles).relu();
  const at::Tensor linear = multiply("input", standardized_rows) + multiply("shift", codes);
  const at::Tensor hidden = (multiply("expand", linear) + multiply("offset", embeddings)).relu();
  const std::vector<at::Tensor> scalars = multiply("scalar", hidden).chunk(3, 1);
  const at::Tensor mean = linear * (1 + multiply("gain", embeddings)) + multiply("project", hidden);
  const at::Tensor axis_noise = multiply("deviation", embeddings) * (1 + scalars[2]) *
                                GenerateHashedRowNoise(counters, linear.size(1));
  const at::Tensor tail_noise = at::zeros(standardized_rows.sizes());
  const at::Tensor ones = at::ones({counters.size(0), 1});
  ScaleAndAddRowNoise(counters, ones, ones, tail_noise);
  const std::vector<at::Tensor> scales = codes.mm(get_tensor("view_scales")).chunk(2, 1);
  const at::Tensor axes = get_tensor("output").t();
  return scales[0] * (mean.mm(axes) + scalars[0] * standardized_rows) +
         scales[1] * (axis_noise.mm(axes) + scalars[1] * tail_noise);
}

DType GetDType(const at::Tensor& rows) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat64}) {
    if (ToScalarType(dtype) == rows.scalar_type()) return dtype;
  }
  return DType::kFloat32;
}

double MeasureDistance(const at::Tensor& left, const at::Tensor& right) {
  return (left.to(at::kDouble) - right).norm().item<double>();
}

struct RunOptions {
  Memory memory = Memory::kHost;
  std::vector<int64_t> chunk_sizes;  // Empty for one chunk.
  bool is_in_place = false;
  bool view_per_row = false;
  bool checks_distribution = false;
  double strength = 0.5;
  int64_t first_row = 0;
  std::vector<int64_t> row_indices;  // Requires one chunk.
};

struct RunResult {
  at::Tensor rows;
  std::vector<absl::Status> statuses;  // Of each chunk, and then of CheckInputComplete.
};

class RowRunner {
 public:
  RowRunner(TestModel model, c10::Device device, const std::string& precision = "fp32")
      : model_(std::move(model)),
        executor_(device, 1),
        network_(RequireOk(
            DenoiserNetwork::Create(model_.architecture, model_.file, precision, executor_))),
        info_{.views = network_->views()},
        distribution_(
            Basis{model_.tensors.at("mean"), model_.tensors.at("scale")}.ToDistribution()) {}

  const TestModel& model() const { return model_; }
  const DenoiserNetwork& network() const { return *network_; }

  std::unique_ptr<TaskFactory> CreateFactory(const at::Tensor& rows, const RunOptions& options) {
    return RequireOk(
        CreateRowTaskFactory(*network_, info_, distribution_,
                             {.options = {.strength = options.strength,
                                          .steps = 4,
                                          .view_per_row = options.view_per_row,
                                          .skip_distribution_check = !options.checks_distribution},
                              .dtype = GetDType(rows),
                              .width = rows.size(1),
                              .rows = rows.size(0),
                              .first_row = options.first_row},
                             kRandomKey));
  }

  // Runs all chunks as one batch.
  RunResult RunChunks(const at::Tensor& rows, const RunOptions& options) {
    const bool is_on_device = options.memory == Memory::kDevice;
    // One extra element makes the rows unaligned.
    const at::Tensor input = at::cat({rows[0].slice(0, 0, 1), rows.flatten()})
                                 .to(is_on_device ? executor_.device() : c10::kCPU)
                                 .slice(0, 1)
                                 .view_as(rows);
    const at::Tensor output = options.is_in_place ? input : at::zeros_like(input);
    const auto wrap_chunks = [&](const at::Tensor& matrix) {
      std::vector<Buffer> buffers;
      for (const at::Tensor& part : options.chunk_sizes.empty()
                                        ? std::vector{matrix}
                                        : matrix.split_with_sizes(options.chunk_sizes)) {
        buffers.emplace_back(std::span(static_cast<std::byte*>(part.data_ptr()), part.nbytes()),
                             is_on_device ? MemoryKind::kDevice : MemoryKind::kHost, nullptr,
                             std::max<int>(0, part.device().index()));
      }
      return buffers;
    };
    auto factory = CreateFactory(rows, options);
    std::vector<std::unique_ptr<Task>> tasks;
    std::vector<RowTask*> batch;
    for (const auto& [source, target] : std::views::zip(wrap_chunks(input), wrap_chunks(output))) {
      tasks.push_back(
          RequireOk(factory->CreateTask(RowChunk{source, target, options.row_indices})));
      batch.push_back(static_cast<RowTask*>(tasks.back().get()));
    }
    const absl::Status input_status = factory->CheckInputComplete();
    factory.reset();
    (options.memory == Memory::kStaged ? AugmentStagedRows : AugmentRows)(*network_, batch,
                                                                          executor_);
    RunResult result{.rows = output.cpu()};
    executor_.SynchronizeStream();
    for (const std::unique_ptr<Task>& task : tasks)
      result.statuses.push_back(task->result.status.ok() ? task->Postprocess()
                                                         : task->result.status);
    result.statuses.push_back(input_status);
    return result;
  }

  at::Tensor AugmentBag(const at::Tensor& rows, const RunOptions& options) {
    const RunResult result = RunChunks(rows, options);
    for (const absl::Status& status : result.statuses) RequireOk(status);
    return result.rows;
  }

  // For a site or paired model.
  at::Tensor ComputeExpectedRows(const at::Tensor& rows, const RunOptions& options) const {
    const int64_t count = rows.size(0);
    const ConditionSampler sampler = RequireOk(ConditionSampler::Create(
        {.view_per_row = options.view_per_row}, info_, *network_, kRandomKey));
    const auto create_counters = [&](uint64_t key, int64_t index_factor) {
      return at::stack({at::full({count}, static_cast<int64_t>(key), at::kLong),
                        (at::arange(count) + options.first_row) * index_factor},
                       1);
    };
    const at::Tensor scale = model_.tensors.at("scale").to(at::kDouble);
    if (const auto factor = model_.tensors.find(kShiftFactorName); factor != model_.tensors.end()) {
      const at::Tensor noise =
          GenerateHashedRowNoise(create_counters(sampler.draw_key(), options.view_per_row ? 1 : 0),
                                 factor->second.size(0));
      return rows + options.strength * scale * noise.mm(factor->second);
    }
    const at::Tensor codes =
        at::tensor(sampler.DrawViewCodes({.row_count = count, .first_index = options.first_row}))
            .view({-1, network_->GetViewCodeWidth()})
            .expand({count, -1});
    const at::Tensor standardized_rows =
        at::where(scale > 0, (rows - model_.tensors.at("mean").to(at::kDouble)) / scale, 0);
    return rows + options.strength * scale *
                      ComputePairedResidual(model_.tensors, standardized_rows, codes,
                                            create_counters(kRandomKey, 1));
  }

 private:
  TestModel model_;
  DeviceExecutor executor_;
  std::unique_ptr<DenoiserNetwork> network_;
  ModelInfo info_;
  FeatureDistribution distribution_;
};

constexpr std::array kMemories = {Memory::kHost, Memory::kDevice, Memory::kStaged};
constexpr std::array kScalarTypes = {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble};

class RowBatchTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const absl::StatusOr<c10::Device> device = ResolveDevice(GetParam());
    if (!device.ok()) GTEST_SKIP() << device.status().message();
    device_ = *device;
  }

  std::vector<int64_t> DrawChunkSizes(int64_t row_count) {
    std::vector<int64_t> sizes;
    for (; row_count > 0; row_count -= sizes.back())
      sizes.push_back(std::uniform_int_distribution<int64_t>(1, row_count)(random_));
    return sizes;
  }

  c10::Device device_ = c10::kCPU;
  std::mt19937 random_{0};
};

TEST_P(RowBatchTest, FusedModelsMatchEquations) {
  for (const auto& [model, precision, tolerance] : {std::tuple{CreateSiteModel(3), "fp32", 1e-5},
                                                    {CreateSiteModel(136), "auto", 1e-5},
                                                    {CreatePairedModel(13), "fp32", 1e-4},
                                                    {CreatePairedModel(301), "fp32", 1e-4},
                                                    {CreatePairedModel(264), "auto", 0.05}}) {
    RowRunner runner(model, device_, precision);
    ASSERT_NE(runner.network().fused_denoiser(), nullptr);
    for (int iteration = 0; iteration < 24; ++iteration) {
      const auto row_count = static_cast<int64_t>(2 + random_() % 110);
      const at::Tensor rows = model.DrawRows(row_count).to(kScalarTypes[iteration % 4]);
      const RunOptions options{.memory = kMemories[iteration % 3],
                               .chunk_sizes = DrawChunkSizes(row_count),
                               .is_in_place = random_() % 2 == 0,
                               .view_per_row = iteration >= 12,
                               .first_row = static_cast<int64_t>(random_()) << 4};
      SCOPED_TRACE(absl::StrCat("width ", rows.size(1), ", iteration ", iteration));
      const at::Tensor expected = runner.ComputeExpectedRows(rows, options);
      const at::Tensor actual = runner.AugmentBag(rows, options);
      EXPECT_LE(MeasureDistance(actual, expected),
                tolerance * MeasureDistance(rows, expected) +
                    1.2 * MeasureDistance(expected.to(rows.scalar_type()), expected));
      EXPECT_LT(MeasureDistance(actual.select(1, 0), rows.select(1, 0)), 1e-30);
    }
  }
}

TEST_P(RowBatchTest, DiffusionModelGivesTheSameRowsInEveryMemory) {
  RowRunner runner(ReadDiffusionModel(), device_);
  const at::Tensor rows = ToTensor(GenerateSyntheticFeatures(300, kTestWidth, 1));
  const at::Tensor expected = runner.AugmentBag(rows, {.first_row = 5});
  for (const Memory memory : kMemories) {
    for (const std::vector<int64_t>& chunk_sizes : {std::vector<int64_t>(), DrawChunkSizes(300)}) {
      const at::Tensor actual = runner.AugmentBag(
          rows,
          {.memory = memory, .chunk_sizes = chunk_sizes, .is_in_place = true, .first_row = 5});
      EXPECT_LT(MeasureDistance(actual, expected), 1e-4 * MeasureDistance(rows, expected));
    }
  }
}

TEST_P(RowBatchTest, HistAugModelGivesTheSameRowsInEveryMemory) {
  const TestModel model = CreateHistAugModel();
  RowRunner runner(model, device_);
  ASSERT_NE(runner.network().fused_denoiser(), nullptr);
  const at::Tensor rows = model.DrawRows(300);
  for (const bool view_per_row : {false, true}) {
    const at::Tensor expected =
        RowRunner(model, c10::kCPU)
            .AugmentBag(rows, {.view_per_row = view_per_row, .first_row = 5});
    for (const Memory memory : kMemories) {
      const at::Tensor actual = runner.AugmentBag(rows, {.memory = memory,
                                                         .chunk_sizes = DrawChunkSizes(300),
                                                         .is_in_place = true,
                                                         .view_per_row = view_per_row,
                                                         .first_row = 5});
      EXPECT_LT(MeasureDistance(actual, expected), 1e-5 * MeasureDistance(rows, expected));
    }
  }
}

TEST_P(RowBatchTest, SampledRowsKeepTheirNoise) {
  for (const TestModel& model : {CreatePairedModel(20), ReadDiffusionModel()}) {
    RowRunner runner(model, device_);
    const at::Tensor rows = model.DrawRows(40);
    const std::vector<int64_t> indices = {3, 4, 17, 39};
    const at::Tensor sample = rows.index_select(0, at::tensor(indices));
    const at::Tensor expected = runner.AugmentBag(rows, {}).index_select(0, at::tensor(indices));
    for (const Memory memory : kMemories) {
      EXPECT_LT(
          MeasureDistance(runner.AugmentBag(sample, {.memory = memory, .row_indices = indices}),
                          expected),
          1e-4 * MeasureDistance(sample, expected));
    }
  }
}

TEST_P(RowBatchTest, NonFiniteRowFailsOnlyItsChunk) {
  for (const TestModel& model :
       {CreateSiteModel(21), CreatePairedModel(21), CreateHistAugModel(), ReadDiffusionModel()}) {
    RowRunner runner(model, device_, "auto");
    for (int iteration = 0; iteration < 24; ++iteration) {
      SCOPED_TRACE(iteration);
      const at::Tensor rows = model.DrawRows(30).to(kScalarTypes[iteration % 4]);
      const RunOptions options{.memory = kMemories[iteration % 3],
                               .chunk_sizes = {9, 10, 11},
                               .is_in_place = random_() % 2 == 0,
                               .strength = iteration < 12 ? 0 : 0.25,
                               .first_row = 100};
      const at::Tensor expected = runner.AugmentBag(rows, options);
      EXPECT_EQ(expected.equal(rows), options.strength == 0);
      rows[12][static_cast<int64_t>(random_() % 21)] = random_() % 2 == 0 ? NAN : -INFINITY;
      const RunResult result = runner.RunChunks(rows, options);
      EXPECT_THAT(result.statuses,
                  testing::ElementsAre(absl::OkStatus(), HasInvalidArgumentError("row 112 holds"),
                                       absl::OkStatus(), absl::OkStatus()));
      EXPECT_TRUE(result.rows.slice(0, 0, 9).equal(expected.slice(0, 0, 9)));
      EXPECT_TRUE(result.rows.slice(0, 19).equal(expected.slice(0, 19)));
    }
  }
}

TEST_P(RowBatchTest, OverflowIsReported) {
  RowRunner runner(CreatePairedModel(40), device_, "auto");
  for (const Memory memory : kMemories) {
    for (const auto& [dtype, value] :
         {std::pair{at::kHalf, 65504.0}, {at::kFloat, 3.4e38}, {at::kDouble, 1e300}}) {
      const at::Tensor rows = runner.model().DrawRows(5).to(dtype);
      rows[3].fill_(value);
      EXPECT_THAT(runner.RunChunks(rows, {.memory = memory}).statuses[0],
                  HasError(absl::StatusCode::kOutOfRange, "row 3 overflowed"));
    }
  }
}

TEST_P(RowBatchTest, DistributionCheckUsesTheSameRowsInEveryMemory) {
  RowRunner runner(CreateSiteModel(24), device_);
  // With a stride of 4 from the last row, only these rows are sampled.
  const at::Tensor is_sampled = (at::arange(101) % 4 == 0).unsqueeze(1);
  const at::Tensor rows = runner.model().DrawRows(101);
  for (const Memory memory : kMemories) {
    const RunOptions options{.memory = memory,
                             .chunk_sizes = {1, 2, 90, 8},
                             .is_in_place = true,
                             .checks_distribution = true};
    runner.AugmentBag(at::where(is_sampled, rows, rows * 20).to(at::kHalf), options);
    std::vector<testing::Matcher<absl::Status>> expected(5, absl::OkStatus());
    expected[memory == Memory::kDevice ? 3 : 4] = HasInvalidArgumentError("median norm");
    EXPECT_THAT(
        runner.RunChunks(at::where(is_sampled, rows * 20, rows).to(at::kHalf), options).statuses,
        testing::ElementsAreArray(expected));
  }
}

TEST_P(RowBatchTest, DeviceChunkMayExceedOneBlock) {
  RowRunner runner(CreateSiteModel(33), device_);
  const at::Tensor rows = runner.model().DrawRows(33'000);
  const RunOptions options{.memory = Memory::kDevice, .is_in_place = true};
  const at::Tensor expected = runner.ComputeExpectedRows(rows, options);
  EXPECT_LT((runner.AugmentBag(rows, options) - expected).abs().max().item<double>(), 1e-5);
  rows[32'999][32] = NAN;
  EXPECT_THAT(runner.RunChunks(rows, options).statuses[0], HasInvalidArgumentError("row 32999 "));
}

// A GPU's default precision. Rows of that dtype skip the standardisation if their scale allows it.
TEST_P(RowBatchTest, HalfPrecisionPassMatchesFloat32AtAnyFeatureScale) {
  const TestModel model = CreatePairedModel(72);
  const TensorMap weights = ExtractByPrefix(model.tensors, PairedNetwork::kTensorPrefix);
  const PairedConditioner conditioner(weights);
  std::vector<float> code(conditioner.code_width());
  code[1] = 1;
  std::vector<float> terms(conditioner.GetBufferSize(1));
  conditioner.ComputeTerms(code, terms.data());
  DeviceExecutor executor(device_, 1);
  for (const auto& [factor, offset] :
       {std::pair{1.0, 0.0}, {3000.0, 0.0}, {1e-6, 0.0}, {1.0, 60.0}}) {
    const Basis basis{(model.tensors.at("mean") * factor + offset).to(device_),
                      (model.tensors.at("scale") * factor).to(device_)};
    const at::Tensor input = (model.DrawRows(50) * factor + offset).to(device_, at::kHalf);
    const auto augment_rows = [&](at::ScalarType dtype) {
      const at::Tensor rows = input.to(dtype, /*non_blocking=*/false, /*copy=*/true);
      const at::Tensor faults = at::zeros({50, 2}, rows.options().dtype(at::kByte));
      auto* data = static_cast<std::byte*>(rows.data_ptr());
      PairedDevicePass(weights, {basis.mean, basis.scale, basis.ComputeInverseScale()},
                       {device_, dtype})
          .AugmentRows(conditioner.GetTerms(terms.data(), 1, 0), {.strength = 1},
                       {data, data, static_cast<RowFaults*>(faults.data_ptr()), device_,
                        GetDType(rows), 72, 50},
                       executor);
      return rows;
    };
    const at::Tensor expected = augment_rows(at::kFloat);
    EXPECT_LT(MeasureDistance(augment_rows(at::kHalf), expected),
              0.005 * MeasureDistance(input, expected) +
                  1.1 * MeasureDistance(expected.to(at::kHalf), expected))
        << factor << " " << offset;
  }
}

TEST_P(RowBatchTest, WrongFusedPassIsNotUsed) {
  TestModel model = CreateSiteModel(10);
  model.architecture.load_fused = [](const ModelFile& file, const Standardization& standardization,
                                     Placement placement) {
    ModelFile changed_file = file;
    changed_file.tensors.at(kShiftFactorName).As<float>()[5] += 0.1F;
    return GetSiteArchitecture().load_fused(changed_file, standardization, placement);
  };
  RowRunner runner(model, device_);
  EXPECT_EQ(runner.network().fused_denoiser(), nullptr);
  const at::Tensor rows = model.DrawRows(9);
  for (const Memory memory : kMemories) {
    EXPECT_LT(MeasureDistance(runner.AugmentBag(rows, {.memory = memory}),
                              runner.ComputeExpectedRows(rows, {})),
              1e-4);
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, RowBatchTest, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });

TEST(HostRowsTest, ResultIsIndependentOfChunksBitForBit) {
  for (const auto& [model, precision] : {std::pair{CreateSiteModel(45), "fp32"},
                                         {CreatePairedModel(275), "fp32"},
                                         {CreatePairedModel(275), "int8"},
                                         {CreateHistAugModel(), "fp32"},
                                         {CreateHistAugModel(), "auto"}}) {
    RowRunner runner(model, c10::kCPU, precision);
    const at::Tensor rows = model.DrawRows(131);
    for (const bool view_per_row : {false, true}) {
      EXPECT_TRUE(runner.AugmentBag(rows, {.view_per_row = view_per_row})
                      .equal(runner.AugmentBag(rows, {.chunk_sizes = {1, 2, 49, 7, 72},
                                                      .is_in_place = true,
                                                      .view_per_row = view_per_row})));
    }
  }
}

TEST(HostRowsTest, UnusableBuffersAreRefused) {
  RowRunner runner(CreateSiteModel(4), c10::kCPU);
  const Buffer host = Buffer::FromString(std::string(100, '\0'));
  const Buffer device(host.GetBytes(), MemoryKind::kDevice, nullptr);
  for (const auto& [input, output, message] :
       {std::tuple{host.Slice(0, 32), host.Slice(16, 32), "must not overlap"},
        {host.Slice(0, 32), device.Slice(32, 32), "both be in host or in device"},
        {device.Slice(0, 32), device.Slice(34, 32), "aligned to the element size"}}) {
    EXPECT_THAT(
        runner.CreateFactory(at::empty({2, 4}), {})->CreateTask(RowChunk{input, output}).status(),
        HasInvalidArgumentError(message));
  }
}

}  // namespace
}  // namespace slideaug
