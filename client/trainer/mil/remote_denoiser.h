#pragma once

#include <string>

#include "client/cpp/client.h"
#include "core/api/requests.h"
#include "core/base/status.h"
#include "core/runtime/tensors.h"

namespace slideaug::trainer {

// One of the server's denoisers, with the options of its requests. Thread-safe.
class RemoteDenoiser {
 public:
  // Makes the server validate `options` for rows of `width`. An empty `options.model` selects the
  // server's only denoiser.
  static absl::StatusOr<RemoteDenoiser> Create(const Client& client, BagOptions options,
                                               int64_t width);

  // `features` is contiguous float32 (rows, width), and is not modified.
  absl::StatusOr<at::Tensor> AugmentBag(const at::Tensor& features,
                                        const Randomness& randomness) const;

  // Whether the model adds a single shift, which is independent of the features, to all rows.
  bool ShiftsWholeBags() const { return info_.architecture() == "site" && !options_.view_per_row; }

  // Returns an independent shift for each of `sample_rows`, which the server compares with its
  // model's distribution. Requires ShiftsWholeBags.
  absl::StatusOr<at::Tensor> DrawShifts(const at::Tensor& sample_rows,
                                        const Randomness& randomness) const;

  // Returns the tensors of core/ops/whitening.h, or an empty map if the model has no whitening.
  absl::StatusOr<TensorMap> FetchWhitening() const;

  const v1::ModelInfo& info() const { return info_; }
  const BagOptions& options() const { return options_; }

 private:
  RemoteDenoiser(Client client, BagOptions options, v1::ModelInfo info)
      : client_(std::move(client)), options_(std::move(options)), info_(std::move(info)) {}

  absl::StatusOr<at::Tensor> SendRequest(const at::Tensor& features, const Randomness& randomness,
                                         bool view_per_row) const;

  Client client_;
  BagOptions options_;
  v1::ModelInfo info_;
};

}  // namespace slideaug::trainer
