#include "core/models/histaug/transforms.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <format>
#include <ranges>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/random.h"
#include "core/base/status.h"

namespace slideaug::histaug {
namespace {

// The authors' training accepts no wider range, and all published models use all of it.
constexpr ValueRange kContinuousLimits{-0.5, 0.5};
constexpr double kPublishedProbability = 0.75;

// The authors' sampler never draws crop 5, the centre crop, although training does.
constexpr auto kTransforms = std::to_array<TransformInfo>({{"brightness"},
                                                           {"contrast"},
                                                           {"crop", 6, 4},
                                                           {"dilation", 2},
                                                           {"erosion", 2},
                                                           {"gamma"},
                                                           {"gaussian_blur", 2},
                                                           {"h_flip", 2},
                                                           {"hed"},
                                                           {"hue"},
                                                           {"rotation", 4, 3},
                                                           {"saturation"},
                                                           {"v_flip", 2}});

// Returns NaN, which fails every range check, if `text` is not a number.
double ParseNumber(std::string_view text) {
  double value = 0;
  return absl::SimpleAtod(text, &value) ? value : NAN;
}

bool IsOrderedWithin(ValueRange range, ValueRange limits) {
  return limits.low <= range.low && range.low <= range.high && range.high <= limits.high;
}

double ConvertToUniform(uint32_t bits) { return bits * 0x1p-32; }

float DrawValue(const TransformSetting& setting, bool is_per_row, const RandomBits& bits) {
  const double uniform = ConvertToUniform(bits.a);
  if (!setting.probability)
    return static_cast<float>(std::lerp(setting.range.low, setting.range.high, uniform));
  if (uniform >= *setting.probability) return 0;
  // The authors' instance-wise sampler can draw 0, the identity, for a selected crop or rotation.
  const int min_value = is_per_row && setting.info.value_count > 2 ? 0 : 1;
  return static_cast<float>(min_value + bits.b % (setting.info.max_sampled_value - min_value + 1));
}

}  // namespace

std::span<const TransformInfo> ListTransforms() { return kTransforms; }

absl::StatusOr<TransformSetting> TransformSetting::FromText(std::string_view text) {
  auto [name, value] =
      std::pair<std::string_view, std::string_view>(absl::StrSplit(text, absl::MaxSplits('=', 1)));
  const bool has_probability = absl::ConsumeSuffix(&name, "@p");
  const auto info = std::ranges::find(kTransforms, name, &TransformInfo::name);
  if (info == kTransforms.end()) {
    return MakeInvalidArgumentError(
        "a transformation must be one of ",
        absl::StrJoin(kTransforms | std::views::transform(&TransformInfo::name), ", "), "; got '",
        name, "'");
  }
  const std::vector<std::string_view> bounds = absl::StrSplit(value, absl::MaxSplits("..", 1));
  const ValueRange range{ParseNumber(bounds.front()), ParseNumber(bounds.back())};
  if (!info->is_discrete()) {
    if (!has_probability && IsOrderedWithin(range, kContinuousLimits))
      return TransformSetting{.info = *info, .range = range};
    return MakeInvalidArgumentError("expected ", name, "=LOW..HIGH or ", name, "=VALUE, in [",
                                    kContinuousLimits.low, ", ", kContinuousLimits.high, "]; got '",
                                    text, "'");
  }
  if (bounds.size() == 1 && has_probability && IsOrderedWithin(range, {0, 1}))
    return TransformSetting{.info = *info, .probability = range.low};
  if (bounds.size() == 1 && !has_probability && range.low == std::floor(range.low) &&
      IsOrderedWithin(range, {0, info->value_count - 1.0}))
    return TransformSetting{.info = *info, .range = range};
  return MakeInvalidArgumentError("expected ", name, "@p=PROBABILITY in [0, 1], or ", name,
                                  "=INTEGER in [0, ", info->value_count - 1, "]; got '", text, "'");
}

TransformSetting TransformSetting::GetPublished(const TransformInfo& info) {
  if (info.is_discrete()) return {.info = info, .probability = kPublishedProbability};
  return {.info = info, .range = kContinuousLimits};
}

std::string TransformSetting::ToText() const {
  if (probability) return std::format("{}@p={}", info.name, *probability);
  if (range.low == range.high) return std::format("{}={}", info.name, range.low);
  return std::format("{}={}..{}", info.name, range.low, range.high);
}

absl::StatusOr<TransformSampler> TransformSampler::Create(std::vector<TransformSetting> settings,
                                                          std::vector<std::string> order) {
  const auto names =
      settings |
      std::views::transform([](const TransformSetting& setting) { return setting.info.name; }) |
      std::ranges::to<std::vector>();
  if (names.empty() || std::ranges::adjacent_find(names, std::greater_equal()) != names.end()) {
    return MakeInvalidArgumentError(
        "transforms must list one or more distinct names in alphabetical order; got '",
        absl::StrJoin(names, ","), "'");
  }
  if (!order.empty() && !std::ranges::is_permutation(order, names)) {
    return MakeInvalidArgumentError("order must name each of ", absl::StrJoin(names, ","),
                                    " once; got '", absl::StrJoin(order, ","), "'");
  }
  TransformSampler sampler;
  sampler.settings_ = std::move(settings);
  sampler.order_ = std::move(order);
  return sampler;
}

absl::StatusOr<TransformSampler> TransformSampler::FromMetadata(const ModelFile& file) {
  const auto read_list = [&](const std::string& key) -> std::vector<std::string> {
    return absl::StrSplit(file.GetMetadata(key), ',', absl::SkipEmpty());
  };
  std::vector<TransformSetting> settings;
  for (const std::string& text : read_list("transforms")) {
    ABSL_ASSIGN_OR_RETURN(settings.emplace_back(), TransformSetting::FromText(text));
  }
  return Create(std::move(settings), read_list("order"));
}

void TransformSampler::WriteMetadata(ModelFile& file) const {
  file.metadata["transforms"] = absl::StrJoin(
      settings_ | std::views::transform(&TransformSetting::ToText) | std::ranges::to<std::vector>(),
      ",");
  if (!order_.empty()) file.metadata["order"] = absl::StrJoin(order_, ",");
}

// Part of the seed contract: changing the use of the random bits changes the result of every seed.
void TransformSampler::DrawCode(uint64_t draw_key, std::optional<int64_t> row_index,
                                std::span<float> code) const {
  const auto draw_index = static_cast<uint64_t>(row_index.value_or(0));
  const std::span<float> positions = code.subspan(settings_.size());
  for (uint32_t index = 0; index < settings_.size(); ++index) {
    const TransformSetting& setting = settings_[index];
    const RandomBits bits = GeneratePhiloxBits(
        draw_key,
        {static_cast<uint32_t>(draw_index), static_cast<uint32_t>(draw_index >> 32), index, 0});
    code[index] = DrawValue(setting, row_index.has_value(), bits);
    if (order_.empty()) {  // One step of a Fisher-Yates shuffle.
      positions[index] = static_cast<float>(index);
      std::swap(positions[index], positions[bits.c % (index + 1)]);
    } else {
      positions[index] =
          static_cast<float>(std::ranges::find(order_, setting.info.name) - order_.begin());
    }
  }
}

}  // namespace slideaug::histaug
