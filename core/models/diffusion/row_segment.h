#pragma once

#include <span>
#include <vector>

#include "core/models/diffusion/row_task.h"

namespace slideaug {

// Consecutive rows of one task, in the memory in which a pass computes on them.
struct RowSegment {
  RowTask* task;
  RowBlock rows;

  const RowRequest& request() const { return *task->request; }
};

inline int64_t CountRows(std::span<const RowSegment> segments) {
  int64_t row_count = 0;
  for (const RowSegment& segment : segments) row_count += segment.rows.row_count;
  return row_count;
}

// Joins segments that are adjacent in memory and for which `can_join(previous, next)` holds, so
// that fewer kernels are launched. A joined segment has the task and the first index of its first
// part.
template <typename Predicate>
std::vector<RowSegment> JoinSegments(std::span<const RowSegment> segments,
                                     const Predicate& can_join) {
  std::vector<RowSegment> joined;
  for (const RowSegment& segment : segments) {
    if (!joined.empty() && can_join(joined.back(), segment)) {
      RowBlock& previous = joined.back().rows;
      if (previous.input + previous.GetByteCount() == segment.rows.input &&
          previous.output + previous.GetByteCount() == segment.rows.output &&
          previous.faults + previous.row_count == segment.rows.faults) {
        previous.row_count += segment.rows.row_count;
        previous.indices = {};
        continue;
      }
    }
    joined.push_back(segment);
  }
  return joined;
}

}  // namespace slideaug
