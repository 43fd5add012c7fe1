#include "cli/extract.h"

#include <algorithm>
#include <future>
#include <iostream>
#include <thread>

#include "absl/strings/str_format.h"
#include "cli/extraction_planner.h"
#include "cli/feature_collector.h"
#include "cli/flag_applicability.h"
#include "cli/tile_backend.h"
#include "cli/tile_reader.h"
#include "cli/tile_session.h"
#include "client/command_line/progress_reporter.h"
#include "client/cpp/prefetcher.h"
#include "core/api/encoder_names.h"
#include "core/base/digest.h"
#include "core/io/bags/extraction.h"
#include "core/io/slides/formats.h"
#include "core/models/style/style_files.h"
#include "server/server.h"

namespace slideaug {
namespace {

// Each batch size costs a plan for every layer, so a batch waits until the readers have filled it.
constexpr absl::Duration kBatchWindow = absl::Milliseconds(10);

// Opens the first input while the models load, if it is certain to need extraction.
class EarlyInput {
 public:
  EarlyInput(const ExtractArgs& args, const TileInput& input) {
    std::error_code ignored_error;
    if (args.remote.enabled || !input.is_slide() ||
        std::filesystem::exists(GetBagPath(args, input), ignored_error))
      return;
    std::packaged_task open_input(
        [input, slide_args = args.slide,
         is_sampled = args.remote.sample_count > 0](const std::stop_token& token) {
          absl::StatusOr<TileSet> tiles = TileSet::Open(input, slide_args, nullptr, token);
          // Fills the cache of digests for the planner, which reports any error.
          if (const auto files = ListSlideDataFiles(input.path);
              files.ok() && !is_sampled && !token.stop_requested())
            ComputeFileDigest(*files).IgnoreError();
          return tiles;
        });
    tiles_ = open_input.get_future();
    thread_ = std::jthread(std::move(open_input));
  }

  // Returns nullopt if the input was not opened, and on every call after the first.
  std::optional<absl::StatusOr<TileSet>> TakeTiles() {
    if (!tiles_.valid()) return std::nullopt;
    return tiles_.get();
  }

 private:
  std::future<absl::StatusOr<TileSet>> tiles_;
  std::jthread thread_;
};

// An input that is ready to be encoded. `tiles` is empty for a remote input.
struct OpenedInput {
  ExtractionJob job;
  TileSet tiles;
};

// Encodes each input and writes its bag.
class BagExtractor {
 public:
  // The reference arguments must outlive this object.
  BagExtractor(const ExtractArgs& args, const Backend& backend, EmbedOptions options,
               const v1::Accepted& accepted, std::string styles_digest, const OutputWriter& writer,
               ErrorCollector& errors, std::ostream& log)
      : args_(args),
        backend_(backend),
        options_(std::move(options)),
        accepted_(accepted),
        writer_(writer),
        errors_(errors),
        log_(log),
        manifest_(args_, options_, accepted_, std::move(styles_digest)) {}

  const ExtractionPlanner& planner() const { return planner_; }

  // Returns nullopt if the bag of `input` is up to date. `tiles` is set if `input` is already open.
  // Thread-safe.
  absl::StatusOr<std::optional<OpenedInput>> OpenInputIfOutdated(
      const TileInput& input, std::optional<absl::StatusOr<TileSet>> tiles) {
    ABSL_ASSIGN_OR_RETURN(std::optional<ExtractionJob> job, planner_.PlanJob(input));
    if (!job) {
      ABSL_RETURN_IF_ERROR(planner_.GetClamCopy(input).WriteIfOutdated());
      return std::nullopt;
    }
    OpenedInput opened{.job = *std::move(job)};
    if (!args_.remote.enabled) {
      ABSL_ASSIGN_OR_RETURN(opened.tiles,
                            tiles ? *std::move(tiles) : TileSet::Open(input, args_.slide));
      if (args_.format == ExtractionFormat::kStamp &&
          opened.tiles.grid.value_or(TileGrid()).mpp <= 0) {
        return MakeInvalidArgumentError(input.path.string(),
                                        ": --format stamp requires the slide's resolution, which "
                                        "the file does not record; specify it with --slide-mpp");
      }
    }
    return opened;
  }

