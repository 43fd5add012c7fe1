#include "core/io/bags/hdf5_arrays.h"

#include <algorithm>
#include <array>
#include <climits>
#include <map>
#include <mutex>

#include "absl/base/no_destructor.h"
#include "core/io/bags/lzf_filter.h"

namespace slideaug {
namespace {

// HDF5's exit handler crashes on a file that could not be closed because the disk was full. All
// files are flushed explicitly. This call must precede any other.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): a C function does not throw
[[maybe_unused]] const herr_t exit_handler_status = H5dont_atexit();

class MemoryType : public HighFive::DataType {
 public:
  explicit MemoryType(DType dtype) { _hid = H5Tcopy(GetHdf5TypeId(dtype)); }

 private:
  static hid_t GetHdf5TypeId(DType dtype) {
    switch (dtype) {
      case DType::kFloat16: return H5T_IEEE_F16LE;
      case DType::kFloat32: return H5T_IEEE_F32LE;
      case DType::kFloat64: return H5T_IEEE_F64LE;
      case DType::kInt16: return H5T_STD_I16LE;
      case DType::kInt32: return H5T_STD_I32LE;
      case DType::kInt64: return H5T_STD_I64LE;
      default:
        throw std::runtime_error(absl::StrCat("cannot store ", Info(dtype).name, " in HDF5"));
    }
  }
};

absl::StatusOr<DType> GetDatasetDType(const HighFive::DataSet& dataset) {
  const HighFive::DataType type = dataset.getDataType();
  if (type.getClass() == HighFive::DataTypeClass::Integer) {
    return type.getSize() <= 4 ? DType::kInt32 : DType::kInt64;
  }
  if (type.getClass() != HighFive::DataTypeClass::Float)
    return MakeInvalidArgumentError(dataset.getPath(),
                                    " must have an integer or floating-point type");
  return FindDType(&DTypeInfo::numpy, absl::StrCat("f", type.getSize()));
}

// A dataset with fewer than two axes is a single row.
HighFive::Selection SelectRows(const HighFive::DataSet& dataset, size_t first_row_index,
                               size_t row_count) {
  std::vector<size_t> shape = dataset.getDimensions();
  std::vector<size_t> offsets(shape.size());
  if (shape.size() > 1) {
    const size_t axis = GetRowAxis(shape);
    offsets[axis] = first_row_index;
    shape[axis] = row_count;
  }
  return dataset.select(offsets, shape);
}

int64_t CountRows(const HighFive::DataSet& dataset) {
  const std::vector<size_t> shape = dataset.getDimensions();
  return shape.size() > 1 ? static_cast<int64_t>(shape[GetRowAxis(shape)]) : 1;
}

// Returns the dataset's own shape if it is not chunked.
std::vector<size_t> GetChunkShape(const HighFive::DataSet& dataset) {
  std::vector<size_t> shape = dataset.getDimensions();
  const auto properties = dataset.getCreatePropertyList();
  if (H5Pget_layout(properties.getId()) != H5D_CHUNKED) return shape;
  std::array<hsize_t, H5S_MAX_RANK> chunk_shape{};
  H5Pget_chunk(properties.getId(), H5S_MAX_RANK, chunk_shape.data());
  std::ranges::copy_n(chunk_shape.begin(), std::ssize(shape), shape.begin());
  return shape;
}

// Reads or writes a non-empty dataset. HDF5 allocates about 6 KB for each chunk that one call
// covers, so a range of rows is split into calls that cover few chunks.
class RowTransfer {
 public:
  explicit RowTransfer(const HighFive::DataSet& dataset) : dataset_(dataset) {
    constexpr size_t kMaxChunkCountPerCall = 256;
    const std::vector<size_t> shape = dataset.getDimensions();
    const std::vector<size_t> chunk_shape = GetChunkShape(dataset);
    if (shape.size() < 2) return;
    size_t chunk_count = kMaxChunkCountPerCall;  // Along the row axis.
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (axis != GetRowAxis(shape)) chunk_count /= 1 + (shape[axis] - 1) / chunk_shape[axis];
    }
    rows_per_call_ = std::max<size_t>(chunk_count, 1) * chunk_shape[GetRowAxis(shape)];
  }

  // Passes each part of the range to `transfer`, with its offset in rows from `first_row_index`.
  void ForEachPart(size_t first_row_index, size_t row_count,
                   absl::FunctionRef<void(HighFive::Selection, size_t)> transfer) const {
    for (size_t offset = 0; offset < row_count;) {
      const size_t row_index = first_row_index + offset;
      const size_t count =
          std::min(row_count - offset, rows_per_call_ - row_index % rows_per_call_);
      transfer(SelectRows(dataset_, row_index, count), offset);
      offset += count;
    }
  }

