#include "cli/flags/encoders_command.h"

#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "cli/print_field.h"
#include "core/api/encoder_table.h"
#include "core/base/status.h"

namespace slideaug {
namespace {

std::string DescribeGeometry(const std::optional<TileGeometry>& geometry) {
  return geometry ? absl::StrFormat("%d px at %.4g mpp", geometry->size, geometry->mpp) : "default";
}

std::string DescribeFeatureWidth(const EncoderEntry& entry) {
  return entry.feature_width > 0 ? absl::StrCat(entry.feature_width) : "-";
}

std::string DescribeWeights(const EncoderEntry& entry) {
  if (entry.format == EncoderFormat::kProgram) return absl::StrCat(entry.name, "=FILE.pt2");
  return entry.repository.empty() ? absl::StrCat(entry.name, "=FILE")
                                  : std::string(entry.repository);
}

std::string DescribePreprocessing(const std::optional<EncoderPreprocessing>& preprocessing) {
  if (!preprocessing) return "from the model's config.json, or from --mean and --std";
  const auto& [filter, resize_size, input_size, normalization] = *preprocessing;
  return absl::StrCat(filter == EncoderPreprocessing::Filter::kBicubic ? "bicubic" : "bilinear",
                      " resize to ",
                      resize_size > 0 ? absl::StrCat(resize_size, " px, central crop of ") : "",
                      input_size, " px, mean ", absl::StrJoin(normalization.mean, ","), ", std ",
                      absl::StrJoin(normalization.stddev, ","));
}

void PrintEncoderTable() {
  constexpr std::string_view kRowFormat = "%-20s %-15s %-17s %-15s %8s  %-18s %s\n";
  const auto format_name = [](std::string_view name) { return name.empty() ? "-" : name; };
  std::cout << absl::StrFormat(kRowFormat, "name", "trident:", "stamp:", "clam:", "features",
                               "tiles", "weights");
  for (const EncoderEntry& entry : GetEncoderTable()) {
    std::cout << absl::StrFormat(kRowFormat, entry.name, format_name(entry.trident_name),
                                 format_name(entry.stamp_name), format_name(entry.clam_name),
                                 DescribeFeatureWidth(entry), DescribeGeometry(entry.geometry),
                                 DescribeWeights(entry));
  }
  std::cout << "\nA tool's name with its prefix, such as stamp:virchow2, selects that tool's "
               "variant and tile geometry.\nNAME=PATH uses local weights. resnet18, resnet50 and "
               "regnetx_004 are timm's ImageNet models.\n";
}

}  // namespace

void AddEncodersFlags(CLI::App& app, EncodersArgs& args) {
  app.add_option("name", args.name, "Describe only the encoder that this --encoder value selects");
}

absl::Status RunEncodersCommand(const EncodersArgs& args) {
  if (args.name.empty()) {
    PrintEncoderTable();
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(const ParsedEncoderName name, ParseEncoderName(args.name));
  if (name.entry == nullptr) {
    return absl::NotFoundError(absl::StrCat(
        "'", args.name, "' is not in the encoder table; --encoder takes it as the model ",
        name.path, name.repository, name.notice.empty() ? "" : "; ", name.notice));
  }
  PrintField("name", name.canonical_name);
  PrintField("weights", name.path.empty() && name.repository == name.entry->repository
                            ? DescribeWeights(*name.entry)
                            : name.path + name.repository);
  PrintField("features", DescribeFeatureWidth(*name.entry));
  PrintField("tiles", DescribeGeometry(name.geometry));
  PrintField("input", DescribePreprocessing(name.entry->preprocessing));
  if (!name.notice.empty()) PrintField("note", name.notice);
  return absl::OkStatus();
}

}  // namespace slideaug
