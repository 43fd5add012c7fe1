#include "core/io/bags/synthetic.h"

#include <algorithm>
#include <numeric>
#include <random>

namespace slideaug {
namespace {

constexpr int64_t kFactorCount = 16;
constexpr int64_t kTissueTypeCount = 8;

std::vector<float> SampleNormalValues(int64_t count, float standard_deviation,
                                      std::mt19937_64& generator) {
  std::normal_distribution<float> normal(0, standard_deviation);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return normal(generator); });
  return values;
}

}  // namespace

Array GenerateSyntheticFeatures(int64_t row_count, int64_t width, uint64_t slide_index) {
  std::mt19937_64 cohort_generator(width);
  const std::vector<float> loadings =
      SampleNormalValues(width * kFactorCount, 0.25F, cohort_generator);
  const std::vector<float> tissue_means =
      SampleNormalValues(kTissueTypeCount * kFactorCount, 1, cohort_generator);

  std::mt19937_64 generator(~slide_index);
  std::vector<float> tissue_weights = SampleNormalValues(kTissueTypeCount, 1, generator);
  for (float& weight : tissue_weights) weight = std::exp(weight);
  std::discrete_distribution<int64_t> tissue_distribution(tissue_weights.begin(),
                                                          tissue_weights.end());
  std::uniform_real_distribution<float> noise_distribution(0, 0.1F);

  Array features{
      DType::kFloat32, {row_count, width}, std::string(row_count * width * sizeof(float), '\0')};
  float* value = features.As<float>().data();
  for (int64_t row_index = 0; row_index < row_count; ++row_index) {
    std::vector<float> factors = SampleNormalValues(kFactorCount, 0.5F, generator);
    std::transform(factors.begin(), factors.end(),
                   tissue_means.begin() + tissue_distribution(generator) * kFactorCount,
                   factors.begin(), std::plus());
    for (int64_t i = 0; i < width; ++i) {
      *value++ = std::max(std::transform_reduce(factors.begin(), factors.end(),
                                                loadings.begin() + i * kFactorCount, 0.F),
                          0.F) +
                 noise_distribution(generator);
    }
  }
  return features;
}

Bag GenerateSyntheticBag(int64_t row_count, int64_t width, uint64_t slide_index) {
  return {
      .features = StoredArray::FromArray(GenerateSyntheticFeatures(row_count, width, slide_index)),
      .encoder = "synthetic"};
}

}  // namespace slideaug
