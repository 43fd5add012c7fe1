#include <ATen/CPUGeneratorImpl.h>

#include <ranges>

#include "core/base/digest.h"
#include "core/base/random.h"
#include "core/base/status.h"
#include "core/io/images/transforms.h"
#include "core/models/style/conditioning.h"
#include "core/models/style/import.h"
#include "core/models/style/network.h"
#include "core/runtime/aten.h"
#include "core/runtime/device.h"
#include "core/runtime/process_settings.h"
#include "core/training/style/image_set.h"
#include "core/training/style/image_tensors.h"
#include "core/training/style/style_training.h"
#include "core/training/training_run.h"

namespace slideaug {
namespace {

constexpr double kStyleLossWeight = 10;

// Returns a randomly initialised decoder with the encoder's layers in reverse order, and with
// upsampling instead of pooling.
std::vector<ConvLayer> CreateMirroredDecoder(const std::vector<ConvLayer>& encoder, uint64_t seed) {
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  std::vector<ConvLayer> decoder;
  Rescale input_rescale = Rescale::kNone;
  for (const ConvLayer& layer : std::views::reverse(encoder)) {
    const int64_t input_channel_count = layer.conv.weight.size(0);
    const int64_t output_channel_count = layer.conv.weight.size(1);
    const at::Tensor weight =
        at::randn({output_channel_count, input_channel_count, 3, 3}, generator) /
        std::sqrt(9 * input_channel_count);
    decoder.push_back({input_rescale, {weight, at::zeros({output_channel_count})}});
    input_rescale = layer.input_rescale == Rescale::kPool ? Rescale::kUpsample : Rescale::kNone;
  }
  decoder.back().conv = FoldOutputScaling(decoder.back().conv, 0.1, 0.5);
  return decoder;
}

struct EncoderOutput {
  at::Tensor features;
  std::vector<at::Tensor> layer_statistics;  // At relu1_1, relu2_1 and so on.
};

EncoderOutput RunEncoder(const std::vector<ConvLayer>& encoder, const at::Tensor& images) {
  EncoderOutput output{.features = images};
  for (const ConvLayer& layer : encoder) {
    output.features = RunWithGradients({&layer, 1}, output.features);
    if (output.layer_statistics.empty() || layer.input_rescale == Rescale::kPool)
      output.layer_statistics.push_back(ComputeFeatureStatistics(output.features));
  }
  return output;
}

// Both tensors are (N, 3, H, W) in [0, 1], on the device.
struct ImageBatch {
  at::Tensor tiles;
  at::Tensor styles;
};

// Tile crops are upscaled by a factor of up to five, because serving typically upscales by four.
// The order of the random draws is part of the seed contract.
ImageBatch SampleImageBatch(std::span<const RgbImage> tiles, std::span<const RgbImage> styles,
                            const StyleTrainingConfig& config, uint64_t random_key,
                            const DeviceExecutor& executor) {
  std::mt19937_64 generator(random_key);
  std::vector<RgbImage> tile_crops(config.batch_size);
  std::vector<RgbImage> style_crops(config.batch_size);
  for (int i = 0; i < config.batch_size; ++i) {
    const double source_scale = std::uniform_real_distribution(0.2, 1.0)(generator);
    tile_crops[i] = SampleRandomCrop(SampleImageByWidth(tiles, generator),
                                     source_scale * config.crop_size, config.crop_size, generator);
    style_crops[i] = SampleStyleCrop(styles, config.crop_size, generator);
  }
  return {ToUnitRange(UploadImages(tile_crops, executor)),
          ToUnitRange(UploadImages(style_crops, executor))};
}

struct DecoderEvaluation {
  at::Tensor ComputeTotalLoss() const { return content_loss + kStyleLossWeight * style_loss; }

