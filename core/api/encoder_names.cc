#include "core/api/encoder_names.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <ranges>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/api/encoder_table.h"
#include "core/base/files.h"
#include "core/base/status.h"

namespace slideaug {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kGenericPrefix = "generic:";
constexpr size_t kMinHashLength = 6;

struct Tool {
  std::string_view prefix;
  std::string_view EncoderEntry::* entry_name;
  std::optional<TileGeometry> geometry;  // If absent, each entry has its own.
};

constexpr auto kTools = std::to_array<Tool>({
    {"trident:", &EncoderEntry::trident_name, std::nullopt},
    {"stamp:", &EncoderEntry::stamp_name, {{224, 256.0 / 224}}},
    // CLAM cuts 256 px from level 0, whatever its resolution.
    {"clam:", &EncoderEntry::clam_name, {{256, 0.5}}},
});

// The weights that a timm architecture without a tag stands for.
constexpr auto kDefaultTimmTags = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"resnet18", ".a1_in1k"},
    {"resnet50", ".a1_in1k"},
    {"regnetx_004", ".pycls_in1k"},
    {"mobilenetv2_100", ".ra_in1k"},
});

bool IsSameSpelling(std::string_view first_name, std::string_view second_name) {
  constexpr auto kSignificantCharacters =
      std::views::filter([](char character) { return !absl::StrContains("-_. ", character); }) |
      std::views::transform([](char character) { return absl::ascii_tolower(character); });
  return !first_name.empty() && !second_name.empty() &&
         std::ranges::equal(first_name | kSignificantCharacters,
                            second_name | kSignificantCharacters);
}

std::string_view StripHubPrefix(std::string_view name) {
  return absl::StripPrefix(absl::StripPrefix(name, "hf-hub:"), "hf_hub:");
}

const Tool* FindTool(std::string_view name) {
  const auto tool = std::ranges::find_if(kTools, [&](const Tool& candidate) {
    return absl::StartsWithIgnoreCase(name, candidate.prefix);
  });
  return tool == kTools.end() ? nullptr : &*tool;
}

const EncoderEntry* FindEntryByField(std::string_view EncoderEntry::* field,
                                     std::string_view name) {
  for (const EncoderEntry& entry : GetEncoderTable()) {
    if (IsSameSpelling(entry.*field, name)) return &entry;
  }
  return nullptr;
}

// `name` may omit the owner.
const EncoderEntry* FindEntryByRepository(std::string_view name) {
  for (const EncoderEntry& entry : GetEncoderTable()) {
    const std::string_view model_name = entry.repository.substr(entry.repository.find('/') + 1);
    // The hub ignores only the case, so a repository with other punctuation is another model.
    if (!entry.is_variant && !name.empty() &&
        (absl::EqualsIgnoreCase(entry.repository, name) || IsSameSpelling(model_name, name)))
      return &entry;
  }
  return nullptr;
}

// Returns the encoders for which a bag or a model can record `name`.
std::vector<const EncoderEntry*> ListRecordedMeanings(std::string_view name) {
  // Some versions of STAMP append a hash of their code. CLAM records no name.
  if (const size_t dash_index = name.rfind('-');
      dash_index != std::string_view::npos && name.size() - dash_index > kMinHashLength &&
      std::ranges::all_of(name.substr(dash_index + 1), absl::ascii_isxdigit))
    name = name.substr(0, dash_index);
  std::vector meanings = {FindEntryByField(&EncoderEntry::name, name),
                          FindEntryByField(&EncoderEntry::trident_name, name),
                          FindEntryByField(&EncoderEntry::stamp_name, name),
                          // Trident records one name for both of its return types.
                          FindEntryByField(&EncoderEntry::name, absl::StrCat(name, "-full"))};
  // A repository's name is recorded by 0.3.0 and for kGenericPrefix. Those features are of the
  // whole tile, so they differ from those of an entry that crops square tiles.
  if (const EncoderEntry* entry = FindEncoderEntry(name);
      entry != nullptr &&
      (FindTool(name) != nullptr || (entry->preprocessing && entry->preprocessing->resize_size <=
                                                                 entry->preprocessing->input_size)))
    meanings.push_back(entry);
  std::erase(meanings, nullptr);
  return meanings;
}

