#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "client/cpp/client.h"
#include "client/trainer/cohort/cohort.h"
#include "client/trainer/experiment/augmentation_spec.h"
#include "client/trainer/experiment/experiment.h"
#include "client/trainer/mil/bag_store.h"
#include "client/trainer/mil/mil_task.h"
#include "client/trainer/mil/remote_denoiser.h"
#include "client/trainer/mil/view_averaging.h"
#include "client/trainer/report/study_description.h"
#include "core/base/status.h"
#include "core/runtime/tensors.h"

namespace slideaug::trainer {

// The input of one training step: one or more bags that share a target.
struct TrainingExample {
  std::vector<at::Tensor> bags;
  at::Tensor target;  // See MilTask::EncodeTarget.
};

// One method of --augment: what it does to training bags, its whitening, and the views over which
// it averages predictions. docs/training.md defines the methods. Thread-safe.
class BagAugmentation {
 public:
  // The data that one training step needs from files and from the server.
  struct StepInputs {
    int sample_index = 0;
    LoadedBag bag;
    // The second bag of a Mixup pair. Unset for other methods.
    int partner_index = 0;
    at::Tensor partner_features;
  };

  // What the methods `default` and `augdiff` need to call the server.
  struct ServerOptions {
    std::optional<Client> client;
    std::string model_name;  // --model
    bool skip_distribution_check = false;
  };

  static bool MayUseServer(const std::string& method_name) {
    return method_name == "default" || method_name == "augdiff";
  }

  // The part of Create that needs no server, for a method for which MayUseServer is true.
  static absl::Status ValidateServerMethod(const AugmentationSpec& spec);

  // Validates everything that can be validated before training: the settings, the bags' stored
  // views, and that the server has a compatible denoiser for each fold that was not trained on the
  // fold's test patients. `cohort` and `store` must outlive the result.
  static absl::StatusOr<BagAugmentation> Create(const AugmentationSpec& spec, const Cohort& cohort,
                                                const BagStore& store, const ServerOptions& server);

  // Whether FetchInputs may wait for a file or for the server.
  bool NeedsPrefetching(int fold_index) const;

  // Performs the step's file reads and RPC. May run on a prefetch thread.
  absl::StatusOr<StepInputs> FetchInputs(const Trial& trial, int sample_index, int64_t epoch) const;

  // Returns the site shift of each of the trial's training bags, from a single RPC. Returns an
  // undefined tensor if the method shifts no bags.
  absl::StatusOr<at::Tensor> FetchSiteShifts(const Trial& trial, int64_t epoch) const;

  // The data that all steps of an epoch share.
  struct EpochInputs {
    const Trial& trial;
    const MilTask& task;
    at::Tensor feature_scale;  // The standard deviation of each feature.
    at::Tensor site_shifts;    // From FetchSiteShifts.
  };

  // Performs the step's tensor operations. Runs on the training thread.
  TrainingExample CreateExample(const StepInputs& inputs, const EpochInputs& epoch_inputs,
                                uint64_t random_key) const;

  // Returns the tensors of core/ops/whitening.h, or an empty map.
  TensorMap GetWhitening(int fold_index) const {
    return folds_.empty() ? TensorMap() : folds_[fold_index].whitening;
  }

  // `seed` determines the generated views. The result refers to this object.
  ViewAveraging GetAveraging(int fold_index, uint64_t seed) const;

  // Whether the server augments the fold's training bags.
  bool UsesDenoiser(int fold_index) const {
    return !folds_.empty() && folds_[fold_index].augments_bags;
  }

  // Whether a site shift, if any, is the only change to the fold's training bags.
  bool OnlyShiftsBags(int fold_index) const {
    return kind_ == Kind::kNone && !UsesRequestPerBag(fold_index);
  }

  // Returns "" if the method uses no denoiser.
  std::string GetDenoiserDigest(int fold_index) const {
    return folds_.empty() ? "" : folds_[fold_index].denoiser.info().digest();
  }

  MethodDescription DescribeMethod() const;

 private:
  // What the trainer itself does to a bag.
  enum class Kind : uint8_t { kNone, kNoise, kDropout, kMixup, kPseudoBags, kStoredViews };

  struct FoldModel {
    RemoteDenoiser denoiser;
    bool augments_bags = true;
    TensorMap whitening;
  };

  BagAugmentation(AugmentationSpec spec, const Cohort& cohort, const BagStore& store)
      : spec_(std::move(spec)), cohort_(&cohort), store_(&store) {}

  absl::Status ValidateStoredViews() const;
  // Resolves and validates each fold's denoiser.
  absl::Status ResolveDenoisers(const ServerOptions& server);
  absl::Status ConfigureDefaultMethod(const ServerOptions& server);
  // Rejects a setting of the method `default` that has no effect on these bags and models.
  absl::Status ValidateDefaultSettings() const;
  bool UsesRequestPerBag(int fold_index) const {
    return UsesDenoiser(fold_index) && !UsesSiteShifts(fold_index);
  }
  bool UsesSiteShifts(int fold_index) const {
    return UsesDenoiser(fold_index) && folds_[fold_index].denoiser.ShiftsWholeBags();
  }
  // Draws each row independently from the original features or one of the selected stored views.
  at::Tensor SampleStoredViews(const LoadedBag& bag, const at::Generator& generator) const;

  // The parts of DescribeMethod.
  MethodDescription DescribeFold(int fold_index) const;
  void DescribeLocalStep(MethodDescription& description) const;
  std::string FormatSampledViews() const;

  AugmentationSpec spec_;
  const Cohort* cohort_;
  const BagStore* store_;
  Kind kind_ = Kind::kNone;
  double amount_ = 0;
  std::vector<FoldModel> folds_;  // Empty if the method uses no server.
  ViewAveraging averaging_;
};

}  // namespace slideaug::trainer
