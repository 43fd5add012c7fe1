// libFuzzer target for the project's file parsers. Run it with `make fuzz`.

#include <sys/mman.h>
#include <unistd.h>

#include "core/io/bags/csv_bag.h"
#include "core/io/bags/npy.h"
#include "core/io/weights/safetensors.h"
#include "core/io/weights/torch_file.h"

namespace slideaug {
namespace {

// Aborts if an accepted array's byte size does not match its shape, then reads all of its bytes.
absl::Status CheckArray(const absl::StatusOr<StoredArray>& array) {
  ABSL_RETURN_IF_ERROR(array.status());
  if (ByteSize(array->dtype, array->shape).value_or(-1) != array->bytes.size()) std::abort();
  return array->Load().status();
}

absl::Status ReadAndRewriteTorchFile(std::string_view data) {
  static const Path input_path = absl::StrCat("/proc/self/fd/", memfd_create("in", 0));
  static const Path output_path =
      std::filesystem::temp_directory_path() / absl::StrCat("fuzz-", getpid());
  ABSL_RETURN_IF_ERROR(WriteFile(input_path, {data}));
  ABSL_ASSIGN_OR_RETURN(const TorchFile file, TorchFile::Open(input_path));
  for (const std::string& name : file.ListArrayNames())
    ABSL_RETURN_IF_ERROR(CheckArray(file.OpenArray(name)));
  if (file.ListArrayNames().empty()) return absl::OkStatus();
  const absl::Status status = file.SaveWithReplacedArray(
      file.ListArrayNames()[0], *file.OpenArray(file.ListArrayNames()[0]), output_path);
  unlink(output_path.c_str());
  return status;
}

// Selects the parser by the input's leading bytes.
absl::Status ParseInput(std::string_view data) {
  const RandomAccessReader bytes{std::string(data)};
  if (data.starts_with("\x93N")) return CheckArray(ParseNpy(bytes));
  if (data.starts_with("\x80") || data.starts_with("PK")) return ReadAndRewriteTorchFile(data);
  if (data.size() < 9 || data[8] != '{') return CheckArray(ParseCsvBag(bytes));
  ABSL_ASSIGN_OR_RETURN(const Safetensors parsed, ParseSafetensors(bytes));
  for (const auto& [name, array] : parsed.tensors) ABSL_RETURN_IF_ERROR(CheckArray(array));
  return absl::OkStatus();
}

}  // namespace
}  // namespace slideaug

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  slideaug::ConvertExceptionsToStatus(absl::StatusCode::kInternal, [&] {
    return slideaug::ParseInput({data, size});
  }).IgnoreError();
  return 0;
}
