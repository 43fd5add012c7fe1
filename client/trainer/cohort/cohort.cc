#include "client/trainer/cohort/cohort.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <ranges>
#include <span>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "client/trainer/cohort/folds.h"
#include "client/trainer/cohort/survival_strata.h"
#include "client/trainer/tables/splits.h"
#include "core/io/bags/bag.h"
#include "core/io/images/codec.h"
#include "core/io/tables/cell_text.h"
#include "core/io/tables/file_index.h"
#include "core/io/tables/record_matcher.h"

namespace slideaug::trainer {

namespace {

absl::StatusOr<FileListing> ListSampleFiles(const Path& root, SampleKind sample_kind) {
  return sample_kind == SampleKind::kBag ? ListBags(root) : ListDirectory(root, kImageExtensions);
}

absl::StatusOr<bool> HasData(const Path& path, SampleKind sample_kind) {
  if (!std::filesystem::exists(path)) return false;  // The path is a dangling link.
  if (sample_kind == SampleKind::kTile) return true;
  ABSL_ASSIGN_OR_RETURN(const Bag bag, ReadBag(path));
  return bag.row_count() > 0;
}

// Merges the records of the label and split tables by file, and converts them to samples.
class CohortBuilder {
 public:
  // `options` and `files` must outlive the builder.
  CohortBuilder(const CohortOptions& options, std::span<const Path> files, SampleKind sample_kind,
                bool is_survival)
      : options_(options),
        files_(files),
        sample_kind_(sample_kind),
        is_survival_(is_survival),
        matcher_(options.root, files, /*match_directories=*/sample_kind == SampleKind::kTile) {}

  absl::Status AddLabelRecords(std::span<const LabelRecord> records) {
    for (const LabelRecord& record : records) {
      ABSL_ASSIGN_OR_RETURN(const std::vector<Path> files, AttachRecordToFiles(record));
      if (!record.patient.empty())
        files_by_patient_[CanonicalizeValue(record.patient)].append_range(files);
      // If there are split tables, only the slides listed in them are required.
      if (options_.split_paths.empty() && MatchesClassFilter(record)) RequireFiles(record, files);
    }
    return absl::OkStatus();
  }

  // Returns the files that `record` refers to. A patient ID refers to all of the patient's slides.
  absl::StatusOr<std::vector<Path>> AddSplitRecord(const LabelRecord& record) {
    const auto it = files_by_patient_.find(CanonicalizeValue(record.id));
    ABSL_ASSIGN_OR_RETURN(
        std::vector<Path> files,
        AttachRecordToFiles(record, it == files_by_patient_.end() ? nullptr : &it->second));
    RequireFiles(record, files);
    return files;
  }

  // Fills the samples, patients, sites and classes of `cohort`, with one note for each kind of
  // missing data. Returns the sample index of each included file.
  absl::StatusOr<std::map<Path, int>> BuildSamples(Cohort& cohort) {
    std::vector<FileRecord> included_records;
    for (const Path& file : listed_files_) {
      const LabelRecord& record = matcher_.records_by_file().at(file);
      if (!MatchesClassFilter(record)) continue;
      ABSL_ASSIGN_OR_RETURN(const std::string problem, FindMissingData(file, record));
      if (problem.empty()) {
        included_records.emplace_back(file, record);
      } else {
        ids_by_problem_[problem].insert(record.id);
      }
    }
    if (!rows_without_id_.empty()) {
      cohort.notes.push_back(
          {absl::StrCat(rows_without_id_.size(), " table rows are incomplete"), rows_without_id_});
    }
    for (const auto& [problem, ids] : ids_by_problem_)
      cohort.notes.push_back({absl::StrCat(ids.size(), " listed slides ", problem), ids});
    return AppendSamples(included_records, cohort);
  }

