#include "core/training/site/fit_whitening.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/linalg_qr.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/runtime/aten.h"
#include "core/runtime/tensors.h"

namespace slideaug {
namespace {

constexpr int64_t kOversamplingCount = 32;
constexpr int kPowerIterationCount = 3;
constexpr double kMinRelativeEigenvalue = 1e-6;

// Returns orthonormal columns, (D, column_count), that approximately span the leading right
// singular vectors of `samples` (Halko, Martinsson and Tropp 2011).
at::Tensor FindLeadingSubspace(const at::Tensor& samples, int64_t column_count) {
  if (samples.size(0) <= column_count) return std::get<0>(at::linalg_qr(samples.t()));
  at::Tensor subspace =
      at::randn({samples.size(1), column_count}, at::detail::createCPUGenerator(/*seed_val=*/0));
  for (int iteration = 0; iteration < kPowerIterationCount; ++iteration)
    subspace = std::get<0>(at::linalg_qr(samples.t().mm(samples.mm(subspace))));
  return subspace;
}

}  // namespace

SecondMoment SecondMoment::Fit(const at::Tensor& samples, int64_t max_rank) {
  const int64_t column_count = max_rank + kOversamplingCount;
  const bool is_exact = samples.size(1) <= 2 * column_count;
  const at::Tensor subspace = is_exact ? at::Tensor() : FindLeadingSubspace(samples, column_count);
  const at::Tensor coordinates = is_exact ? samples : samples.mm(subspace);
  const auto [ascending_eigenvalues, eigenvectors] =
      at::linalg_eigh(coordinates.t().mm(coordinates).to(at::kDouble));
  const at::Tensor eigenvalues = ascending_eigenvalues.flip(0).to(at::kFloat);
  const int64_t rank = std::min(
      max_rank, (eigenvalues > eigenvalues[0] * kMinRelativeEigenvalue).sum().item<int64_t>());
  const at::Tensor axes = eigenvectors.flip(1).narrow(1, 0, rank).to(at::kFloat);
  return {.axes = (is_exact ? axes : subspace.mm(axes)).t().contiguous(),
          .eigenvalues = eigenvalues.narrow(0, 0, rank),
          .trace = samples.norm(2, 1).square().sum().item<double>()};
}

Basis FitLeadingAxes(Basis basis, const at::Tensor& rows, int64_t max_axis_count) {
  const double row_weight = 1 / std::sqrt(static_cast<double>(rows.size(0)));
  // The estimate of each axis needs at least two rows.
  const SecondMoment covariance =
      SecondMoment::Fit((rows - basis.mean).mul_(basis.ComputeInverseScale() * row_weight),
                        std::min(max_axis_count, rows.size(0) / 2));
  const int64_t tail_axis_count = std::max<int64_t>(1, rows.size(1) - covariance.axes.size(0));
  basis.axes = covariance.axes.t().contiguous();
  basis.variance = covariance.eigenvalues;
  basis.tail_variance =
      (covariance.trace - basis.variance.sum(0, /*keepdim=*/true)).clamp_min(0) / tail_axis_count;
  return basis;
}

Whitening CreateWhitening(const Basis& basis, const at::Tensor& axes, const at::Tensor& gains) {
  // A constant feature has a scale of 0 in `basis`, and no component along any axis.
  return {.mean = ToVector(basis.mean),
          .scale = ToVector(at::where(basis.scale > 0, basis.scale, 1)),
          .axes = ToVector(axes),
          .gains = ToVector(gains)};
}

Whitening FitWhitening(const Basis& basis, const SecondMoment& moment, double strength) {
  return CreateWhitening(basis, moment.axes, (moment.eigenvalues * strength + 1).rsqrt());
}

}  // namespace slideaug