// Names the encoders that other tools mean by `name`. `entry` may be null.
std::string DescribeOtherMeanings(std::string_view name, const EncoderEntry* entry) {
  std::string text;
  for (const Tool& tool : kTools) {
    const EncoderEntry* other_entry = FindEntryByField(tool.entry_name, name);
    if (other_entry == nullptr || other_entry == entry) continue;
    absl::StrAppend(&text, text.empty() ? "" : "; ", name, " means ",
                    entry != nullptr ? absl::StrCat("trident:", entry->name) : ResolveHubName(name),
                    ", whose features differ from those of ", tool.prefix,
                    other_entry->*tool.entry_name);
  }
  return text;
}

bool PathExists(const Path& path) {
  std::error_code error;
  return fs::exists(path, error);
}

// An output directory is often named after its encoder, and must not hide that name.
bool IsLocalModel(std::string_view name) {
  const EncoderEntry* entry = FindEncoderEntry(name);
  if (entry == nullptr) return PathExists(name);
  return std::ranges::any_of(GetWeightFileNames(entry), [&](std::string_view file_name) {
    return PathExists(Path(name) / file_name);
  });
}

// Returns the name of the directory if the file has one of the usual names, and otherwise the stem.
std::string GetLocalModelName(const Path& model_path) {
  Path path = fs::absolute(model_path).lexically_normal();
  if (!path.has_filename() || std::ranges::contains(kWeightFileNames, path.filename().string()))
    path = path.parent_path();
  return fs::is_directory(path) ? path.filename() : path.stem();
}

// Recognises a copy of a table model by its name, its directory's, or its location in a hub cache.
const EncoderEntry* FindEntryOfLocalModel(const Path& model_path) {
  // A program may be any part or variant of the model that it is named after.
  if (GetExtension(model_path) == ".pt2") return nullptr;
  const Path path = fs::absolute(model_path).lexically_normal();
  const EncoderEntry* entry = FindEncoderEntry(GetLocalModelName(path));
  for (const Path& component : path) {
    std::string_view directory_name = component.native();
    if (absl::ConsumePrefix(&directory_name, "models--"))
      entry = FindEntryByRepository(absl::StrReplaceAll(directory_name, {{"--", "/"}}));
  }
  if (entry == nullptr && !std::ranges::contains(kWeightFileNames, path.filename().string()))
    entry = FindEntryByField(&EncoderEntry::weights_file_name, path.filename().string());
  return entry != nullptr && entry->format != EncoderFormat::kProgram ? entry : nullptr;
}

// `source` is a path or a repository.
ParsedEncoderName ParseGenericSource(std::string_view source) {
  // Shells do not expand a tilde in the middle of a word.
  const char* home = std::getenv("HOME");  // NOLINT(concurrency-mt-unsafe): no concurrent setenv
  const std::string path = source.starts_with("~/") && home != nullptr
                               ? absl::StrCat(home, source.substr(1))
                               : std::string(source);
  if (PathExists(path)) return {.canonical_name = GetLocalModelName(path), .path = path};
  const std::string repository = ResolveHubName(source);
  if (repository.empty()) return {.canonical_name = path, .path = path};
  return {.canonical_name = repository, .repository = repository};
}

void SetEntry(const EncoderEntry& entry, const Tool* tool, ParsedEncoderName& parsed) {
  parsed.canonical_name = entry.name;
  parsed.entry = &entry;
  parsed.geometry = tool != nullptr && tool->geometry ? tool->geometry : entry.geometry;
}

}  // namespace

const EncoderEntry* FindEncoderEntry(std::string_view name) {
  if (const Tool* tool = FindTool(name))
    return FindEntryByField(tool->entry_name, name.substr(tool->prefix.size()));
  if (std::ranges::any_of(kDefaultTimmTags | std::views::keys, [&](std::string_view architecture) {
        return IsSameSpelling(architecture, name);
      }))
    return nullptr;
  for (const auto field : {&EncoderEntry::name, &EncoderEntry::stamp_name, &EncoderEntry::clam_name,
                           &EncoderEntry::alias}) {
    if (const EncoderEntry* entry = FindEntryByField(field, name)) return entry;
  }
  return FindEntryByRepository(StripHubPrefix(name));
}

