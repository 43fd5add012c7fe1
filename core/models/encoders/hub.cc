#include "core/models/encoders/hub.h"

#include <fcntl.h>
#include <re2/re2.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <functional>

#include "absl/cleanup/cleanup.h"
#include "absl/log/log.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "core/models/encoders/hub_client.h"

namespace slideaug {
namespace {

namespace fs = std::filesystem;

constexpr int kDefaultTimeoutSeconds = 20;
constexpr int64_t kBytesPerMegabyte = 1'000'000;
constexpr int64_t kMinAnnouncedByteCount = 200 * kBytesPerMegabyte;

// Returns the value, without surrounding whitespace, of the first variable in `names` that has one.
std::string GetEnvironmentVariable(std::initializer_list<const char*> names,
                                   const std::string& default_value = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): no concurrent setenv
    const std::string_view stripped = absl::StripAsciiWhitespace(value != nullptr ? value : "");
    if (!stripped.empty()) return std::string(stripped);
  }
  return default_value;
}

// Like GetEnvironmentVariable, and expands a leading "~/".
Path GetEnvironmentPath(std::initializer_list<const char*> names, const Path& default_path) {
  const std::string value = GetEnvironmentVariable(names, default_path);
  return value.starts_with("~/") ? GetEnvironmentVariable({"HOME"}) + value.substr(1) : value;
}

