#pragma once

// HighFive would log every implicit type conversion to standard error. It also throws every error.
#define HIGHFIVE_LOG_LEVEL 100

// GCC reports a false positive in HighFive's PathTraits constructor, which reads a sibling base
// class that is already initialised.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <highfive/highfive.hpp>
#pragma GCC diagnostic pop

#include <string>
#include <vector>

#include "core/base/file_version.h"
#include "core/base/status.h"
#include "core/base/stored_array.h"

// Bags are read from multiple threads concurrently.
#ifndef H5_HAVE_THREADSAFE
#error "slideaug requires a thread-safe build of HDF5"
#endif

// Conversions between StoredArray and HDF5 datasets. They propagate HighFive's exceptions.

namespace slideaug {

// The property that omits an object's modification time, so that equal bags are equal files.
struct NoTimestamps {
  void apply(hid_t property_list) const { H5Pset_obj_track_times(property_list, false); }
};

// Rows are indexed by axis 1 in a (1, N, D) dataset, and by axis 0 otherwise.
size_t GetRowAxis(const std::vector<size_t>& shape);

// Opens a file for reading.
absl::StatusOr<HighFive::File> OpenHdf5File(const Path& path);

// Opens a file with any `mode`. All files on disk are opened through this function, which sets up
// the library and bounds the file's metadata cache.
HighFive::File OpenHdf5File(const Path& path, HighFive::File::AccessMode mode);

// Opens a dataset with a chunk cache that holds every chunk overlapping a row. HDF5 decompresses
// whole chunks, so partial reads and writes would otherwise decompress each chunk many times.
HighFive::DataSet OpenDatasetWithChunkCache(const HighFive::Group& group, const std::string& name);

// The file stays open for the lifetime of the returned array.
absl::StatusOr<StoredArray> OpenDatasetAsArray(const HighFive::Group& group,
                                               const std::string& name);

// Returns false for links and for virtual or external datasets, whose data may be in another file.
bool IsSelfContained(const HighFive::Group& group, const std::string& name);

absl::Status ValidateFiltersAreAvailable(const HighFive::DataSet& dataset);

// Reads all elements of a non-empty dataset as `type`, with little memory for each chunk.
void ReadDataset(const HighFive::DataSet& dataset, const HighFive::DataType& type, char* output);

absl::Status WriteDataset(HighFive::DataSet& dataset, const StoredArray& array);
absl::StatusOr<HighFive::DataSet> CreateDataset(HighFive::Group& group, const std::string& name,
                                                const StoredArray& array);

// Returns an empty string if the attribute is missing or is not a string.
template <typename Object>
std::string ReadStringAttribute(const Object& object, const std::string& name) {
  if (!object.hasAttribute(name)) return "";
  const HighFive::Attribute attribute = object.getAttribute(name);
  if (attribute.getDataType().getClass() != HighFive::DataTypeClass::String) return "";
  const auto value = attribute.read<std::string>();
  return value.substr(0, value.find('\0'));
}

// Calls `read_group` on the file's root group. Converts exceptions, and adds `path` to errors.
template <typename ReadGroup>
auto ReadRootGroup(const Path& path, const ReadGroup& read_group) {
  using Result = std::invoke_result_t<ReadGroup, HighFive::Group>;
  const auto open_and_read = [&]() -> Result {
    const HighFive::SilenceHDF5 silence_hdf5;
    ABSL_ASSIGN_OR_RETURN(const FileVersion version, FileVersion::FromPath(path));
    ABSL_ASSIGN_OR_RETURN(const HighFive::File file, OpenHdf5File(path));
    Result result = read_group(file.getGroup("/"));
    ABSL_RETURN_IF_ERROR(version.ValidateUnchanged(path));
    return result;
  };
  return AnnotateStatus(
      path.string(), ConvertExceptionsToStatus(absl::StatusCode::kInvalidArgument, open_and_read));
}

}  // namespace slideaug
