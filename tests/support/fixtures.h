#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <span>
#include <stdexcept>
#include <string>

#include "absl/status/statusor.h"
#include "core/base/array.h"
#include "core/base/files.h"
#include "core/base/rgb_image.h"

namespace slideaug {

// The feature width of the test denoiser.
inline constexpr int64_t kTestWidth = 56;

// Throws on an error, which fails the test. Unlike ASSERT_*, it is usable in expressions and in
// functions that return a value.
inline void RequireOk(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}
template <typename T>
T RequireOk(absl::StatusOr<T> result) {
  RequireOk(result.status());
  return *std::move(result);
}

// Matches a status that has `code` and whose message contains `message_substring`.
testing::Matcher<absl::Status> HasError(absl::StatusCode code,
                                        const std::string& message_substring);
inline testing::Matcher<absl::Status> HasInvalidArgumentError(
    const std::string& message_substring) {
  return HasError(absl::StatusCode::kInvalidArgument, message_substring);
}

// Creates an empty directory that is removed when the test process exits.
Path CreateTempDirectory();

// A denoiser named "bags", trained on first use on a synthetic bag of kTestWidth features.
const Path& GetTestDenoiserPath();

// A small AdaIN network named "tiles". Its weights are random, which suffices to compare two
// execution paths.
const Path& GetTestStyleModelPath();

// The Euclidean distance between two floating-point arrays with equal element counts.
double ComputeL2Distance(const Array& left, const Array& right);

// The peak signal-to-noise ratio, in dB, between two 8-bit images of equal size.
double ComputePsnr(std::string_view left_pixels, std::string_view right_pixels);

}  // namespace slideaug