  absl::Status ExtractBag(const TileInput& input, const OpenedInput& opened) {
    const auto& [job, tiles] = opened;
    const Path bag_path = GetBagPath(args_, input);
    EmbedOptions options = options_;
    if (options.tiles.randomness.key.empty()) options.tiles.randomness.key = job.default_key;
    FeatureCollector collector(options.views, accepted_.model().width(), bag_path);
    ExtractedBag bag{
        .encoder = accepted_.model().name(), .level = tiles.level, .format = args_.format};
    std::string files_digest = job.files_digest;
    bool is_complete = true;
    if (args_.remote.enabled) {
      ABSL_ASSIGN_OR_RETURN(const v1::Contents contents,
                            EmbedRemoteSlide(input, options, collector));
      bag.grid = ToTileGrid(contents);
      files_digest = contents.identity();
    } else {
      const std::vector<int64_t> selected_indices =
          SelectTileIndices(args_, options.tiles.randomness, job.default_key, tiles.tile_count);
      ABSL_ASSIGN_OR_RETURN(const std::vector<uint64_t> tile_indices,
                            EmbedLocalTiles(input, tiles, selected_indices, options, collector));
      is_complete = tile_indices.size() == selected_indices.size();
      if (tile_indices.empty() && !is_complete)
        return MakeInvalidArgumentError(input.path.string(), ": contains no usable image");
      if (tiles.grid) bag.grid = {tiles.grid->side, tiles.grid->span, tiles.grid->mpp};
      for (const uint64_t index : tile_indices) {
        if (tiles.grid) bag.grid->corners.push_back(tiles.grid->corners[index]);
        if (!input.is_slide()) bag.tile_file_names.push_back(input.image_paths[index].filename());
      }
    }
    bag.manifest = manifest_.SerializeManifest(input, is_complete ? files_digest : "");
    bag.views = std::move(collector).ReleaseViews();
    ABSL_ASSIGN_OR_RETURN(const OutputOrigin origin,
                          planner_.CreateOrigin(input, job, is_complete));
    const ClamCopy clam_copy = planner_.GetClamCopy(input);
    ABSL_RETURN_IF_ERROR(writer_.Write(bag_path, origin, [&](const Path& path) -> absl::Status {
      ABSL_RETURN_IF_ERROR(WriteExtractedBag(bag, path));
      return clam_copy.RemoveFile();
    }));
    ABSL_RETURN_IF_ERROR(clam_copy.WriteIfOutdated());
    const int64_t tile_count = bag.views[0].features.row_count();
    WarnIfNoTiles(input.path, tile_count);
    log_ << bag_path.string() << ": " << tile_count << " tiles\n" << std::flush;
    return absl::OkStatus();
  }

 private:
  // Returns the indices of the tiles that were added to `collector`. An unusable image file is
  // skipped, whereas an unusable tile of a slide fails the whole slide.
  absl::StatusOr<std::vector<uint64_t>> EmbedLocalTiles(
      const TileInput& input, const TileSet& tiles, const std::vector<int64_t>& selected_indices,
      const EmbedOptions& options, FeatureCollector& collector) {
    absl::Status slide_status;
    // Returns whether to continue with the next tile.
    const auto handle_tile_error = [&](const absl::Status& status) {
      if (input.is_slide()) {
        slide_status.Update(status);
      } else {
        errors_.AddStatus(status);
      }
      return slide_status.ok();
    };
    ProgressReporter progress("tiles of " + input.relative_name.string(),
                              std::ssize(selected_indices));
    std::vector<uint64_t> tile_indices;
    const auto handle_result = [&](const EmbeddedTile& tile) {
      progress.ReportProgress(std::ssize(tile_indices) + 1);
      if (!tile.features.ok()) {
        const Path& path = input.is_slide() ? input.path : input.image_paths[tile.index];
        handle_tile_error(AnnotateStatus(path.string(), tile.features.status()));
        return slide_status;
      }
      tile_indices.push_back(tile.index);
      return collector.AppendTile(*tile.features, tile.parameters);
    };
    TileReader reader(tiles, selected_indices, handle_tile_error);
    ABSL_RETURN_IF_ERROR(
        backend_.server
            ? EmbedTilesInProcess(backend_.server->engine(), std::ref(reader), handle_result,
                                  options)
            : backend_.client.EmbedTiles(std::ref(reader), handle_result, options).status());
    ABSL_RETURN_IF_ERROR(slide_status);
    return tile_indices;
  }

