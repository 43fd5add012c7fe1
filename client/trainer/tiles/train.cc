// The `tiles` command.

#include <ATen/ops/cross_entropy_loss.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <random>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "client/cpp/prefetcher.h"
#include "client/trainer/cohort/cohort.h"
#include "client/trainer/experiment/augmentation_spec.h"
#include "client/trainer/experiment/batch_loader.h"
#include "client/trainer/experiment/classifier_training.h"
#include "client/trainer/experiment/description.h"
#include "client/trainer/experiment/experiment.h"
#include "client/trainer/experiment/run_directory.h"
#include "client/trainer/report/report.h"
#include "client/trainer/stats/predictions.h"
#include "client/trainer/tables/splits.h"
#include "client/trainer/tiles/commands.h"
#include "client/trainer/tiles/integrated_gradients.h"
#include "client/trainer/tiles/low_pass_filter.h"
#include "client/trainer/tiles/tile_augmentation.h"
#include "client/trainer/tiles/tile_batch.h"
#include "client/trainer/tiles/tile_network.h"
#include "client/trainer/tiles/tile_store.h"
#include "core/base/digest.h"
#include "core/base/output_writer.h"
#include "core/base/random.h"
#include "core/base/rgb_image.h"
#include "core/base/status.h"
#include "core/io/images/codec.h"
#include "core/io/images/transforms.h"
#include "core/io/weights/model_file.h"
#include "core/runtime/aten.h"
#include "core/runtime/process_settings.h"
#include "core/runtime/tensors.h"
#include "core/training/optimizer.h"

namespace slideaug::trainer {

namespace {

// Part of the seed contract: this string is hashed into random keys and must not change.
constexpr std::string_view kBatchKeyName = "batch";

// Returns one case per patient, with the mean probabilities of the patient's tiles. Returns nullopt
// if any patient of the cohort has tiles with different labels.
std::optional<Predictions> AverageByPatient(const Cohort& cohort,
                                            const Predictions& tile_predictions) {
  std::map<int, int> label_by_patient;
  for (const Sample& sample : cohort.samples) {
    if (label_by_patient.try_emplace(sample.patient_index, sample.label).first->second !=
        sample.label)
      return std::nullopt;
  }
  std::map<int, std::vector<size_t>> tile_indices_by_patient;
  for (size_t tile_index = 0; tile_index < tile_predictions.size(); ++tile_index)
    tile_indices_by_patient[tile_predictions.patient_indices[tile_index]].push_back(tile_index);
  Predictions patient_predictions{.class_count = tile_predictions.class_count};
  for (const auto& [patient_index, tile_indices] : tile_indices_by_patient) {
    patient_predictions.ids.push_back(cohort.patients[patient_index]);
    patient_predictions.patient_indices.push_back(patient_index);
    patient_predictions.labels.push_back(label_by_patient[patient_index]);
    for (int label = 0; label < tile_predictions.class_count; ++label) {
      double& mean = patient_predictions.probabilities.emplace_back();
      for (const size_t tile_index : tile_indices) {
        mean += tile_predictions.GetProbabilities(tile_index)[label] /
                static_cast<double>(tile_indices.size());
      }
    }
  }
  return patient_predictions;
}

// Trains and evaluates one tile classifier per trial. Thread-safe. The constructor's arguments must
// outlive the runner.
class TileTrialRunner {
 public:
  TileTrialRunner(const TilesArgs& args, const TileStore& store,
                  const std::optional<TileStore>& shifted_store, const TileNetwork& network,
                  std::span<const TileAugmentation> augmentations,
                  const TileAugmentation& test_stylisation, const OutputWriter& writer)
      : args_(args),
        cohort_(store.cohort()),
        store_(store),
        shifted_store_(shifted_store),
        network_(network),
        augmentations_(augmentations),
        test_stylisation_(test_stylisation),
        writer_(writer) {}

  ClassifierInputs DescribeInputs(const Trial& trial) const {
    const TileAugmentation& augmentation = GetAugmentation(trial);
    std::string v1_signature =
        absl::StrJoin(std::tuple(network_.digest(), augmentation.v1_signature(), args_.input_size,
                                 args_.batch_size),
                      "/");
    for (const Partition partition : {kTraining, kValidation}) {
      for (const int sample_index : trial.partitions[partition])
        absl::StrAppend(&v1_signature, "/", store_.GetFileSizeBytes(sample_index));
    }
    return {.architecture = network_.architecture(),
            .digest = ComputeDigest(network_.digest(), network_.config_digest(),
                                    augmentation.digest(), args_.input_size, args_.batch_size),
            .v1_signature = std::move(v1_signature)};
  }

