#include <deque>
#include <functional>
#include <future>
#include <iostream>
#include <ranges>

#include "cli/commands.h"
#include "cli/flag_applicability.h"
#include "cli/input_listing.h"
#include "cli/outputs.h"
#include "cli/tile_backend.h"
#include "cli/tile_file_names.h"
#include "cli/tile_reader.h"
#include "client/command_line/progress_reporter.h"
#include "core/base/digest.h"
#include "core/io/images/codec.h"
#include "core/io/images/tile_codec.h"
#include "core/io/slides/formats.h"
#include "core/models/style/style_files.h"

namespace slideaug {
namespace {

// Encodes and writes results on several threads, because a single thread is slower than a GPU. Not
// thread-safe.
class AsyncImageWriter {
 public:
  // Returns the origin of a file's output. Thread-safe.
  using OriginFunction = std::function<absl::StatusOr<OutputOrigin>(const FilePair&)>;

  // The reference arguments must outlive this object.
  AsyncImageWriter(const OutputWriter& writer, OriginFunction compute_origin,
                   ErrorCollector& errors)
      : writer_(writer), compute_origin_(std::move(compute_origin)), errors_(errors) {}

  // Blocks while more than kMaxPendingWriteCount writes are pending. Fails like WaitForWrites.
  absl::Status ScheduleWrite(StylizedTile result, const FilePair& file, int64_t total_count) {
    if (!progress_) progress_.emplace("images", total_count);
    pending_writes_.push_back(std::async(std::launch::async, &AsyncImageWriter::WriteResult, this,
                                         std::move(result.tile), file));
    progress_->ReportProgress(++scheduled_count_);
    return WaitForWrites(kMaxPendingWriteCount);
  }

  // Fails if an existing file must not be replaced. Other errors are collected.
  absl::Status WaitForWrites(size_t max_pending_count = 0) {
    while (pending_writes_.size() > max_pending_count) {
      absl::Status status = pending_writes_.front().get();
      pending_writes_.pop_front();
      if (absl::IsAlreadyExists(status)) return status;
      errors_.AddStatus(status);
      if (status.ok()) ++written_count_;
    }
    return absl::OkStatus();
  }

  // Waits for all writes, prints a summary, and returns the collected errors.
  absl::Status FinishWrites(const v1::Accepted& accepted, int64_t total_count) {
    ABSL_RETURN_IF_ERROR(WaitForWrites());
    progress_.reset();
    std::cout << "stylised " << written_count_ << " of " << total_count << " images; "
              << FormatModelAndSeed(accepted) << '\n';
    return errors_.GetCombinedStatus();
  }

 private:
  static constexpr size_t kMaxPendingWriteCount = 4;

  absl::Status WriteResult(absl::StatusOr<Tile> result, const FilePair& file) const {
    ABSL_ASSIGN_OR_RETURN(Tile tile, AnnotateStatus(file.input_path.string(), std::move(result)));
    const RgbImage image{tile.size, std::move(tile.bytes)};
    ABSL_ASSIGN_OR_RETURN(const OutputOrigin origin, compute_origin_(file));
    return writer_.Write(file.output_path, origin,
                         [&](const Path& path) { return WriteImage(image, path); });
  }

