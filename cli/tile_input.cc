#include "cli/tile_input.h"

#include <algorithm>
#include <iostream>
#include <map>
#include <ranges>
#include <set>

#include "core/io/images/codec.h"
#include "core/io/slides/formats.h"

namespace slideaug {
namespace {

namespace fs = std::filesystem;

// In a directory that contains slides, every TIFF is a slide, and other images are assumed to be
// labels and previews. Adds those to the skipped files, and removes the files that belong to a
// slide.
std::vector<TileInput> CollectSlides(const Path& root_directory, FileListing& listing) {
  std::vector<TileInput> slides;
  std::set<Path> dicom_directories;
  for (const Path& file : listing.paths) {
    const Path relative_directory = file.lexically_relative(root_directory).parent_path();
    if (GetExtension(file) == ".dcm") {
      if (!dicom_directories.insert(file.parent_path()).second) continue;
      slides.push_back({.path = file.parent_path(),
                        .relative_name = relative_directory.empty()
                                             ? Path(GetSlideName(root_directory))
                                             : relative_directory,
                        .is_from_directory_search = true});
    } else if (IsSlide(file, /*max_tile_pixels=*/0)) {
      slides.push_back({.path = file,
                        .relative_name = relative_directory / GetSlideName(file),
                        .is_from_directory_search = true});
    } else {
      listing.skipped_files.push_back(
          {file, "the directory contains slides, so other images are not read"});
    }
  }
  std::set<Path> slide_files;
  for (const TileInput& slide : slides) {
    // The files of a DICOM directory are never among the skipped files.
    if (dicom_directories.contains(slide.path)) continue;
    slide_files.insert_range(ListSlideDataFiles(slide.path).value_or(std::vector<Path>()));
  }
  std::erase_if(listing.skipped_files,
                [&](const SkippedFile& file) { return slide_files.contains(file.path); });
  // The user named a single DICOM series directly if the root directory is the only slide.
  slides[0].is_from_directory_search =
      slides.size() > 1 || !fs::equivalent(slides[0].path, root_directory);
  return slides;
}

std::vector<TileInput> GroupImagesByDirectory(const Path& root_directory,
                                              const std::vector<Path>& files) {
  std::map<Path, std::vector<Path>> images_by_directory;
  for (const Path& file : files)
    images_by_directory[file.lexically_relative(root_directory).parent_path()].push_back(file);
  std::vector<TileInput> inputs;
  inputs.reserve(images_by_directory.size());
  for (auto& [directory, image_paths] : images_by_directory) {
    inputs.push_back(
        {.path = root_directory / directory,
         .relative_name = directory.empty() ? Path(GetSlideName(root_directory)) : directory,
         .image_paths = std::move(image_paths),
         .is_from_directory_search = true});
  }
  return inputs;
}

absl::Status ValidateUniqueNames(const std::vector<TileInput>& inputs) {
  std::map<Path, Path> path_by_name;
  for (const TileInput& input : inputs) {
    const auto [entry, is_inserted] = path_by_name.emplace(input.relative_name, input.path);
    if (!is_inserted) {
      return MakeInvalidArgumentError(input.path.string(), " and ", entry->second.string(),
                                      " have the same output name '", input.relative_name.string(),
                                      "'; rename or move one of them");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<TileInput>> FindTileInputs(const Path& path) {
  std::vector<std::string_view> extensions(std::from_range, kSlideExtensions);
  extensions.append_range(kImageExtensions);
  ABSL_ASSIGN_OR_RETURN(FileListing listing, ListDirectory(path, extensions));
  const std::vector<Path>& files = listing.paths;
  if (files[0] == path) return std::vector<TileInput>{{path, GetSlideName(path)}};

  const bool has_slides = std::ranges::any_of(
      files, [](const Path& file) { return IsSlide(file, kMaxTiffTilePixels); });
  std::vector<TileInput> inputs =
      has_slides ? CollectSlides(path, listing) : GroupImagesByDirectory(path, files);
  std::cerr << listing.DescribeSkippedFiles();
  ABSL_RETURN_IF_ERROR(ValidateUniqueNames(inputs));
  return inputs;
}

std::vector<Path> SelectKeyImages(const TileInput& input) {
  constexpr int64_t kMaxImageCount = 64;
  const int64_t stride = 1 + (std::ssize(input.image_paths) - 1) / kMaxImageCount;
  std::vector<Path> paths(std::from_range, input.image_paths | std::views::stride(stride));
  std::erase_if(paths, [](const Path& path) { return !ValidateReadableFile(path).ok(); });
  return paths;
}

Path ResolveCoordsFile(const TileInput& slide, const Path& coords_path) {
  if (!slide.coords_path.empty()) return slide.coords_path;
  if (!fs::is_directory(coords_path)) return coords_path;
  for (const Path& directory : {coords_path, coords_path / "patches", coords_path / "h5_files"}) {
    for (const Path& name : {slide.relative_name, slide.relative_name.filename()}) {
      for (const char* suffix : {"_patches.h5", ".h5"}) {  // Trident's name, then CLAM's.
        if (Path file = (directory / name) += suffix; fs::exists(file)) return file;
      }
    }
  }
  return (coords_path / slide.relative_name.filename()) += ".h5";
}

absl::Status ValidateDistinctCoordsFiles(std::span<const TileInput> slides,
                                         const Path& coords_path) {
  if (!fs::is_directory(coords_path)) return absl::OkStatus();
  std::map<Path, const TileInput*> slide_by_file;
  for (const TileInput& slide : slides) {
    const auto [entry, is_inserted] =
        slide_by_file.emplace(ResolveCoordsFile(slide, coords_path), &slide);
    if (!is_inserted && fs::exists(entry->first)) {
      return MakeInvalidArgumentError(
          entry->second->path.string(), " and ", slide.path.string(),
          " would share the coordinates in '", entry->first.string(),
          "'; give --coords the same subdirectories as the slides, as in '",
          (coords_path / slide.relative_name).string(), ".h5'");
    }
  }
  return absl::OkStatus();
}

}  // namespace slideaug
