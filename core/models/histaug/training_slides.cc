#include "core/models/histaug/training_slides.h"

#include <set>

#include "absl/strings/str_join.h"
#include "core/io/tables/bag_sites.h"

namespace slideaug::histaug {

absl::StatusOr<std::string> ReadTrainingFingerprints(const Path& table_path) {
  const auto is_known_column = [](const std::string& name) { return IsRecordColumn(name, {}); };
  ABSL_ASSIGN_OR_RETURN(const Table table,
                        Table::ReadFromFile(table_path, is_known_column, "slide_id"));
  ABSL_ASSIGN_OR_RETURN(const RecordColumns columns, FindRecordColumns(table, {}));
  std::set<std::string> fingerprints;
  for (const Table::Row& row : table.rows) {
    const std::string slide_id = row.GetCellOrEmpty(columns.id);
    if (slide_id.empty())
      return MakeInvalidArgumentError(table.FormatLocation(row), ": the row has no slide_id");
    fingerprints.insert({GetSlideNameFingerprint(slide_id), GetPatientFingerprint(slide_id),
                         GetPatientFingerprint(row.GetCellOrEmpty(columns.patient))});
  }
  fingerprints.erase("");
  if (fingerprints.empty())
    return MakeInvalidArgumentError(table_path.string(), ": the table lists no slide");
  return absl::StrJoin(fingerprints, " ");
}

}  // namespace slideaug::histaug
