#include "core/models/encoders/encoder.h"

#include <ATen/ops/cosine_similarity.h>
#include <re2/re2.h>

#include <algorithm>
#include <array>
#include <bit>
#include <future>
#include <ranges>

#include "absl/log/log.h"
#include "core/io/images/synthetic.h"
#include "core/io/weights/sha256.h"
#include "core/models/encoders/input_transform.h"
#include "core/models/encoders/tensor_names.h"
#include "core/ops/images.h"
#include "core/ops/layers.h"

namespace slideaug {
namespace {

constexpr double kMinCosineSimilarity = 0.995;

// The values of Encoder::architecture().
constexpr std::string_view kResNet = "resnet";
constexpr std::string_view kRegNet = "regnet";
constexpr std::string_view kTransformer = "vit";
constexpr std::string_view kProgram = "program";

constexpr std::string_view kWrongEntryRemedy = "; for another model, pass --encoder generic:PATH";

struct ModelFamily {
  std::string_view name;
  const char* marker_tensor_name;
  // Matches the timm architectures that their weights determine completely. Other architectures
  // have the same tensor names but compute a different function.
  const char* architecture_pattern;
};

constexpr auto kModelFamilies = std::to_array<ModelFamily>({
    {kResNet, "layer1.0.conv1.weight", R"((wide_)?resne[x]?t\d+(_\d+x\d+d|_2)?)"},
    {kRegNet, "s1.b1.conv1.conv.weight", R"(regnetx_\d+)"},
    {kTransformer, "patch_embed.proj.weight",
     R"(vit_(tiny|small|base|large|huge|giant)_patch\d+(_reg\d)?_(\d+|dinov2))"},
});

absl::StatusOr<std::string_view> DetectModelFamily(StateDict& weights,
                                                   const std::string& architecture) {
  for (const ModelFamily& family : kModelFamilies) {
    ABSL_ASSIGN_OR_RETURN(const bool has_marker, weights.DetectPrefix(family.marker_tensor_name));
    if (has_marker &&
        (architecture.empty() || RE2::FullMatch(architecture, family.architecture_pattern)))
      return family.name;
  }
  return MakeInvalidArgumentError(
      "unsupported architecture", architecture.empty() ? "" : " '" + architecture + "'",
      ": expected a standard ResNet, RegNetX or vision transformer in timm's layout, or a "
      "`transformers` model with its config.json; export this model as a .pt2 program");
}

at::Tensor EncodeProbeImages(const Encoder& encoder, DeviceExecutor& executor) {
  const EncoderInput stained_tile{GenerateSyntheticTissue({224, 224}, 1)};
  const EncoderInput faint_tile{GenerateSyntheticTissue({224, 224}, 2, 0.1)};
  return encoder.EncodeImages({{&stained_tile, &faint_tile}}, executor);
}

}  // namespace

absl::Status MakeEncoderOverflowError() {
  return absl::OutOfRangeError("the encoder overflowed; use --precision fp32");
}

absl::Status Encoder::LoadNetwork(Placement placement) {
  placement_ = placement;
  function_key_ = FunctionKey::Create();
  network_ = nullptr;  // Releases the previous weights before the new ones are allocated.
  if (architecture_ == kProgram) {
    ABSL_ASSIGN_OR_RETURN(network_, LoadProgram(source_, placement.device));
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(StateDict weights, StateDict::Open(source_.weights_path));
  ConvertToTimmNames(weights, source_.is_transformers_model);
  ABSL_ASSIGN_OR_RETURN(const std::string_view family,
                        DetectModelFamily(weights, source_.architecture));
  architecture_ = family;
  const EncoderOutput output = source_.output.value_or(EncoderOutput::kPatchMean);
  const bool is_truncated = output == EncoderOutput::kResNetStage3Mean;
  if (const std::string_view expected_family = is_truncated ? kResNet : kTransformer;
      source_.entry != nullptr && family != expected_family) {
    return MakeInvalidArgumentError("the weights of ", source_.name, " must be those of a ",
                                    expected_family, "; got a ", family, kWrongEntryRemedy);
  }
  if (family == kTransformer) {
    ABSL_ASSIGN_OR_RETURN(network_, MakeVisionTransformer(weights, source_, placement));
  } else {
    if (output == EncoderOutput::kClassToken) {
      return MakeInvalidArgumentError(
          "global_pool must be 'avg' or empty; got 'token'; export this model as a .pt2 program");
    }
    if (is_truncated) weights.RemoveTensors("layer4.");
    network_ = family == kResNet ? MakeResNet(weights, placement) : MakeRegNet(weights, placement);
    // All timm models of these families use ImageNet's statistics.
    if (source_.input.mean.empty()) source_.input.SetNormalization(kImageNetNormalization);
  }
  return weights.ValidateAllTensorsRead();
}

absl::Status Encoder::ValidateFeatureWidth() const {
  const int64_t expected_width = source_.entry != nullptr ? source_.entry->feature_width : 0;
  if (expected_width == 0 || width_ == expected_width) return absl::OkStatus();
  return MakeInvalidArgumentError("the weights of ", source_.name, " must give ", expected_width,
                                  " features; got ", width_, kWrongEntryRemedy);
}

absl::StatusOr<std::unique_ptr<Encoder>> Encoder::Create(const EncoderConfig& config,
                                                         std::string_view precision,
                                                         DeviceExecutor& executor) {
  auto encoder = std::make_unique<Encoder>();
  EncoderSource& source = encoder->source_;
  ABSL_ASSIGN_OR_RETURN(source, EncoderSource::Resolve(config));
  if (!source.notice.empty()) LOG(WARNING).NoPrefix() << "note: " << source.notice;
  ABSL_ASSIGN_OR_RETURN(const RandomAccessReader weights_file,
                        RandomAccessReader::FromFile(source.weights_path));
  // Hashing a large model takes as long as loading it.
  auto digest = std::async(std::launch::async, [&] { return ComputeSha256(weights_file); });
  const bool is_program = source.IsProgram();
  if (is_program) encoder->architecture_ = kProgram;
  ABSL_RETURN_IF_ERROR(encoder->LoadNetwork({executor.device(), at::kFloat}));
  if (source.input.mean.empty()) {
    return MakeInvalidArgumentError(
        "the input normalisation is not specified; put timm's config.json or the "
        "preprocessor_config.json of `transformers` in the directory of the weights, pass "
        "--encoder NAME=PATH with a name that `slideaug encoders` lists, or pass --mean and --std "
        "(ImageNet's are 0.485,0.456,0.406 and "
        "0.229,0.224,0.225)");
  }
  const at::Tensor stddev = at::tensor(source.input.stddev);
  // Repeated for each pixel of a row, so that the inner loops are long enough to vectorise.
  encoder->input_scale_ =
      (1 / (255 * stddev)).repeat({encoder->input_size(), 1}).to(executor.device());
  encoder->input_shift_ = (-at::tensor(source.input.mean) / stddev)
                              .repeat({encoder->input_size(), 1})
                              .to(executor.device());

  const at::Tensor reference_features = EncodeProbeImages(*encoder, executor);
  encoder->width_ = reference_features.size(1);
  ABSL_RETURN_IF_ERROR(encoder->ValidateFeatureWidth());
  const bool is_transformer = encoder->architecture_ == kTransformer;
  const auto meets_tolerance = [&](Placement candidate) {
    // The probe does not predict the rare real tile on which int8 changes DINOv2's features to a
    // cosine of 0.91.
    if (candidate.int8) return false;
    if (is_program || !(is_transformer || IsConvFasterThanFp32(candidate))) return false;
    if (!encoder->LoadNetwork(candidate).ok()) return false;
    const at::Tensor similarities =
        at::cosine_similarity(reference_features, EncodeProbeImages(*encoder, executor), 1);
    return similarities.min().item<double>() >= kMinCosineSimilarity;
  };
  ABSL_ASSIGN_OR_RETURN(
      const Placement placement,
      ChoosePlacement(executor.device(), precision, is_transformer ? kTransformerInt8GroupCount : 0,
                      meets_tolerance));
  if (placement != encoder->placement_) {
    if (is_program) {
      return MakeInvalidArgumentError(
          "precision must be auto or fp32 for a .pt2 program, which runs in the precision that it "
          "was exported in; got '",
          precision, "'");
    }
    ABSL_RETURN_IF_ERROR(encoder->LoadNetwork(placement));
  }
  ABSL_ASSIGN_OR_RETURN(encoder->digest_, digest.get());
  return encoder;
}

std::string Encoder::DescribeInput() const {
  const bool is_variant = source_.entry != nullptr && source_.entry->is_variant;
  return absl::StrCat(DescribeInputSpec(source_.input), is_variant ? ", " + source_.name : "");
}

int64_t Encoder::GetMaxBatchSize() const {
  // On a CPU, 8 images are enough to amortise loading the weights of the last layers.
  const size_t batch_size_at_224 = placement_.device.is_cuda() ? 64 : 8;
  const size_t side = input_size();
  return static_cast<int64_t>(
      std::bit_floor(std::clamp<size_t>(batch_size_at_224 * 224 * 224 / (side * side), 1, 64)));
}

EncoderInput Encoder::TransformInput(RgbImage image) const {
  const at::Tensor source_pixels = ViewImageAsTensor(image);
  const at::Tensor pixels = TransformPixels(source_pixels, source_.input);
  const bool is_unchanged =
      pixels.is_alias_of(source_pixels) && pixels.sizes() == source_pixels.sizes();
  return {is_unchanged ? std::move(image) : ToImage(pixels[0]), /*is_transformed=*/true};
}

at::Tensor Encoder::EncodeBatches(int64_t image_count,
                                  absl::FunctionRef<at::Tensor(int64_t, int64_t)> get_pixels,
                                  DeviceExecutor& executor) const {
  const TensorFunction run_network = [this](std::span<const at::Tensor> inputs) {
    const at::Tensor pixels = inputs[0].to(at::kFloat).mul_(input_scale_).add_(input_shift_);
    return std::vector{network_(pixels.to(placement_.dtype)).to(at::kFloat)};
  };
  std::vector<at::Tensor> features;
  int64_t first_index = 0;
  // The images are divided evenly among the batches.
  for (int64_t remaining_batch_count = (image_count - 1) / GetMaxBatchSize() + 1;
       remaining_batch_count > 0; --remaining_batch_count) {
    const int64_t count = (image_count - first_index) / remaining_batch_count;
    // cuDNN creates a plan for each batch size, so a GPU batch is padded to a power of two.
    const int64_t batch_size =
        executor.device().is_cuda() ? static_cast<int64_t>(std::bit_ceil<uint64_t>(count)) : count;
    const std::array inputs = {PadBatch(get_pixels(first_index, count), batch_size)};
    // A program may read host memory, or manage streams of its own.
    const std::vector<at::Tensor> outputs =
        architecture_ == kProgram ? run_network(inputs)
                                  : RunWithLazyGraph(executor, function_key_, inputs, run_network);
    features.push_back(outputs[0].narrow(0, 0, count));
    first_index += count;
  }
  return ConcatenateBatches(features).contiguous();
}

at::Tensor Encoder::EncodeImages(std::span<const EncoderInput* const> inputs,
                                 DeviceExecutor& executor) const {
  const auto can_share_upload = [](const EncoderInput* a, const EncoderInput* b) {
    return a->image.size == b->image.size && a->is_transformed == b->is_transformed;
  };
  const auto get_image = [](const EncoderInput* input) { return &input->image; };
  const auto upload_images = [&](int64_t first_index, int64_t count) {
    std::vector<at::Tensor> groups;
    for (const auto group :
         inputs.subspan(first_index, count) | std::views::chunk_by(can_share_upload)) {
      const at::Tensor pixels = UploadImages(
          group | std::views::transform(get_image) | std::ranges::to<std::vector>(), executor);
      groups.push_back(group.front()->is_transformed ? pixels
                                                     : TransformPixels(pixels, source_.input));
    }
    return ConcatenateBatches(groups);
  };
  return executor.CopyToHost({EncodeBatches(std::ssize(inputs), upload_images, executor)})[0];
}

at::Tensor Encoder::EncodePixels(const at::Tensor& pixels, DeviceExecutor& executor) const {
  const auto resize_pixels = [&](int64_t first_index, int64_t count) {
    return TransformPixels(pixels.narrow(0, first_index, count), source_.input);
  };
  return EncodeBatches(pixels.size(0), resize_pixels, executor);
}

}  // namespace slideaug
