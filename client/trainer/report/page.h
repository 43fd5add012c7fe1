#pragma once

#include <span>
#include <string>

#include "client/trainer/report/report.h"
#include "client/trainer/report/section.h"
#include "client/trainer/stats/comparison.h"

namespace slideaug::trainer {

// What the head of a page records, so that a later run recognises the page.
struct PageStamp {
  std::string command_digest;
  std::string date;  // YYYY-MM-DD, in UTC.
};

// Renders a self-contained HTML page without scripts. Text from user input is escaped.
std::string RenderPage(const Report& report, std::span<const Comparison> comparisons,
                       std::span<const Section> sections, const PageStamp& stamp);

}  // namespace slideaug::trainer
