#include "core/training/diffusion/train_paired.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "core/base/random.h"
#include "core/models/diffusion/denoiser.h"
#include "core/models/diffusion/paired.h"
#include "core/ops/noise.h"
#include "core/ops/whitening.h"
#include "core/runtime/aten.h"
#include "core/training/diffusion/pair_set.h"
#include "core/training/diffusion/paired_regression.h"
#include "core/training/optimizer.h"

namespace slideaug {
namespace {

constexpr int64_t kTrainingBatchSize = 256;
// The closed-form fits and the validation each use a sample of at most this many pairs.
constexpr int64_t kMaxRegressionPairCount = 16384;
constexpr int64_t kMaxValidationPairCount = 4096;
// Rarer styles share the embedding of no style.
constexpr int64_t kMinPairsPerStyle = 8;
constexpr int64_t kMaxStyleCount = int64_t{1} << 20;
// In units of a view's mean squared residual. It bounds the gradient of a deterministic view.
constexpr double kMinVariance = 1e-2;
constexpr double kLikelihoodWeight = 0.05;
// Training stops after this many epochs without improvement, within these bounds on the steps. A
// network that has memorised a few thousand pairs does not recover.
constexpr int64_t kEarlyStoppingEpochCount = 4;
constexpr int64_t kMinEarlyStoppingStepCount = 200;
constexpr int64_t kMaxEarlyStoppingStepCount = 500;
// The strength of a request that does not specify one. Selected on development patients; see
// docs/evidence.md.
constexpr double kDefaultStrength = 0.75;

// Tensors that are fitted before training. The others are those of the Basis and the Whitening.
constexpr const char* kOutputName = "paired.output";
constexpr const char* kResidualScalesName = "residual_scales";  // (view count); not in the model.

at::Tensor SamplePairIndices(const PairSet& pairs, int64_t max_count, uint64_t random_key) {
  return at::tensor(SampleRandomIndices(random_key, max_count, pairs.pair_count()));
}

// Returns the sum of `values`, (N), for each view.
at::Tensor SumByView(const at::Tensor& values, const at::Tensor& view_indices, int64_t view_count) {
  return at::zeros({view_count}, values.options()).index_add_(0, view_indices, values);
}

// Divides the residuals by their view's scale, so that weak and strong views have equal weight.
PairBatch NormalizeResiduals(PairBatch batch, const at::Tensor& residual_scales) {
  const at::Tensor scales = residual_scales.index_select(0, batch.view_indices).unsqueeze(1);
  batch.residuals.mul_(at::where(scales > 0, scales.reciprocal(), 0));
  return batch;
}

// Clears the entries of the view codes that `training_pairs` cannot teach: rare styles, and
// parameters that are constant, as in bags that record none. Returns the mask of the other columns.
at::Tensor ClearUninformativeCodes(const ViewEncoder& encoder, int64_t view_count,
                                   int64_t style_count, const PairSet& training_pairs,
                                   const PairSet& validation_pairs) {
  const auto get_styles = [](const PairSet& pairs) {
    return pairs.view_codes.select(1, ViewEncoder::kStyleColumn);
  };
  const at::Tensor is_common_style =
      get_styles(training_pairs).to(at::kLong).bincount({}, 1 + style_count) >= kMinPairsPerStyle;
  at::Tensor column_mask = at::zeros({encoder.code_width()}, at::kBool);
  for (int view_index = 0; view_index < view_count; ++view_index) {
    const at::Tensor codes =
        training_pairs.view_codes.index({training_pairs.view_indices == view_index});
    column_mask.logical_or_(codes.amax(0) > codes.amin(0));
    column_mask[encoder.GetViewColumn(view_index)] = true;
  }
  for (const PairSet* pairs : {&training_pairs, &validation_pairs}) {
    get_styles(*pairs).mul_(is_common_style.index_select(0, get_styles(*pairs).to(at::kLong)));
    pairs->view_codes.mul_(column_mask);
  }
  return column_mask;
}

absl::StatusOr<int64_t> CountStyles(const PairSet& training_pairs,
                                    const PairSet& validation_pairs) {
  const at::Tensor styles =
      at::cat({training_pairs.view_codes.select(1, ViewEncoder::kStyleColumn),
               validation_pairs.view_codes.select(1, ViewEncoder::kStyleColumn)});
  const auto lowest = styles.min().item<double>();
  const auto highest = styles.max().item<double>();
  if (lowest >= 0 && highest <= kMaxStyleCount)
    return std::max<int64_t>(1, static_cast<int64_t>(highest));
  return MakeInvalidArgumentError("the parameter style_index must be in [-1, ", kMaxStyleCount,
                                  "); got ", (lowest < 0 ? lowest : highest) - 1,
                                  "; extract the bags again");
}

// Returns the tensors that training does not change, and sets the linear part of `weights`.
absl::StatusOr<TensorMap> FitClosedFormParts(const PairSet& pairs, const at::Tensor& original_rows,
                                             int64_t view_count, uint64_t seed,
                                             TensorMap& weights) {
  ABSL_ASSIGN_OR_RETURN(Basis basis, Basis::FitMeanAndScale(original_rows));
  basis = FitLeadingAxes(basis, original_rows, FeatureDistribution::kAxisCount);

  at::Tensor squared_residual_sums = at::zeros({view_count});
  for (const at::Tensor& indices : at::arange(pairs.pair_count()).split(kMaxValidationPairCount)) {
    const PairBatch batch = pairs.GatherPairs(indices, basis);
    squared_residual_sums +=
        SumByView(batch.residuals.square().mean(1), batch.view_indices, view_count);
  }
  const at::Tensor residual_scales = (squared_residual_sums / pairs.view_indices.bincount()).sqrt();

  const PairBatch sample = NormalizeResiduals(
      pairs.GatherPairs(SamplePairIndices(pairs, kMaxRegressionPairCount, seed), basis),
      residual_scales);
  const int64_t sample_count = sample.rows.size(0);
  const SecondMoment moment =
      SecondMoment::Fit(sample.residuals / std::sqrt(sample_count), PairedNetwork::kMaxRank);
  if (moment.axes.size(0) == 0) {
    return MakeInvalidArgumentError(
        "the features of every view equal those of the original tiles; extract the bags with "
        "--views composed");
  }
  TensorMap constants = basis.ToTensors();
  constants.merge(ToWhiteningTensors(FitViewWhitening(basis, moment)));
  constants[kResidualScalesName] = residual_scales;
  constants[kOutputName] = FitLinearWeights(
      sample, moment,
      ComputeRidgePenalty(original_rows.size(1), std::min(original_rows.size(0), sample_count)),
      weights);
  return constants;
}

// For each pair, as a mean over the features.
struct PairErrors {
  at::Tensor squared_error;  // Of the predicted mean.
  at::Tensor predicted_variance;
  // Plus a constant that makes it positive. Its gradient does not reach the predicted mean.
  at::Tensor negative_log_likelihood;

