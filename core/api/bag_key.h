#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "core/base/array.h"

// The default `Randomness::key` of a bag, which gives different bags different noise under one
// seed. The derivations are part of the seed contract, and the Python client repeats the current
// one.

namespace slideaug {

// The leading values of each row that the key depends on. A bag of only these columns has the same
// key.
int64_t CountHashedColumns(int64_t row_count, int64_t width);

// The key is the XXH3-64 hash, seeded with the row count, of the leading max(16, 2^18 / row_count)
// values of every row as float32. It therefore depends on every row, and not on the dtype that
// represents the values, and its cost is small compared with sending the bag.
class BagKeyBuilder {
 public:
  BagKeyBuilder(int64_t row_count, int64_t width, DType dtype);
  BagKeyBuilder(const BagKeyBuilder&) = delete;
  BagKeyBuilder& operator=(const BagKeyBuilder&) = delete;
  ~BagKeyBuilder();

  // `rows` are the next complete rows of the bag.
  void AddRows(std::string_view rows);
  std::string GetKey() const;

 private:
  struct HashState;

  DType dtype_;
  size_t row_bytes_;
  size_t hashed_row_bytes_;
  std::unique_ptr<HashState> state_;
};

// `rows` is the entire bag.
std::string DeriveBagKey(int64_t row_count, int64_t width, DType dtype, std::string_view rows);

// The key of 0.3.0. Its clients request it with WholeBag, and its models record it for a sample of
// four rows.
std::string DeriveV1BagKey(int64_t row_count, DType dtype, std::string_view first_row);

}  // namespace slideaug