  absl::StatusOr<TestResults> RunTrial(const Trial& trial) const {
    ABSL_ASSIGN_OR_RETURN(const ModelFile model, TrainModel(trial));
    ABSL_ASSIGN_OR_RETURN(TensorMap weights, ToTensors(model.tensors));
    weights = ToDevice(weights, trial.device);
    TestResults results;
    for (const auto& [test_set, config] : ListTestSets()) {
      const std::vector<int> test_indices = SelectTestSamples(trial, config.store->cohort());
      ABSL_ASSIGN_OR_RETURN(const at::Tensor logits,
                            ComputeLogits(trial, weights, test_indices, config,
                                          GetAugmentation(trial).test_view_count()));
      ABSL_ASSIGN_OR_RETURN(const Predictions tile_predictions,
                            ToPredictions(config.store->cohort(), test_indices, logits));
      const std::optional<Predictions> patient_predictions =
          AverageByPatient(cohort_, tile_predictions);
      if (patient_predictions)
        results.emplace_back(test_set + ", by patient", *patient_predictions);
      if (!patient_predictions || test_set == "test")
        results.emplace_back(test_set + ", by tile", tile_predictions);
    }
    ABSL_RETURN_IF_ERROR(WriteGradientMaps(trial, weights));
    return results;
  }

 private:
  // Selects the source of the tiles and the test-time transformations that are applied to them.
  struct EvaluationConfig {
    const TileStore* store;
    bool is_stylised = false;
    std::optional<double> cutoff_radius;  // Of a low-pass filter, in cycles per tile.
  };

  // The names appear in the `test_set` column of the result tables.
  std::vector<std::pair<std::string, EvaluationConfig>> ListTestSets() const {
    std::vector<std::pair<std::string, EvaluationConfig>> test_sets = {{"test", {&store_}}};
    if (shifted_store_) test_sets.push_back({"shifted", {&*shifted_store_}});
    if (args_.run_stylised_test)
      test_sets.push_back({"stylised", {.store = &store_, .is_stylised = true}});
    if (args_.run_low_pass_test) {
      for (const double radius : ComputeCutoffRadii(args_.input_size)) {
        test_sets.push_back(
            {absl::StrCat(kLowPassPrefix, radius), {.store = &store_, .cutoff_radius = radius}});
      }
    }
    return test_sets;
  }

  const TileAugmentation& GetAugmentation(const Trial& trial) const {
    return augmentations_[trial.method_index];
  }

  absl::StatusOr<std::vector<RgbImage>> ReadTiles(std::span<const int> sample_indices,
                                                  const EvaluationConfig& config) const {
    std::vector<RgbImage> images;
    for (const int sample_index : sample_indices) {
      ABSL_ASSIGN_OR_RETURN(images.emplace_back(), config.store->ReadTile(sample_index));
      // One request per tile gives it the same style for every method and batch size.
      if (config.is_stylised) {
        ABSL_RETURN_IF_ERROR(test_stylisation_.AugmentImages(std::span(images).last(1),
                                                             /*random_key=*/sample_index));
      }
    }
    return images;
  }

  absl::Status AppendAugmentedTiles(const Trial& trial, std::span<RgbImage> images,
                                    uint64_t random_key, TileBatch& batch) const {
    // The complemented key makes the augmentation's random numbers independent of the crops'.
    ABSL_RETURN_IF_ERROR(GetAugmentation(trial).AugmentImages(images, ~random_key));
    batch.AppendRandomCrops(images, random_key);
    return absl::OkStatus();
  }

  absl::StatusOr<TileBatch> LoadTrainingBatch(const Trial& trial,
                                              std::span<const int> sample_indices,
                                              uint64_t random_key) const {
    TileBatch batch{.input_size = args_.input_size};
    for (const int sample_index : sample_indices)
      batch.labels.push_back(cohort_.samples[sample_index].label);
    ABSL_ASSIGN_OR_RETURN(std::vector<RgbImage> images, ReadTiles(sample_indices, {&store_}));
    ABSL_RETURN_IF_ERROR(AppendAugmentedTiles(trial, images, random_key, batch));
    return batch;
  }