  // Fails if a value of --classes or --by-site finds no data at all, which is not a missing value.
  absl::Status ValidateRequestedData() const {
    for (const std::string& class_name : options_.tables.classes) {
      if (spellings_by_label_.contains(CanonicalizeValue(class_name))) continue;
      return MakeInvalidArgumentError(
          "--classes: no slide has the label '", class_name, "'; the labels are: ",
          FormatNameList({std::from_range, spellings_by_label_ | std::views::values}));
    }
    if (options_.group_by_site && !has_sites_) {
      return MakeInvalidArgumentError(
          "the tables have no site, which --by-site requires; set --site-column to the name of the "
          "site column");
    }
    return absl::OkStatus();
  }

  bool has_patients() const { return has_patients_; }
  bool HasLabels() const { return !spellings_by_label_.empty(); }

  // Returns the files that no table requires, except those that --classes excludes.
  std::set<std::string> FindUnlistedFiles() const {
    std::set<std::string> names;
    for (const Path& file : files_) {
      const auto it = matcher_.records_by_file().find(file);
      if (!listed_files_.contains(file) &&
          (it == matcher_.records_by_file().end() || MatchesClassFilter(it->second)))
        names.insert(file.lexically_relative(options_.root));
    }
    return names;
  }

 private:
  using FileRecord = std::pair<Path, LabelRecord>;

  // An unlabelled record matches, because another table may provide its label.
  bool MatchesClassFilter(const LabelRecord& record) const {
    const std::vector<std::string>& classes = options_.tables.classes;
    return classes.empty() || record.label.empty() ||
           std::ranges::contains(classes, CanonicalizeValue(record.label), CanonicalizeValue);
  }

  // Like RecordMatcher::AttachRecord, and notes which fields the tables have.
  absl::StatusOr<std::vector<Path>> AttachRecordToFiles(
      const LabelRecord& record, const std::vector<Path>* patient_files = nullptr) {
    if (!record.label.empty())
      spellings_by_label_.try_emplace(CanonicalizeValue(record.label), record.label);
    has_patients_ |= !record.patient.empty();
    has_sites_ |= !record.site.empty();
    return matcher_.AttachRecord(record, patient_files);
  }

  void RequireFiles(const LabelRecord& record, std::span<const Path> files) {
    if (record.id.empty()) {
      rows_without_id_.insert(record.location + ": the slide ID is missing");
    } else if (files.empty()) {
      ids_by_problem_["have no file in " + options_.root.string()].insert(record.id);
    }
    listed_files_.insert_range(files);
  }

  // Returns a phrase that completes "listed slides ...", or "" if nothing is missing.
  absl::StatusOr<std::string> FindMissingData(const Path& file, const LabelRecord& record) const {
    if (is_survival_ && !record.outcome) return "have no survival time or no event status";
    if (!is_survival_ && record.label.empty()) return "have no label";
    // The slide could belong to any patient, and therefore to another partition.
    if (record.patient.empty() && has_patients_) return "have no patient ID";
    if (record.site.empty() && options_.group_by_site) return "have no site";
    ABSL_ASSIGN_OR_RETURN(const bool has_data, HasData(file, sample_kind_));
    if (has_data) return "";
    return std::filesystem::exists(file) ? "have a bag with no rows" : "are links to no file";
  }

  // Appends the most frequent spelling of each distinct value of `field` to `names`, and returns
  // the index of each canonical value. The indices do not depend on the row order of the tables.
  static std::map<std::string, int> IndexDistinctValues(std::span<const FileRecord> records,
                                                        std::string LabelRecord::* field,
                                                        std::vector<std::string>& names) {
    std::map<std::string, int> spelling_counts;
    for (const auto& [file, record] : records) ++spelling_counts[record.*field];
    std::map<std::string, std::pair<int, std::string>> best_spellings;
    for (const auto& [spelling, count] : spelling_counts) {
      auto& best_spelling = best_spellings[CanonicalizeValue(spelling)];
      if (count > best_spelling.first) best_spelling = {count, NormalizeNumber(spelling)};
    }
    for (const auto& [count, spelling] : best_spellings | std::views::values)
      names.push_back(spelling);
    // Part of the seed contract: the order ignores the case of ASCII letters only.
    std::ranges::sort(names, {}, [](std::string_view name) { return absl::AsciiStrToLower(name); });
    std::map<std::string, int> indices;
    for (const auto& [index, name] : std::views::enumerate(names))
      indices[CanonicalizeValue(name)] = index;
    return indices;
  }

