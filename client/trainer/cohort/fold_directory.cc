#include "client/trainer/cohort/fold_directory.h"

#include <re2/re2.h>

#include <algorithm>
#include <filesystem>
#include <map>
#include <ranges>
#include <string>
#include <vector>

#include "client/trainer/tables/splits.h"
#include "core/base/output_writer.h"
#include "core/io/tables/csv_writer.h"

namespace slideaug::trainer {

namespace {

namespace fs = std::filesystem;

struct FoldFiles {
  // Returns whether `entry` already is the table or link that belongs at its path.
  bool Contains(const fs::directory_entry& entry) const {
    if (const auto it = link_targets.find(entry.path()); it != link_targets.end())
      return entry.is_symlink() && fs::read_symlink(entry.path()) == it->second;
    const auto it = tables.find(entry.path());
    return it != tables.end() && ReadFile(entry.path()).value_or("") == it->second.contents();
  }

  std::map<Path, CsvWriter> tables;
  std::map<Path, Path> link_targets;
};

// Returns a label table of `sample_indices` whose columns have the default names.
CsvWriter BuildSiteTable(const Cohort& cohort, const std::vector<int>& sample_indices) {
  CsvWriter table;
  // Survival outcomes do not define the groups within which sites are compared.
  const auto get_label_cells = [&](const std::string& label) {
    return std::vector(cohort.is_survival ? 0 : 1, label);
  };
  table.AppendRow("slide_id", "case_id", "site", "cohort", get_label_cells("label"));
  for (const int sample_index : sample_indices) {
    const Sample& sample = cohort.samples[sample_index];
    table.AppendRow(sample.id, cohort.patients[sample.patient_index],
                    cohort.sites[sample.site_index], sample.cohort_name,
                    get_label_cells(cohort.classes[sample.label]));
  }
  return table;
}

FoldFiles BuildFoldFiles(const Cohort& cohort, const Path& output_directory) {
  FoldFiles files;
  for (const auto& [fold_index, fold] : std::views::enumerate(cohort.folds)) {
    CsvWriter& table = files.tables[output_directory / absl::StrCat("splits_", fold_index, ".csv")];
    table.AppendRow("", kPartitionNames[kTraining], kPartitionNames[kValidation],
                    kPartitionNames[kTest]);
    const size_t row_count = std::ranges::max(fold, {}, &std::vector<int>::size).size();
    for (size_t row_index = 0; row_index < row_count; ++row_index) {
      const auto get_id = [&](Partition partition) {
        return row_index < fold[partition].size() ? cohort.samples[fold[partition][row_index]].id
                                                  : "";
      };
      table.AppendRow(row_index, get_id(kTraining), get_id(kValidation), get_id(kTest));
    }
    if (cohort.HasSites()) {
      files.tables[output_directory / "labels" / absl::StrCat("fold-", fold_index, ".csv")] =
          BuildSiteTable(cohort, fold[kTraining]);
    }
    for (const int sample_index : fold[kTraining]) {
      const Sample& sample = cohort.samples[sample_index];
      Path link_path = output_directory / absl::StrCat("fold-", fold_index) / sample.id;
      link_path += sample.path.extension();
      files.link_targets[link_path] = fs::absolute(sample.path);
    }
  }
  return files;
}

// Returns the tables and links of other folds. A stale link would leak a test patient into a
// denoiser's training data, and --splits would read a stale table.
absl::StatusOr<std::vector<Path>> FindStaleFiles(const FoldFiles& files,
                                                 const Path& output_directory,
                                                 const OutputWriter& writer, bool overwrite) {
  static const RE2 table_pattern(R"((splits_|labels/fold-)\d+\.csv)");
  static const RE2 link_pattern(R"((?s)fold-\d+(/.*)?)");
  std::vector<Path> stale_paths;
  for (auto it = fs::recursive_directory_iterator(output_directory); it != fs::end(it); ++it) {
    if (it->path().filename().string().starts_with('.')) {
      it.disable_recursion_pending();
      continue;
    }
    if (fs::is_directory(it->symlink_status()) || files.Contains(*it)) continue;
    if (!overwrite) {
      return absl::AlreadyExistsError(
          absl::StrCat(output_directory.string(), " is not empty: ", it->path().string(),
                       " is not part of these folds; pass --overwrite, or choose another --out"));
    }
    const std::string name = it->path().lexically_relative(output_directory);
    if (RE2::FullMatch(name, table_pattern)) {
      ABSL_RETURN_IF_ERROR(writer.ValidateReplaceable(it->path(), {}));
    } else if (!RE2::FullMatch(name, link_pattern)) {
      continue;
    } else if (!it->is_symlink()) {
      return absl::AlreadyExistsError(
          it->path().string() +
          ": expected only links in a fold's directory; move this file, or choose another --out");
    }
    stale_paths.push_back(it->path());
  }
  return stale_paths;
}

}  // namespace

absl::Status WriteFolds(const Cohort& cohort, const Path& output_directory, bool overwrite) {
  for (const Sample& sample : cohort.samples) {
    if (*fs::absolute(sample.path).lexically_proximate(fs::absolute(output_directory)).begin() ==
        "..")
      continue;
    return MakeInvalidArgumentError("--out must not contain the input '", sample.path.string(),
                                    "'; choose another directory");
  }
  ABSL_ASSIGN_OR_RETURN(
      const OutputWriter writer,
      OutputWriter::LockDirectory(output_directory,
                                  {.overwrite = overwrite, .input_paths = cohort.table_paths}));
  const FoldFiles files = BuildFoldFiles(cohort, output_directory);
  ABSL_ASSIGN_OR_RETURN(const std::vector<Path> stale_paths,
                        FindStaleFiles(files, output_directory, writer, overwrite));
  for (const Path& path : stale_paths) {
    fs::remove(path);
    for (Path parent = path.parent_path(); fs::is_empty(parent); parent = parent.parent_path())
      fs::remove(parent);  // Stops at `output_directory`, which contains the lock.
  }
  for (const auto& [link_path, target] : files.link_targets) {
    fs::create_directories(link_path.parent_path());
    if (!fs::is_symlink(link_path)) fs::create_symlink(target, link_path);
  }
  // The tables are last, so that an interrupted command leaves none whose links are incomplete.
  for (const auto& [path, table] : files.tables) {
    if (fs::exists(path)) continue;
    ABSL_RETURN_IF_ERROR(WriteTextFile(writer, path, {}, table.contents()));
  }
  return absl::OkStatus();
}

}  // namespace slideaug::trainer