  // Returns `view_count` consecutive views of each tile, which are sampled like training tiles. If
  // `view_count` is 0, returns each tile without augmentation.
  absl::StatusOr<TileBatch> LoadEvaluationBatch(const Trial& trial,
                                                std::span<const int> sample_indices,
                                                const EvaluationConfig& config,
                                                int view_count) const {
    TileBatch batch{.input_size = args_.input_size};
    ABSL_ASSIGN_OR_RETURN(std::vector<RgbImage> images, ReadTiles(sample_indices, config));
    if (view_count == 0) {
      ABSL_RETURN_IF_ERROR(GetAugmentation(trial).NormalizeImages(images));
      batch.AppendCentreCrops(images);
      return batch;
    }
    for (const auto& [sample_index, image] : std::views::zip(sample_indices, images)) {
      std::vector<RgbImage> views(view_count, image);
      const uint64_t random_key =
          DeriveRandomKey(trial.random_key, cohort_.samples[sample_index].digest, 0);
      ABSL_RETURN_IF_ERROR(AppendAugmentedTiles(trial, views, random_key, batch));
    }
    return batch;
  }

  // With a positive `view_count`, returns the logarithms of the mean probabilities of the views.
  absl::StatusOr<at::Tensor> ComputeLogits(const Trial& trial, const TensorMap& weights,
                                           std::span<const int> sample_indices,
                                           const EvaluationConfig& config, int view_count) const {
    const int64_t sample_count = std::ssize(sample_indices);
    const int64_t batch_size = std::max(args_.batch_size / std::max(view_count, 1), 1);
    const int64_t batch_count = (sample_count + batch_size - 1) / batch_size;
    Prefetcher<absl::StatusOr<TileBatch>> prefetcher(
        batch_count, /*depth=*/2, [&](int64_t batch_index) {
          const int64_t offset = batch_index * batch_size;
          return LoadEvaluationBatch(
              trial, sample_indices.subspan(offset, std::min(batch_size, sample_count - offset)),
              config, view_count);
        });
    std::vector<at::Tensor> batch_logits;
    while (std::optional<absl::StatusOr<TileBatch>> batch = prefetcher.Next()) {
      ABSL_RETURN_IF_ERROR(batch->status());
      at::Tensor images = (*batch)->ToTensor(trial.device);
      if (config.cutoff_radius) images = ApplyLowPassFilter(images, *config.cutoff_radius);
      batch_logits.push_back(network_.RunForwardPass(weights, images));
    }
    at::Tensor logits = at::cat(batch_logits);
    if (view_count == 0) return logits;
    return logits.view({sample_count, view_count, -1}).log_softmax(2).logsumexp(1) -
           std::log(view_count);
  }

  // Estimates the running statistics of batch normalization in `weights` from training tiles that
  // are processed like the test tiles: augmented if predictions are averaged, and otherwise not.
  void RecalibrateBatchNorm(const Trial& trial, const TensorMap& weights) const {
    constexpr int64_t kCalibrationTileCount = 256;
    const int view_count = std::min(GetAugmentation(trial).test_view_count(), 1);
    std::vector<int> sample_indices = trial.partitions[kTraining];
    std::ranges::shuffle(sample_indices, std::mt19937_64(trial.random_key));
    const int64_t batch_size = std::min<int64_t>(args_.batch_size, std::ssize(sample_indices));
    const int64_t batch_count = std::min((kCalibrationTileCount + batch_size - 1) / batch_size,
                                         std::ssize(sample_indices) / batch_size);
    for (int64_t batch_index = 0; batch_index < batch_count; ++batch_index) {
      TileBatch batch = GetValueOrThrow(LoadEvaluationBatch(
          trial, std::span(sample_indices).subspan(batch_index * batch_size, batch_size), {&store_},
          view_count));
      // This momentum makes the running statistics the unweighted mean over the batches.
      const double momentum = 1.0 / static_cast<double>(batch_index + 1);
      network_.RunForwardPass(weights, batch.ToTensor(trial.device), momentum);
    }
  }

