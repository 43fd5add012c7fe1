#pragma once

#include <nlohmann/json.hpp>
#include <span>

#include "client/trainer/report/report.h"
#include "client/trainer/report/section.h"

// Builds the data for the files in templates/.

namespace slideaug::trainer {

// For summary.html.
nlohmann::json BuildSummaryData(std::span<const Section> sections);

// For design.html and settings.html.
nlohmann::json BuildDesignData(const Cohort& cohort, const StudyDescription& description);

// For results.html.
nlohmann::json BuildResultData(const Comparison& comparison);

// The next two functions return arrays of tables for breakdown.html.

nlohmann::json BuildRunTables(const Section& section);

nlohmann::json BuildSiteTables(const Cohort& cohort, const Section& section);

}  // namespace slideaug::trainer