 private:
  HighFive::DataSet dataset_;
  size_t rows_per_call_ = 1;
};

// HDF5 shares the cached metadata of a file that is open twice, even if another program has
// rewritten the file in between.
absl::Status ValidateNotOpenInOlderVersion(const HighFive::File& file, const FileVersion& version) {
  struct OpenFile {
    unsigned long number = 0;  // HDF5 assigns a new number unless the file is already open.
    FileVersion version;
  };
  static std::mutex mutex;  // Guards `files`, whose keys are devices and inodes.
  static absl::NoDestructor<std::map<std::pair<uint64_t, uint64_t>, OpenFile>> files;
  unsigned long number = 0;
  H5Fget_fileno(file.getId(), &number);
  const std::scoped_lock lock(mutex);
  OpenFile& open_file = (*files)[{version.device, version.inode}];
  if (open_file.number != number) open_file = {number, version};
  return open_file.version.ValidateUnchanged(absl::StatusOr<FileVersion>(version));
}

// The property that fixes the size of a file's metadata cache. By default the cache grows until it
// holds the chunk index, which takes over 100 MB for 400,000 chunks.
struct SmallMetadataCache {
  void apply(hid_t property_list) const {
    H5AC_cache_config_t config{.version = H5AC__CURR_CACHE_CONFIG_VERSION};
    H5Pget_mdc_config(property_list, &config);
    config.set_initial_size = true;
    config.initial_size = config.min_size = config.max_size = 256 << 10;
    H5Pset_mdc_config(property_list, &config);
  }
};

}  // namespace

size_t GetRowAxis(const std::vector<size_t>& shape) {
  return shape.size() == 3 && shape[0] == 1 ? 1 : 0;
}

absl::Status ValidateFiltersAreAvailable(const HighFive::DataSet& dataset) {
  const auto properties = dataset.getCreatePropertyList();
  for (int index = 0; index < H5Pget_nfilters(properties.getId()); ++index) {
    std::array<char, 32> name{};
    const H5Z_filter_t filter_id = H5Pget_filter2(properties.getId(), index, nullptr, nullptr,
                                                  nullptr, name.size() - 1, name.data(), nullptr);
    if (H5Zfilter_avail(filter_id) > 0) continue;
    return MakeInvalidArgumentError(
        dataset.getPath(), " is compressed with the HDF5 filter ", filter_id, " '", name.data(),
        "', which is not built in; save the bag again with gzip, lzf or no compression");
  }
  return absl::OkStatus();
}

HighFive::DataSet OpenDatasetWithChunkCache(const HighFive::Group& group, const std::string& name) {
  constexpr size_t kCacheSlotCount = 10'007;  // HDF5 recommends a prime.
  // Part of an unfiltered chunk can be read without the cache.
  constexpr size_t kMaxUnfilteredCacheBytes = 8 << 20;
  size_t cache_bytes = 0;
  {
    const HighFive::DataSet dataset = group.getDataSet(name);
    const auto properties = dataset.getCreatePropertyList();
    if (H5Pget_layout(properties.getId()) != H5D_CHUNKED || dataset.getElementCount() == 0)
      return dataset;
    // The uncompressed size of one row of chunks.
    const size_t chunk_row_bytes = dataset.getElementCount() / CountRows(dataset) *
                                   dataset.getDataType().getSize() *
                                   GetChunkShape(dataset)[GetRowAxis(dataset.getDimensions())];
    cache_bytes = 2 * chunk_row_bytes + (1 << 20);
    if (H5Pget_nfilters(properties.getId()) <= 0)
      cache_bytes = std::min(cache_bytes, kMaxUnfilteredCacheBytes);
  }
  HighFive::DataSetAccessProps access;
  access.add(HighFive::Caching(kCacheSlotCount, cache_bytes));
  return group.getDataSet(name, access);
}

HighFive::File OpenHdf5File(const Path& path, HighFive::File::AccessMode mode) {
  static std::once_flag registration_flag;
  std::call_once(registration_flag, RegisterLzfFilter);
  HighFive::FileAccessProps access;
  access.add(SmallMetadataCache());
  return HighFive::File(path.string(), mode, access);
}

absl::StatusOr<HighFive::File> OpenHdf5File(const Path& path) {
  ABSL_RETURN_IF_ERROR(ValidateReadableFile(path));
  ABSL_ASSIGN_OR_RETURN(const FileVersion version, FileVersion::FromPath(path));
  const auto open_file = [&]() -> absl::StatusOr<HighFive::File> {
    return OpenHdf5File(path, HighFive::File::ReadOnly);
  };
  ABSL_ASSIGN_OR_RETURN(
      HighFive::File file,
      AnnotateStatus("not an HDF5 file, or the file is truncated or locked",
                     ConvertExceptionsToStatus(absl::StatusCode::kInvalidArgument, open_file)));
  ABSL_RETURN_IF_ERROR(ValidateNotOpenInOlderVersion(file, version));
  return file;
}