  absl::Status WriteGradientMaps(const Trial& trial, const TensorMap& weights) const {
    const std::vector<int>& test_indices = trial.partitions[kTest];
    for (const int64_t offset :
         SampleRandomIndices(0, args_.gradient_map_count, std::ssize(test_indices))) {
      ABSL_ASSIGN_OR_RETURN(TileBatch batch,
                            LoadEvaluationBatch(trial, std::span(test_indices).subspan(offset, 1),
                                                {&store_}, /*view_count=*/0));
      const Sample& sample = cohort_.samples[test_indices[offset]];
      const at::Tensor image = batch.ToTensor(trial.device)[0];
      const at::Tensor attributions =
          ComputeIntegratedGradients(image, [&](const at::Tensor& images) {
            const at::Tensor logits = network_.RunForwardPass(weights, images);
            return logits.select(1, sample.label) - logits.mean(1);
          });
      ABSL_RETURN_IF_ERROR(writer_.Write(
          trial.GetOutputPath(kGradientsSuffix) / (sample.id + ".png"), GetTrialFileOrigin(),
          [&](const Path& temporary_path) {
            return WriteImage(RenderAttributionMap(image, attributions), temporary_path);
          }));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<ModelFile> TrainModel(const Trial& trial) const {
    BatchLoader<TileBatch> loader(
        trial, args_.batch_size,
        [&](std::span<const int> sample_indices, int64_t /*epoch*/, int64_t step) {
          return LoadTrainingBatch(trial, sample_indices,
                                   DeriveRandomKey(trial.random_key, kBatchKeyName, step));
        });
    ClassifierSpec spec{.initial_weights = network_.InitializeWeights(std::ssize(cohort_.classes),
                                                                      trial.random_key),
                        .algorithm = Optimizer::Algorithm::kSgdMomentum,
                        .steps_per_epoch = loader.steps_per_epoch(),
                        .kind = std::string(TileNetwork::kKind),
                        .architecture = network_.architecture()};
    spec.compute_metadata = [&] {
      return std::map<std::string, std::string>{{"input_size", absl::StrCat(args_.input_size)}};
    };
    spec.compute_training_loss = [&](const TensorMap& weights, int64_t step,
                                     uint64_t /*random_key*/) {
      TileBatch batch = GetValueOrThrow(loader.GetBatch(step));
      const at::Tensor logits =
          network_.RunForwardPass(weights, batch.ToTensor(trial.device), /*batch_norm_momentum=*/0);
      return at::cross_entropy_loss(logits, at::tensor(batch.labels).to(trial.device));
    };
    spec.compute_validation_loss = [&](const TensorMap& weights) {
      RecalibrateBatchNorm(trial, weights);
      const std::vector<int>& validation_indices = trial.partitions[kValidation];
      const at::Tensor logits = GetValueOrThrow(ComputeLogits(
          trial, weights, validation_indices, {&store_}, GetAugmentation(trial).test_view_count()));
      return ComputeMeanCrossEntropy(cohort_, validation_indices, logits);
    };
    return TrainClassifier(args_.experiment, trial, spec);
  }

  const TilesArgs& args_;
  const Cohort& cohort_;
  const TileStore& store_;
  const std::optional<TileStore>& shifted_store_;
  const TileNetwork& network_;
  std::span<const TileAugmentation> augmentations_;
  const TileAugmentation& test_stylisation_;
  const OutputWriter& writer_;
};

// Fails if a flag is set that no element of `specs` uses.
absl::Status ValidateMethodFlags(const TilesArgs& args, std::span<const AugmentationSpec> specs) {
  bool has_normalization = false;
  bool uses_model_flag = false;
  for (const AugmentationSpec& spec : specs) {
    ABSL_ASSIGN_OR_RETURN(const View view, GetTileMethodView(spec));
    has_normalization |= view.HasNormalization();
    uses_model_flag |= view.HasStyle() && !spec.options.contains("model");
  }
  if (!args.stain_reference_path.empty() && !has_normalization) {
    return MakeInvalidArgumentError(
        "--reference applies only to views with a macenko or reinhard step; got --augment ",
        absl::StrJoin(args.experiment.methods, ","));
  }
  if (args.run_stylised_test) return absl::OkStatus();  // Uses both --server and --model.
  ExperimentOptions options = args.experiment;
  // ValidateServerFlags recognizes only the method "style", and not a style step in a longer view.
  if (uses_model_flag) options.model_name.clear();
  return ValidateServerFlags(options, specs, [](const std::string& name) { return name != "none"; },
                             {"style"});
}

StudyDescription DescribeStudy(const TilesArgs& args, std::span<const Trial> trials,
                               const TileNetwork& network,
                               std::span<const TileAugmentation> augmentations,
                               const TileAugmentation& test_stylisation) {
  StudyDescription description = DescribeExperiment(args.experiment, SampleKind::kTile, trials);
  for (const auto& [method, augmentation] : std::views::zip(args.experiment.methods, augmentations))
    description.methods.push_back(augmentation.DescribeMethod(method));
  description.classifier =
      absl::StrCat("A pretrained convolutional network (", network.architecture(),
                   "). All of its layers are fine-tuned by gradient descent with momentum.");
  description.pretrained_models = test_stylisation.DescribeMethod("Stylised test set").models;
  description.pretrained_models.push_back({.usage = "The classifier's initial weights",
                                           .name = args.network_name,
                                           .architecture = network.architecture(),
                                           .digest = network.digest()});
  description.settings.insert(description.settings.begin(),
                              {{"Classifier architecture", network.architecture()},
                               {"Input size", absl::StrCat(args.input_size, " px")},
                               {"Tiles per training step", absl::StrCat(args.batch_size)}});
  return description;
}

}  // namespace

absl::Status RunTilesCommand(TilesArgs args) {
  ExperimentOptions& options = args.experiment;
  if (options.methods.empty())
    options.methods = {options.server_address.empty() ? "none" : "default"};
  ABSL_ASSIGN_OR_RETURN(const std::vector<AugmentationSpec> specs,
                        ParseAugmentationSpecs(options.methods));
  ABSL_RETURN_IF_ERROR(ValidateMethodFlags(args, specs));
  ABSL_ASSIGN_OR_RETURN(Cohort cohort, LoadCohort(options.cohort, SampleKind::kTile));
  ABSL_ASSIGN_OR_RETURN(std::optional<Cohort> shifted_cohort,
                        LoadOptionalShiftedCohort(options, SampleKind::kTile, cohort));
  ABSL_ASSIGN_OR_RETURN(const OutputWriter writer, LockRunDirectory(options, cohort));
  const std::optional<Client> client = CreateClient(options);
  std::vector<TileAugmentation> augmentations;
  for (const AugmentationSpec& spec : specs) {
    ABSL_ASSIGN_OR_RETURN(augmentations.emplace_back(),
                          AnnotateStatus(spec.text, TileAugmentation::Create(spec, args, client)));
  }
  ABSL_ASSIGN_OR_RETURN(
      const AugmentationSpec test_spec,
      AugmentationSpec::FromString(args.run_stylised_test ? "style:share=1" : "none"));
  ABSL_ASSIGN_OR_RETURN(
      const TileAugmentation test_stylisation,
      AnnotateStatus("--stylised-test", TileAugmentation::Create(test_spec, args, client)));
  ABSL_ASSIGN_OR_RETURN(
      const TileNetwork network,
      AnnotateStatus(args.network_name, TileNetwork::LoadPretrained(args.network_name)));
  ABSL_ASSIGN_OR_RETURN(const TileStore store, TileStore::Create(cohort, options.thread_count));
  std::optional<TileStore> shifted_store;
  if (shifted_cohort) {
    ABSL_ASSIGN_OR_RETURN(shifted_store, TileStore::Create(*shifted_cohort, options.thread_count));
  }
  const TileTrialRunner runner(args, store, shifted_store, network, augmentations, test_stylisation,
                               writer);
  const auto describe_inputs = [&](const Trial& trial) { return runner.DescribeInputs(trial); };
  ABSL_ASSIGN_OR_RETURN(const std::vector<Trial> trials,
                        CreateTrials(options, cohort, describe_inputs));
  ABSL_ASSIGN_OR_RETURN(
      const OutputOrigin origin,
      ValidateRunDirectory(writer, options, trials, cohort, shifted_cohort,
                           ComputeDigest(test_stylisation.digest(), args.run_low_pass_test)));
  PrintCohort(cohort);
  DisableImageThreadPool();
  EnableTf32Convolutions();

  const auto run_trial = [&](const Trial& trial) { return runner.RunTrial(trial); };
  Report report{
      .cohort = cohort,
      .description = DescribeStudy(args, trials, network, augmentations, test_stylisation)};
  ABSL_ASSIGN_OR_RETURN(report.results, RunTrials(options, trials, run_trial));
  return WriteReport(report, writer, origin, options.output_directory);
}

}  // namespace slideaug::trainer
