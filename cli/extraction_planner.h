#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cli/clam_copy.h"
#include "cli/extraction_manifest.h"
#include "core/base/output_writer.h"

namespace slideaug {

// An input whose bag must be extracted.
struct ExtractionJob {
  bool replaces_bag = false;
  // These are empty for a remote input.
  std::string files_version;
  std::string files_digest;
  std::string default_key;
};

Path GetBagPath(const ExtractArgs& args, const TileInput& input);

// Returns the ascending indices of the tiles to encode: all, or those that --sample selects, as a
// server does. `default_key` is that of the job.
std::vector<int64_t> SelectTileIndices(const ExtractArgs& args, Randomness randomness,
                                       const std::string& default_key, int64_t tile_count);

// Decides which bags a run of `extract` keeps, writes or refuses to replace. Thread-safe.
class ExtractionPlanner {
 public:
  // All arguments must outlive this object.
  ExtractionPlanner(const ExtractArgs& args, const Client& client, const EmbedOptions& options,
                    const ExtractionManifest& manifest, const OutputWriter& writer)
      : args_(args), client_(client), options_(options), manifest_(manifest), writer_(writer) {}

  // Fails if any bag exists with other settings, because new bags would then form a mixed cohort.
  // Reads no input.
  absl::Status ValidateExistingBags(std::span<const TileInput> inputs) const;

  // Returns nullopt if the bag is up to date. Fails if it must not be replaced.
  absl::StatusOr<std::optional<ExtractionJob>> PlanJob(const TileInput& input);

  // Call after reading the input. Fails if the input has changed since PlanJob.
  absl::StatusOr<OutputOrigin> CreateOrigin(const TileInput& input, const ExtractionJob& job,
                                            bool is_complete) const;

  ClamCopy GetClamCopy(const TileInput& input) const;

  // The number of bags that PlanJob kept without being able to compare their input's contents.
  int64_t presumed_up_to_date_count() const { return presumed_up_to_date_count_; }

 private:
  absl::Status IdentifyFiles(const TileInput& input, std::span<const Path> files,
                             ExtractionJob& job) const;
  absl::StatusOr<std::string> FetchRemoteDigest(const TileInput& input) const;
  absl::Status ValidateOverwrite(const Path& bag_path, std::string_view difference) const;

  const ExtractArgs& args_;
  const Client& client_;
  const EmbedOptions& options_;
  const ExtractionManifest& manifest_;
  const OutputWriter& writer_;
  std::atomic<int64_t> presumed_up_to_date_count_ = 0;
};

}  // namespace slideaug
