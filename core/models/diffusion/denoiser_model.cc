#include "core/models/diffusion/denoiser_model.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_split.h"
#include "core/api/encoder_names.h"
#include "core/base/distribution_check.h"
#include "core/base/status.h"
#include "core/models/diffusion/basis.h"
#include "core/models/diffusion/denoiser_network.h"
#include "core/models/diffusion/row_batch.h"
#include "core/ops/whitening.h"

namespace slideaug {
namespace {

constexpr int64_t kMaxRowCount = int64_t{1} << 40;

absl::Status ValidateBagRequest(const BagRequest& request, const ModelInfo& model) {
  if (std::min(request.rows, request.first_row) < 0 ||
      std::max(request.rows, request.first_row) > kMaxRowCount) {
    return MakeInvalidArgumentError("rows and first_row must be in [0, ", kMaxRowCount, "]; got ",
                                    request.rows, " and ", request.first_row);
  }
  if (!IsFloat(request.dtype)) {
    return MakeInvalidArgumentError("dtype must be a floating-point type; got ",
                                    Info(request.dtype).name);
  }
  // An empty bag is often saved with width 0.
  if (request.width != model.width && (request.rows > 0 || request.width != 0)) {
    return MakeInvalidArgumentError("model '", model.name, "' expects ", model.width,
                                    " features per row; got ", request.width);
  }
  if (!request.options.encoder.empty() && !model.encoder.empty() &&
      !CanNameSameEncoder(request.options.encoder, model.encoder)) {
    return MakeInvalidArgumentError("model '", model.name, "' was trained on encoder '",
                                    model.encoder, "'; got a bag from encoder '",
                                    request.options.encoder.substr(0, 200),
                                    "'; if both name the same encoder, pass --encoder '",
                                    model.encoder, "' (encoder in a client)");
  }
  return absl::OkStatus();
}

// `file` has been validated by its architecture.
absl::StatusOr<FeatureDistribution> ReadTrainingDistribution(const ModelFile& file) {
  TensorMap tensors;
  for (const char* name : {"mean", "scale", "axes", "variance", "tail_variance"}) {
    if (file.tensors.contains(name)) tensors[name] = ToTensor(file.tensors.at(name));
  }
  // The paired and unet models of 0.3.0 have no axes.
  if (!tensors.contains("axes"))
    return Basis{tensors.at("mean"), tensors.at("scale")}.ToDistribution();
  ABSL_ASSIGN_OR_RETURN(const Basis basis, Basis::FromTensors(tensors));
  return basis.ToDistribution();
}

class DenoiserModel final : public Model {
 public:
  DenoiserModel(ModelInfo info, std::unique_ptr<const DenoiserNetwork> network,
                FeatureDistribution distribution, std::optional<Whitening> whitening)
      : info_(std::move(info)),
        network_(std::move(network)),
        distribution_(std::move(distribution)),
        whitening_(std::move(whitening)) {}

  const ModelInfo& GetInfo() const override { return info_; }

  const Whitening* GetWhitening() const override { return whitening_ ? &*whitening_ : nullptr; }

  absl::Status WarmUpExecutor(DeviceExecutor& executor) const override {
    network_->CaptureGraphs(executor);
    // Loads the kernels, for each element type.
    for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      const BagRequest request{.dtype = dtype, .width = info_.width, .rows = 1};
      const auto factory = CreateBagTaskFactory(request, /*random_key=*/0);
      if (!factory.ok()) break;  // The default strength is invalid; requests must set their own.
      const Buffer row = Buffer::FromString(std::string(info_.width * Info(dtype).size, '\0'));
      ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Task> task,
                            (*factory)->CreateTask(RowChunk{row, row}));
      RunBatch(std::array{task.get()}, executor);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<TaskFactory>> CreateTaskFactory(
      RequestOptions request, const RequestContext& context) const override {
    return CreateBagTaskFactory(std::get<BagRequest>(request), context.random_key);
  }

  void RunBatch(std::span<Task* const> tasks, DeviceExecutor& executor) const override {
    AugmentRows(*network_, DowncastTasks<RowTask>(tasks), executor);
  }

 private:
  absl::StatusOr<std::unique_ptr<TaskFactory>> CreateBagTaskFactory(const BagRequest& request,
                                                                    uint64_t random_key) const {
    ABSL_RETURN_IF_ERROR(ValidateBagRequest(request, info_));
    return CreateRowTaskFactory(*network_, info_, distribution_, request, random_key);
  }

  const ModelInfo info_;
  const std::unique_ptr<const DenoiserNetwork> network_;
  const FeatureDistribution distribution_;
  const std::optional<Whitening> whitening_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> CreateDenoiserModel(const DenoiserArchitecture& architecture,
                                                           const ModelFile& file, ModelInfo info,
                                                           std::string_view precision,
                                                           DeviceExecutor& executor) {
  ABSL_ASSIGN_OR_RETURN(auto network,
                        DenoiserNetwork::Create(architecture, file, precision, executor));
  ABSL_ASSIGN_OR_RETURN(std::optional<Whitening> whitening, ReadWhitening(file.tensors));
  if (whitening && whitening->GetWidth() != network->width()) {
    return MakeInvalidArgumentError("the whitening must have the model's width, ", network->width(),
                                    "; got ", whitening->GetWidth());
  }
  ABSL_ASSIGN_OR_RETURN(FeatureDistribution distribution, ReadTrainingDistribution(file));
  if (!architecture.has_training_statistics) distribution.MarkApproximate();
  info.has_whitening = whitening.has_value();
  info.kind = ModelKind::kDenoiser;
  info.precision = GetPrecisionName(network->placement());
  info.width = network->width();
  info.views = network->views();
  info.default_strength = network->default_strength();
  info.training_bags = absl::StrSplit(file.GetMetadata("training_bags"), ' ', absl::SkipEmpty());
  return std::make_unique<DenoiserModel>(std::move(info), std::move(network),
                                         std::move(distribution), std::move(whitening));
}

}  // namespace slideaug
