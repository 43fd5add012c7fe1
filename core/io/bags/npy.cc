#include "core/io/bags/npy.h"

#include <re2/re2.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/str_join.h"
#include "core/base/status.h"

namespace slideaug {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

}  // namespace

absl::StatusOr<StoredArray> ParseNpy(const RandomAccessReader& file) {
  const std::string prefix = file.Read(0, 12).value_or("");
  if (prefix.size() < 12 || !prefix.starts_with(kMagic))
    return MakeInvalidArgumentError("not a NumPy file, or the file is truncated");
  const int length_field_bytes = prefix[6] == 1 ? 2 : 4;
  int64_t header_bytes = 0;
  std::memcpy(&header_bytes, &prefix[8], length_field_bytes);
  ABSL_ASSIGN_OR_RETURN(const std::string header, file.Read(8 + length_field_bytes, header_bytes));

  std::string byte_order;
  std::string type_code;
  std::string fortran_order;
  std::string_view shape_text;
  if (!RE2::PartialMatch(header, R"('descr':\s*'([<>|=])(\w+)')", &byte_order, &type_code) ||
      !RE2::PartialMatch(header, R"('fortran_order':\s*(True|False))", &fortran_order) ||
      !RE2::PartialMatch(header, R"('shape':\s*\(([\d,\sL]*)\))", &shape_text)) {
    return MakeInvalidArgumentError(
        "the NumPy header is truncated or does not describe a plain array");
  }
  if (type_code == "O")
    return MakeInvalidArgumentError(
        "contains pickled Python objects; save the feature array itself");
  ABSL_ASSIGN_OR_RETURN(const DType dtype, FindDType(&DTypeInfo::numpy, type_code));
  std::vector<int64_t> shape;
  for (std::string digits; RE2::FindAndConsume(&shape_text, R"((\d+))", &digits);)
    shape.push_back(std::stoll(digits));

  const int64_t data_offset = 8 + length_field_bytes + header_bytes;
  ABSL_ASSIGN_OR_RETURN(RandomAccessReader data,
                        file.Slice(data_offset, file.size() - data_offset));
  if (const int element_bytes = Info(dtype).size; byte_order == ">") {
    data = RandomAccessReader::FromRows(
        data.size() / element_bytes, element_bytes,
        [=](int64_t first_index, int64_t element_count, char* output) {
          absl::Status status = data.ReadInto(first_index * element_bytes,
                                              std::span(output, element_count * element_bytes));
          for (char* element = output; element < output + element_count * element_bytes;
               element += element_bytes)
            std::reverse(element, element + element_bytes);
          return status;
        });
  }
  return GatherArray(MakeDenseLayout(dtype, shape, fortran_order == "True"), data);
}

absl::Status WriteNpy(const StoredArray& array, const Path& path) {
  std::string header =
      absl::StrCat("{'descr': '<", Info(array.dtype).numpy, "', 'fortran_order': False, 'shape': (",
                   absl::StrJoin(array.shape, ", "), ",), }");
  // Pads the header so that the data is 64-byte aligned. The 11 extra bytes are the 10-byte prefix
  // and the terminating newline.
  header.resize((header.size() + 11 + 63) / 64 * 64 - 11, ' ');
  header += '\n';
  const auto header_bytes = static_cast<uint16_t>(header.size());
  header.insert(0, absl::StrCat(kMagic, std::string_view("\1\0", 2),
                                std::string_view(reinterpret_cast<const char*>(&header_bytes), 2)));
  return RandomAccessReader::Concatenate({RandomAccessReader(header), array.bytes})
      .WriteToFile(path);
}

}  // namespace slideaug
