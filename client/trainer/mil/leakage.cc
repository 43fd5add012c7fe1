#include "client/trainer/mil/leakage.h"

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "client/trainer/tables/splits.h"
#include "core/io/bags/bag_identity.h"
#include "core/io/tables/bag_sites.h"

namespace slideaug::trainer {

absl::Status ValidateNoDenoiserLeakage(const v1::ModelInfo& denoiser, const Cohort& cohort,
                                       const BagStore& store, int fold_index) {
  const bool is_imported = denoiser.architecture() == "histaug";
  const std::string_view remedy =
      is_imported
          ? "; pass the table of its training slides to `slideaug import-histaug "
            "--training-slides` (src/histaug/dataset_csv/train.csv in HistAug's repository for a "
            "published "
            "model), and remove their patients from the cohort"
          : "; run `slideaug study` without --model, and with --slides for a paired model, or "
            "train one "
            "denoiser per fold on the directories that `slideaug-trainer folds` writes, and select "
            "them "
            "with --model 'fold-{fold}'; a reference cohort must contain no patient of this cohort";
  if (denoiser.training_bags().empty()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "denoiser '", denoiser.name(),
        "' does not record its training bags, so it may have been trained on test patients",
        remedy));
  }
  BagIndex training_bags;
  for (const std::string& fingerprint : denoiser.training_bags()) training_bags.Add(fingerprint);
  std::set<int> test_patient_indices;
  for (const int sample_index : cohort.folds[fold_index][kTest])
    test_patient_indices.insert(cohort.samples[sample_index].patient_index);
  std::set<std::string> leaked_patients;
  const std::set<std::string_view> fingerprints(std::from_range, denoiser.training_bags());
  for (const int patient_index : test_patient_indices) {
    const std::string fingerprint = GetPatientFingerprint(cohort.patients[patient_index]);
    if (!fingerprint.empty() && fingerprints.contains(kAnyTcgaPatientFingerprint)) {
      return absl::FailedPreconditionError(
          absl::StrCat("denoiser '", denoiser.name(),
                       "' was trained on TCGA patients, which may include test patient ",
                       cohort.patients[patient_index], remedy));
    }
    if (!fingerprint.empty() && fingerprints.contains(fingerprint))
      leaked_patients.insert(cohort.patients[patient_index]);
  }
  bool has_name_match = false;
  for (int sample_index = 0; sample_index < std::ssize(cohort.samples); ++sample_index) {
    const Sample& sample = cohort.samples[sample_index];
    if (!test_patient_indices.contains(sample.patient_index)) continue;
    const bool has_known_name = fingerprints.contains(GetSlideNameFingerprint(sample.path));
    has_name_match |= has_known_name;
    if (has_known_name || !training_bags.FindCopies(store.summary(sample_index).identity).empty())
      leaked_patients.insert(cohort.patients[sample.patient_index]);
  }
  if (leaked_patients.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "denoiser '", denoiser.name(), "' was trained on ", leaked_patients.size(),
      " test patients of fold ", fold_index, " (", FormatNameList(leaked_patients), ")",
      has_name_match ? ", or on other slides with the same file names" : "", remedy));
}

absl::Status ValidateNoDuplicateBags(const Cohort& cohort, const BagStore& store) {
  BagIndex earlier_bags;
  std::vector<std::vector<int>> earlier_copies;
  for (int sample_index = 0; sample_index < std::ssize(cohort.samples); ++sample_index) {
    const BagIdentity& identity = store.summary(sample_index).identity;
    earlier_copies.push_back(earlier_bags.FindCopies(identity));
    earlier_bags.Add(identity.fingerprint);
  }
  for (const Fold& fold : cohort.folds) {
    std::vector<std::optional<Partition>> partitions(cohort.samples.size());
    for (const Partition partition : kPartitions) {
      for (const int sample_index : fold[partition]) partitions[sample_index] = partition;
    }
    for (int sample_index = 0; sample_index < std::ssize(cohort.samples); ++sample_index) {
      for (const int copy_index : earlier_copies[sample_index]) {
        const std::optional<Partition> partition = partitions[sample_index];
        const std::optional<Partition> copy_partition = partitions[copy_index];
        if (!partition || !copy_partition || partition == copy_partition) continue;
        return MakeInvalidArgumentError(
            cohort.samples[sample_index].path.string(), " (", kPartitionNames[*partition],
            ") is a copy of ", cohort.samples[copy_index].path.string(), " (",
            kPartitionNames[*copy_partition],
            "); remove one from the table or assign both to the same patient");
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace slideaug::trainer
