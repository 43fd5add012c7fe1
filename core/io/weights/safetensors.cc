#include "core/io/weights/safetensors.h"

#include <cstring>
#include <nlohmann/json.hpp>

namespace slideaug {

absl::StatusOr<Safetensors> ParseSafetensors(const RandomAccessReader& file) {
  const std::string prefix = file.Read(0, 9).value_or("");
  if (!prefix.ends_with('{')) return MakeInvalidArgumentError("not a .safetensors file");
  int64_t header_bytes = 0;
  std::memcpy(&header_bytes, prefix.data(), 8);
  ABSL_ASSIGN_OR_RETURN(const std::string header_text, file.Read(8, header_bytes));
  ABSL_ASSIGN_OR_RETURN(const RandomAccessReader data,
                        file.Slice(8 + header_bytes, file.size() - 8 - header_bytes));

  const auto header = nlohmann::json::parse(header_text);
  Safetensors result{header.value("__metadata__", std::map<std::string, std::string>())};
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    StoredArray& array = result.tensors[name];
    ABSL_ASSIGN_OR_RETURN(array.dtype,
                          FindDType(&DTypeInfo::safetensors, entry.at("dtype").get<std::string>()));
    entry.at("shape").get_to(array.shape);
    const auto [begin, end] = entry.at("data_offsets").get<std::array<int64_t, 2>>();
    ABSL_ASSIGN_OR_RETURN(const int64_t size_bytes, ByteSize(array.dtype, array.shape));
    if (begin < 0 || end < begin || end - begin != size_bytes || end > data.size())
      return MakeInvalidArgumentError("the file is truncated or corrupt at tensor '", name, "'");
    ABSL_ASSIGN_OR_RETURN(array.bytes, data.Slice(begin, size_bytes));
  }
  return result;
}

}  // namespace slideaug
