#include "core/models/encoders/hub_client.h"

#include <curl/curl.h>
#include <re2/re2.h>

#include <algorithm>
#include <fstream>

#include "absl/log/log.h"
#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "core/base/status.h"
#include "core/io/weights/sha256.h"

namespace slideaug {
namespace {

namespace fs = std::filesystem;

constexpr size_t kSha256HexLength = 64;
constexpr int kMaxRetryCount = 6;
constexpr absl::Duration kInitialRetryDelay = absl::Milliseconds(500);
// The hub's rate limits have windows of five minutes.
constexpr absl::Duration kMaxRetryDelay = absl::Minutes(5);

constexpr int kHttpOk = 200;
constexpr int kHttpPartialContent = 206;
constexpr int kHttpBadRequest = 400;
constexpr int kHttpUnauthorized = 401;
constexpr int kHttpForbidden = 403;
constexpr int kHttpNotFound = 404;
constexpr int kHttpRequestTimeout = 408;
constexpr int kHttpRangeNotSatisfiable = 416;
constexpr int kHttpTooManyRequests = 429;
constexpr int kHttpInternalServerError = 500;

std::string GetHeader(const cpr::Response& response, const std::string& name) {
  const auto header = response.header.find(name);
  return header == response.header.end() ? "" : header->second;
}

bool IsAccessDenied(const cpr::Response& response) {
  return response.status_code == kHttpUnauthorized || response.status_code == kHttpForbidden;
}

// Retry-After is a number of seconds or a date.
std::optional<absl::Duration> ParseRetryAfter(const cpr::Response& response) {
  const std::string value = GetHeader(response, "retry-after");
  if (uint32_t seconds = 0; absl::SimpleAtoi(value, &seconds)) return absl::Seconds(seconds);
  absl::Time time;
  if (!absl::ParseTime("%a, %d %b %Y %H:%M:%S GMT", value, &time, nullptr)) return std::nullopt;
  return std::max(time - absl::Now(), absl::ZeroDuration());
}

// Returns 0 if the file does not exist.
int64_t GetFileSize(const Path& path) {
  std::error_code error;
  const uintmax_t byte_count = fs::file_size(path, error);
  return error ? 0 : static_cast<int64_t>(byte_count);
}

// Requests the bytes that `partial_path` lacks, and appends them. Sets `write_status` on failure.
cpr::Response AppendRemainder(cpr::Session& session, const Path& partial_path,
                              int64_t max_byte_count, absl::Status& write_status) {
  int64_t byte_count = GetFileSize(partial_path);
  if (byte_count > 0) session.SetRange({byte_count, std::nullopt});
  std::ofstream output;
  const auto write_bytes = [&](std::string_view bytes, intptr_t /*user_data*/) {
    long status_code = 0;  // NOLINT(google-runtime-int): libcurl's type
    curl_easy_getinfo(session.GetCurlHolder()->handle, CURLINFO_RESPONSE_CODE, &status_code);
    if (status_code != kHttpOk && status_code != kHttpPartialContent)
      return true;  // An error page.
    if (!output.is_open()) {
      // A server that ignores the range sends the whole file.
      if (status_code == kHttpOk) byte_count = 0;
      output.open(partial_path,
                  std::ios::binary | (byte_count > 0 ? std::ios::app : std::ios::out));
    }
    output << bytes;
    byte_count += std::ssize(bytes);
    return output.good() && byte_count <= max_byte_count;
  };
  cpr::Response response = session.Download(cpr::WriteCallback(write_bytes));
  if (output.is_open()) output.close();
  if (!output) write_status = absl::ErrnoToStatus(errno, "cannot write " + partial_path.string());
  return response;
}

absl::Status VerifyDownload(const HubFileMetadata& file, const Path& path) {
  if (const int64_t byte_count = GetFileSize(path);
      byte_count != file.byte_count.value_or(byte_count)) {
    return absl::DataLossError(absl::StrCat("download size mismatch for ", file.name, ": expected ",
                                            *file.byte_count, " bytes; got ", byte_count));
  }
  if (file.etag.size() != kSha256HexLength) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const RandomAccessReader reader, RandomAccessReader::FromFile(path));
  ABSL_ASSIGN_OR_RETURN(const std::string digest, ComputeSha256(reader));
  if (digest == file.etag) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("download checksum mismatch for ", file.name,
                                          ": expected SHA-256 ", file.etag, "; got ", digest));
}

}  // namespace

