#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

// The names of patch encoders. `--encoder` accepts:
//
//   uni_v2, UNI2-h, MahmoodLab/UNI2-h   An entry of encoder_table.h. Case, '-', '_' and '.' are
//                                       ignored. Where the tools differ, a name is Trident's.
//   stamp:virchow2, clam:conch_v1       That tool's variant, with that tool's tile geometry.
//   uni_v2=PATH                         An entry, with local weights or a .pt2 program.
//   owner/model, resnet18, PATH         Any other model, which its own config.json describes.
//   generic:owner/model, generic:PATH   The same, even if the table has that name.

namespace slideaug {

struct EncoderEntry;

struct TileGeometry {
  int size = 0;    // The side of a tile, in pixels.
  double mpp = 0;  // Micrometres per pixel.
};

struct ParsedEncoderName {
  std::string canonical_name;           // Bags record it, and a server offers the encoder under it.
  const EncoderEntry* entry = nullptr;  // Null if the table does not have the encoder.
  // At most one of these two is set.
  std::string path;
  std::string repository;
  bool is_generic = false;  // Whether the name forbids the use of the table.
  std::optional<TileGeometry> geometry;
  std::string notice;  // For the user, if the name could have meant another encoder.
};

// Examines the file system, and downloads nothing.
absl::StatusOr<ParsedEncoderName> ParseEncoderName(std::string_view name);

// Returns the notice that the model `source` is taken to be `entry`.
std::string DescribeRecognizedCopy(std::string_view source, const EncoderEntry& entry);

// Returns the default tile geometry for `name`, which may also be a canonical name from a server,
// or nullopt if none is prescribed.
std::optional<TileGeometry> GetTileGeometry(std::string_view name);

// The functions below do not access the file system, so they accept names from remote callers.

// Returns the entry for a name, a TOOL:NAME pair or a repository, or null.
const EncoderEntry* FindEncoderEntry(std::string_view name);

// Returns the full Hugging Face name, such as timm/resnet18.a1_in1k for resnet18, or an empty
// string if `name` is not a valid model name.
std::string ResolveHubName(std::string_view name);

// Returns the `--encoder` value that reproduces a bag which records `recorded_name`. The width
// decides between the encoders that Trident and STAMP record under one name.
std::string InferEncoderName(std::string_view recorded_name, int64_t feature_width);

// Returns whether two names that bags or models record can mean the same features. Trident and
// STAMP record different encoders under one name, so the caller must also compare the widths.
bool CanNameSameEncoder(std::string_view first_name, std::string_view second_name);

}  // namespace slideaug
