#include "core/io/weights/weight_file.h"

#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/io/weights/safetensors.h"
#include "core/io/weights/torch_file.h"

namespace slideaug {

absl::StatusOr<Path> FindWeightFile(const Path& path,
                                    std::span<const std::string_view> file_names) {
  if (!std::filesystem::is_directory(path)) {
    ABSL_RETURN_IF_ERROR(ValidateReadableFile(path));
    return path;
  }
  for (const std::string_view file_name : file_names) {
    if (std::filesystem::exists(path / file_name)) return path / file_name;
  }
  return absl::NotFoundError("the directory contains neither " +
                             absl::StrJoin(file_names, " nor "));
}

absl::StatusOr<std::map<std::string, StoredArray>> OpenWeightArrays(const Path& path) {
  if (GetExtension(path) == ".safetensors") {
    ABSL_ASSIGN_OR_RETURN(const RandomAccessReader reader, RandomAccessReader::FromFile(path));
    ABSL_ASSIGN_OR_RETURN(Safetensors safetensors, ParseSafetensors(reader));
    return std::move(safetensors.tensors);
  }
  ABSL_ASSIGN_OR_RETURN(const TorchFile file, TorchFile::Open(path));
  std::map<std::string, StoredArray> arrays;
  for (const std::string& name : file.ListArrayNames()) {
    ABSL_ASSIGN_OR_RETURN(arrays[name], file.OpenArray(name));
  }
  return arrays;
}

}  // namespace slideaug