std::string HubClient::GetFileUrl(std::string_view file_name, std::string_view revision) const {
  return absl::StrCat(options_.endpoint, "/", options_.repository, "/resolve/", revision, "/",
                      file_name);
}

// libcurl does not forward the token when it is redirected to another host, port or protocol.
std::unique_ptr<cpr::Session> HubClient::CreateSession(const std::string& url,
                                                       bool sends_token) const {
  auto session = std::make_unique<cpr::Session>();
  session->SetUrl(url);
  session->SetAcceptEncoding({cpr::AcceptEncodingMethods::identity});
  session->SetConnectTimeout({absl::ToChronoMilliseconds(options_.timeout)});
  session->SetLowSpeed({1, absl::ToChronoSeconds(options_.timeout)});
  if (sends_token) session->SetBearer(cpr::Bearer(options_.token));
  if (!options_.ca_bundle_path.empty())
    session->SetSslOptions(cpr::Ssl(cpr::ssl::CaInfo{Path(options_.ca_bundle_path)}));
  return session;
}

cpr::Response HubClient::SendRequest(const std::string& url, RequestFunction send_request) {
  const bool sends_token = !options_.token.empty() && !is_token_rejected_;
  cpr::Response response = send_request(*CreateSession(url, sends_token));
  if (response.status_code != 0) has_reached_hub_ = true;
  if (!sends_token || !IsAccessDenied(response)) return response;
  // The hub rejects an expired token even for a public model.
  cpr::Response anonymous_response = send_request(*CreateSession(url, /*sends_token=*/false));
  if (IsAccessDenied(anonymous_response)) return response;
  is_token_rejected_ = !IsTransientFailure(anonymous_response);
  return anonymous_response;
}

bool HubClient::IsTransientFailure(const cpr::Response& response) const {
  using enum cpr::ErrorCode;
  switch (response.error.code) {
    case OK:
      return response.status_code == kHttpRequestTimeout ||
             response.status_code == kHttpTooManyRequests ||
             response.status_code >= kHttpInternalServerError;
    case WRITE_ERROR: return false;
    case GOT_NOTHING:
    case SEND_ERROR:
    case RECV_ERROR: return true;
    default:
      // A machine without a network fails at once.
      return has_reached_hub_;
  }
}

absl::StatusOr<cpr::Response> HubClient::SendRequestWithRetries(
    const std::string& url, RequestFunction send_request,
    absl::FunctionRef<int64_t()> get_progress) {
  int64_t max_progress = get_progress();
  for (int retry_count = 0;; ++retry_count) {
    cpr::Response response = SendRequest(url, send_request);
    if (!IsTransientFailure(response)) return response;
    if (const int64_t progress = get_progress(); progress > max_progress) {
      max_progress = progress;
      retry_count = 0;
    }
    const absl::Status status = ConvertResponseToStatus(response);
    const absl::Duration delay =
        ParseRetryAfter(response).value_or(kInitialRetryDelay * (1 << retry_count));
    if (retry_count == kMaxRetryCount || delay > kMaxRetryDelay) {
      return absl::UnavailableError(absl::StrCat(
          status.message(), " (attempts: ", retry_count + 1, "); run the command again",
          delay > kMaxRetryDelay ? " in " + absl::FormatDuration(delay) : "", " to resume"));
    }
    LOG(WARNING).NoPrefix() << status.message() << "; retrying in " << delay;
    absl::SleepFor(delay);
  }
}

absl::Status HubClient::ConvertResponseToStatus(const cpr::Response& response) const {
  if (response.error) {
    return absl::UnavailableError(
        absl::StrCat("cannot download from ", options_.endpoint, " (", response.error.message, ")",
                     has_reached_hub_ ? "" : "; without a network, specify a local file"));
  }
  if (response.status_code < kHttpBadRequest) return absl::OkStatus();
  const std::string message = absl::StrCat(options_.endpoint, " returned HTTP ",
                                           response.status_code, " for ", options_.repository);
  if (response.status_code == kHttpNotFound) return absl::NotFoundError(message);
  if (!IsAccessDenied(response)) return absl::UnavailableError(message);
  std::string_view cause = "the model is gated or private, or its name is incorrect";
  if (!options_.token.empty()) {
    cause = response.status_code == kHttpUnauthorized
                ? "the token is invalid or has expired, and the model is not public"
                : "the token has no access to this model";
  }
  return absl::PermissionDeniedError(
      absl::StrCat(message, ": ", cause, "; request access at ", options_.endpoint, "/",
                   options_.repository, ", create a read token at ", options_.endpoint,
                   "/settings/tokens, and set HF_TOKEN to it or run `hf auth login`"));
}

