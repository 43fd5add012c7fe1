#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "core/api/model_info.h"
#include "core/api/requests.h"

namespace slideaug {

class DenoiserNetwork;
struct RowBlock;

// Draws the view and its parameters for the rows of one request: once for the bag, or once for each
// row if the request sets `view_per_row`.
class ConditionSampler {
 public:
  // Fails if the model does not support the views in `options`. `network` must outlive the result.
  static absl::StatusOr<ConditionSampler> Create(const BagOptions& options, const ModelInfo& model,
                                                 const DenoiserNetwork& network,
                                                 uint64_t random_key);

  bool has_draw_per_row() const { return view_per_row_; }
  uint64_t draw_key() const { return draw_key_; }  // See RowRandomInputs.

  // `draw_index` is the row's index if each row has a draw, and otherwise 0.
  int32_t DrawCondition(int64_t draw_index) const;

  // Returns a condition of each view that the request's rows can have.
  std::vector<int32_t> ListConditions() const;

  // Returns a view code for each of `rows` if each row has a draw, and otherwise one. The result is
  // empty if the architecture reads no view codes.
  std::vector<float> DrawViewCodes(const RowBlock& rows) const;

  // The view of all rows, if one view is drawn for the bag.
  std::optional<View> GetBagView() const;

 private:
  struct Candidate {
    View view;
    int32_t model_view_index;
  };

  ConditionSampler(const DenoiserNetwork& network, std::vector<Candidate> candidates,
                   bool view_per_row, uint64_t random_key);

  const Candidate& DrawCandidate(int64_t draw_index) const;

  const DenoiserNetwork* network_;
  std::vector<Candidate> candidates_;  // Empty for a model without views.
  bool view_per_row_;
  uint64_t view_key_, draw_key_;
};

}  // namespace slideaug
