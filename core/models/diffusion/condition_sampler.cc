#include "core/models/diffusion/condition_sampler.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "core/api/view_parameters.h"
#include "core/base/random.h"
#include "core/base/status.h"
#include "core/models/diffusion/denoiser_network.h"
#include "core/ops/row_block.h"

namespace slideaug {
namespace {

// Part of the seed contract: changing either label changes the result for every seed.
constexpr std::string_view kViewKeyLabel = "view";
constexpr std::string_view kDrawKeyLabel = "draw";

absl::StatusOr<int> FindModelView(const View& view, const ModelInfo& model,
                                  const DenoiserNetwork& network) {
  if (const auto& inputs = network.view_inputs())
    return AnnotateStatus(absl::StrCat("model '", model.name, "'"),
                          inputs->encoder.FindCoveringView(view));
  const auto found = std::ranges::find(model.views, view);
  if (found != model.views.end()) return static_cast<int>(found - model.views.begin());
  return MakeInvalidArgumentError("view must be one that model '", model.name, "' was trained on (",
                                  FormatViews(model.views), "); got ", view.GetShortName());
}

}  // namespace

absl::StatusOr<ConditionSampler> ConditionSampler::Create(const BagOptions& options,
                                                          const ModelInfo& model,
                                                          const DenoiserNetwork& network,
                                                          uint64_t random_key) {
  const bool has_bag_draw = network.architecture().has_bag_draw;
  if (network.code_sampler() && !options.views.empty()) {
    return MakeInvalidArgumentError(
        "model '", model.name, "' draws its own transformations, so views must be unset; got ",
        FormatViews(options.views), "; select them with import-histaug --transforms");
  }
  if (model.views.empty() && (!options.views.empty() || (options.view_per_row && !has_bag_draw))) {
    return MakeInvalidArgumentError("model '", model.name, "' is not conditioned on views, so ",
                                    has_bag_draw ? "views" : "views and view_per_row",
                                    " must be unset; train a model on bags from extract --views");
  }
  std::vector<Candidate> candidates;
  for (const View& view : options.views.empty() ? model.views : options.views) {
    ABSL_ASSIGN_OR_RETURN(const int view_index, FindModelView(view, model, network));
    candidates.push_back({view, view_index});
  }
  return ConditionSampler(network, std::move(candidates), options.view_per_row, random_key);
}

ConditionSampler::ConditionSampler(const DenoiserNetwork& network,
                                   std::vector<Candidate> candidates, bool view_per_row,
                                   uint64_t random_key)
    : network_(&network),
      candidates_(std::move(candidates)),
      view_per_row_(view_per_row),
      view_key_(DeriveRandomKey(random_key, kViewKeyLabel, 0)),
      draw_key_(DeriveRandomKey(random_key, kDrawKeyLabel, 0)) {}

std::optional<View> ConditionSampler::GetBagView() const {
  if (candidates_.empty() || view_per_row_) return std::nullopt;
  return DrawCandidate(0).view;
}

const ConditionSampler::Candidate& ConditionSampler::DrawCandidate(int64_t draw_index) const {
  return candidates_[DrawRandomIndex(view_key_, draw_index, std::ssize(candidates_))];
}

int32_t ConditionSampler::DrawCondition(int64_t draw_index) const {
  if (candidates_.empty() || network_->view_inputs()) return 0;
  const int stored_draw_count = network_->architecture().draws_per_view;
  return DrawCandidate(draw_index).model_view_index * stored_draw_count +
         static_cast<int32_t>(DrawRandomIndex(draw_key_, draw_index, stored_draw_count));
}

std::vector<int32_t> ConditionSampler::ListConditions() const {
  if (!view_per_row_ || candidates_.empty()) return {DrawCondition(0)};
  std::vector<int32_t> conditions;
  conditions.reserve(candidates_.size());
  for (const Candidate& candidate : candidates_)
    conditions.push_back(candidate.model_view_index * network_->architecture().draws_per_view);
  return conditions;
}

std::vector<float> ConditionSampler::DrawViewCodes(const RowBlock& rows) const {
  const int64_t code_width = network_->GetViewCodeWidth();
  if (code_width == 0) return {};
  const std::optional<ViewInputs>& inputs = network_->view_inputs();
  const int64_t draw_count = view_per_row_ ? rows.row_count : 1;
  std::vector<float> codes(draw_count * code_width);
  for (int64_t offset = 0; offset < draw_count; ++offset) {
    const int64_t draw_index = view_per_row_ ? rows.GetRowIndex(offset) : 0;
    const std::span code = std::span(codes).subspan(offset * code_width, code_width);
    if (const auto& sampler = network_->code_sampler()) {
      sampler->draw_code(draw_key_, view_per_row_ ? std::optional(draw_index) : std::nullopt, code);
      continue;
    }
    const auto& [view, view_index] = DrawCandidate(draw_index);
    std::vector<float> parameters =
        DrawViewParameters(view, draw_key_, draw_index, {.style_count = inputs->style_count});
    inputs->encoder.EncodeParameters(view, view_index, parameters, code);
  }
  return codes;
}

}  // namespace slideaug
