#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "core/base/files.h"
#include "core/base/status.h"
#include "core/io/tables/labels.h"
#include "core/io/tables/name_list.h"

namespace slideaug::trainer {

// A labelled bag or tile.
struct Sample {
  std::string id;
  Path path;
  int patient_index = 0;    // Into Cohort::patients.
  int site_index = 0;       // Into Cohort::sites.
  int label = 0;            // Index into Cohort::classes.
  std::string digest;       // Of the contents. Set by BagStore or TileStore.
  std::string cohort_name;  // The table's `cohort` cell. May be empty.
  SurvivalOutcome outcome;  // Only in a survival cohort.
};

// Indices into Cohort::samples for each Partition. No patient occurs in two partitions.
using Fold = std::array<std::vector<int>, 3>;

// A user-facing description of an exclusion or an assumption.
struct CohortNote {
  // For the terminal. Example: "2 listed slides have no label (a, b) and are excluded".
  std::string FormatWithNames() const;
  // For the report, which identifies no slide or patient.
  std::string FormatWithoutNames() const { return statement + consequence; }

  std::string statement;
  std::set<std::string> names;  // Of the slides, patients or files that `statement` counts.
  std::string consequence;
};

struct Cohort {
  bool HasSites() const { return sites != std::vector<std::string>{""}; }

  // Returns the number of distinct patients among `sample_indices`.
  int CountPatients(std::span<const int> sample_indices) const;

  std::vector<Sample> samples;  // Sorted by path.
  std::vector<std::string> patients;
  std::vector<std::string> sites;
  // In a survival cohort, these are only the two strata by which folds are stratified.
  std::vector<std::string> classes;
  bool is_survival = false;
  std::vector<Fold> folds;
  std::vector<CohortNote> notes;
  std::string skipped_files;      // Complete lines about the files that are not bags or tiles.
  std::vector<Path> table_paths;  // The label and split tables.
};

struct CohortOptions {
  Path root;  // The directory of bags or tiles.
  std::vector<Path> label_paths;
  std::vector<Path> split_paths;
  TableOptions tables;  // If it lists classes, samples with other labels are excluded.
  bool drop_missing = false;
  bool drop_shared = false;

  // Used only if `split_paths` is empty.
  int fold_count = 5;
  bool group_by_site = false;

  // Seeds generated folds and generated validation partitions. Defaults to 0.
  std::optional<uint64_t> fold_seed;
};

enum class SampleKind : uint8_t { kBag, kTile };

// Joins the tables with the files under `options.root`, then reads or generates the folds.
absl::StatusOr<Cohort> LoadCohort(const CohortOptions& options, SampleKind sample_kind);

// Returns a copy of `cohort` whose test samples refer to the files of the same names in
// `shifted_directory`, and whose other samples have empty paths. A test sample without data there
// is an error, unless `drop_missing` is set. Its path is then empty, and `cohort` gets a note.
absl::StatusOr<Cohort> LoadShiftedCohort(const Path& shifted_directory, bool drop_missing,
                                         SampleKind sample_kind, Cohort& cohort);

}  // namespace slideaug::trainer
