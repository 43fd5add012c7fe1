#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/base/array.h"
#include "core/base/files.h"

namespace slideaug {

class Stylizer;

inline constexpr std::string_view kStyleBankExtension = ".styles";

// A table of style statistics, valid for the models whose style encoder has `encoder_digest`.
struct StyleBank {
  std::string encoder_digest;
  Array statistics{.shape = {0, 0}};                  // Float32, one row per style.
  Array names{.dtype = DType::kUInt8, .shape = {0}};  // Null-terminated image names.
  std::string command_digest;  // Identifies the images for `style-bank`; empty if unknown.

  // Errors include `path`.
  static absl::StatusOr<StyleBank> Read(const Path& path);
  absl::Status Write(const Path& path) const;

  int64_t size() const { return statistics.shape[0]; }
  std::span<const float> operator[](int64_t index) const {
    return statistics.As<float>().subspan(index * statistics.shape[1], statistics.shape[1]);
  }
};

struct StyleBankOptions {
  int thread_count = 0;
  // Calls are serialised.
  std::function<void(int64_t completed_count, int64_t total_count)> on_progress;
};

// Computes in parallel the statistics of an image file, or of the images in a directory in order of
// name. Appends the error of each unusable image to `skipped_errors`, and fails if none is usable.
absl::StatusOr<StyleBank> BuildStyleBank(const Path& images_path, const Stylizer& stylizer,
                                         const StyleBankOptions& options,
                                         std::vector<absl::Status>& skipped_errors);

}  // namespace slideaug