  at::Tensor ComputeLoss() const {
    return squared_error.add(negative_log_likelihood, kLikelihoodWeight).mean();
  }
};

// `network_rows` are the rows of `batch`, to which training adds noise.
PairErrors ComputePairErrors(const TensorMap& weights, const at::Tensor& output,
                             const PairBatch& batch, const at::Tensor& network_rows) {
  const PairedNetwork network(weights,
                              [](const at::Tensor& weight, Epilogue epilogue, int /*group_index*/) {
                                return MakeTrainableDense(weight, epilogue);
                              },
                              {output.device()});
  const auto [coordinates, axis_deviations, row_gain, tail_deviation] =
      network.PredictResidual(network_rows, batch.view_codes);
  const at::Tensor errors =
      at::addmm(at::addcmul(batch.residuals, row_gain, batch.rows, -1), coordinates, output.t(),
                /*beta=*/1, /*alpha=*/-1);
  const at::Tensor squared_errors = errors.square().sum(1);

  // The likelihood of the isotropic noise alone, plus the change that each axis's variance makes.
  const auto [axes, lengths] = FactorOutputMatrix(output);
  const int64_t width = output.size(0);
  const at::Tensor added_variances = (axis_deviations * lengths).square();
  const at::Tensor tail_variance = tail_deviation.square() + kMinVariance;
  const at::Tensor axis_variances = added_variances + tail_variance;
  const at::Tensor squared_axis_errors = errors.detach().mm(axes).square_();
  const at::Tensor squared_tail_error =
      (squared_errors.detach() - squared_axis_errors.sum(1)).clamp_min(0).unsqueeze(1);
  const at::Tensor negative_log_likelihood =
      (axis_variances.log() + squared_axis_errors / axis_variances).sum(1) +
      (tail_variance.log() * (width - output.size(1)) + squared_tail_error / tail_variance).sum(1);
  return {.squared_error = squared_errors / width,
          .predicted_variance = added_variances.sum(1) / width + tail_deviation.square().sum(1),
          .negative_log_likelihood = negative_log_likelihood / width - std::log(kMinVariance)};
}

// Returns the model's tensor `view_scales`. The network's errors are smaller on the tiles that it
// was fitted to, so the noise of each view is scaled to its error on the validation pairs.
at::Tensor CalibrateViewScales(const ViewEncoder& encoder, const at::Tensor& residual_scales,
                               const PairBatch& validation_batch, const PairErrors& errors) {
  const int64_t view_count = residual_scales.numel();
  const auto sum_by_view = [&](const at::Tensor& values) {
    return SumByView(values.cpu(), validation_batch.view_indices.cpu(), view_count);
  };
  const at::Tensor variances = sum_by_view(errors.predicted_variance);
  const at::Tensor noise_factors =
      at::where(variances > 0, sum_by_view(errors.squared_error) / variances, 1).sqrt();
  const at::Tensor scales = at::stack({residual_scales, residual_scales * noise_factors}, 1);
  at::Tensor view_scales = at::zeros({encoder.code_width(), 2});
  for (int view_index = 0; view_index < view_count; ++view_index)
    view_scales[encoder.GetViewColumn(view_index)] = scales[view_index];
  return view_scales;
}

}  // namespace

absl::StatusOr<ModelFile> TrainPairedDenoiser(TrainingRun& run, const TrainingSet& dataset,
                                              const TensorMap& checkpoint_constants,
                                              c10::Device device, uint64_t seed) {
  // The original view is the first.
  const std::vector<View> views(dataset.views.begin() + 1, dataset.views.end());
  const int64_t view_count = std::ssize(views);
  if (dataset.training.view_indices.bincount({}, 1 + view_count).min().item<int64_t>() == 0 ||
      !dataset.validation.view_indices.any().item<bool>()) {
    return MakeInvalidArgumentError(
        "a paired denoiser requires every view in the training bags and at least one view in the "
        "validation bags; extract all bags with the same --views");
  }
  const ViewEncoder encoder(views);
  const PairSet host_pairs = PairSet::FromRows(dataset.training, dataset.views, encoder);
  const PairSet validation_pairs = PairSet::FromRows(dataset.validation, dataset.views, encoder);
  ABSL_ASSIGN_OR_RETURN(const int64_t style_count, CountStyles(host_pairs, validation_pairs));
  const at::Tensor column_mask =
      ClearUninformativeCodes(encoder, view_count, style_count, host_pairs, validation_pairs);

  const int64_t width = host_pairs.features.size(1);
  TensorMap initial_weights = PairedNetwork::InitializeWeights(
      {width, encoder.code_width(), style_count}, at::detail::createCPUGenerator(seed));
  initial_weights.at("embedding.weight").mul_(column_mask);
  const at::Tensor is_original = dataset.training.original_offsets == 0;
  // A resumed run must not refit: on another processor, the sign of an axis could flip.
  TensorMap constants = checkpoint_constants;
  if (constants.empty()) {
    ABSL_ASSIGN_OR_RETURN(constants,
                          FitClosedFormParts(host_pairs, host_pairs.features.index({is_original}),
                                             view_count, seed, initial_weights));
  }

  const PairSet training_pairs = host_pairs.CopyToDevice(device);
  const Basis basis{constants.at("mean").to(device), constants.at("scale").to(device)};
  const at::Tensor output = constants.at(kOutputName).to(device);
  const at::Tensor residual_scales = constants.at(kResidualScalesName).to(device);
  const at::Tensor validation_indices = SamplePairIndices(
      validation_pairs, kMaxValidationPairCount, DeriveRandomKey(seed, kValidationKeyName, 0));
  const PairBatch validation_batch = NormalizeResiduals(
      validation_pairs.CopyToDevice(device).GatherPairs(validation_indices.to(device), basis),
      residual_scales);
  // For the linear part, noise of this variance on the input is equivalent to the ridge penalty.
  const double input_noise_deviation =
      std::sqrt(ComputeRidgePenalty(width, is_original.sum().item<int64_t>()));

  Optimizer optimizer(initial_weights, device, {.learning_rate = 2e-3, .weight_decay = 0.1});
  const auto compute_loss = [&](uint64_t random_key) {
    const at::Generator generator = CreateSeededGenerator(device, random_key);
    const at::Tensor pair_indices = at::randint(training_pairs.pair_count(), {kTrainingBatchSize},
                                                generator, training_pairs.view_indices.options());
    const PairBatch batch =
        NormalizeResiduals(training_pairs.GatherPairs(pair_indices, basis), residual_scales);
    const at::Tensor counters =
        at::randint(INT64_MAX, {kTrainingBatchSize, 2}, generator, pair_indices.options());
    const at::Tensor noisy_rows =
        batch.rows.add(GenerateRowNoise(counters, width), input_noise_deviation);
    return ComputePairErrors(optimizer.weights(), output, batch, noisy_rows).ComputeLoss();
  };
  const auto compute_validation_errors = [&](const TensorMap& weights) {
    return ComputePairErrors(weights, output, validation_batch, validation_batch.rows);
  };
  const auto compute_validation_error = [&] {
    return compute_validation_errors(optimizer.averaged_weights()).ComputeLoss().item<double>();
  };
  const int64_t early_stopping_step_count =
      std::clamp(kEarlyStoppingEpochCount * training_pairs.pair_count() / kTrainingBatchSize,
                 kMinEarlyStoppingStepCount, kMaxEarlyStoppingStepCount);
  ABSL_ASSIGN_OR_RETURN(
      TensorMap weights,
      run.TrainWeights(optimizer, {.compute_loss = compute_loss,
                                   .compute_validation_error = compute_validation_error,
                                   .steps_per_validation = 100,
                                   .early_stopping_step_count = early_stopping_step_count,
                                   .constant_tensors = constants}));
  const PairErrors errors = compute_validation_errors(ToDevice(weights, device));
  weights["view_scales"] =
      CalibrateViewScales(encoder, residual_scales.cpu(), validation_batch, errors);

  const at::Tensor relative_error =
      errors.squared_error.mean() /
      validation_batch.residuals.square().mean().clamp_min(kMinVariance);

  constants.erase(kResidualScalesName);
  constants.merge(AddNamePrefix(weights, PairedNetwork::kTensorPrefix));
  ModelFile file{
      .metadata = {{"kind", std::string(Denoiser::kKind)},
                   {"architecture", std::string(PairedNetwork::kArchitecture)},
                   {"width", absl::StrCat(width)},
                   {kPredictedFractionKey, absl::StrCat(1 - relative_error.item<double>())},
                   {"strength", absl::StrCat(kDefaultStrength)}},
      .tensors = ToArrays(constants)};
  WriteModelViews(views, file);
  return file;
}

}  // namespace slideaug
