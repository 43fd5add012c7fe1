#pragma once

#include <exception>
#include <new>
#include <string_view>
#include <type_traits>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "core/base/retry.h"

namespace slideaug {

template <typename... Parts>
absl::Status MakeInvalidArgumentError(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Prefixes an error message with `subject`, usually a file name. Keeps the retry delay.
inline absl::Status AnnotateStatus(std::string_view subject, const absl::Status& status) {
  if (status.ok()) return status;
  absl::Status annotated(status.code(), absl::StrCat(subject, ": ", status.message()));
  status.ForEachPayload(
      [&](std::string_view key, const absl::Cord& value) { annotated.SetPayload(key, value); });
  return annotated;
}

template <typename T>
absl::StatusOr<T> AnnotateStatus(std::string_view subject, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return AnnotateStatus(subject, result.status());
}

// Converts a library exception to a status with `code`. `body` returns a Status or a StatusOr.
template <typename Body>
std::invoke_result_t<Body> ConvertExceptionsToStatus(absl::StatusCode code, Body&& body) {
  try {
    return std::forward<Body>(body)();
  } catch (const std::bad_alloc&) {
    return MakeOverloadError("out of memory");
  } catch (const std::exception& error) {
    const std::string_view message = error.what();
    // LibTorch appends a stack trace after the first line.
    return absl::Status(code, message.substr(0, message.find('\n')));
  }
}

}  // namespace slideaug