Path GetHuggingFaceHome() {
  return GetEnvironmentPath({"HF_HOME"},
                            GetEnvironmentPath({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
}

// Returns an empty string if the file is unreadable.
std::string ReadTrimmedFile(const Path& path) {
  return std::string(absl::StripAsciiWhitespace(ReadFile(path).value_or("")));
}

// libcurl's own default is in the prefix that it was built for, which a wheel does not have.
Path FindCaBundle() {
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (access(path, R_OK) == 0) return path;
  }
  return {};
}

absl::StatusOr<HubClient::Options> ReadClientOptions(const std::string& repository_name) {
  const std::string token = GetEnvironmentVariable(
      {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"},
      ReadTrimmedFile(GetEnvironmentPath({"HF_TOKEN_PATH"}, GetHuggingFaceHome() / "token")));
  if (!std::ranges::all_of(token, absl::ascii_isgraph)) {
    return MakeInvalidArgumentError(
        "the Hugging Face token contains whitespace or a non-ASCII character; set HF_TOKEN to the "
        "token alone");
  }
  int timeout_seconds = 0;
  if (!absl::SimpleAtoi(GetEnvironmentVariable({"HF_HUB_DOWNLOAD_TIMEOUT"}), &timeout_seconds))
    timeout_seconds = kDefaultTimeoutSeconds;
  return HubClient::Options{
      .endpoint = std::string(absl::StripSuffix(
          GetEnvironmentVariable({"HF_ENDPOINT"}, "https://huggingface.co"), "/")),
      .repository = repository_name,
      .token = token,
      .ca_bundle_path = GetEnvironmentPath(
          {"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}, FindCaBundle()),
      .timeout = absl::Seconds(timeout_seconds)};
}

// The hub ignores the case of a name, but a cache directory keeps the spelling that created it.
Path FindCacheDirectory(const std::string& repository_name) {
  const Path root =
      GetEnvironmentPath({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, GetHuggingFaceHome() / "hub");
  const std::string name = "models--" + absl::StrReplaceAll(repository_name, {{"/", "--"}});
  std::error_code error;
  if (fs::exists(root / name / "refs/main", error)) return root / name;
  for (const Path& path : fs::directory_iterator(root, error)) {
    if (absl::EqualsIgnoreCase(path.filename().native(), name) &&
        fs::exists(path / "refs/main", error))
      return path;
  }
  return root / name;
}

// The partial file outlives a failure, and its lock admits one process at a time. It is truncated
// and never removed while the blob is absent, so all processes lock the same inode.
absl::Status DownloadBlob(HubClient& client, const HubFileMetadata& file, const Path& blob_path) {
  fs::create_directories(blob_path.parent_path());
  const Path partial_path = blob_path.string() + ".slideaug.incomplete";
  const int descriptor = open(partial_path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, "cannot write " + partial_path.string());
  const absl::Cleanup unlock = [descriptor] { close(descriptor); };
  int lock_result = flock(descriptor, LOCK_EX | LOCK_NB);
  if (lock_result != 0 && errno == EWOULDBLOCK) {
    LOG(WARNING).NoPrefix() << "waiting for another process to download " << file.name;
    lock_result = TEMP_FAILURE_RETRY(flock(descriptor, LOCK_EX));
  }
  if (fs::exists(blob_path)) {
    std::error_code error;
    fs::remove(partial_path, error);
    return absl::OkStatus();
  }
  if (file.byte_count >= kMinAnnouncedByteCount) {
    LOG(WARNING).NoPrefix() << "downloading " << file.name << " ("
                            << *file.byte_count / kBytesPerMegabyte << " MB) to "
                            << blob_path.parent_path().parent_path().native();
  }
  if (lock_result != 0) {  // The file system has no locks, so each process needs its own file.
    return WriteAtomically(blob_path, [&](const Path& temporary_path) {
      return client.DownloadFile(file, temporary_path);
    });
  }
  ABSL_RETURN_IF_ERROR(client.DownloadFile(file, partial_path));
  ABSL_RETURN_IF_ERROR(SyncFile(partial_path));
  fs::rename(partial_path, blob_path);
  return absl::OkStatus();
}

// The directory of one model repository in the local cache.
class CachedRepository {
 public:
  explicit CachedRepository(const std::string& name)
      : directory_(FindCacheDirectory(name)), commit_(ReadTrimmedFile(directory_ / "refs/main")) {}

  Path GetSnapshotDirectory() const { return directory_ / "snapshots" / commit_; }

  bool IsCached(const HubFileRequest& request) const {
    return !commit_.empty() &&
           (std::ranges::any_of(
                request.names,
                [&](std::string_view name) { return fs::exists(GetSnapshotDirectory() / name); }) ||
            (request.is_optional && fs::exists(GetAbsenceMarkerPath(request))));
  }

  // Adds the files of the head of the main branch. The first request must not be optional.
  absl::Status FetchFiles(HubClient& client, std::span<const HubFileRequest> requests) {
    commit_.clear();
    for (const HubFileRequest& request : requests) {
      if (IsCached(request)) continue;
      const absl::Status status = FetchFirstAlternative(client, request);
      ABSL_RETURN_IF_ERROR(absl::IsNotFound(status) && request.is_optional
                               ? WriteCacheFile(GetAbsenceMarkerPath(request), "")
                               : status);
    }
    return WriteCacheFile(directory_ / "refs/main", commit_);
  }

 private:
  static absl::Status WriteCacheFile(const Path& path, std::string_view contents) {
    return WriteAtomically(
        path, [&](const Path& temporary_path) { return WriteFile(temporary_path, {contents}); });
  }

  Path GetAbsenceMarkerPath(const HubFileRequest& request) const {
    return directory_ / ".no_exist" / commit_ / request.names.front();
  }

  absl::Status FetchFirstAlternative(HubClient& client, const HubFileRequest& request) {
    absl::StatusOr<HubFileMetadata> file;
    for (const std::string_view name : request.names) {
      file = client.FetchMetadata(name, commit_.empty() ? "main" : commit_);
      if (!absl::IsNotFound(file.status())) break;
    }
    if (absl::IsNotFound(file.status())) {
      return absl::NotFoundError(absl::StrCat(file.status().message(),
                                              ": model not found, or it has no ",
                                              absl::StrJoin(request.names, " or ")));
    }
    ABSL_RETURN_IF_ERROR(file.status());
    commit_ = file->commit;
    const Path link_path = GetSnapshotDirectory() / file->name;
    if (fs::exists(link_path)) return absl::OkStatus();
    if (const Path blob_path = directory_ / "blobs" / file->etag; !fs::exists(blob_path)) {
      ABSL_RETURN_IF_ERROR(DownloadBlob(client, *file, blob_path));
    }
    fs::create_directories(GetSnapshotDirectory());
    std::error_code link_error;  // Another process may have created the link.
    fs::create_symlink("../../blobs/" + file->etag, link_path, link_error);
    return fs::exists(link_path) ? absl::OkStatus()
                                 : absl::FailedPreconditionError(absl::StrCat(
                                       link_path.string(), ": ", link_error.message()));
  }

  Path directory_;
  std::string commit_;
};

}  // namespace

absl::StatusOr<Path> FetchModel(const std::string& repository_name,
                                std::span<const HubFileRequest> requests) {
  CachedRepository repository(repository_name);
  const auto missing =
      std::ranges::find_if_not(requests, std::bind_front(&CachedRepository::IsCached, &repository));
  if (missing == requests.end()) return repository.GetSnapshotDirectory();
  if (RE2::FullMatch(GetEnvironmentVariable({"HF_HUB_OFFLINE"}), "(?i)1|on|yes|true")) {
    return absl::FailedPreconditionError(
        absl::StrCat("the cache has no ", absl::StrJoin(missing->names, " or "), " of ",
                     repository_name, ", and HF_HUB_OFFLINE is set"));
  }
  ABSL_ASSIGN_OR_RETURN(HubClient::Options options, ReadClientOptions(repository_name));
  HubClient client(std::move(options));
  ABSL_RETURN_IF_ERROR(repository.FetchFiles(client, requests));
  return repository.GetSnapshotDirectory();
}

}  // namespace slideaug