  const OutputWriter& writer_;
  const OriginFunction compute_origin_;
  ErrorCollector& errors_;
  std::optional<ProgressReporter> progress_;
  std::deque<std::future<absl::Status>> pending_writes_;
  int64_t scheduled_count_ = 0;
  int64_t written_count_ = 0;
};

// `tiles` and `files` are parallel. All fields are empty for a remote slide, which the server
// tiles.
struct StylizeInput {
  TileSet tiles;
  std::vector<FilePair> files;
  // Both are empty for image files, whose draws and outputs are identified by each image.
  std::string default_key;
  std::string slide_digest;
};

absl::StatusOr<std::vector<FilePair>> AssignTileOutputPaths(const StylizeArgs& args,
                                                            const TileGrid& grid) {
  const std::string slide_name = GetSlideName(args.input_path);
  ABSL_RETURN_IF_ERROR(ValidateNoStaleTiles(args.output_path, slide_name, grid));
  std::vector<FilePair> files;
  files.reserve(grid.corners.size());
  for (const Point corner : grid.corners)
    files.push_back({args.input_path, args.output_path / FormatTileFileName(slide_name, corner)});
  return files;
}

absl::StatusOr<StylizeInput> OpenImageInput(const StylizeArgs& args) {
  StylizeInput input;
  ABSL_ASSIGN_OR_RETURN(std::vector<Path> image_paths,
                        ReportSkippedFiles(ListDirectory(args.input_path, kImageExtensions)));
  ABSL_ASSIGN_OR_RETURN(input.files, AssignOutputPaths(args.input_path, args.output_path,
                                                       std::move(image_paths), kImageExtensions));
  ABSL_RETURN_IF_ERROR(ValidateImageExtension(input.files[0].output_path));
  input.tiles = TileSet::FromImages(input.files | std::views::transform(&FilePair::input_path) |
                                    std::ranges::to<std::vector>());
  return input;
}

absl::StatusOr<StylizeInput> OpenSlideInput(const StylizeArgs& args) {
  if (ValidateImageExtension(args.output_path).ok()) {
    return MakeInvalidArgumentError("--out must be a directory, because the input '",
                                    args.input_path.string(), "' is a slide; got the file name '",
                                    args.output_path.string(), "'");
  }
  if (args.given_flags.ContainsAny({"--coords"})) {
    ABSL_RETURN_IF_ERROR(args.given_flags.RejectFlags(
        {"--slide-mpp"}, "without --coords, which sets the size of the tiles"));
  }
  StylizeInput input;
  if (args.remote.enabled) return input;
  if (std::filesystem::is_directory(args.input_path) && !IsSlide(args.input_path, kMaxTilePixels))
    return RejectTilingFlags(args.given_flags, args.input_path);
  ABSL_ASSIGN_OR_RETURN(
      input.tiles, TileSet::Open({args.input_path, GetSlideName(args.input_path)}, args.slide));
  ABSL_ASSIGN_OR_RETURN(input.files,
                        AssignTileOutputPaths(args, input.tiles.grid.value_or(TileGrid())));
  ABSL_ASSIGN_OR_RETURN(const std::vector<Path> slide_files, ListSlideDataFiles(args.input_path));
  ABSL_ASSIGN_OR_RETURN(input.default_key, DeriveFileKey(slide_files));
  ABSL_ASSIGN_OR_RETURN(input.slide_digest, ComputeFileDigest(slide_files));
  WarnIfNoTiles(args.input_path, input.tiles.tile_count);
  return input;
}

absl::StatusOr<OutputWriter> LockImages(const StylizeArgs& args, const StylizeInput& input,
                                        bool is_slide) {
  OutputOptions options{.overwrite = args.overwrite,
                        .input_paths = ListStyleFiles(args.style.style_path)};
  options.input_paths.push_back(args.style.reference_path);
  if (!is_slide) return LockOutputs(input.files, args.output_path, std::move(options));
  // Jobs that stylise one slide each may share an output directory.
  return OutputWriter::LockFile(args.output_path / GetSlideName(args.input_path), options);
}

absl::StatusOr<std::string> ComputeSettingsDigest(const StylizeArgs& args,
                                                  const v1::ModelInfo& model) {
  const TileOptions& options = args.style.options;
  ABSL_ASSIGN_OR_RETURN(const std::string styles_digest,
                        ComputeStylesDigest(args.style.style_path));
  return ComputeDigest(
      "stylize", options.view.text(), model.digest(), args.backend.engine.precision,
      styles_digest.empty() ? model.styles_digest() : styles_digest,
      options.reference.value_or(Tile()).bytes, options.alpha, options.content_size,
      options.output_size, args.remote.sample_count, ComputeRandomnessDigest(options.randomness));
}

// A tile's draws depend on its index, so each output depends on the entire grid.
OutputOrigin CreateSlideOrigin(const std::string& settings_digest, std::string_view slide_digest,
                               const TileGrid& grid) {
  return {.command_digest = ComputeDigest(settings_digest, ComputeTilesDigest(slide_digest, grid))};
}

absl::Status StylizeRemoteSlide(const Client& client, const StylizeArgs& args,
                                const std::string& settings_digest,
                                const OutputWriter& output_writer, ErrorCollector& errors) {
  std::vector<FilePair> files;
  OutputOrigin origin;
  AsyncImageWriter writer(output_writer, [&](const FilePair& /*file*/) { return origin; }, errors);
  size_t next_file_index = 0;
  const auto handle_result = [&](const v1::Accepted& accepted,
                                 StylizedTile result) -> absl::Status {
    if (next_file_index == 0) {
      const TileGrid grid = ToTileGrid(accepted.contents());
      ABSL_ASSIGN_OR_RETURN(files, AssignTileOutputPaths(args, grid));
      const std::string& identity = accepted.contents().identity();  // Empty before 0.4.0.
      origin = CreateSlideOrigin(
          settings_digest, identity.empty() ? GetInputName(args.input_path, args.remote) : identity,
          grid);
    }
    return writer.ScheduleWrite(std::move(result), files.at(next_file_index++), std::ssize(files));
  };
  const ServerFile slide{args.input_path, args.remote.sample_count, args.slide.tiling};
  ABSL_ASSIGN_OR_RETURN(const v1::Accepted accepted,
                        client.StylizeSlide(slide, args.style.options, handle_result));
  WarnIfNoTiles(args.input_path, std::ssize(files));
  return writer.FinishWrites(accepted, std::ssize(files));
}

}  // namespace

absl::Status RunStylizeCommand(StylizeArgs args) {
  TileOptions& options = args.style.options;
  ABSL_ASSIGN_OR_RETURN(options.view, FindView(args.view_name));
  ABSL_RETURN_IF_ERROR(ValidateViewFlags(args.given_flags, {&options.view, 1}));
  ABSL_RETURN_IF_ERROR(
      ValidateEngineFlagsForView(args.given_flags, args.backend.engine, options.view));
  args.slide.thread_count = args.backend.engine.thread_count;
  // A small TIFF can be either an image or a slide. Any tiling flag marks it as a slide.
  const bool is_slide = args.remote.enabled || HasTilingFlags(args.given_flags) ||
                        IsSlide(args.input_path, kMaxTilePixels);
  ABSL_ASSIGN_OR_RETURN(const StylizeInput input,
                        is_slide ? OpenSlideInput(args) : OpenImageInput(args));
  ABSL_ASSIGN_OR_RETURN(const OutputWriter writer, LockImages(args, input, is_slide));
  ErrorCollector errors;
  ABSL_ASSIGN_OR_RETURN(const Backend backend, CreateTileBackend(args.backend, args.style,
                                                                 options.view.HasStyle(), errors));
  // A call without tiles identifies the model, and obtains one seed for all further calls.
  ABSL_ASSIGN_OR_RETURN(const v1::Accepted accepted, backend.client.StylizeTiles({}, options));
  ABSL_ASSIGN_OR_RETURN(const std::string settings_digest,
                        ComputeSettingsDigest(args, accepted.model()));
  options.randomness.seed = accepted.seed();
  if (options.randomness.key.empty()) options.randomness.key = input.default_key;
  if (args.remote.enabled)
    return StylizeRemoteSlide(backend.client, args, settings_digest, writer, errors);

  const OutputOrigin origin = is_slide ? CreateSlideOrigin(settings_digest, input.slide_digest,
                                                           input.tiles.grid.value_or(TileGrid()))
                                       : CreateCombinedOrigin(settings_digest, input.files);
  const auto compute_origin = [&](const FilePair& file) -> absl::StatusOr<OutputOrigin> {
    if (is_slide) return origin;
    return ComputeOutputOrigin(settings_digest, file.input_path);
  };
  AsyncImageWriter image_writer(writer, compute_origin, errors);

  // An unreadable image file is skipped, whereas a read error in a slide ends the run.
  bool has_slide_error = false;
  const auto handle_read_error = [&](const absl::Status& status) {
    errors.AddStatus(status);
    has_slide_error = is_slide;
    return !has_slide_error;
  };
  const auto handle_result = [&](StylizedTile result) {
    const FilePair& file = input.files[result.index];
    return image_writer.ScheduleWrite(std::move(result), file, input.tiles.tile_count);
  };
  ABSL_ASSIGN_OR_RETURN(const auto groups, GroupOutputs(writer, origin, input.files));
  for (const std::vector<int64_t>& tile_indices : groups) {
    TileReader reader(input.tiles, tile_indices, handle_read_error);
    ABSL_RETURN_IF_ERROR(
        backend.client.StylizeTiles(std::ref(reader), handle_result, options).status());
    ABSL_RETURN_IF_ERROR(image_writer.WaitForWrites());
    if (has_slide_error) break;
  }
  return image_writer.FinishWrites(accepted, input.tiles.tile_count);
}

}  // namespace slideaug
