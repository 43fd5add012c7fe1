#include "core/models/encoders/exported_program.h"

#include <map>
#include <nlohmann/json.hpp>
#include <ranges>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/models/encoders/exported_graph.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

using Json = nlohmann::json;

constexpr const char* kGraphEntry = "models/model.json";
constexpr int kSchemaMajorVersion = 8;
constexpr int64_t kDynamicSize = -1;

absl::StatusOr<Json> ReadJsonEntry(const ZipReader& archive, const std::string& name) {
  ABSL_ASSIGN_OR_RETURN(const RandomAccessReader entry, archive.OpenEntry(name));
  ABSL_ASSIGN_OR_RETURN(const std::string text, entry.ReadAll());
  return Json::parse(text);
}

std::vector<int64_t> ParseSizes(const Json& sizes) {
  std::vector<int64_t> values;
  for (const Json& size : sizes) values.push_back(size.value("as_int", kDynamicSize));
  return values;
}

// Adds the tensors of data/`group`/ to `tensors`, where `group` is "weights" or "constants".
absl::Status ReadTensorGroup(const ZipReader& archive, const std::string& group,
                             const DeviceMapping& devices,
                             std::map<std::string, at::Tensor>& tensors) {
  const std::string directory = absl::StrCat("data/", group, "/");
  ABSL_ASSIGN_OR_RETURN(
      const Json config,
      ReadJsonEntry(archive, absl::StrCat(directory, "model_", group, "_config.json")));
  std::map<std::string, at::Tensor> storages;  // Tied weights share an entry.
  for (const auto& [name, payload] : config.at("config").items()) {
    if (payload.at("use_pickle")) ThrowUnsupportedFeature("the pickled object " + name);
    const Json& metadata = payload.at("tensor_meta");
    const at::TensorOptions options = at::TensorOptions(devices.MapDevice(metadata.at("device")))
                                          .dtype(ParseScalarType(metadata.at("dtype")));
    const std::vector<int64_t> sizes = ParseSizes(metadata.at("sizes"));
    if (std::ranges::contains(sizes, 0)) {
      tensors[name] = at::empty(sizes, options);
      continue;
    }
    const std::string entry_name = directory + payload.at("path_name").get<std::string>();
    at::Tensor& storage = storages[entry_name];
    if (!storage.defined()) {
      ABSL_ASSIGN_OR_RETURN(const RandomAccessReader entry, archive.OpenEntry(entry_name));
      storage = at::empty({entry.size()}, at::kByte);
      ABSL_RETURN_IF_ERROR(
          entry.ReadInto(0, {static_cast<char*>(storage.data_ptr()), storage.nbytes()}));
      storage = storage.to(options.device());
    }
    // as_strided checks the bounds.
    tensors[name] = storage.view(options.dtype().toScalarType())
                        .as_strided(sizes, ParseSizes(metadata.at("strides")),
                                    metadata.at("storage_offset").at("as_int").get<int64_t>());
  }
  return absl::OkStatus();
}

// The index of the only element of `specs` that has the key `kind`, or of the first if
// `allow_several` is set.
absl::StatusOr<size_t> FindSpec(const Json& specs, const char* kind, bool allow_several) {
  const auto has_kind = [&](const Json& spec) { return spec.contains(kind); };
  const auto count = std::count_if(specs.begin(), specs.end(), has_kind);
  if (count == 0 || (count > 1 && !allow_several))
    return MakeInvalidArgumentError("the program must have one ", kind, "; got ", count);
  return std::find_if(specs.begin(), specs.end(), has_kind) - specs.begin();
}

// The graph hard-codes the sizes that were not declared dynamic, so it could misread other inputs.
void CheckInputShape(const at::Tensor& images, const std::vector<int64_t>& expected_sizes) {
  const auto matches = [](int64_t actual, int64_t expected) {
    return expected == kDynamicSize || actual == expected;
  };
  TORCH_CHECK(std::ranges::equal(images.sizes(), expected_sizes, matches),
              "it was exported for inputs of shape (", absl::StrJoin(expected_sizes, ", "),
              "), where -1 is any size; set --input-size to match");
}

}  // namespace

bool IsExportedProgram(const ZipReader& archive) { return archive.HasEntry(kGraphEntry); }

absl::StatusOr<ImageProgram> LoadExportedProgram(const ZipReader& archive, c10::Device device) {
  ABSL_ASSIGN_OR_RETURN(const Json program, ReadJsonEntry(archive, kGraphEntry));
  if (const Json& version = program.at("schema_version").at("major");
      version != kSchemaMajorVersion)
    ThrowUnsupportedFeature("schema version " + version.dump());
  const Json& graph = program.at("graph_module").at("graph");
  const Json& signature = program.at("graph_module").at("signature");
  const Json& input_specs = signature.at("input_specs");
  ABSL_ASSIGN_OR_RETURN(const size_t image_index, FindSpec(input_specs, "user_input", false));
  ABSL_ASSIGN_OR_RETURN(const size_t output_index,
                        FindSpec(signature.at("output_specs"), "user_output", true));
  const std::string image_name = graph.at("inputs").at(image_index).at("as_tensor").at("name");
  const Json& image_metadata = graph.at("tensor_values").at(image_name);
  const DeviceMapping devices{image_metadata.at("device").at("type"), device};

  std::map<std::string, at::Tensor> tensors;
  for (const char* group : {"weights", "constants"})
    ABSL_RETURN_IF_ERROR(ReadTensorGroup(archive, group, devices, tensors));
  ExportedGraph::Values inputs(input_specs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (const std::string kind : {"parameter", "buffer", "tensor_constant"}) {
      if (!input_specs[i].contains(kind)) continue;
      const std::string name = input_specs[i].at(kind).at(kind + "_name");
      if (!tensors.contains(name))
        return MakeInvalidArgumentError("the archive has no data for the tensor ", name);
      inputs[i] = tensors.at(name);
    }
  }
  return [graph = std::make_shared<const ExportedGraph>(graph, devices), inputs, image_index,
          output_index,
          image_sizes = ParseSizes(image_metadata.at("sizes"))](const at::Tensor& images) {
    CheckInputShape(images, image_sizes);
    ExportedGraph::Values call_inputs = inputs;
    call_inputs[image_index] = images;
    return graph->Run(std::move(call_inputs)).at(output_index).toTensor();
  };
}

}  // namespace slideaug
