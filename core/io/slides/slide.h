#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "core/base/file_version.h"
#include "core/base/files.h"
#include "core/base/status.h"
#include "core/io/slides/backend.h"

namespace slideaug {

// A whole-slide image. Errors include the path. Copies share the open file. Thread-safe.
class Slide {
 public:
  // Opens any OpenSlide format, an RGB OME-TIFF, a directory of DICOM files, or a plain image. An
  // untiled image is decoded into memory, so it is limited to kMaxImagePixels.
  static absl::StatusOr<Slide> Open(const Path& path);

  const Path& path() const { return path_; }
  const std::string& vendor() const { return backend_.vendor; }
  // The scanned area.
  Area bounds() const { return backend_.bounds; }
  // Micrometres per pixel along x, if the file records a value that is plausible for a slide.
  std::optional<double> mpp() const;
  // The downsample factor of each level relative to level 0.
  const std::vector<double>& downsamples() const { return backend_.downsamples; }
  bool is_greyscale() const { return is_greyscale_; }

  // Fails unless mpp() is set and the pixels are square. The error has a remedy, but not the path.
  absl::Status ValidateResolution() const;

  // Returns the coarsest level whose resolution suffices for downscaling by `downsample`.
  int SelectLevel(double downsample) const;

  // Reads a square of `span` level-0 pixels and resamples it to `output_side`. Unscanned areas have
  // the slide's background colour. Fails if a file of the slide has changed since Open.
  absl::StatusOr<RgbImage> ReadRegion(Point corner, int64_t span, int output_side) const;

 private:
  Path path_;
  SlideBackend backend_;
  bool is_greyscale_ = false;
  std::vector<std::pair<Path, FileVersion>> file_versions_;
};

}  // namespace slideaug
