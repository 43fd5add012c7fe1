#include "core/ops/placement.h"

#include <vector>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/ops/onednn.h"

namespace slideaug {
namespace {

// Returns the placements that `device` supports natively, fastest first. On a GPU, fp16 is as fast
// as bf16 and has three more mantissa bits.
std::vector<Placement> GetNativePlacements(c10::Device device) {
  if (device.is_cuda()) return {{device, c10::kHalf}, {device, c10::kBFloat16}, {device}};
  std::vector<Placement> placements;
#ifdef SLIDEAUG_ONEDNN
  if (CpuHasAvx2()) placements.push_back({.int8 = true});
  // With AMX, bf16 multiplication is so fast that quantising the rows costs more than int8 saves.
  if (CpuHasBf16()) {
    placements.insert(CpuHasAmx() ? placements.begin() : placements.end(),
                      {device, c10::kBFloat16});
  }
#endif
  placements.push_back({device});
  return placements;
}

}  // namespace

std::string_view GetPrecisionName(Placement placement) {
  if (placement.int8) return placement.float_group_count == 0 ? "int8" : "int8+fp32";
  if (placement.dtype == c10::kFloat) return "fp32";
  if (placement.dtype == c10::kShort) return "int16";
  return placement.dtype == c10::kHalf ? "fp16" : "bf16";
}

absl::StatusOr<Placement> ChoosePlacement(c10::Device device, std::string_view precision,
                                          int int8_group_count,
                                          absl::FunctionRef<bool(Placement)> meets_tolerance) {
  const Placement fp32_placement{device};
  std::vector<std::string_view> supported_names = {"auto"};
  for (Placement placement : GetNativePlacements(device)) {
    supported_names.push_back(GetPrecisionName(placement));
    const bool is_applicable = !placement.int8 || int8_group_count > 0;
    if (precision == supported_names.back()) return is_applicable ? placement : fp32_placement;
    if (precision != "auto" || !is_applicable) continue;
    do {
      if (placement == fp32_placement || meets_tolerance(placement)) return placement;
    } while (placement.int8 && ++placement.float_group_count <= int8_group_count / 2);
  }
  return MakeInvalidArgumentError("precision on this ", device.is_cuda() ? "GPU" : "CPU",
                                  " must be one of ", absl::StrJoin(supported_names, ", "),
                                  "; got '", precision, "'");
}

}  // namespace slideaug
