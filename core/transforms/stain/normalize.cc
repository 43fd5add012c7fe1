#include "core/transforms/stain/normalize.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <vector>

#include "core/base/cpu_clones.h"
#include "core/transforms/pixels/formats.h"

// The loops over a PixelBlock need no bound, because its white padding is glass.

namespace slideaug {
namespace {

constexpr int kBlockSize = PixelBlock::kPixelCount;
using BlockValues = std::array<float, kBlockSize>;

template <typename Method>
SLIDEAUG_CPU_CLONES TissueMoments ComputeMoments(ConstPixelSpan image) {
  // Separate sums for each lane fix the order of the additions, which lets the loop vectorise.
  constexpr int kLaneCount = 32;
  std::array<std::array<double, kLaneCount>, 11> lanes{};
  PixelBlock block;
  for (int64_t first_index = 0; first_index < image.size.pixels(); first_index += kBlockSize) {
    block.Load(image, first_index);
    for (int offset = 0; offset < kBlockSize; offset += kLaneCount) {
      for (int lane = 0; lane < kLaneCount; ++lane) {
        const auto [tissue_count, count, sums, squares, products] =
            TissueMoments::FromSample(Method::GetSample(block.GetLevels(offset + lane)));
        const std::array terms{tissue_count, count,      sums.x,    sums.y,
                               sums.z,       squares.x,  squares.y, squares.z,
                               products.x,   products.y, products.z};
#pragma GCC unroll 11
        for (size_t term = 0; term < terms.size(); ++term) lanes[term][lane] += terms[term];
      }
    }
  }
  std::array<double, lanes.size()> totals;
  for (size_t term = 0; term < totals.size(); ++term)
    totals[term] = std::ranges::fold_left(lanes[term], 0.0, std::plus());
  return std::bit_cast<TissueMoments>(totals);
}

template <typename Map>
SLIDEAUG_CPU_CLONES void MapImage(const Map& map, PixelSpan image) {
  PixelBlock block;
  for (int64_t first_index = 0; first_index < image.size.pixels(); first_index += kBlockSize) {
    block.Load(image, first_index);
    block.MapLevels(map);
    block.Store(image, first_index);
  }
}

// Finds the key of a given rank in descending order, and stores only about twice that many keys.
class TailSelector {
 public:
  explicit TailSelector(int64_t rank)
      : rank_(rank), keys_(2 * (rank + kBlockSize), threshold_), key_count_(rank + 1) {}

  void AddKeys(const BlockValues& keys) {
    if (key_count_ + kBlockSize > std::ssize(keys_)) SelectTail();
    const float threshold = threshold_;
    float* end = &keys_[key_count_];
    for (const float key : keys) {
      *end = key;
      end += key > threshold ? 1 : 0;
    }
    key_count_ = end - keys_.data();
  }

  float SelectTail() {
    std::nth_element(keys_.begin(), keys_.begin() + rank_, keys_.begin() + key_count_,
                     std::greater());
    key_count_ = rank_ + 1;
    return threshold_ = keys_[rank_];
  }

 private:
  int64_t rank_;
  float threshold_ = MacenkoEstimator::kExcludedKey;
  std::vector<float> keys_;
  int64_t key_count_;
};

template <int kPassIndex>
SLIDEAUG_CPU_CLONES MacenkoEstimator::Keys SelectTails(const MacenkoEstimator estimator,
                                                       ConstPixelSpan image) {
  TailSelector first_selector(estimator.GetPassTailRank(kPassIndex));
  TailSelector second_selector = first_selector;
  PixelBlock block;
  BlockValues first_keys, second_keys;
  for (int64_t first_index = 0; first_index < image.size.pixels(); first_index += kBlockSize) {
    block.Load(image, first_index);
    for (int index = 0; index < kBlockSize; ++index) {
      const MacenkoEstimator::Keys keys = estimator.GetKeys(kPassIndex, block.GetLevels(index));
      first_keys[index] = keys.first;
      second_keys[index] = keys.second;
    }
    first_selector.AddKeys(first_keys);
    second_selector.AddKeys(second_keys);
  }
  return {first_selector.SelectTail(), second_selector.SelectTail()};
}

std::optional<MacenkoEstimator> EstimateStains(ConstPixelSpan image) {
  MacenkoEstimator estimator{};
  if (estimator.FitPlane(ComputeMoments<MacenkoEstimator>(image), image.size.pixels()) &&
      estimator.FitTails(0, SelectTails<0>(estimator, image)) &&
      estimator.FitTails(1, SelectTails<1>(estimator, image)))
    return estimator;
  return std::nullopt;
}

}  // namespace

std::optional<MacenkoStains> MacenkoStains::FromImage(ConstPixelSpan image) {
  const std::optional<MacenkoEstimator> estimator = EstimateStains(image);
  return estimator ? std::optional(estimator->stains()) : std::nullopt;
}

bool MacenkoStains::NormalizeImage(PixelSpan image) const {
  const std::optional<MacenkoEstimator> estimator = EstimateStains(image);
  if (estimator) MapImage(estimator->CreateMap(*this), image);
  return estimator.has_value();
}

std::optional<ReinhardStatistics> ReinhardStatistics::FromImage(ConstPixelSpan image) {
  ReinhardStatistics statistics;
  if (!statistics.FitMoments(ComputeMoments<ReinhardStatistics>(image), image.size.pixels()))
    return std::nullopt;
  return statistics;
}

bool ReinhardStatistics::NormalizeImage(PixelSpan image) const {
  const std::optional<ReinhardStatistics> source = FromImage(image);
  if (source) MapImage(source->CreateMap(*this), image);
  return source.has_value();
}

}  // namespace slideaug
