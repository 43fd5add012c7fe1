#include "core/base/digest.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <mutex>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

namespace slideaug {
namespace {

enum class Coverage : uint8_t { kAllBytes, kSampledBlocks };

absl::Status AddFile(const Path& path, Coverage coverage, DigestBuilder& builder) {
  constexpr int64_t kBlockCount = 64;
  constexpr int64_t kBlockBytes = 128 << 10;
  ABSL_ASSIGN_OR_RETURN(const RandomAccessReader file, RandomAccessReader::FromFile(path));
  if (coverage == Coverage::kAllBytes || file.size() <= kBlockCount * kBlockBytes)
    return builder.AddContents(file);
  builder.AddFields(file.size());
  for (int64_t block_index = 0; block_index < kBlockCount; ++block_index) {
    const int64_t offset = (file.size() - kBlockBytes) * block_index / (kBlockCount - 1);
    ABSL_ASSIGN_OR_RETURN(const std::string block, file.Read(offset, kBlockBytes));
    builder.AddFields(block);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> HashFiles(std::span<const Path> paths, Coverage coverage) {
  std::vector<FileVersion> versions;
  for (const Path& path : paths) {
    ABSL_ASSIGN_OR_RETURN(versions.emplace_back(),
                          AnnotateStatus(path.string(), FileVersion::FromPath(path)));
  }
  const auto compute = [&]() -> absl::StatusOr<std::string> {
    DigestBuilder builder;
    for (const Path& path : paths)
      ABSL_RETURN_IF_ERROR(AnnotateStatus(path.string(), AddFile(path, coverage, builder)));
    return builder.GetDigest();
  };
  return ComputeCachedDigest(coverage == Coverage::kAllBytes ? "file digest" : "file key", versions,
                             compute);
}

// File times are as coarse as a second, so a recently changed file could change again and keep its
// version.
bool IsRecentlyChanged(const FileVersion& version) {
  return absl::Now() - absl::FromUnixNanos(version.status_change_time_ns) < absl::Seconds(2);
}

}  // namespace

struct DigestBuilder::State {
  void Update(std::string_view bytes) { XXH3_128bits_update(&hash, bytes.data(), bytes.size()); }
  void BeginField(uint64_t size_bytes) {
    XXH3_128bits_update(&hash, &size_bytes, sizeof(size_bytes));
  }

  XXH3_state_t hash;
};

DigestBuilder::DigestBuilder() : state_(std::make_unique<State>()) {
  XXH3_128bits_reset(&state_->hash);
}

DigestBuilder::~DigestBuilder() = default;

void DigestBuilder::AddBytes(std::string_view bytes) {
  state_->BeginField(bytes.size());
  state_->Update(bytes);
}

absl::Status DigestBuilder::AddContents(const RandomAccessReader& reader, int64_t alignment_bytes,
                                        absl::FunctionRef<void(std::string_view)> visit_block) {
  state_->BeginField(reader.size());
  return reader.ForEachBlock(alignment_bytes, [&](std::string_view block) {
    state_->Update(block);
    visit_block(block);
    return absl::OkStatus();
  });
}

std::string DigestBuilder::GetDigest() const {
  const XXH128_hash_t digest = XXH3_128bits_digest(&state_->hash);
  return absl::StrFormat("%016x%016x", digest.high64, digest.low64);
}

absl::StatusOr<std::string> ComputeFileDigest(std::span<const Path> paths) {
  return HashFiles(paths, Coverage::kAllBytes);
}

absl::StatusOr<std::string> DeriveFileKey(std::span<const Path> paths) {
  return HashFiles(paths, Coverage::kSampledBlocks);
}

absl::StatusOr<std::string> ComputeCachedDigest(
    std::string_view purpose, std::span<const FileVersion> versions,
    absl::FunctionRef<absl::StatusOr<std::string>()> compute) {
  constexpr size_t kMaxEntryCount = 50'000;
  static std::mutex mutex;  // Guards `cache`.
  static absl::NoDestructor<absl::flat_hash_map<std::string, std::string>> cache;
  if (std::ranges::any_of(versions, IsRecentlyChanged)) return compute();
  DigestBuilder key_builder;
  key_builder.AddFields(purpose);
  for (const FileVersion& version : versions) key_builder.AddFields(version.ToString());
  const std::string key = key_builder.GetDigest();
  {
    const std::scoped_lock lock(mutex);
    if (const auto entry = cache->find(key); entry != cache->end()) return entry->second;
  }
  ABSL_ASSIGN_OR_RETURN(std::string digest, compute());
  const std::scoped_lock lock(mutex);
  if (cache->size() >= kMaxEntryCount) cache->clear();
  cache->emplace(key, digest);
  return digest;
}

}  // namespace slideaug
