#pragma once

#include <cpr/cpr.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "core/base/files.h"

namespace slideaug {

// One version of a file on the hub.
struct HubFileMetadata {
  std::string name;
  std::string commit;
  std::string etag;  // For a large file, its SHA-256 digest.
  std::optional<int64_t> byte_count;
};

// The HTTP requests for one model repository. They are retried after a transient failure.
class HubClient {
 public:
  struct Options {
    std::string endpoint;  // Without a trailing slash.
    std::string repository;
    std::string token;    // May be empty. It is sent only to `endpoint`.
    Path ca_bundle_path;  // If empty, libcurl's default applies.
    absl::Duration timeout;
  };

  explicit HubClient(Options options) : options_(std::move(options)) {}

  // Fails with NOT_FOUND if the repository or the file does not exist.
  absl::StatusOr<HubFileMetadata> FetchMetadata(std::string_view file_name,
                                                std::string_view revision);

  // Completes `partial_path`, which is absent or holds the start of `file`, and verifies it. After
  // a failure, it holds what a later call can resume from.
  absl::Status DownloadFile(const HubFileMetadata& file, const Path& partial_path);

 private:
  using RequestFunction = absl::FunctionRef<cpr::Response(cpr::Session&)>;

  std::string GetFileUrl(std::string_view file_name, std::string_view revision) const;
  std::unique_ptr<cpr::Session> CreateSession(const std::string& url, bool sends_token) const;

  // Repeats the request without the token if the hub rejects that.
  cpr::Response SendRequest(const std::string& url, RequestFunction send_request);
  // A request that increases the result of `get_progress` does not count against the retry limit.
  absl::StatusOr<cpr::Response> SendRequestWithRetries(const std::string& url,
                                                       RequestFunction send_request,
                                                       absl::FunctionRef<int64_t()> get_progress);
  bool IsTransientFailure(const cpr::Response& response) const;
  absl::Status ConvertResponseToStatus(const cpr::Response& response) const;

  absl::Status DownloadRemainder(const HubFileMetadata& file, const Path& partial_path);

  const Options options_;
  bool has_reached_hub_ = false;
  bool is_token_rejected_ = false;
};

}  // namespace slideaug
