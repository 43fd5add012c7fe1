#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "cli/commands.h"
#include "cli/tile_input.h"

namespace slideaug {

// The settings and input that produced a bag, stored in the bag as JSON. A resumed `extract`
// compares manifests to skip the bags that are up to date. Thread-safe.
class ExtractionManifest {
 public:
  enum class BagState : uint8_t {
    kUpToDate,
    // 0.3.0 wrote the bag from files with the same names and sizes, and recorded no contents.
    kPresumedUpToDate,
    kOutdated,  // The bag lacks tiles, or the input at the same path has changed.
    kOtherInput,
    kOtherSettings,  // Also a file that `extract` did not write.
  };

  // `styles_digest` identifies the contents of --style. The other arguments must outlive this
  // object.
  ExtractionManifest(const ExtractArgs& args, const EmbedOptions& options,
                     const v1::Accepted& accepted, std::string styles_digest)
      : args_(args),
        options_(options),
        accepted_(accepted),
        styles_digest_(std::move(styles_digest)) {}

  // `files_digest` identifies the contents of the input's files. If it is empty, the manifest
  // matches no input, so the next run extracts the bag again.
  std::string SerializeManifest(const TileInput& input, const std::string& files_digest) const;

  // Hashes everything that determines the bag, with `files_version` in place of the contents of the
  // input's files.
  std::string ComputeCommandDigest(const TileInput& input, const std::string& files_version) const;

  // Unlike GetBagState, this does not need the contents of the input.
  bool HasSameSettings(const TileInput& input, const Path& bag_path) const;

  BagState GetBagState(const TileInput& input, const std::string& files_digest,
                       const Path& bag_path) const;

 private:
  nlohmann::json CreateSettings(const TileInput& input) const;
  bool MatchesSettings(const TileInput& input, nlohmann::json stored) const;
  std::string ComputeInputDigest(const TileInput& input, const std::string& files_digest) const;
  std::string ComputeSourceDigest(const TileInput& input) const;

  const ExtractArgs& args_;
  const EmbedOptions& options_;
  const v1::Accepted& accepted_;
  std::string styles_digest_;
};

}  // namespace slideaug