absl::StatusOr<StoredArray> OpenDatasetAsArray(const HighFive::Group& group,
                                               const std::string& name) {
  const HighFive::DataSet dataset = OpenDatasetWithChunkCache(group, name);
  const std::vector<size_t> dimensions = dataset.getDimensions();
  StoredArray array{.shape = {dimensions.begin(), dimensions.end()}};
  ABSL_ASSIGN_OR_RETURN(array.dtype, GetDatasetDType(dataset));
  ABSL_ASSIGN_OR_RETURN(const int64_t size_bytes, ByteSize(array.dtype, array.shape));
  if (size_bytes == 0) return array;
  // HDF5 would return zeros for a dataset that was created but never written.
  if (dataset.getStorageSize() == 0)
    return MakeInvalidArgumentError(dataset.getPath(), " has a shape but no data in this file");
  ABSL_RETURN_IF_ERROR(ValidateFiltersAreAvailable(dataset));
  const int64_t total_row_count = CountRows(dataset);
  const int64_t row_bytes = size_bytes / total_row_count;
  array.bytes = RandomAccessReader::FromRows(
      total_row_count, row_bytes,
      [transfer = std::make_shared<const RowTransfer>(dataset), dtype = array.dtype, row_bytes](
          size_t first_row_index, size_t row_count, char* output) {
        const HighFive::SilenceHDF5 silence_hdf5;
        transfer->ForEachPart(first_row_index, row_count,
                              [&](const HighFive::Selection& rows, size_t row_offset) {
                                rows.read_raw(output + row_offset * row_bytes, MemoryType(dtype));
                              });
        return absl::OkStatus();
      });
  if (group.getLinkType(name) == HighFive::LinkType::External) {
    std::array<char, PATH_MAX> target_path{};
    H5Fget_name(dataset.getId(), target_path.data(), target_path.size());
    ABSL_ASSIGN_OR_RETURN(const FileVersion version, FileVersion::FromPath(target_path.data()));
    array.bytes = array.bytes.WithVersionCheck(target_path.data(), version);
  }
  return array;
}

bool IsSelfContained(const HighFive::Group& group, const std::string& name) {
  if (group.getLinkType(name) != HighFive::LinkType::Hard) return false;
  const auto properties = group.getDataSet(name).getCreatePropertyList();
  return H5Pget_layout(properties.getId()) != H5D_VIRTUAL &&
         H5Pget_external_count(properties.getId()) == 0;
}

void ReadDataset(const HighFive::DataSet& dataset, const HighFive::DataType& type, char* output) {
  if (dataset.getDimensions().empty()) return dataset.read_raw(output, type);
  const size_t row_count = CountRows(dataset);
  const size_t row_bytes = dataset.getElementCount() / row_count * type.getSize();
  RowTransfer(dataset).ForEachPart(0, row_count,
                                   [&](const HighFive::Selection& rows, size_t row_offset) {
                                     rows.read_raw(output + row_offset * row_bytes, type);
                                   });
}

absl::Status WriteDataset(HighFive::DataSet& dataset, const StoredArray& array) {
  if (array.bytes.size() == 0) return absl::OkStatus();
  const int64_t row_bytes = array.bytes.size() / CountRows(dataset);
  const RowTransfer transfer(dataset);
  size_t first_row_index = 0;
  return array.bytes.ForEachBlock(row_bytes, [&](std::string_view block) {
    const size_t row_count = block.size() / row_bytes;
    transfer.ForEachPart(first_row_index, row_count,
                         [&](HighFive::Selection rows, size_t row_offset) {
                           rows.write_raw(&block[row_offset * row_bytes], MemoryType(array.dtype));
                         });
    first_row_index += row_count;
    return absl::OkStatus();
  });
}

absl::StatusOr<HighFive::DataSet> CreateDataset(HighFive::Group& group, const std::string& name,
                                                const StoredArray& array) {
  const std::vector<size_t> dimensions(array.shape.begin(), array.shape.end());
  HighFive::DataSetCreateProps properties;
  properties.add(NoTimestamps());
  HighFive::DataSet dataset = group.createDataSet(name, HighFive::DataSpace(dimensions),
                                                  MemoryType(array.dtype), properties);
  ABSL_RETURN_IF_ERROR(WriteDataset(dataset, array));
  return dataset;
}

}  // namespace slideaug