std::string ResolveHubName(std::string_view name) {
  constexpr auto kFileExtensions =
      std::to_array<std::string_view>({".safetensors", ".bin", ".pth", ".pt", ".pt2", ".ckpt"});
  const auto is_valid_part = [](std::string_view part) {
    return !part.empty() && !absl::StrContains(".-", part[0]) &&
           std::ranges::all_of(part, [](char character) {
             return absl::ascii_isalnum(character) || absl::StrContains("_.-", character);
           });
  };
  const std::vector<std::string_view> parts = absl::StrSplit(StripHubPrefix(name), '/');
  if (parts.size() > 2 || !std::ranges::all_of(parts, is_valid_part) ||
      std::ranges::contains(kFileExtensions, GetExtension(name)))
    return "";
  const std::string_view owner = parts.size() == 2 ? parts[0] : "timm";
  if (owner != "timm") return absl::StrCat(owner, "/", parts[1]);
  for (const auto& [architecture, tag] : kDefaultTimmTags) {
    if (IsSameSpelling(architecture, parts.back())) return absl::StrCat("timm/", architecture, tag);
  }
  return absl::StrCat("timm/", parts.back());
}

std::string DescribeRecognizedCopy(std::string_view source, const EncoderEntry& entry) {
  return absl::StrCat(source, " is used as a copy of ", entry.name,
                      "; if it is another model, pass ", kGenericPrefix, source);
}

absl::StatusOr<ParsedEncoderName> ParseEncoderName(std::string_view name) {
  if (name.empty() || name == kGenericPrefix)
    return MakeInvalidArgumentError("expected an encoder's name or path; got '", name, "'");
  if (IsLocalModel(name)) {
    ParsedEncoderName parsed = ParseGenericSource(name);
    if (const EncoderEntry* entry = FindEntryOfLocalModel(name)) {
      SetEntry(*entry, nullptr, parsed);
      parsed.notice = DescribeRecognizedCopy(name, *entry);
    }
    return parsed;
  }
  if (absl::ConsumePrefix(&name, kGenericPrefix)) {
    ParsedEncoderName parsed = ParseGenericSource(name);
    parsed.is_generic = true;
    return parsed;
  }

  const std::string_view entry_name = name.substr(0, name.find('='));
  const bool has_source = entry_name.size() < name.size();
  const EncoderEntry* entry = FindEncoderEntry(entry_name);
  const Tool* tool = FindTool(entry_name);
  if (entry == nullptr && (tool != nullptr || (has_source && !entry_name.contains('/')))) {
    return MakeInvalidArgumentError("'", entry_name,
                                    "' is not one of the names that `slideaug encoders` lists");
  }
  ParsedEncoderName parsed;
  if (entry == nullptr) {
    parsed = ParseGenericSource(name);
  } else if (has_source) {
    const std::string_view source = name.substr(entry_name.size() + 1);
    if (source.empty()) return MakeInvalidArgumentError("expected a path after '", name, "'");
    // Without an owner, a name that is not a file would be looked up among timm's models.
    parsed = ParseGenericSource(source);
    if (!parsed.repository.empty() && !source.contains('/')) parsed = {.path = std::string(source)};
  } else {
    parsed.repository = entry->repository;
  }
  if (entry != nullptr) SetEntry(*entry, tool, parsed);
  parsed.notice = DescribeOtherMeanings(entry_name, entry);
  return parsed;
}

std::optional<TileGeometry> GetTileGeometry(std::string_view name) {
  const absl::StatusOr<ParsedEncoderName> parsed = ParseEncoderName(name);
  return parsed.ok() ? parsed->geometry : std::nullopt;
}

std::string InferEncoderName(std::string_view recorded_name, int64_t feature_width) {
  const std::vector<const EncoderEntry*> meanings = ListRecordedMeanings(recorded_name);
  for (const EncoderEntry* entry : meanings) {
    if (entry->feature_width == feature_width) return std::string(entry->name);
  }
  // Only a generic source records a repository that the table preprocesses differently.
  const bool is_generic =
      meanings.empty() && recorded_name.contains('/') && FindEncoderEntry(recorded_name) != nullptr;
  return absl::StrCat(is_generic ? kGenericPrefix : "", recorded_name);
}

bool CanNameSameEncoder(std::string_view first_name, std::string_view second_name) {
  if (absl::EqualsIgnoreCase(first_name, second_name) ||
      ResolveHubName(first_name) == second_name || first_name == ResolveHubName(second_name))
    return true;
  const std::vector<const EncoderEntry*> meanings = ListRecordedMeanings(first_name);
  return std::ranges::find_first_of(meanings, ListRecordedMeanings(second_name)) != meanings.end();
}

}  // namespace slideaug
