#include "core/engine/sampled_file.h"

#include <algorithm>

#include "core/base/digest.h"
#include "core/base/random.h"
#include "core/base/status.h"
#include "core/io/bags/bag.h"
#include "core/io/bags/bag_identity.h"
#include "core/io/bags/hdf5_template.h"
#include "core/io/slides/formats.h"
#include "core/io/slides/tiling.h"

namespace slideaug {
namespace {

// The sampled indices and their coordinates must fit in one message.
constexpr int64_t kMaxItemCount = kMaxTiles;
constexpr int64_t kTargetChunkBytes = 1 << 20;

absl::Status SampleItems(SampledFile& file, const ServerFile& request,
                         const Randomness& randomness) {
  FileContents& contents = file.contents;
  if (request.sample < 0)
    return MakeInvalidArgumentError("sample must not be negative; got ", request.sample);
  if (contents.total_count > kMaxItemCount) {
    return MakeInvalidArgumentError(request.path, ": a file on the server must have at most ",
                                    kMaxItemCount, " rows; got ", contents.total_count);
  }

  contents.sampled_indices = SampleRandomIndices(
      DeriveRandomKey(randomness.seed.value(), file.key, randomness.epoch),
      request.sample > 0 ? request.sample : contents.total_count, contents.total_count);
  if (request.skip < 0 || request.skip > std::ssize(contents.sampled_indices)) {
    return MakeInvalidArgumentError("skip must be in [0, ", contents.sampled_indices.size(),
                                    "], the number of sampled items; got ", request.skip);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<SampledFile> OpenBagFile(const Path& path, const ServerFile& request,
                                        const Randomness& randomness) {
  const Tiling default_tiling;
  if (const Tiling& tiling = request.tiling;
      tiling.mpp != default_tiling.mpp || tiling.size != default_tiling.size ||
      tiling.min_tissue != default_tiling.min_tissue || tiling.slide_mpp || tiling.region)
    return MakeInvalidArgumentError(request.path, ": tiling applies only to a slide; got a bag");
  ABSL_ASSIGN_OR_RETURN(const Bag bag, ReadBag(path, ExternalFileAccess::kDenied));
  const StoredArray& features = bag.features;
  SampledFile file{
      .contents = {.total_count = bag.row_count(),
                   .dtype = features.dtype,
                   .width = bag.width(),
                   .encoder = bag.encoder},
      .key = randomness.key,
      .read_items =
          [features](std::span<const int64_t> indices) { return features.ReadRows(indices); },
      .item_bytes = features.row_bytes(),
      .items_per_chunk = 1 + kTargetChunkBytes / (1 + features.row_bytes())};
  if (file.key.empty()) {
    ABSL_ASSIGN_OR_RETURN(file.key, ComputeBagKey(bag));
    file.contents.identity = file.key;
  }
  ABSL_RETURN_IF_ERROR(SampleItems(file, request, randomness));
  if (bag.coords && bag.coords->shape == std::vector<int64_t>{bag.row_count(), 2}) {
    const std::vector<double> coords = ToDoubles(bag.coords->dtype, bag.coords->bytes);
    for (const int64_t index : file.contents.sampled_indices)
      file.contents.coords.append_range(std::span(coords).subspan(2 * index, 2));
  }
  if (request.include_template && HasHdf5Extension(path)) {
    ABSL_ASSIGN_OR_RETURN(Hdf5Template bag_template,
                          CreateHdf5Template(bag, file.contents.sampled_indices));
    file.contents.hdf5_template = std::move(bag_template.bytes);
    file.contents.omitted_objects = std::move(bag_template.omitted_objects);
  }
  return file;
}

absl::StatusOr<SampledFile> OpenSlideFile(const Path& path, const ServerFile& request,
                                          const Randomness& randomness,
                                          const std::stop_token& stop_token) {
  if (request.include_template) {
    return MakeInvalidArgumentError(request.path,
                                    ": include_template applies only to a bag; got a slide");
  }
  ABSL_ASSIGN_OR_RETURN(const Slide slide, Slide::Open(path));
  ABSL_ASSIGN_OR_RETURN(const TileGrid grid,
                        SelectTiles(slide, request.tiling, {.stop_token = stop_token}));
  SampledFile file{.contents = {.total_count = std::ssize(grid.corners),
                                .grid = TileGrid{grid.side, grid.span, grid.mpp}},
                   .key = randomness.key,
                   .item_bytes = int64_t{3} * grid.side * grid.side};
  ABSL_ASSIGN_OR_RETURN(const std::vector<Path> data_files, ListSlideDataFiles(path));
  ABSL_ASSIGN_OR_RETURN(file.contents.identity, ComputeFileDigest(data_files));
  if (file.key.empty()) {
    ABSL_ASSIGN_OR_RETURN(file.key, DeriveFileKey(data_files));
  }
  file.read_items = [slide, grid](std::span<const int64_t> indices) -> absl::StatusOr<std::string> {
    ABSL_ASSIGN_OR_RETURN(RgbImage image,
                          slide.ReadRegion(grid.corners[indices[0]], grid.span, grid.side));
    return std::move(image.bytes);
  };
  ABSL_RETURN_IF_ERROR(SampleItems(file, request, randomness));
  for (const int64_t index : file.contents.sampled_indices) {
    const auto [x, y] = grid.corners[index];
    file.contents.coords.append_range(std::array{static_cast<double>(x), static_cast<double>(y)});
  }
  return file;
}

}  // namespace slideaug
