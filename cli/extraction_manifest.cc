#include "cli/extraction_manifest.h"

#include "cli/outputs.h"
#include "core/base/digest.h"
#include "core/io/bags/extraction.h"
#include "core/io/slides/formats.h"
#include "core/io/slides/slide.h"
#include "core/io/weights/sha256.h"

// The JSON keys and values, and the fields of the digests, are part of the bag format. Changing
// them makes `extract` reject or repeat existing bags.

namespace slideaug {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// Replaces the input digest in a bag that lacks some of its tiles.
constexpr const char* kIncompleteDigest = "incomplete";

// Returns the contents of the slide's --coords file, and --slide-mpp if it applies to this slide.
// Adding that flag for one slide of a directory then does not invalidate the other bags.
std::string SerializeSlideSettings(const TileInput& input, const SlideArgs& args) {
  std::string text;
  if (!input.is_slide()) return text;
  if (!input.coords_path.empty()) {  // A bag, which may be large.
    text = DeriveFileKey(std::span(&input.coords_path, 1)).value_or("");
  } else if (!args.coords_path.empty()) {
    text = ReadFile(ResolveCoordsFile(input, args.coords_path)).value_or("");
  }
  if (const std::optional<double> mpp = args.tiling.slide_mpp;
      mpp && !(input.is_from_directory_search && Slide::Open(input.path).value_or(Slide()).mpp())) {
    absl::StrAppend(&text, *mpp);
  }
  return text;
}

// What 0.3.0 stored as `input`: a hash of file names and sizes.
std::string ComputeV1Fingerprint(const TileInput& input, const SlideArgs& args) {
  const std::vector<Path> files = input.is_slide()
                                      ? ListSlideFiles(input.path).value_or(std::vector{input.path})
                                      : input.image_paths;
  std::string hash_input;
  std::error_code ignored_error;
  for (const Path& file : files) {
    absl::StrAppend(&hash_input, file.filename().string(), "/", fs::file_size(file, ignored_error),
                    "/");
  }
  return ComputeSha256(hash_input + SerializeSlideSettings(input, args)).substr(0, 16);
}

json SerializeTiling(const ExtractArgs& args, const TileInput& input) {
  if (!args.slide.coords_path.empty() || !input.coords_path.empty()) return "coords";
  const Tiling& tiling = args.slide.tiling;
  json settings = {{"mpp", tiling.mpp}, {"size", tiling.size}, {"min_tissue", tiling.min_tissue}};
  if (const std::optional<Area> region = tiling.region)
    settings["region"] = {region->x, region->y, region->width, region->height};
  return settings;
}

// Replaces invalid UTF-8, which file names may contain.
std::string DumpJson(const json& value) {
  return value.dump(-1, ' ', false, json::error_handler_t::replace);
}

// Returns an empty object if the file is unreadable or `extract` did not write it.
json ReadStoredManifest(const Path& bag_path) {
  json stored = json::parse(ReadExtractionManifest(bag_path).value_or(""), nullptr,
                            /*allow_exceptions=*/false);
  return stored.is_object() ? stored : json::object();
}

}  // namespace

