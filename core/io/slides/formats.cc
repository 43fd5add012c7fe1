#include "core/io/slides/formats.h"

#include <algorithm>

#include "core/io/images/tiff/header.h"
#include "core/io/slides/dicom.h"

namespace slideaug {
namespace {

namespace fs = std::filesystem;

// Lists the regular files in `directory` that are not hidden, in sorted order.
std::vector<Path> ListDirectory(const Path& directory) {
  std::error_code ignored_error;
  std::vector<Path> files;
  for (const fs::directory_entry& entry :
       fs::directory_iterator(directory.empty() ? "." : directory, ignored_error)) {
    if (entry.is_regular_file(ignored_error) && !entry.path().filename().string().starts_with('.'))
      files.push_back(directory / entry.path().filename());
  }
  std::ranges::sort(files);
  return files;
}

std::vector<Path> ListDicomFiles(const Path& directory) {
  if (directory.empty()) return {};
  std::vector<Path> files = ListDirectory(directory);
  std::erase_if(files, [](const Path& file) { return GetExtension(file) != ".dcm"; });
  return files;
}

// Like OpenSlide, searches the directory of `file` regardless of extensions.
std::vector<Path> ListDicomSeries(const Path& file) {
  const std::string series_uid = ReadDicomSeriesUid(file);
  std::vector<Path> files = ListDirectory(file.parent_path());
  std::erase_if(files, [&](const Path& other_file) {
    return series_uid.empty() || ReadDicomSeriesUid(other_file) != series_uid;
  });
  return files.empty() ? std::vector{file} : files;
}

}  // namespace

bool IsSlide(const Path& path, int64_t max_tile_pixels) {
  if (std::ranges::contains(kSlideExtensions, GetExtension(path)) || !ListDicomFiles(path).empty())
    return true;
  if (!GetExtension(path).starts_with(".tif")) return false;
  const std::optional<TiffHeader> tiff = ReadTiffHeader(path);
  // A truncated slide may have no readable header. Its file size still distinguishes it from a
  // corrupt tile.
  std::error_code error;
  return tiff ? tiff->size.pixels() > max_tile_pixels
              : std::cmp_greater(fs::file_size(path, error), 8 * max_tile_pixels) && !error;
}

std::string GetSlideName(const Path& path) {
  if (!fs::is_directory(path)) return path.stem();
  return (fs::absolute(path) / "").lexically_normal().parent_path().filename();
}

absl::StatusOr<std::vector<Path>> ListSlideFiles(const Path& path) {
  std::vector<Path> files = ListDicomFiles(path);
  if (files.empty()) files = {path};
  for (const Path& file : files)
    ABSL_RETURN_IF_ERROR(AnnotateStatus(file.string(), ValidateReadableFile(file)));
  return files;
}

absl::StatusOr<std::vector<Path>> ListSlideDataFiles(const Path& path) {
  constexpr int64_t kMaxIndexBytes = 64 << 10;
  ABSL_ASSIGN_OR_RETURN(const std::vector<Path> named_files, ListSlideFiles(path));
  const Path& file = named_files[0];
  const std::string extension = GetExtension(file);
  if (extension == ".dcm") {
    std::vector<Path> series_files = ListDicomSeries(file);
    for (const Path& other_file : std::span(named_files).subspan(1)) {
      if (!std::ranges::contains(series_files, other_file)) {
        return MakeInvalidArgumentError(
            path.string(), ": contains files of several slides, or a corrupt file (",
            other_file.filename().string(), "); use one directory per slide");
      }
    }
    return series_files;
  }
  std::vector<Path> files = {file};
  if (extension == ".mrxs") files.append_range(ListDirectory(Path(file).replace_extension()));
  if (extension == ".vms" || extension == ".vmu") {
    const std::string index_text = ReadFile(file, 0, kMaxIndexBytes).value_or("");
    for (const Path& other_file : ListDirectory(file.parent_path())) {
      if (index_text.contains("=" + other_file.filename().string())) files.push_back(other_file);
    }
  }
  return files;
}

}  // namespace slideaug
