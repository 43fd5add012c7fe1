#pragma once

#include <span>
#include <string>
#include <utility>

#include "client/trainer/report/report.h"
#include "client/trainer/report/section.h"

// The contents of the report's CSV files. Users' scripts depend on the columns.

namespace slideaug::trainer {

// Returns runs.csv and predictions.csv.
std::pair<std::string, std::string> FormatRunTables(const Report& report);

std::string FormatSummaryTable(std::span<const Comparison> comparisons);

std::string FormatSiteTable(const Cohort& cohort, std::span<const Section> sections);

// Lists the cases of the first test set whose true class has the lowest mean probability over all
// runs. Has no rows for survival.
std::string FormatHardestCaseTable(const Report& report);

}  // namespace slideaug::trainer