absl::StatusOr<HubFileMetadata> HubClient::FetchMetadata(std::string_view file_name,
                                                         std::string_view revision) {
  const auto send_head_request = [&](const std::string& url) {
    const auto send_request = [](cpr::Session& session) {
      session.SetRedirect(cpr::Redirect(false));
      return session.Head();
    };
    return SendRequestWithRetries(url, send_request, [] { return 0; });
  };
  ABSL_ASSIGN_OR_RETURN(cpr::Response response, send_head_request(GetFileUrl(file_name, revision)));
  // A relative redirect indicates a renamed repository.
  if (const std::string location = GetHeader(response, "location");
      !response.header.contains("x-repo-commit") && location.starts_with('/')) {
    ABSL_ASSIGN_OR_RETURN(response, send_head_request(options_.endpoint + location));
  }
  ABSL_RETURN_IF_ERROR(ConvertResponseToStatus(response));
  HubFileMetadata file{.name = std::string(file_name),
                       .commit = GetHeader(response, "x-repo-commit")};
  if (!RE2::FullMatch(file.commit, "[0-9a-f]{40}") ||
      !RE2::PartialMatch(GetHeader(response, "x-linked-etag") + " " + GetHeader(response, "etag"),
                         "([0-9a-f]{40,64})", &file.etag)) {
    return absl::UnavailableError(
        options_.endpoint +
        " is not a Hugging Face hub: its response lacks a valid X-Repo-Commit or ETag header");
  }
  // The Content-Length of a redirect is not that of the file.
  if (int64_t byte_count = 0;
      absl::SimpleAtoi(GetHeader(response, "x-linked-size"), &byte_count) ||
      (response.status_code == kHttpOk &&
       absl::SimpleAtoi(GetHeader(response, "content-length"), &byte_count)))
    file.byte_count = byte_count;
  return file;
}

absl::Status HubClient::DownloadRemainder(const HubFileMetadata& file, const Path& partial_path) {
  const int64_t max_byte_count = file.byte_count.value_or(INT64_MAX);
  if (GetFileSize(partial_path) < max_byte_count) {
    absl::Status write_status;
    const auto send_request = [&](cpr::Session& session) {
      return AppendRemainder(session, partial_path, max_byte_count, write_status);
    };
    ABSL_ASSIGN_OR_RETURN(const cpr::Response response,
                          SendRequestWithRetries(GetFileUrl(file.name, file.commit), send_request,
                                                 [&] { return GetFileSize(partial_path); }));
    ABSL_RETURN_IF_ERROR(write_status);
    // In these two cases the file is complete or too long, which the verification decides.
    if (response.status_code != kHttpRangeNotSatisfiable &&
        GetFileSize(partial_path) <= max_byte_count) {
      ABSL_RETURN_IF_ERROR(ConvertResponseToStatus(response));
    }
  }
  absl::Status status = VerifyDownload(file, partial_path);
  if (absl::IsDataLoss(status)) {
    ABSL_RETURN_IF_ERROR(WriteFile(partial_path, {}));
  }
  return status;
}

absl::Status HubClient::DownloadFile(const HubFileMetadata& file, const Path& partial_path) {
  // Without a digest, damage to the bytes of an earlier run could not be detected.
  if (file.etag.size() != kSha256HexLength) {
    ABSL_RETURN_IF_ERROR(WriteFile(partial_path, {}));
  }
  const bool is_resumed = GetFileSize(partial_path) > 0;
  absl::Status status = DownloadRemainder(file, partial_path);
  return is_resumed && absl::IsDataLoss(status) ? DownloadRemainder(file, partial_path) : status;
}

}  // namespace slideaug
