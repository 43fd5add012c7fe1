#include "core/api/bag_key.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/base/random.h"

namespace slideaug {

int64_t CountHashedColumns(int64_t row_count, int64_t width) {
  constexpr int64_t kMinColumnCount = 16;
  constexpr int64_t kTargetValueCount = 1 << 18;
  return std::min(width,
                  std::max(kMinColumnCount, kTargetValueCount / std::max<int64_t>(row_count, 1)));
}

struct BagKeyBuilder::HashState {
  XXH3_state_t hash;
};

BagKeyBuilder::BagKeyBuilder(int64_t row_count, int64_t width, DType dtype)
    : dtype_(dtype),
      row_bytes_(width * Info(dtype).size),
      hashed_row_bytes_(CountHashedColumns(row_count, width) * Info(dtype).size),
      state_(std::make_unique<HashState>()) {
  XXH3_64bits_reset_withSeed(&state_->hash, row_count);
}

BagKeyBuilder::~BagKeyBuilder() = default;

void BagKeyBuilder::AddRows(std::string_view rows) {
  // The values of short rows are gathered, because each conversion and update has a fixed cost.
  constexpr size_t kBlockBytes = 16 << 10;
  constexpr size_t kPrefetchedRowCount = 16;
  const auto hash_values = [&](std::string_view values) {
    if (dtype_ == DType::kFloat32) {
      XXH3_64bits_update(&state_->hash, values.data(), values.size());
      return;
    }
    const std::vector<float> floats = ToFloats(dtype_, values);
    XXH3_64bits_update(&state_->hash, floats.data(), floats.size() * sizeof(float));
  };
  if (dtype_ == DType::kFloat32 && hashed_row_bytes_ == row_bytes_) return hash_values(rows);
  std::string block;
  for (size_t offset = 0; row_bytes_ > 0 && offset < rows.size(); offset += row_bytes_) {
    // The processor does not prefetch across the gaps between short reads.
    if (const size_t ahead = offset + kPrefetchedRowCount * row_bytes_; ahead < rows.size()) {
      __builtin_prefetch(&rows[ahead]);
      __builtin_prefetch(&rows[std::min(ahead + hashed_row_bytes_, rows.size()) - 1]);
    }
    block += rows.substr(offset, hashed_row_bytes_);
    if (block.size() < kBlockBytes) continue;
    hash_values(block);
    block.clear();
  }
  hash_values(block);
}

std::string BagKeyBuilder::GetKey() const {
  return absl::StrFormat("%016x", XXH3_64bits_digest(&state_->hash));
}

std::string DeriveBagKey(int64_t row_count, int64_t width, DType dtype, std::string_view rows) {
  BagKeyBuilder builder(row_count, width, dtype);
  builder.AddRows(rows);
  return builder.GetKey();
}

std::string DeriveV1BagKey(int64_t row_count, DType dtype, std::string_view first_row) {
  const std::vector<float> values = ToFloats(dtype, first_row);
  return absl::StrCat(
      DeriveRandomKey(row_count, FloatArray({std::ssize(values)}, values).bytes, 0));
}

}  // namespace slideaug
