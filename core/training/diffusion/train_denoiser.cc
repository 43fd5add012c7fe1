#include "core/training/diffusion/train_denoiser.h"

#include <ATen/CPUGeneratorImpl.h>

#include "absl/strings/str_join.h"
#include "core/base/digest.h"
#include "core/base/random.h"
#include "core/io/bags/bag.h"
#include "core/models/diffusion/correction.h"
#include "core/models/diffusion/unet.h"
#include "core/ops/noise.h"
#include "core/runtime/device.h"
#include "core/training/diffusion/gain_calibration.h"
#include "core/training/diffusion/train_paired.h"
#include "core/training/diffusion/train_paired_v1.h"
#include "core/training/diffusion/training_set.h"
#include "core/training/site/train_site_model.h"
#include "core/training/training_run.h"

namespace slideaug {
namespace {

using Architecture = DenoiserConfig::Architecture;

constexpr int64_t kMaxAxisCount = 512;
constexpr int64_t kCorrectedAxisCount = 256;  // The MLP corrects only the leading axes.
constexpr int64_t kHiddenWidth = 256;
constexpr int kBlockCount = 3;
constexpr int64_t kTrainingBatchSize = 256;
// Timesteps are sampled as 1000 * uniform^kTimestepExponent. This favours low noise levels, where
// augmentation runs most of its steps and where the network has the most to learn.
constexpr double kTimestepExponent = 2.5;

// Rows that were sampled with replacement, each with a random timestep and that timestep's noise.
struct NoisyBatch {
  at::Tensor view_indices;
  at::Tensor timesteps;
  at::Tensor sigma;  // (N, 1)
  at::Tensor noise;
  at::Tensor noisy_rows;
};

// The order of the random draws is part of the seed contract.
NoisyBatch SampleNoisyBatch(const LabelledRows& rows, int64_t batch_size, uint64_t random_key) {
  static const at::Tensor sigma_table = [] {
    std::vector<float> sigmas(kTrainingTimestepCount);
    for (int timestep = 0; timestep < kTrainingTimestepCount; ++timestep)
      sigmas[timestep] = static_cast<float>(GetSigma(timestep));
    return at::tensor(sigmas);
  }();
  const at::TensorOptions options = rows.features.options();
  const at::Generator generator = CreateSeededGenerator(options.device(), random_key);
  const at::Tensor row_indices =
      at::randint(rows.features.size(0), {batch_size}, generator, options.dtype(at::kLong));
  const at::Tensor timesteps =
      (at::rand({batch_size}, generator, options).pow(kTimestepExponent) * kTrainingTimestepCount)
          .to(at::kLong)
          .clamp_max(kTrainingTimestepCount - 1);
  const at::Tensor sigma = sigma_table.to(options.device(), /*non_blocking=*/true)
                               .index_select(0, timesteps)
                               .unsqueeze(1);
  const at::Tensor noise = at::randn({batch_size, rows.features.size(1)}, generator, options);
  return {.view_indices = rows.view_indices.index_select(0, row_indices),
          .timesteps = timesteps,
          .sigma = sigma,
          .noise = noise,
          .noisy_rows = at::addcmul(rows.features.index_select(0, row_indices), sigma, noise)};
}

// The inputs that the MLP and the UNet share.
struct TrainingContext {
  TrainingRun& run;
  const TrainingSet& dataset;
  const Basis& basis;
  // Empty for an unconditional model, in which case all view indices in `dataset` are 0.
  std::vector<View> conditioning_views;
  c10::Device device;
  uint64_t seed;
};

// Returns the mean squared error of the predicted noise.
using LossFunction = std::function<at::Tensor(const NoisyBatch&)>;

// The parts of training that differ between the MLP and the UNet.
struct NoisePredictorSpec {
  TensorMap initial_weights;
  Optimizer::Options optimizer_options;
  // Maps feature rows to the space in which noise is added.
  std::function<at::Tensor(const at::Tensor& rows)> preprocess_rows;
  // The returned function aliases `weights`, so it observes the optimizer's updates.
  std::function<LossFunction(const TensorMap& weights)> create_loss_function;
  int64_t validation_batch_size = 0;
  int64_t steps_per_validation = 0;
};

absl::StatusOr<TensorMap> TrainNoisePredictor(const TrainingContext& context,
                                              const NoisePredictorSpec& spec) {
  Optimizer optimizer(spec.initial_weights, context.device, spec.optimizer_options);
  const auto upload_rows = [&](const LabelledRows& rows) {
    return LabelledRows{
        .features = spec.preprocess_rows(rows.features).contiguous().to(context.device),
        .view_indices = rows.view_indices.to(context.device)};
  };
  const LabelledRows training_rows = upload_rows(context.dataset.training);
  const LabelledRows validation_rows = upload_rows(context.dataset.validation);
  const LossFunction training_loss = spec.create_loss_function(optimizer.weights());
  const LossFunction validation_loss = spec.create_loss_function(optimizer.averaged_weights());
  const auto compute_loss = [&](uint64_t random_key) {
    return training_loss(SampleNoisyBatch(training_rows, kTrainingBatchSize, random_key));
  };
  const auto compute_validation_error = [&] {
    const uint64_t random_key = DeriveRandomKey(context.seed, kValidationKeyName, 0);
    return validation_loss(
               SampleNoisyBatch(validation_rows, spec.validation_batch_size, random_key))
        .item<double>();
  };
  return context.run.TrainWeights(optimizer, {.compute_loss = compute_loss,
                                              .compute_validation_error = compute_validation_error,
                                              .steps_per_validation = spec.steps_per_validation,
                                              .early_stopping_step_count = 2500,
                                              .constant_tensors = context.basis.ToTensors()});
}

absl::StatusOr<ModelFile> TrainWhitenedMlp(const TrainingContext& context) {
  const Basis& basis = context.basis;
  const at::Tensor variance = basis.variance.slice(0, 0, kCorrectedAxisCount).to(context.device);
  const auto create_loss_function = [&](const TensorMap& weights) -> LossFunction {
    const auto network = std::make_shared<Correction>(weights, MakeTrainableDense);
    return [network, variance](const NoisyBatch& batch) {
      const at::Tensor whitening_scale = (variance + batch.sigma.square()).rsqrt_();
      const at::Tensor whitened_rows = batch.noisy_rows * whitening_scale;
      // The network predicts the part of the noise that the linear denoiser does not.
      const at::Tensor residual_noise =
          at::addcmul(batch.noise, batch.sigma * whitening_scale, whitened_rows, -1);
      const Correction::Conditioning conditioning =
          network->ComputeConditioning(batch.sigma.squeeze(1), batch.view_indices);
      const at::Tensor correction =
          (*network)(whitened_rows * conditioning.input_gain, conditioning.biases) *
          conditioning.output_gain;
      return at::mse_loss(correction * (variance.sqrt() * whitening_scale), residual_noise);
    };
  };
  const auto preprocess_rows = [&](const at::Tensor& rows) {
    return basis.ProjectRows(rows).slice(1, 0, kCorrectedAxisCount);
  };
  const NoisePredictorSpec spec{
      .initial_weights = Correction::InitializeWeights(
          variance.numel(), kHiddenWidth, kBlockCount, std::ssize(context.conditioning_views),
          at::detail::createCPUGenerator(context.seed)),
      .optimizer_options = {.weight_decay = 0.2},
      .preprocess_rows = preprocess_rows,
      .create_loss_function = create_loss_function,
      .validation_batch_size = 8192,
      .steps_per_validation = 500};
  Denoiser denoiser{.basis = basis,
                    .gain = at::ones({Denoiser::kCalibrationStepCount, basis.variance.numel()}),
                    .views = context.conditioning_views};
  ABSL_ASSIGN_OR_RETURN(denoiser.correction, TrainNoisePredictor(context, spec));
  denoiser.gain = CalibrateGain(denoiser, context.dataset, context.device, context.seed);
  return denoiser.ToFile();
}

absl::StatusOr<ModelFile> TrainUNet(const TrainingContext& context) {
  const Basis& basis = context.basis;
  const auto create_loss_function = [](const TensorMap& weights) -> LossFunction {
    return [network = UNet(weights, std::nullopt)](const NoisyBatch& batch) {
      const at::Tensor input = batch.noisy_rows * (batch.sigma.square() + 1).rsqrt();
      return at::mse_loss(
          network(input, network.ComputeEmbedding(batch.timesteps, batch.view_indices)),
          batch.noise);
    };
  };
  const auto preprocess_rows = [&](const at::Tensor& rows) { return basis.StandardizeRows(rows); };
  const NoisePredictorSpec spec{.initial_weights = UNet::InitializeWeights(
                                    basis.mean.numel(), std::ssize(context.conditioning_views),
                                    at::detail::createCPUGenerator(context.seed)),
                                .optimizer_options = {.learning_rate = 5e-4, .weight_decay = 0.01},
                                .preprocess_rows = preprocess_rows,
                                .create_loss_function = create_loss_function,
                                .validation_batch_size = 2048,
                                .steps_per_validation = 100};
  ABSL_ASSIGN_OR_RETURN(const TensorMap best_weights, TrainNoisePredictor(context, spec));
  TensorMap tensors = AddNamePrefix(best_weights, "unet.");
  tensors.merge(basis.ToTensors());
  ModelFile file{.metadata = {{"kind", std::string(Denoiser::kKind)},
                              {"architecture", std::string(UNet::kArchitecture)},
                              {"width", absl::StrCat(basis.mean.numel())}},
                 .tensors = ToArrays(tensors)};
  WriteModelViews(context.conditioning_views, file);
  return file;
}

// Never returns kAuto.
absl::StatusOr<Architecture> ResolveArchitecture(const DenoiserConfig& config,
                                                 const TrainingSet& dataset) {
  const bool has_views = dataset.views.size() > 1;
  if (!has_views && (config.architecture == Architecture::kPaired || config.conditional)) {
    return MakeInvalidArgumentError(config.conditional ? "--conditional" : "--arch paired",
                                    " requires bags with views, but these bags contain no views; "
                                    "add them with `slideaug extract --views`");
  }
  if (config.architecture != Architecture::kAuto) return config.architecture;
  return has_views && !config.conditional ? Architecture::kPaired : Architecture::kMlp;
}

// Identifies a checkpoint of 0.3.0, so its fields, their order and its literals must not change.
std::string ComputeV1Signature(const at::Tensor& training_rows, Architecture architecture,
                               bool conditional) {
  const int64_t row_stride = 1 + training_rows.size(0) / 1024;
  return absl::StrCat(
      training_rows.numel(), ToArray(training_rows.slice(0, 0, std::nullopt, row_stride)).bytes,
      architecture == Architecture::kUNet ? "unet" : "",
      architecture == Architecture::kPaired ? "paired" : "", conditional ? "conditional" : "");
}

// The text is stored in the model's provenance, so it affects the model's digest.
std::string DescribeTrainingSet(const TrainingSet& dataset) {
  const std::string view_list =
      dataset.views.size() > 1 ? " in the views " + FormatViews(dataset.views, " ") : "";
  const std::string validation_source = dataset.validation_bag_count > 0
                                            ? absl::StrCat(dataset.validation_bag_count, " bags")
                                            : "the end of the only bag";
  return absl::StrCat(dataset.bag_count, " bags", view_list, ", ",
                      dataset.training.features.size(0), " training rows, ",
                      dataset.validation.features.size(0), " held out (", validation_source, ")");
}

absl::StatusOr<bool> SelectsSiteModel(std::span<const Path> bag_paths,
                                      const DenoiserConfig& config) {
  const bool has_sites = !config.bag_sites.empty() || !config.reference_sites.empty();
  const bool requires_network =
      config.conditional || !config.views.empty() ||
      (config.architecture != Architecture::kAuto && config.architecture != Architecture::kSite);
  if (has_sites || config.architecture == Architecture::kSite) {
    if (!requires_network) return true;
    return MakeInvalidArgumentError(
        "--labels, --reference-bags and --arch site select a site model, so they cannot be "
        "combined with --views, --conditional or another --arch");
  }
  if (requires_network) return false;
  for (const Path& path : bag_paths) {
    ABSL_ASSIGN_OR_RETURN(const Bag bag, ReadBag(path));
    if (!bag.views.empty()) return false;
  }
  return true;
}

// May throw LibTorch exceptions.
absl::StatusOr<TrainingReport> TrainDenoiserImpl(std::span<const Path> bag_paths,
                                                 const Path& model_path,
                                                 const TrainingOptions& options,
                                                 const DenoiserConfig& config) {
  if (config.conditional && config.architecture == Architecture::kPaired) {
    return MakeInvalidArgumentError(
        "--conditional applies only to --arch mlp and unet, because a paired model is always "
        "conditioned on the view; remove the flag");
  }
  TrainingRun run(model_path, options);
  ABSL_ASSIGN_OR_RETURN(const c10::Device device, ResolveDevice(options.device));
  SetCurrentThreadParallelism(options.thread_count);
  ABSL_ASSIGN_OR_RETURN(const bool is_site_model, SelectsSiteModel(bag_paths, config));
  // A site model has no checkpoint. Unless the flags ask for one, an unfinished mlp is resumed.
  const bool may_resume_mlp = config.architecture == Architecture::kAuto &&
                              config.bag_sites.empty() && config.reference_sites.empty() &&
                              std::filesystem::exists(GetCheckpointPath(model_path));
  if (is_site_model && !may_resume_mlp)
    return TrainSiteModel(bag_paths, model_path, options, config);
  ABSL_ASSIGN_OR_RETURN(const TrainingSet dataset, TrainingSet::Load(bag_paths, config, options));
  ABSL_ASSIGN_OR_RETURN(const Architecture architecture, ResolveArchitecture(config, dataset));
  const bool is_paired = architecture == Architecture::kPaired;
  if (!is_paired && !config.conditional) {
    dataset.training.view_indices.zero_();
    dataset.validation.view_indices.zero_();
  }
  const at::Tensor& training_rows = dataset.training.features;
  const std::string encoder_name =
      config.encoder_name.empty() ? dataset.encoder_name : config.encoder_name;
  const std::string source_fingerprints = absl::StrJoin(config.source_fingerprints, " ");
  const std::string input_digest =
      ComputeDigest("train-denoiser", dataset.digest + source_fingerprints,
                    absl::StrJoin(ViewNames(dataset.views), " "),
                    int{std::to_underlying(architecture)}, config.conditional, encoder_name);
  ABSL_ASSIGN_OR_RETURN(
      const TensorMap checkpoint_basis,
      run.LoadCheckpoint(ComputeV1Signature(training_rows, architecture, config.conditional),
                         input_digest));
  if (is_site_model && checkpoint_basis.empty())
    return TrainSiteModel(bag_paths, model_path, options, config);
  if (run.finished_report()) return *run.finished_report();
  const auto train_network = [&]() -> absl::StatusOr<ModelFile> {
    // Only a paired checkpoint of 0.3.0 has no constant tensors.
    if (is_paired && run.has_checkpoint() && checkpoint_basis.empty()) {
      options.on_note(
          absl::StrCat(GetCheckpointPath(model_path).string(),
                       ": resuming the paired model of version 0.3.0, which has no whitening and "
                       "samples no residual; train with another --out for the current model\n"));
      return ResumePairedV1Denoiser(run, dataset, device, options.seed);
    }
    if (is_paired) return TrainPairedDenoiser(run, dataset, checkpoint_basis, device, options.seed);
    // A resumed run reuses the checkpoint's basis. Refitting on a different processor could flip
    // the sign of an axis, which would invalidate the trained weights.
    ABSL_ASSIGN_OR_RETURN(const Basis basis, checkpoint_basis.empty()
                                                 ? Basis::Fit(training_rows, kMaxAxisCount)
                                                 : Basis::FromTensors(checkpoint_basis));
    const TrainingContext context{
        .run = run,
        .dataset = dataset,
        .basis = basis,
        .conditioning_views = config.conditional ? dataset.views : std::vector<View>(),
        .device = device,
        .seed = options.seed};
    return architecture == Architecture::kUNet ? TrainUNet(context) : TrainWhitenedMlp(context);
  };
  ABSL_ASSIGN_OR_RETURN(ModelFile file, train_network());
  file.metadata["training_bags"] = absl::StrJoin(dataset.bag_fingerprints, " ");
  if (!source_fingerprints.empty()) file.metadata["training_bags"] += " " + source_fingerprints;
  if (!config.source_digest.empty()) file.metadata[kSourceDigestKey] = config.source_digest;
  file.metadata["encoder"] = encoder_name;
  return run.WriteModel(std::move(file), DescribeTrainingSet(dataset));
}

}  // namespace

absl::StatusOr<TrainingReport> TrainDenoiser(std::span<const Path> bag_paths,
                                             const Path& model_path, const TrainingOptions& options,
                                             const DenoiserConfig& config) {
  return ConvertExceptionsToStatus(absl::StatusCode::kInternal, [&] {
    return TrainDenoiserImpl(bag_paths, model_path, options, config);
  });
}

}  // namespace slideaug