json ExtractionManifest::CreateSettings(const TileInput& input) const {
  const TileOptions& tile_options = options_.tiles;
  json settings = {{"encoder", accepted_.model().digest()},
                   {"encoder_input", accepted_.model().provenance()},
                   {"views", ViewNames(options_.views)},
                   {"seed", accepted_.seed()},
                   {"epoch", tile_options.randomness.epoch}};
  if (accepted_.has_style_model()) {
    const int64_t style_count = tile_options.styles.empty() ? accepted_.style_model().styles()
                                                            : std::ssize(tile_options.styles);
    settings["style"] = {{"model", accepted_.style_model().digest()},
                         {"styles", GetSlideName(args_.style.style_path)},
                         {"count", style_count},
                         {"alpha", tile_options.alpha},
                         {"content_size", tile_options.content_size}};
  }
  if (tile_options.reference) settings["reference"] = ComputeSha256(tile_options.reference->bytes);
  if (input.is_slide()) settings["tiling"] = SerializeTiling(args_, input);
  if (args_.remote.sample_count > 0) {
    // 0.3.0, which sampled only remote slides, stored the count in the tiling.
    (args_.remote.enabled ? settings["tiling"] : settings)["sample"] = args_.remote.sample_count;
  }
  if (args_.format != ExtractionFormat::kTrident)
    settings["format"] = args_.format == ExtractionFormat::kClam ? "clam" : "stamp";
  json manifest = {{"settings", settings},
                   {"precision", accepted_.model().precision()},
                   {"key", tile_options.randomness.key},
                   {"styles", styles_digest_}};
  if (accepted_.has_style_model() && args_.style.style_path.empty())
    manifest["server_styles"] = accepted_.style_model().styles_digest();
  return manifest;
}

bool ExtractionManifest::MatchesSettings(const TileInput& input, json stored) const {
  json expected = json::parse(DumpJson(CreateSettings(input)));
  // The precision that "auto" selects depends on the machine, so only an explicit --precision must
  // match.
  if (args_.backend.engine.precision != "auto" && stored["precision"] != expected["precision"])
    return false;
  // 0.3.0 recorded none of these.
  for (const char* name : {"key", "styles", "server_styles"}) {
    if (stored.contains(name) && stored[name] != expected[name]) return false;
  }
  return stored["settings"] == expected["settings"];
}

std::string ExtractionManifest::ComputeInputDigest(const TileInput& input,
                                                   const std::string& files_digest) const {
  DigestBuilder builder;
  builder.AddFields(files_digest, SerializeSlideSettings(input, args_.slide));
  // The bag stores the names of its tiles, and the coordinates that they encode.
  for (const Path& path : input.image_paths) builder.AddFields(path.filename().string());
  return builder.GetDigest();
}

// A path may identify a patient, so only its hash is stored.
std::string ExtractionManifest::ComputeSourceDigest(const TileInput& input) const {
  return ComputeDigest(args_.remote.enabled ? args_.backend.server_address : std::string(),
                       GetInputName(input.path, args_.remote));
}

std::string ExtractionManifest::SerializeManifest(const TileInput& input,
                                                  const std::string& files_digest) const {
  json manifest = CreateSettings(input);
  manifest["input"] =
      files_digest.empty() ? kIncompleteDigest : ComputeInputDigest(input, files_digest);
  manifest["source"] = ComputeSourceDigest(input);
  return DumpJson(manifest);
}

std::string ExtractionManifest::ComputeCommandDigest(const TileInput& input,
                                                     const std::string& files_version) const {
  return ComputeDigest("extract", SerializeManifest(input, files_version));
}

bool ExtractionManifest::HasSameSettings(const TileInput& input, const Path& bag_path) const {
  return MatchesSettings(input, ReadStoredManifest(bag_path));
}

ExtractionManifest::BagState ExtractionManifest::GetBagState(const TileInput& input,
                                                             const std::string& files_digest,
                                                             const Path& bag_path) const {
  using enum BagState;
  json stored = ReadStoredManifest(bag_path);
  if (!MatchesSettings(input, stored)) return kOtherSettings;
  if (stored.contains("source")) {
    if (stored["input"] == ComputeInputDigest(input, files_digest)) return kUpToDate;
    return stored["source"] == ComputeSourceDigest(input) ? kOutdated : kOtherInput;
  }
  if (stored["input"] == kIncompleteDigest) return kOutdated;
  // For a remote input, 0.3.0 recorded only the name.
  return !args_.remote.enabled && stored["input"] == ComputeV1Fingerprint(input, args_.slide)
             ? kPresumedUpToDate
             : kOtherInput;
}

}  // namespace slideaug
