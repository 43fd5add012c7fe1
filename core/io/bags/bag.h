#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/api/view.h"
#include "core/base/file_version.h"
#include "core/base/stored_array.h"

namespace slideaug {

inline constexpr std::array<std::string_view, 6> kBagExtensions = {".h5",  ".hdf5", ".pt",
                                                                   ".pth", ".npy",  ".csv"};

// The features of a bag's tiles after an image augmentation.
struct StoredView {
  View view = View::kOriginal;
  StoredArray features;
  StoredArray parameters;  // (N, P): the view's parameters for each tile. May be empty.
};

// The tile features of one slide, read from the file on demand. Thread-safe.
struct Bag {
  // Floating-point, of shape (N, D), (1, N, D), (D) for a single row, or (0) for an empty bag.
  StoredArray features;
  std::optional<Array> coords;
  std::string encoder;  // Empty if the file does not record it.
  std::vector<StoredView> views;

  // The file and array that the features were read from. WriteBag preserves that file's other
  // contents.
  Path source_path;
  std::string source_array_name;
  FileVersion source_version;
  // Whether the source stores the coordinates in the first two columns, as AugDiff does.
  bool has_inline_coords = false;

  int64_t width() const { return features.width(); }
  int64_t row_count() const { return features.row_count(); }
};

// Whether reading a bag may open other files: Slideflow's sidecar files and the targets of HDF5
// links. The server denies this, which confines callers to the files that they may request.
enum class ExternalFileAccess : uint8_t { kAllowed, kDenied };

// Selects the format by extension. Errors include the path, as do errors from later feature reads.
// Those reads fail once the file has changed.
absl::StatusOr<Bag> ReadBag(const Path& path,
                            ExternalFileAccess external_access = ExternalFileAccess::kAllowed);

// Writes atomically. If `path` has the source's format, everything except the features is copied
// from the source. Otherwise .h5 stores features and coordinates, and other formats only features.
// Fails if the source has changed since ReadBag.
absl::Status WriteBag(const Bag& bag, const Path& path);

// CLAM stores each bag twice: as h5_files/NAME.h5, and without coordinates as pt_files/NAME.pt.
enum class ClamCopies : uint8_t { kSkipped, kListed };

// Like ListDirectory for kBagExtensions. Also skips the .csv files that are other tables, and the
// coordinate files and slide features in the subdirectories that Trident and CLAM create.
// Slideflow's sidecar files belong to their bags, and are not reported.
absl::StatusOr<FileListing> ListBags(const Path& path,
                                     ClamCopies clam_copies = ClamCopies::kSkipped);

// Returns whether `path` has the extension of an HDF5 bag.
bool HasHdf5Extension(const Path& path);

// Fails if the widths differ, or if both encoder names are known and differ.
absl::Status ValidateFeatureCompatibility(int64_t width, const std::string& encoder,
                                          int64_t expected_width,
                                          const std::string& expected_encoder);

// Fails unless the extension of `path` is in kBagExtensions.
absl::Status ValidateBagExtension(const Path& path);

// Returns the element of `array_names` that identifies a file's feature array.
absl::StatusOr<std::string> FindFeatureArrayName(const std::vector<std::string>& array_names);

}  // namespace slideaug
