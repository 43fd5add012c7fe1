#pragma once

#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/base/array.h"
#include "core/base/files.h"

namespace slideaug {

// The latest version of the format in docs/formats.md.
inline constexpr int kModelFormatVersion = 1;

// A model or checkpoint: one safetensors file whose metadata records its kind and architecture.
struct ModelFile {
  std::map<std::string, std::string> metadata;
  std::map<std::string, Array> tensors;
  std::string digest;  // SHA-256 of the file, set by ReadModelFile.

  // Returns an empty string if `key` is missing.
  std::string GetMetadata(const std::string& key) const;

  // Fails unless the metadata has the expected `kind` and `architecture`.
  absl::Status ValidateKind(std::string_view kind, std::string_view architecture) const;
};

// Computing the digest reads the file a second time, which is unnecessary for a large style bank.
enum class DigestMode : uint8_t { kCompute, kSkip };

absl::StatusOr<ModelFile> ReadModelFile(const Path& path,
                                        DigestMode digest_mode = DigestMode::kCompute);

// Writes atomically, and adds the format version to the metadata.
absl::Status WriteModelFile(const ModelFile& model, const Path& path);

}  // namespace slideaug
