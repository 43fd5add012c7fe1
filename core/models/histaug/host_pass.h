#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/models/histaug/weights.h"
#include "core/ops/placement.h"
#include "core/ops/row_transformer.h"
#include "core/ops/rows.h"

namespace slideaug::histaug {

// The network on one CPU core, in float32, int16 or int8. The tokens of a few rows pass through all
// blocks while they are in the cache. A row's result does not depend on the other rows.
// Thread-safe.
class HostPass {
 public:
  HostPass(const Weights& weights, Standardization standardization, Placement placement);

  // `codes` has one code, which all rows share, or one for each row; see TransformSampler.
  void AugmentRows(const RowBlock& rows, std::span<const float> codes, float strength) const;

 private:
  // A RowLayer whose output is padded for TokenRows.
  class Layer {
   public:
    Layer(const LinearWeights& weights, Placement placement);

    const RowLayer& product() const { return product_; }
    void PackRows(const TokenRows& input, float* packed_rows) const;
    TokenRows MultiplyRows(const float* packed_rows, int64_t row_count, float* output) const;

   private:
    int64_t output_width_;
    RowLayer product_;
    std::vector<float> bias_;
  };

  struct Embedding {
    std::vector<float> table;
    std::vector<float> expand_weight, expand_bias;
    std::optional<Layer> project;
  };

  struct Block {
    Layer query, key_value, attention_output, expand, project;
    std::vector<float> query_gain, query_shift;
  };

  struct Scratch;

  Scratch AllocateScratch() const;
  // Leaves the normalised tokens of the transformations in `scratch.packed_transforms`.
  void EmbedCodes(std::span<const float> codes, const Scratch& scratch) const;
  // Computes one block's keys and values for the embedded codes.
  void PackKeys(const Block& block, int64_t code_count, float* packed_keys,
                const Scratch& scratch) const;
  // Returns the normalised tokens of `rows`, which start `scratch.residual_stream`.
  TokenRows LoadTokens(const RowBlock& rows, const Scratch& scratch) const;
  // Returns the normalised output of the last block. `row_codes` is empty if the rows share the
  // keys that are in `scratch`.
  TokenRows RunBlocks(const RowBlock& rows, std::span<const float> row_codes,
                      const Scratch& scratch) const;
  // Applies the head to `scratch.packed_head_rows`, and writes the output of `rows`.
  void StoreRows(const RowBlock& rows, float strength, const Scratch& scratch) const;
  TokenRows NormalizeStream(int64_t token_count, const Scratch& scratch) const;
  void StandardizeRow(const RowBlock& rows, int64_t offset, float* output) const;

  int64_t token_count_, token_width_, token_stride_;
  int64_t rows_per_group_;  // The rows that pass through the blocks together.
  FewKeyAttention attention_;
  Standardization standardization_;
  std::vector<float> input_scale_, input_shift_, positions_, zero_bias_;
  std::vector<Embedding> embeddings_;
  std::vector<Block> blocks_;
  Layer head_;
  int64_t max_token_stride_ = 0;  // Bounds every layer's packed row and output row, but the head's.
};

}  // namespace slideaug::histaug