  at::Tensor output_images;
  at::Tensor content_loss;
  at::Tensor style_loss;
};

// Computes the losses of Huang and Belongie (2017).
DecoderEvaluation EvaluateDecoder(const std::vector<ConvLayer>& encoder,
                                  const std::vector<ConvLayer>& decoder, const ImageBatch& batch) {
  const at::Tensor content_features = RunWithGradients(encoder, batch.tiles);
  const EncoderOutput encoded_styles = RunEncoder(encoder, batch.styles);
  const at::Tensor target_features = ApplyModulation(
      content_features, ComputeAdaInModulation(ComputeFeatureStatistics(content_features),
                                               ComputeFeatureStatistics(encoded_styles.features),
                                               at::ones({1, 1}, content_features.options())));
  const at::Tensor output_images = RunWithGradients(decoder, target_features)
                                       .slice(2, 0, batch.tiles.size(2))
                                       .slice(3, 0, batch.tiles.size(3));
  const EncoderOutput encoded_outputs = RunEncoder(encoder, output_images);
  const at::Tensor content_loss = at::mse_loss(encoded_outputs.features, target_features);
  at::Tensor style_loss = at::zeros_like(content_loss);
  for (const auto& [actual, target] :
       std::views::zip(encoded_outputs.layer_statistics, encoded_styles.layer_statistics)) {
    // The MSE of the means plus that of the standard deviations is twice the MSE of their
    // concatenation.
    style_loss = style_loss + 2 * at::mse_loss(actual, target);
  }
  return {output_images, content_loss, style_loss};
}

absl::StatusOr<StyleNetwork> CreateInitialNetwork(const Path& encoder_path,
                                                  const Path& decoder_path, int encoder_depth,
                                                  uint64_t seed) {
  if (!decoder_path.empty()) {
    ABSL_ASSIGN_OR_RETURN(const ModelFile file, ImportAdaIn(encoder_path, decoder_path));
    return StyleNetwork::FromFile(file);
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<ConvLayer> encoder,
                        ImportEncoder(encoder_path, encoder_depth));
  StyleNetwork network{encoder, CreateMirroredDecoder(encoder, seed)};
  ABSL_RETURN_IF_ERROR(AnnotateStatus(encoder_path.string(), network.Validate()));
  return network;
}

void WriteLossMetadata(const DecoderEvaluation& evaluation, std::string_view key_suffix,
                       ModelFile& file) {
  file.metadata[absl::StrCat("held_out_content_loss", key_suffix)] =
      absl::StrCat(evaluation.content_loss.item<double>());
  file.metadata[absl::StrCat("held_out_style_loss", key_suffix)] =
      absl::StrCat(evaluation.style_loss.item<double>());
}

// May throw LibTorch exceptions.
absl::StatusOr<TrainingReport> TrainStyleDecoderImpl(const Path& encoder_path,
                                                     const Path& initial_decoder_path,
                                                     int encoder_depth,
                                                     const StyleTrainingConfig& config) {
  const TrainingOptions& options = config.options;
  TrainingRun run(config.model_path, options);
  ABSL_ASSIGN_OR_RETURN(const c10::Device device, ResolveDevice(options.device));
  ABSL_ASSIGN_OR_RETURN(
      StyleNetwork network,
      CreateInitialNetwork(encoder_path, initial_decoder_path, encoder_depth, options.seed));
  ABSL_ASSIGN_OR_RETURN(const ImageSet tiles, ImageSet::Load(config, ImageSet::Kind::kTiles));
  ABSL_ASSIGN_OR_RETURN(const ImageSet styles, ImageSet::Load(config, ImageSet::Kind::kStyles));
  // Identifies a checkpoint of 0.3.0, so the fields and their order must not change.
  const std::string v1_signature =
      absl::StrCat(tiles.ComputeV1Fingerprint(), styles.ComputeV1Fingerprint(),
                   network.ComputeStyleEncoderDigest(), config.batch_size, " ", config.crop_size);
  std::vector<Path> weight_paths = {encoder_path};
  if (!initial_decoder_path.empty()) weight_paths.push_back(initial_decoder_path);
  ABSL_ASSIGN_OR_RETURN(const std::string weights_digest, ComputeFileDigest(weight_paths));
  const std::string input_digest =
      ComputeDigest("train-style", tiles.ComputePixelDigest(), styles.ComputePixelDigest(),
                    weights_digest, network.encoder.size(), config.batch_size, config.crop_size);
  ABSL_RETURN_IF_ERROR(run.LoadCheckpoint(v1_signature, input_digest).status());
  if (run.finished_report()) return *run.finished_report();

  const DeviceExecutor executor(device, options.thread_count);
  // The executor enables inference mode on this thread, and training needs gradients.
  const c10::InferenceMode training_mode(false);
  EnableTf32Convolutions();
  const std::vector<ConvLayer> device_encoder =
      ReplaceLayerTensors(network.encoder, ToDevice(GetLayerTensors(network.encoder), device));
  const auto evaluate_weights = [&](const TensorMap& weights, const ImageBatch& batch) {
    return EvaluateDecoder(device_encoder, ReplaceLayerTensors(network.decoder, weights), batch);
  };
  Optimizer optimizer(GetLayerTensors(network.decoder), device,
                      {.learning_rate = 3e-4, .decay_step_count = options.max_step_count});

  const ImageBatch validation_batch =
      SampleImageBatch(tiles.validation, styles.validation, config,
                       DeriveRandomKey(options.seed, kValidationKeyName, 0), executor);
  // Also rewrites the contact sheet.
  const auto run_validation = [&](const TensorMap& weights) {
    DecoderEvaluation evaluation = evaluate_weights(weights, validation_batch);
    WriteContactSheet({validation_batch.tiles, validation_batch.styles, evaluation.output_images},
                      GetContactSheetPath(config.model_path), run);
    return evaluation;
  };
  const auto compute_loss = [&](uint64_t random_key) {
    const ImageBatch batch =
        SampleImageBatch(tiles.training, styles.training, config, random_key, executor);
    return evaluate_weights(optimizer.weights(), batch).ComputeTotalLoss();
  };
  const auto compute_validation_error = [&] {
    return run_validation(optimizer.averaged_weights()).ComputeTotalLoss().item<double>();
  };
  const DecoderEvaluation initial_evaluation =
      evaluate_weights(optimizer.averaged_weights(), validation_batch);
  ABSL_ASSIGN_OR_RETURN(
      const TensorMap best_weights,
      run.TrainWeights(optimizer, {.compute_loss = compute_loss,
                                   .compute_validation_error = compute_validation_error}));
  const DecoderEvaluation final_evaluation = run_validation(ToDevice(best_weights, device));

  network.decoder = ReplaceLayerTensors(network.decoder, best_weights);
  ModelFile file = network.ToFile();
  WriteLossMetadata(initial_evaluation, "_untrained", file);
  WriteLossMetadata(final_evaluation, "", file);
  // The text is stored in the model's provenance, so it affects the model's digest.
  return run.WriteModel(std::move(file),
                        absl::StrCat("a decoder for ", encoder_path.filename().string(),
                                     " trained on ", DescribeImageSets(tiles, styles)));
}

}  // namespace

absl::StatusOr<TrainingReport> TrainStyleDecoder(const Path& encoder_path,
                                                 const Path& initial_decoder_path,
                                                 int encoder_depth,
                                                 const StyleTrainingConfig& config) {
  return ConvertExceptionsToStatus(absl::StatusCode::kInternal, [&] {
    return TrainStyleDecoderImpl(encoder_path, initial_decoder_path, encoder_depth, config);
  });
}

}  // namespace slideaug
