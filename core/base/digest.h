#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "core/base/random_access_reader.h"

// The identity of an input is its contents, never its name, size or time. A digest is XXH3-128 in
// hexadecimal: it detects accidental changes, and is not a cryptographic hash. Digests and keys are
// stored in files, so their definitions must not change. See core/io/bags/bag_identity.h for bags.

namespace slideaug {

// Hashes a sequence of fields. Field boundaries are significant: ("ab", "c") and ("a", "bc") have
// different digests. Not thread-safe.
class DigestBuilder {
 public:
  DigestBuilder();
  DigestBuilder(const DigestBuilder&) = delete;
  DigestBuilder& operator=(const DigestBuilder&) = delete;
  ~DigestBuilder();

  // Each field is a string, an integer, a bool or a floating-point number, which is hashed exactly.
  template <typename... Fields>
  DigestBuilder& AddFields(const Fields&... fields) {
    (AddField(fields), ...);
    return *this;
  }

  // Adds the contents of `reader` as one field, and passes each block to `visit_block`. Blocks
  // start at multiples of `alignment_bytes`.
  absl::Status AddContents(
      const RandomAccessReader& reader, int64_t alignment_bytes = 1,
      absl::FunctionRef<void(std::string_view)> visit_block = [](std::string_view /*block*/) {});

  std::string GetDigest() const;

 private:
  template <typename Field>
  void AddField(const Field& field) {
    if constexpr (std::is_convertible_v<Field, std::string_view>) {
      AddBytes(field);
    } else if constexpr (std::is_floating_point_v<Field>) {
      const double value = field;
      AddBytes({reinterpret_cast<const char*>(&value), sizeof(value)});
    } else {
      AddBytes(absl::StrCat(field));
    }
  }
  void AddBytes(std::string_view bytes);

  struct State;
  std::unique_ptr<State> state_;
};

template <typename... Fields>
std::string ComputeDigest(const Fields&... fields) {
  return DigestBuilder().AddFields(fields...).GetDigest();
}

// Hashes every byte of `paths`, in order, and not their names. The files are one input: a single
// file, the files of a slide, or the images of a tile directory. Errors include the path. Repeated
// calls for unchanged files do not read them again.
absl::StatusOr<std::string> ComputeFileDigest(std::span<const Path> paths);
inline absl::StatusOr<std::string> ComputeFileDigest(const Path& path) {
  return ComputeFileDigest(std::span(&path, 1));
}

// Derives the default `Randomness::key` of a slide or a tile directory from its files. The result
// equals ComputeFileDigest unless a file exceeds 8 MiB. Such a file contributes its size and 64
// evenly spaced blocks, so that a request for a few tiles does not read the entire slide.
absl::StatusOr<std::string> DeriveFileKey(std::span<const Path> paths);

// Returns the result of `compute`, which hashes the files with `versions` in the way that `purpose`
// names. The result is cached in this process until one of the files changes.
absl::StatusOr<std::string> ComputeCachedDigest(
    std::string_view purpose, std::span<const FileVersion> versions,
    absl::FunctionRef<absl::StatusOr<std::string>()> compute);

}  // namespace slideaug
