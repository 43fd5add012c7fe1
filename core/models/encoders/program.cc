// Encoders that are .pt2 files: programs from torch.export.save, and AOTInductor packages.

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstdlib>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/io/weights/zip.h"
#include "core/models/encoders/exported_program.h"
#include "core/models/encoders/networks.h"

namespace slideaug {
namespace {

using torch::inductor::AOTIModelPackageLoader;

constexpr const char* kModelName = "model";
constexpr int64_t kMaxFixedBatchSize = 256;

// Without these checks, compiled code reads an input of the wrong shape out of bounds.
absl::Status ValidateInputChecksEnabled() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no concurrent setenv
  const char* value = std::getenv("AOTI_RUNTIME_CHECK_INPUTS");
  // The generated code evaluates the same condition.
  if (value != nullptr && value[0] != '0') return absl::OkStatus();
  return absl::FailedPreconditionError(
      "an AOTInductor package validates its input shape only if AOTI_RUNTIME_CHECK_INPUTS is "
      "enabled; set AOTI_RUNTIME_CHECK_INPUTS=1 before the process starts, or save the program "
      "with torch.export.save");
}

absl::Status ValidatePackageDevice(const Path& path, c10::Device device) {
  const std::string package_device =
      AOTIModelPackageLoader::load_metadata_from_package(path, kModelName)["AOTI_DEVICE_KEY"];
  if (package_device.empty())
    return MakeInvalidArgumentError("the AOTInductor package does not record its device");
  if (c10::Device(package_device).type() == device.type()) return absl::OkStatus();
  return MakeInvalidArgumentError(
      "the AOTInductor package was compiled for ", package_device, " and cannot run on ",
      device.str(), "; pass --device ", package_device, ", compile it for ", device.str(),
      ", or save the program with torch.export.save, which runs on any device");
}

absl::StatusOr<ImageProgram> LoadCompiledProgram(const Path& path, c10::Device device) {
  ABSL_RETURN_IF_ERROR(ValidatePackageDevice(path, device));
  ABSL_RETURN_IF_ERROR(ValidateInputChecksEnabled());
  // A single runner has one set of buffers, so it serialises concurrent calls.
  const auto loader = std::make_shared<AOTIModelPackageLoader>(
      path.string(), kModelName, /*run_single_threaded=*/false, /*num_runners=*/1, device.index());
  return [loader](const at::Tensor& images) { return loader->run({images}).at(0); };
}

// Runs `program` on an uninitialised batch and validates the shape of its output.
absl::Status ProbeProgram(const ImageProgram& program, int64_t batch_size, int input_size,
                          c10::Device device) {
  return ConvertExceptionsToStatus(absl::StatusCode::kInvalidArgument, [&] {
    const at::Tensor features = program(at::empty({batch_size, 3, input_size, input_size},
                                                  at::TensorOptions(device).dtype(at::kFloat)));
    if (features.dim() == 2 && features.size(0) == batch_size) return absl::OkStatus();
    return MakeInvalidArgumentError("the first output must have shape (", batch_size, ", D); got (",
                                    absl::StrJoin(features.sizes(), ", "), ")");
  });
}

}  // namespace

absl::StatusOr<EncoderNetwork> LoadProgram(const EncoderSource& source, c10::Device device) {
  const Path& path = source.weights_path;
  ABSL_ASSIGN_OR_RETURN(const ZipReader archive, ZipReader::Open(path));
  ABSL_ASSIGN_OR_RETURN(const ImageProgram program, IsExportedProgram(archive)
                                                        ? LoadExportedProgram(archive, device)
                                                        : LoadCompiledProgram(path, device));
  const auto probe_batch_size = [&](int64_t batch_size) {
    return ProbeProgram(program, batch_size, source.input.input_size, device);
  };
  // A program accepts only the batch size of its example input, unless it was exported with a
  // dynamic batch dimension.
  int64_t min_batch_size = 1;
  while (min_batch_size <= kMaxFixedBatchSize && !probe_batch_size(min_batch_size).ok())
    ++min_batch_size;
  if (min_batch_size > kMaxFixedBatchSize) {
    return AnnotateStatus(
        absl::StrCat("the program does not accept float32 (N, 3, ", source.input.input_size, ", ",
                     source.input.input_size, ") on ", device.str()),
        probe_batch_size(1));
  }
  const bool has_dynamic_batch = min_batch_size == 1 && probe_batch_size(3).ok();

  return [program, min_batch_size, has_dynamic_batch](const at::Tensor& pixels) {
    const int64_t image_count = pixels.size(0);
    const int64_t batch_size = has_dynamic_batch ? image_count : min_batch_size;
    std::vector<at::Tensor> features;
    for (const at::Tensor& images : pixels.permute({0, 3, 1, 2}).split(batch_size)) {
      const int64_t padding = batch_size - images.size(0);
      features.push_back(
          program(at::constant_pad_nd(images, {0, 0, 0, 0, 0, 0, 0, padding}).contiguous()));
    }
    return at::cat(features).slice(0, 0, image_count);
  };
}

}  // namespace slideaug
