#include "core/io/weights/model_file.h"

#include <array>
#include <cstring>
#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "core/base/status.h"
#include "core/io/weights/safetensors.h"
#include "core/io/weights/sha256.h"

namespace slideaug {
namespace {

absl::StatusOr<ModelFile> ParseModelFile(const Path& path, DigestMode digest_mode) {
  ABSL_ASSIGN_OR_RETURN(const RandomAccessReader file, RandomAccessReader::FromFile(path));
  ABSL_ASSIGN_OR_RETURN(const Safetensors safetensors, ParseSafetensors(file));
  ModelFile model{.metadata = safetensors.metadata};
  int version = 0;
  if (!absl::SimpleAtoi(model.GetMetadata("slideaug_format"), &version)) {
    return MakeInvalidArgumentError(
        "not a slideaug model; create one with train-denoiser, import-histaug or import-adain");
  }
  if (version > kModelFormatVersion) {
    return MakeInvalidArgumentError("format version must be at most ", kModelFormatVersion,
                                    "; got ", version, "; upgrade slideaug");
  }
  for (const auto& [name, array] : safetensors.tensors) {
    ABSL_ASSIGN_OR_RETURN(model.tensors[name], array.Load());
  }
  if (digest_mode == DigestMode::kCompute) {
    ABSL_ASSIGN_OR_RETURN(model.digest, ComputeSha256(file));
  }
  return model;
}

}  // namespace

std::string ModelFile::GetMetadata(const std::string& key) const {
  const auto entry = metadata.find(key);
  return entry == metadata.end() ? "" : entry->second;
}

absl::Status ModelFile::ValidateKind(std::string_view kind, std::string_view architecture) const {
  if (GetMetadata("kind") == kind && GetMetadata("architecture") == architecture)
    return absl::OkStatus();
  return MakeInvalidArgumentError("expected a model of kind ", kind, " (", architecture, "); got ",
                                  GetMetadata("kind"), " (", GetMetadata("architecture"), ")");
}

absl::StatusOr<ModelFile> ReadModelFile(const Path& path, DigestMode digest_mode) {
  return AnnotateStatus(
      path.string(), ConvertExceptionsToStatus(absl::StatusCode::kInvalidArgument,
                                               [&] { return ParseModelFile(path, digest_mode); }));
}

absl::Status WriteModelFile(const ModelFile& model, const Path& path) {
  nlohmann::json header = {{"__metadata__", nlohmann::json(model.metadata)}};
  header["__metadata__"]["slideaug_format"] = absl::StrCat(kModelFormatVersion);
  std::string data;
  for (const auto& [name, array] : model.tensors) {
    header[name] = {{"dtype", Info(array.dtype).safetensors},
                    {"shape", array.shape},
                    {"data_offsets", {data.size(), data.size() + array.bytes.size()}}};
    data += array.bytes;
  }
  std::string header_text = header.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  header_text.resize((header_text.size() + 7) / 8 * 8, ' ');  // Aligns the data to 8 bytes.
  const uint64_t header_bytes = header_text.size();
  return WriteAtomically(path, [&](const Path& temporary_path) {
    return WriteFile(temporary_path,
                     {{reinterpret_cast<const char*>(&header_bytes), 8}, header_text, data});
  });
}

}  // namespace slideaug
