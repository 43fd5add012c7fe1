#include "core/models/views/view_renderer.h"

#include <utility>

#include "core/base/digest.h"
#include "core/base/random.h"
#include "core/base/status.h"
#include "core/io/images/tile_codec.h"

namespace slideaug {
namespace {

// A caller that sends one tile at a time repeats its reference, whose estimate costs more than the
// tile's view.
absl::StatusOr<StainTarget> GetCachedStainTarget(const Tile& reference) {
  thread_local std::string cached_digest;
  thread_local StainTarget cached_target;
  std::string digest =
      ComputeDigest(std::to_underlying(reference.encoding), reference.size.width, reference.bytes);
  if (digest != cached_digest) {
    ABSL_ASSIGN_OR_RETURN(const RgbImage image, DecodeTile(reference));
    ABSL_ASSIGN_OR_RETURN(cached_target, EstimateStainTarget(image));
    cached_digest = std::move(digest);
  }
  return cached_target;
}

}  // namespace

absl::StatusOr<std::shared_ptr<ViewRenderer>> ViewRenderer::Create(TileOptions& options,
                                                                   const RequestContext& context) {
  auto renderer = std::make_shared<ViewRenderer>();
  renderer->random_key_ = context.random_key;
  renderer->has_request_key_ = !options.randomness.key.empty();
  if (options.reference) {
    ABSL_ASSIGN_OR_RETURN(renderer->reservation_,
                          context.budget.ReserveBytes(std::ssize(options.reference->bytes)));
  }
  renderer->reference_ = std::move(options.reference);
  return renderer;
}

std::optional<uint64_t> ViewRenderer::GetCommonTileKey() const {
  return has_request_key_ ? std::optional(random_key_) : std::nullopt;
}

uint64_t ViewRenderer::DeriveTileKey(ConstPixelSpan image) const {
  if (has_request_key_) return random_key_;
  const std::string_view bytes(reinterpret_cast<const char*>(image.data), image.byte_count());
  // The digest is of the decoded pixels, so the encoding of the request does not affect the draws.
  return DeriveRandomKey(random_key_, ComputeDigest(image.size.width, bytes), 0);
}

absl::StatusOr<std::vector<float>> ViewRenderer::RenderView(const View& view, uint64_t random_key,
                                                            uint64_t tile_index, RgbImage& image) {
  std::vector<float> parameters = DrawViewParameters(
      view, random_key, tile_index, {.is_square = image.size.width == image.size.height});
  ABSL_RETURN_IF_ERROR(ApplySteps(ListSelectedSteps(view, parameters), image));
  return parameters;
}

absl::Status ViewRenderer::ApplySteps(std::span<const SelectedStep> steps, ConstPixelSpan source,
                                      PixelSpan destination) {
  ABSL_ASSIGN_OR_RETURN(const StainTarget target, GetStainTarget());
  return ApplyViewSteps(steps, target, source, destination);
}

absl::StatusOr<StainTarget> ViewRenderer::GetStainTarget() {
  if (!reference_) return StainTarget();
  const absl::MutexLock lock(mutex_);
  if (!target_ || GetRetryDelay(target_->status()))
    target_ = AnnotateStatus("reference", GetCachedStainTarget(*reference_));
  return *target_;
}

}  // namespace slideaug
