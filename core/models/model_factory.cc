#include "core/models/model_factory.h"

#include <functional>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/models/diffusion/denoiser.h"
#include "core/models/diffusion/denoiser_model.h"
#include "core/models/diffusion/paired.h"
#include "core/models/diffusion/paired_v1.h"
#include "core/models/diffusion/sampler.h"
#include "core/models/diffusion/unet.h"
#include "core/models/encoders/encoder_model.h"
#include "core/models/histaug/architecture.h"
#include "core/models/histaug/weights.h"
#include "core/models/site/site_shift.h"
#include "core/models/style/style_model.h"

namespace slideaug {
namespace {

struct ModelType {
  // The values of these keys in the file's metadata.
  std::string_view kind;
  std::string_view architecture;
  // `info` has the fields that every model file determines.
  std::function<absl::StatusOr<std::unique_ptr<Model>>(const ModelFile&, ModelInfo info,
                                                       std::string_view precision, DeviceExecutor&)>
      create;
};

ModelType DescribeDenoiser(std::string_view name, DenoiserArchitecture architecture) {
  return {Denoiser::kKind, name, std::bind_front(CreateDenoiserModel, architecture)};
}

// One entry for each architecture that the engine serves.
std::vector<ModelType> ListModelTypes() {
  return {
      DescribeDenoiser(Denoiser::kArchitecture, {LoadWhitenedSampler, Sampler::kInt8GroupCount}),
      DescribeDenoiser(Denoiser::kConditionalArchitecture,
                       {LoadWhitenedSampler, Sampler::kInt8GroupCount}),
      DescribeDenoiser(PairedNetwork::kArchitecture, GetPairedArchitecture()),
      DescribeDenoiser(PairedV1Network::kArchitecture, GetPairedV1Architecture()),
      DescribeDenoiser(UNet::kArchitecture, {LoadUNetSampler}),
      DescribeDenoiser(kSiteArchitecture, GetSiteArchitecture()),
      DescribeDenoiser(histaug::kArchitecture, histaug::GetArchitecture()),
      {"style", "adain", StyleModel::Create},
      {"style", "adain-student", StyleModel::Create},
  };
}

absl::StatusOr<std::unique_ptr<Model>> CreateFromFile(const ModelFile& file, std::string name,
                                                      std::string_view precision,
                                                      DeviceExecutor& executor) {
  ModelInfo info{.name = std::move(name),
                 .architecture = file.GetMetadata("architecture"),
                 .digest = file.digest,
                 .encoder = file.GetMetadata("encoder"),
                 .provenance = file.GetMetadata("provenance"),
                 .device = executor.device().str()};
  std::vector<std::string> supported_types;
  for (const ModelType& type : ListModelTypes()) {
    if (type.kind == file.GetMetadata("kind") && type.architecture == info.architecture)
      return type.create(file, std::move(info), precision, executor);
    supported_types.push_back(absl::StrCat(type.kind, " (", type.architecture, ")"));
  }
  return MakeInvalidArgumentError("model type must be one of ",
                                  absl::StrJoin(supported_types, ", "), "; got ",
                                  file.GetMetadata("kind"), " (", info.architecture, ")");
}

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> CreateModel(const ModelConfig& config,
                                                   DeviceExecutor& executor) {
  const auto load = [&](std::string_view source_name, absl::StatusCode exception_code,
                        const auto& create) {
    return AnnotateStatus(source_name, ConvertExceptionsToStatus(exception_code, [&] {
                            absl::StatusOr<std::unique_ptr<Model>> model = create();
                            // Other executors read the weights from their own streams.
                            executor.SynchronizeStream();
                            return model;
                          }));
  };
  if (const auto* encoder = std::get_if<EncoderConfig>(&config.source)) {
    // LibTorch throws when a user's weights have inconsistent shapes.
    return load(encoder->name, absl::StatusCode::kInvalidArgument,
                [&] { return CreateEncoderModel(*encoder, config.precision, executor); });
  }
  const Path& path = std::get<Path>(config.source);
  ABSL_ASSIGN_OR_RETURN(const ModelFile file, ReadModelFile(path));
  return load(path.string(), absl::StatusCode::kInternal, [&] {
    return CreateFromFile(file, path.stem().string(), config.precision, executor);
  });
}

}  // namespace slideaug
