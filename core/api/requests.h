#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/api/tile_grid.h"
#include "core/api/view.h"
#include "core/base/array.h"
#include "core/base/rgb_image.h"

// Request types shared by the clients and the engine. proto/slideaug/v1 documents each field.

namespace slideaug {

inline constexpr int64_t kMaxChunkBytes = 4 << 20;

// With an empty Randomness::key, the draws of a tile also depend on its pixels. This key omits the
// pixels, and is otherwise equivalent to the empty key.
inline constexpr std::string_view kIndexOnlyTileKey = "index-only";

// Together with the row or tile index, determines every random value of a call.
struct Randomness {
  std::optional<uint64_t> seed;  // Generated if unset.
  std::string key;
  uint64_t epoch = 0;
};

struct BagOptions {
  std::string model;
  std::string encoder;
  std::optional<double> strength;  // Defaults to the model's strength.
  int steps = 20;
  Randomness randomness;
  std::vector<View> views;
  bool view_per_row = false;
  bool skip_distribution_check = false;
};

// A request to augment rows [first_row, first_row + rows) of a bag.
struct BagRequest {
  BagOptions options;
  DType dtype = DType::kFloat32;
  int64_t width = 0;
  int64_t rows = 0;
  int64_t first_row = 0;
};

struct TileOptions {
  std::string model;
  double alpha = 1;
  int content_size = 1024;
  int output_size = 0;
  ImageEncoding output_encoding = ImageEncoding::kRgb;
  std::vector<Tile> styles;
  Randomness randomness;
  View view = View::kStyle;
  std::optional<Tile> reference;
};

struct EmbedOptions {
  std::string encoder;
  std::vector<View> views = {View::kOriginal};
  TileOptions tiles;  // Style options, stain reference and randomness of the views.
};

// An input file under the server's data root.
struct ServerFile {
  std::string path;
  int64_t sample = 0;
  Tiling tiling;
  int64_t skip = 0;
  bool include_template = false;
};

}  // namespace slideaug