  absl::StatusOr<v1::Contents> EmbedRemoteSlide(const TileInput& input, const EmbedOptions& options,
                                                FeatureCollector& collector) const {
    std::optional<ProgressReporter> progress;
    int64_t received_count = 0;
    const auto handle_result = [&](const v1::Accepted& accepted,
                                   const EmbeddedTile& tile) -> absl::Status {
      if (!progress) progress.emplace("tiles", accepted.contents().chosen_size());
      progress->ReportProgress(++received_count);
      ABSL_RETURN_IF_ERROR(AnnotateStatus(input.path.string(), tile.features.status()));
      return collector.AppendTile(*tile.features, tile.parameters);
    };
    const ServerFile slide{input.path, args_.remote.sample_count, args_.slide.tiling};
    ABSL_ASSIGN_OR_RETURN(const v1::Accepted accepted,
                          backend_.client.EmbedSlide(slide, options, handle_result));
    return accepted.contents();
  }

  const ExtractArgs& args_;
  const Backend& backend_;
  EmbedOptions options_;
  const v1::Accepted& accepted_;
  const OutputWriter& writer_;
  ErrorCollector& errors_;
  std::ostream& log_;
  ExtractionManifest manifest_;
  ExtractionPlanner planner_{args_, backend_.client, options_, manifest_, writer_};
};

absl::Status ValidateFlagsForInputs(const ExtractArgs& args, std::span<const TileInput> inputs) {
  if (inputs.size() > 1) {
    ABSL_RETURN_IF_ERROR(RejectKeyFlag(args.given_flags, inputs.size()));
  }
  if (!inputs[0].is_slide() && args.format == ExtractionFormat::kStamp) {
    return MakeInvalidArgumentError(
        "--format stamp requires slides, because STAMP needs positions in micrometres; got the "
        "directory '",
        args.input_path.string(), "', which is read as tiles");
  }
  if (!inputs[0].is_slide()) return RejectTilingFlags(args.given_flags, args.input_path);
  return ValidateDistinctCoordsFiles(inputs, args.slide.coords_path);
}

// Replaces the defaults of --size and --mpp with the values that the encoder prescribes.
void ApplyEncoderGeometry(ExtractArgs& args, const TileInput& input, std::ostream& log) {
  const std::optional<TileGeometry> geometry = GetTileGeometry(args.encoder.name);
  if (!geometry || !input.is_slide() || !ResolveCoordsFile(input, args.slide.coords_path).empty())
    return;
  Tiling& tiling = args.slide.tiling;
  if (!args.given_flags.ContainsAny({"--size"})) tiling.size = geometry->size;
  if (!args.given_flags.ContainsAny({"--mpp"})) tiling.mpp = geometry->mpp;
  log << absl::StrFormat(
      "tiles: %d px at %.4g micrometres per pixel; the default for %s is --size %d --mpp %.4g\n",
      tiling.size, tiling.mpp, args.encoder.name, geometry->size, geometry->mpp);
}

// Jobs that extract one slide each may share an output directory.
absl::StatusOr<OutputWriter> LockBags(const ExtractArgs& args, std::span<const TileInput> inputs) {
  OutputOptions options{.overwrite = args.overwrite};
  for (const TileInput& input : inputs)
    options.input_paths.push_back(ResolveCoordsFile(input, args.slide.coords_path));
  if (inputs.size() == 1) return OutputWriter::LockFile(GetBagPath(args, inputs[0]), options);
  return OutputWriter::LockDirectory(args.output_directory, options);
}

}  // namespace

absl::Status RunExtractCommand(ExtractArgs args) {
  if (ValidateBagExtension(args.output_directory).ok() &&
      !std::filesystem::is_directory(args.output_directory)) {
    return MakeInvalidArgumentError(
        "--out must be a directory (one bag file is written per slide); got '",
        args.output_directory.string(), "'");
  }
  std::vector<TileInput> inputs = {{args.input_path, GetSlideName(args.input_path)}};
  if (!args.remote.enabled) {
    ABSL_ASSIGN_OR_RETURN(inputs, FindTileInputs(args.input_path));
  }
  return ExtractBags(std::move(args), inputs, std::cout);
}

absl::Status ExtractBags(ExtractArgs args, std::span<const TileInput> inputs, std::ostream& log) {
  EmbedOptions options{.encoder = args.encoder.name};
  ABSL_ASSIGN_OR_RETURN(options.views, FindViews(args.view_names));
  std::erase(options.views, View::kOriginal);
  options.views.insert(options.views.begin(), View::kOriginal);
  ABSL_RETURN_IF_ERROR(ValidateViewFlags(args.given_flags, options.views));
  ABSL_RETURN_IF_ERROR(ValidateFlagsForInputs(args, inputs));
  ABSL_ASSIGN_OR_RETURN(const OutputWriter writer, LockBags(args, inputs));
  ApplyEncoderGeometry(args, inputs[0], log);
  if (args.backend.server_address.empty()) {
    // The in-process server has only this encoder, so requests do not need its served name.
    args.backend.engine.encoders = {args.encoder};
    options.encoder.clear();
    args.backend.engine.batch_window = args.backend.engine.batch_window.value_or(kBatchWindow);
  }
  args.slide.thread_count = args.backend.engine.thread_count;
  EarlyInput first_input(args, inputs[0]);
  ErrorCollector errors;
  const bool uses_style_view = std::ranges::any_of(options.views, &View::HasStyle);
  ABSL_ASSIGN_OR_RETURN(const Backend backend,
                        CreateTileBackend(args.backend, args.style, uses_style_view, errors));
  options.tiles = std::move(args.style.options);
  // A call without tiles validates the options once for all slides.
  ABSL_ASSIGN_OR_RETURN(
      const v1::Accepted accepted,
      backend.client.EmbedTiles([] { return std::nullopt; },
                                [](const EmbeddedTile& /*tile*/) { return absl::OkStatus(); },
                                options));

  ABSL_ASSIGN_OR_RETURN(std::string styles_digest, ComputeStylesDigest(args.style.style_path));
  BagExtractor extractor(args, backend, std::move(options), accepted, std::move(styles_digest),
                         writer, errors, log);
  ABSL_RETURN_IF_ERROR(extractor.planner().ValidateExistingBags(inputs));
  // Overlaps tissue detection for the next slide with encoding of the current slide.
  Prefetcher<absl::StatusOr<std::optional<OpenedInput>>> opened_inputs(
      std::ssize(inputs), /*depth=*/1, [&](int64_t input_index) {
        return extractor.OpenInputIfOutdated(
            inputs[input_index], input_index == 0 ? first_input.TakeTiles() : std::nullopt);
      });
  int64_t extracted_count = 0;
  int64_t up_to_date_count = 0;
  for (const TileInput& input : inputs) {
    const absl::StatusOr<std::optional<OpenedInput>> opened = *opened_inputs.Next();
    if (opened.ok() && !opened->has_value()) {
      ++up_to_date_count;
      continue;
    }
    const absl::Status status =
        opened.ok() ? extractor.ExtractBag(input, **opened) : opened.status();
    errors.AddStatus(status);
    if (IsServerUnreachable(status)) break;
    if (status.ok()) ++extracted_count;
  }
  if (const int64_t count = extractor.planner().presumed_up_to_date_count(); count > 0) {
    std::cerr << count
              << " bags from slideaug 0.3.0 were kept because their inputs have the same names and "
                 "sizes; delete a bag to extract it again\n";
  }
  log << "extracted " << extracted_count << " of " << inputs.size() << " bags"
      << (up_to_date_count > 0 ? absl::StrCat(", ", up_to_date_count, " already up to date") : "")
      << "; " << FormatModelAndSeed(accepted) << '\n';
  return errors.GetCombinedStatus();
}

}  // namespace slideaug
