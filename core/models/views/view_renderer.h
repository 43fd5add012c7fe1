#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "core/models/model.h"
#include "core/transforms/views/views.h"

namespace slideaug {

// Keys the tiles of one request, and applies the steps that need no model. Thread-safe.
class ViewRenderer {
 public:
  // Takes the reference out of `options`, which has passed ValidateTileOptions.
  static absl::StatusOr<std::shared_ptr<ViewRenderer>> Create(TileOptions& options,
                                                              const RequestContext& context);

  // Returns the key from which a tile draws its parameters. If the request has no key, it depends
  // on `image`, so that different sets of tiles do not share their draws under one seed.
  uint64_t DeriveTileKey(ConstPixelSpan image) const;
  // Returns the key of every tile, unless it depends on the pixels.
  std::optional<uint64_t> GetCommonTileKey() const;

  // Draws the parameters of `view`, which has no style step, modifies `image` and returns them.
  absl::StatusOr<std::vector<float>> RenderView(const View& view, uint64_t random_key,
                                                uint64_t tile_index, RgbImage& image);

  // The spans have one size, and are equal or do not overlap.
  absl::Status ApplySteps(std::span<const SelectedStep> steps, ConstPixelSpan source,
                          PixelSpan destination);
  absl::Status ApplySteps(std::span<const SelectedStep> steps, RgbImage& image) {
    return ApplySteps(steps, image, image);
  }

  // The first call decodes the reference.
  absl::StatusOr<StainTarget> GetStainTarget();

 private:
  uint64_t random_key_ = 0;
  bool has_request_key_ = false;
  std::optional<Tile> reference_;
  MemoryBudget::Reservation reservation_;
  absl::Mutex mutex_;
  // A retryable error is computed again.
  std::optional<absl::StatusOr<StainTarget>> target_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace slideaug