  std::map<Path, int> AppendSamples(std::span<FileRecord> records, Cohort& cohort) const {
    for (auto& [file, record] : records) record.patient = ResolvePatient(file, record);
    const auto patient_indices =
        IndexDistinctValues(records, &LabelRecord::patient, cohort.patients);
    const auto site_indices = IndexDistinctValues(records, &LabelRecord::site, cohort.sites);
    const auto class_indices = IndexDistinctValues(records, &LabelRecord::label, cohort.classes);
    std::map<Path, int> sample_indices;
    for (const auto& [file, record] : records) {
      sample_indices[file] = static_cast<int>(cohort.samples.size());
      cohort.samples.push_back(
          {.id = StripExtensions(file.lexically_relative(options_.root).string()),
           .path = file,
           .patient_index = patient_indices.at(CanonicalizeValue(record.patient)),
           .site_index = site_indices.at(CanonicalizeValue(record.site)),
           .label = class_indices.at(CanonicalizeValue(record.label)),
           .cohort_name = record.cohort,
           .outcome = record.outcome.value_or(SurvivalOutcome())});
    }
    return sample_indices;
  }

  const CohortOptions& options_;
  std::span<const Path> files_;
  SampleKind sample_kind_;
  bool is_survival_;
  RecordMatcher matcher_;
  std::map<std::string, std::vector<Path>> files_by_patient_;
  std::map<std::string, std::string> spellings_by_label_;  // Keyed by the canonical label.
  bool has_patients_ = false;
  bool has_sites_ = false;
  std::set<Path> listed_files_;
  std::set<std::string> rows_without_id_;
  std::map<std::string, std::set<std::string>> ids_by_problem_;
};

// Fails unless the tables have labels and every column that a flag names.
absl::Status ValidateColumns(const CohortOptions& options, const LabelTables& label_tables,
                             const SplitTables& split_tables, bool has_labels) {
  ColumnOverrides overrides = options.tables.column_overrides;
  if (!has_labels && overrides.label.empty()) {
    if (options.label_paths.empty()) {
      return MakeInvalidArgumentError(
          split_tables.paths[0].string(),
          ": the table has no labels; pass --labels, or set --label-column");
    }
    overrides.label = "label";
  }
  std::vector<std::string> column_names;
  for (const auto* names : {&label_tables.column_names, &split_tables.column_names}) {
    for (const std::string& name : *names) {
      if (!name.empty() && !std::ranges::contains(column_names, name)) column_names.push_back(name);
    }
  }
  const Path& path = options.label_paths.empty() ? split_tables.paths[0] : options.label_paths[0];
  absl::Status status =
      AnnotateStatus(path.string(), ValidateColumnOverrides(overrides, column_names));
  if (status.ok() || has_labels || !options.tables.column_overrides.label.empty()) return status;
  return MakeInvalidArgumentError(
      status.message(),
      "; survival requires bags, a time column, and an event or censorship column");
}

// Describes the skipped files of `listing`, except the tables that are in use.
std::string DescribeSkippedFiles(FileListing listing, std::span<const Path> table_paths) {
  std::erase_if(listing.skipped_files, [&](const SkippedFile& file) {
    return std::ranges::any_of(table_paths, [&](const Path& table_path) {
      std::error_code ignored_error;
      return file.path.filename() == table_path.filename() &&
             std::filesystem::equivalent(file.path, table_path, ignored_error);
    });
  });
  return listing.DescribeSkippedFiles();
}

using FilesByPartition = std::array<std::set<Path>, 3>;

// Converts files to sample indices. A patient who occurs in several partitions is kept in test, or
// otherwise in validation, and is added to `shared_patients`.
Fold BuildDisjointFold(const FilesByPartition& files, const std::map<Path, int>& sample_indices,
                       const Cohort& cohort, std::set<std::string>& shared_patients) {
  Fold fold;
  std::map<int, Partition> partition_by_patient;
  for (const Partition partition : kPartitions | std::views::reverse) {
    for (const Path& file : files[partition]) {
      const auto it = sample_indices.find(file);
      if (it == sample_indices.end()) continue;
      const int patient_index = cohort.samples[it->second].patient_index;
      if (partition_by_patient.try_emplace(patient_index, partition).first->second == partition) {
        fold[partition].push_back(it->second);
      } else {
        shared_patients.insert(cohort.patients[patient_index]);
      }
    }
  }
  return fold;
}

}  // namespace

std::string CohortNote::FormatWithNames() const {
  if (names.empty()) return FormatWithoutNames();
  return absl::StrCat(statement, " (", FormatNameList(names), ")", consequence);
}

int Cohort::CountPatients(std::span<const int> sample_indices) const {
  std::set<int> patient_indices;
  for (const int index : sample_indices) patient_indices.insert(samples[index].patient_index);
  return static_cast<int>(patient_indices.size());
}

absl::StatusOr<Cohort> LoadCohort(const CohortOptions& options, SampleKind sample_kind) {
  if (options.label_paths.empty() && options.split_paths.empty())
    return MakeInvalidArgumentError("--labels is required, unless the --splits tables have labels");
  ABSL_ASSIGN_OR_RETURN(const FileListing listing, ListSampleFiles(options.root, sample_kind));
  TableOptions table_options = options.tables;
  table_options.allow_survival = sample_kind == SampleKind::kBag && table_options.classes.empty();
  ABSL_ASSIGN_OR_RETURN(const LabelTables label_tables,
                        ReadLabelTables(options.label_paths, table_options));
  ABSL_ASSIGN_OR_RETURN(const SplitTables split_tables,
                        ReadSplitTables(options.split_paths, options.tables,
                                        /*has_label_tables=*/!options.label_paths.empty()));
  CohortBuilder builder(options, listing.paths, sample_kind, label_tables.is_survival);
  ABSL_RETURN_IF_ERROR(builder.AddLabelRecords(label_tables.records));
  const std::vector<FoldRecords>& splits = split_tables.folds;
  std::vector<FilesByPartition> files_by_fold(splits.size());
  for (auto [split, fold_files] : std::views::zip(splits, files_by_fold)) {
    for (const Partition partition : kPartitions) {
      for (const LabelRecord& record : split.partitions[partition]) {
        ABSL_ASSIGN_OR_RETURN(const std::vector<Path> files, builder.AddSplitRecord(record));
        fold_files[partition].insert_range(files);
      }
    }
  }
  ABSL_RETURN_IF_ERROR(ValidateColumns(options, label_tables, split_tables,
                                       builder.HasLabels() || label_tables.is_survival));
  ABSL_RETURN_IF_ERROR(builder.ValidateRequestedData());
  Cohort cohort{.is_survival = label_tables.is_survival, .table_paths = options.label_paths};
  cohort.table_paths.append_range(split_tables.paths);
  cohort.skipped_files = DescribeSkippedFiles(listing, cohort.table_paths);
  ABSL_ASSIGN_OR_RETURN(const auto sample_indices, builder.BuildSamples(cohort));

  std::vector<std::string> errors;
  for (CohortNote& note : cohort.notes) {
    if (!options.drop_missing)
      errors.push_back(note.FormatWithNames() + "; --drop-missing excludes them");
    note.consequence = " and are excluded";
  }
  for (const auto& [split, fold_files] : std::views::zip(splits, files_by_fold)) {
    std::set<std::string> shared_patients;
    cohort.folds.push_back(BuildDisjointFold(fold_files, sample_indices, cohort, shared_patients));
    if (shared_patients.empty()) continue;
    CohortNote& note =
        cohort.notes.emplace_back(absl::StrCat(split.source, ": ", shared_patients.size(),
                                               " patients are in more than one partition"),
                                  shared_patients);
    if (!options.drop_shared) {
      errors.push_back(note.FormatWithNames() +
                       "; --drop-shared keeps them only in test, or otherwise in val");
    }
    note.consequence = " and are kept only in test, or otherwise in val";
  }
  if (errors.empty() && cohort.samples.empty()) {
    errors.emplace_back("the tables list no slide that has both a file and a label");
    errors.append_range(cohort.notes | std::views::transform(&CohortNote::FormatWithNames));
  }
  if (!errors.empty()) {
    // A file that is reported as missing may be among the skipped files.
    return MakeInvalidArgumentError(absl::StripTrailingAsciiWhitespace(
        absl::StrCat(absl::StrJoin(errors, "\n"), "\n", cohort.skipped_files)));
  }
  if (const std::set<std::string> names = builder.FindUnlistedFiles(); !names.empty()) {
    cohort.notes.push_back({absl::StrCat(names.size(), " files are not listed in ",
                                         splits.empty() ? "--labels" : "--splits"),
                            names, " and are not used"});
  }
  if (!builder.has_patients() && cohort.patients.size() == cohort.samples.size()) {
    cohort.notes.emplace_back(
        "each file is treated as a separate patient; if files share a patient, add a case_id "
        "column to the label table");
  }
  if (cohort.is_survival) {
    ABSL_RETURN_IF_ERROR(AssignSurvivalStrata(options.fold_count, cohort));
  } else if (table_options.allow_survival && label_tables.has_survival_columns &&
             table_options.column_overrides.label.empty()) {
    cohort.notes.emplace_back(
        "the table has both a label column and survival columns, and the labels are used; set "
        "--time-column to train survival models instead");
  }
  ABSL_RETURN_IF_ERROR(CompleteFolds(options, cohort));
  return cohort;
}

absl::StatusOr<Cohort> LoadShiftedCohort(const Path& shifted_directory, bool drop_missing,
                                         SampleKind sample_kind, Cohort& cohort) {
  ABSL_ASSIGN_OR_RETURN(const FileListing listing, ListSampleFiles(shifted_directory, sample_kind));
  cohort.skipped_files += DescribeSkippedFiles(listing, cohort.table_paths);
  const FileIndex file_index(shifted_directory, listing.paths, /*match_directories=*/false);
  Cohort shifted_cohort = cohort;
  for (Sample& sample : shifted_cohort.samples) sample.path.clear();
  std::set<std::string> missing_ids;
  for (const auto& [fold_index, fold] : std::views::enumerate(cohort.folds)) {
    std::set<int> labels;
    std::vector<int> available_indices;
    for (const int sample_index : fold[kTest]) {
      Sample& sample = shifted_cohort.samples[sample_index];
      ABSL_ASSIGN_OR_RETURN(const std::vector<Path> files, file_index.FindFiles(sample.id));
      ABSL_ASSIGN_OR_RETURN(const bool has_data,
                            files.empty() ? false : HasData(files[0], sample_kind));
      if (has_data) {
        sample.path = files[0];
        labels.insert(sample.label);
        available_indices.push_back(sample_index);
      } else {
        missing_ids.insert(sample.id);
      }
    }
    if (drop_missing && cohort.is_survival && !HasComparablePair(cohort, available_indices)) {
      return MakeInvalidArgumentError("--shifted: the test files of fold ", fold_index, " in ",
                                      shifted_directory.string(), " ", kNoComparablePairMessage);
    }
    if (drop_missing && !cohort.is_survival && labels.size() < 2) {
      return MakeInvalidArgumentError(
          "--shifted must contain test files of at least 2 classes for "
          "each fold; fold ",
          fold_index, " has ", labels.size(), " in ", shifted_directory.string());
    }
  }
  if (missing_ids.empty()) return shifted_cohort;
  CohortNote note{absl::StrCat(missing_ids.size(), " test files are missing from ",
                               shifted_directory.string(), " or have no rows"),
                  missing_ids};
  if (!drop_missing) {
    return MakeInvalidArgumentError("--shifted: ", note.FormatWithNames(),
                                    "; --drop-missing excludes them");
  }
  note.consequence = " and are excluded from the shifted test set";
  cohort.notes.push_back(std::move(note));
  return shifted_cohort;
}

}  // namespace slideaug::trainer
