#include "core/transforms/views/rotation.h"

#include <algorithm>
#include <cstring>

#include "core/transforms/pixels/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/transforms/views/rotation.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace slideaug::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::Full128<uint8_t> kBytes;
constexpr hn::Full128<uint32_t> kPixels;
constexpr hn::Full128<uint64_t> kPixelPairs;

// A vector store reaches into this many pixels. It spoils those that it does not complete, so each
// row is written from left to right, and its last pixels singly.
constexpr int kStorePixelCount = 6;

void CopyRowEnd(ConstPixelSpan source, Orientation orientation, PixelPosition position,
                PixelSpan destination) {
  const PixelPosition last{source.size.width - 1, source.size.height - 1};
  for (; position.x <= last.x; ++position.x) {
    const auto [x, y] = orientation.GetSource(position, last);
    std::memcpy(destination.GetRow(position.y) + 3 * position.x, source.GetRow(y) + 3 * x, 3);
  }
}

void FlipImage(ConstPixelSpan source, Orientation orientation, PixelSpan destination) {
  const auto [width, height] = source.size;
  const auto reversal =
      hn::Dup128VecFromValues(kBytes, 13, 14, 15, 10, 11, 12, 7, 8, 9, 4, 5, 6, 1, 2, 3, 0);
  for (int y = 0; y < height; ++y) {
    const uint8_t* source_row = source.GetRow(orientation.reverses_rows ? height - 1 - y : y);
    uint8_t* row = destination.GetRow(y);
    if (!orientation.reverses_columns) {
      std::memcpy(row, source_row, source.row_byte_count());
      continue;
    }
    int x = 0;
    for (; x + kStorePixelCount <= width; x += 5) {
      const auto pixels = hn::LoadU(kBytes, source_row + 3 * (width - x) - 16);
      hn::StoreU(hn::TableLookupBytes(pixels, reversal), kBytes, row + 3 * x);
    }
    CopyRowEnd(source, orientation, {x, y}, destination);
  }
}

// Transposes 4 x 4 pixels. `expansion` selects the bytes of a source row for four 32-bit lanes.
HWY_INLINE void TransposeBlock(const uint8_t* source, int64_t source_stride,
                               hn::Vec<decltype(kBytes)> expansion, uint8_t* destination,
                               int64_t destination_stride) {
  const auto load_row = [&](int row) HWY_ATTR {
    const auto bytes = hn::LoadU(kBytes, source + row * source_stride);
    return hn::BitCast(kPixels, hn::TableLookupBytes(bytes, expansion));
  };
  const auto store_rows = [&](int row, auto left_pixels, auto right_pixels) HWY_ATTR {
    const auto packing =
        hn::Dup128VecFromValues(kBytes, 0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0);
    const auto left = hn::BitCast(kPixelPairs, left_pixels);
    const auto right = hn::BitCast(kPixelPairs, right_pixels);
    const auto upper = hn::BitCast(kBytes, hn::InterleaveLower(kPixelPairs, left, right));
    const auto lower = hn::BitCast(kBytes, hn::InterleaveUpper(kPixelPairs, left, right));
    uint8_t* upper_row = destination + row * destination_stride;
    hn::StoreU(hn::TableLookupBytes(upper, packing), kBytes, upper_row);
    hn::StoreU(hn::TableLookupBytes(lower, packing), kBytes, upper_row + destination_stride);
  };
  const auto a = load_row(0), b = load_row(1), c = load_row(2), d = load_row(3);
  store_rows(0, hn::InterleaveLower(kPixels, a, b), hn::InterleaveLower(kPixels, c, d));
  store_rows(2, hn::InterleaveUpper(kPixels, a, b), hn::InterleaveUpper(kPixels, c, d));
}

void TransposeImage(ConstPixelSpan source, Orientation orientation, PixelSpan destination) {
  // This many source rows stay in the L1 cache even if their stride is a power of two times 3.
  constexpr int kStripWidth = 32;
  const int side = source.size.width;
  const int vector_width = side < kStorePixelCount ? 0 : (side - 2) / 4 * 4;
  const int64_t source_stride = source.row_byte_count() * (orientation.reverses_columns ? -1 : 1);
  const int64_t stride = source.row_byte_count() * (orientation.reverses_rows ? -1 : 1);
  const uint8_t* first_source_row = source.GetRow(orientation.reverses_columns ? side - 1 : 0);
  uint8_t* first_row = destination.GetRow(orientation.reverses_rows ? side - 1 : 0);
  for (int first_x = 0; first_x < vector_width; first_x += kStripWidth) {
    const int end_x = std::min(first_x + kStripWidth, vector_width);
    for (int block_column = 0; block_column < side; block_column += 4) {
      // The last block overlaps the one before it. A load includes 4 bytes to the left of its
      // pixels where possible, so that it stays inside the row.
      const int column = std::min(block_column, side - 4);
      const uint8_t margin = column == 0 ? 0 : 4;
      const auto expansion =
          hn::Add(hn::Dup128VecFromValues(kBytes, 0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0),
                  hn::Set(kBytes, margin));
      for (int x = first_x; x < end_x; x += 4) {
        TransposeBlock(first_source_row + x * source_stride + 3 * column - margin, source_stride,
                       expansion, first_row + column * stride + 3 * x, stride);
      }
    }
  }
  for (int y = 0; y < side; ++y) CopyRowEnd(source, orientation, {vector_width, y}, destination);
}

void RotateAndFlipSimd(ConstPixelSpan source, Orientation orientation, PixelSpan destination) {
  (orientation.swaps_axes ? TransposeImage : FlipImage)(source, orientation, destination);
}

}  // namespace
}  // namespace slideaug::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace slideaug {

HWY_EXPORT(RotateAndFlipSimd);

void RotateAndFlip(ConstPixelSpan source, Orientation orientation, PixelSpan destination) {
  HWY_DYNAMIC_DISPATCH(RotateAndFlipSimd)(source, orientation, destination);
}

}  // namespace slideaug
#endif
