#include "core/ops/whitening.h"

#include "core/runtime/aten.h"

namespace slideaug {

TensorMap ToWhiteningTensors(const Whitening& whitening) {
  return {{kWhiteningMeanName, at::tensor(whitening.mean)},
          {kWhiteningScaleName, at::tensor(whitening.scale)},
          {kWhiteningAxesName,
           at::tensor(whitening.axes).view({whitening.GetRank(), whitening.GetWidth()})},
          {kWhiteningGainsName, at::tensor(whitening.gains)}};
}

at::Tensor ApplyWhitening(const TensorMap& tensors, const at::Tensor& rows) {
  if (!tensors.contains(kWhiteningAxesName)) return rows;
  const at::Tensor& axes = tensors.at(kWhiteningAxesName);
  const at::Tensor& scale = tensors.at(kWhiteningScaleName);
  const at::Tensor coordinates = (rows - tensors.at(kWhiteningMeanName)).div_(scale).mm(axes.t());
  return at::addcmul(rows, coordinates.mul_(tensors.at(kWhiteningGainsName) - 1).mm(axes), scale);
}

}  // namespace slideaug
