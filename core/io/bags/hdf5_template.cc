#include "core/io/bags/hdf5_template.h"

#include <hdf5.h>

#include <algorithm>
#include <atomic>
#include <span>
#include <type_traits>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "core/io/bags/hdf5_arrays.h"

namespace slideaug {
namespace {

// A message must also have room for the indices and coordinates of the rows.
constexpr size_t kMaxDataBytes = 16 << 20;
constexpr size_t kMaxTemplateBytes = 24 << 20;
constexpr size_t kObjectOverheadBytes = 4 << 10;
constexpr int kMaxGroupDepth = 8;  // Hard links can form a cycle.

// The property that keeps a file in memory, in a format that permits attributes of any size.
struct InMemoryFile {
  void apply(hid_t property_list) const {
    H5Pset_fapl_core(property_list, /*increment=*/1 << 20, /*backing_store=*/false);
    H5Pset_libver_bounds(property_list, H5F_LIBVER_V18, H5F_LIBVER_LATEST);
  }
};

// A retry requires the same template from every replica.
template <typename Properties>
Properties CreateTimelessProperties() {
  Properties properties;
  properties.add(NoTimestamps());
  return properties;
}

// Returns a type that belongs to no file.
template <typename Object>
HighFive::DataType CopyDataType(const Object& object) {
  struct TypeCopy : HighFive::DataType {
    explicit TypeCopy(const HighFive::DataType& type) { _hid = H5Tcopy(type.getId()); }
  };
  return TypeCopy(object.getDataType());
}

bool HasReferences(const HighFive::DataType& type) {
  return H5Tdetect_class(type.getId(), H5T_REFERENCE) != 0;
}

// Passes the elements of an attribute or a dataset, in their own type, to `use_elements`.
template <typename Object>
void VisitElements(const Object& object, absl::FunctionRef<void(std::string_view)> use_elements) {
  const HighFive::DataType type = CopyDataType(object);
  const HighFive::DataSpace space = object.getSpace();
  std::string elements(space.getElementCount() * type.getSize(), '\0');
  if (elements.empty()) return;
  if constexpr (std::is_same_v<Object, HighFive::DataSet>) {
    ReadDataset(object, type, elements.data());
  } else {
    object.read_raw(elements.data(), type);
  }
  const absl::Cleanup free_strings = [&] {
    H5Treclaim(type.getId(), space.getId(), H5P_DEFAULT, elements.data());
  };
  use_elements(elements);
}

// Omits references, which have no meaning in another file.
template <typename Object>
void CopyAttributes(const Object& source, Object& destination) {
  for (const std::string& name : source.listAttributeNames()) {
    const HighFive::Attribute attribute = source.getAttribute(name);
    const HighFive::DataType type = CopyDataType(attribute);
    if (HasReferences(type)) continue;
    HighFive::Attribute copy = destination.createAttribute(name, attribute.getSpace(), type);
    VisitElements(attribute,
                  [&](std::span<const char> elements) { copy.write_raw(elements.data(), type); });
  }
}

// Subtracts the size of an object from `available_bytes`. Returns false if it cannot be copied.
bool ReserveObject(const HighFive::Group& group, const std::string& name, int depth,
                   size_t& available_bytes) {
  if (depth > kMaxGroupDepth || available_bytes < kObjectOverheadBytes ||
      group.getLinkType(name) != HighFive::LinkType::Hard)
    return false;
  available_bytes -= kObjectOverheadBytes;
  if (group.getObjectType(name) == HighFive::ObjectType::Group) {
    const HighFive::Group child = group.getGroup(name);
    return std::ranges::all_of(child.listObjectNames(), [&](const std::string& child_name) {
      return ReserveObject(child, child_name, depth + 1, available_bytes);
    });
  }
  if (group.getObjectType(name) != HighFive::ObjectType::Dataset || !IsSelfContained(group, name))
    return false;
  const HighFive::DataSet dataset = group.getDataSet(name);
  const HighFive::DataType type = dataset.getDataType();
  if (HasReferences(type) || dataset.getElementCount() > available_bytes / type.getSize() ||
      !ValidateFiltersAreAvailable(dataset).ok())
    return false;
  available_bytes -= dataset.getElementCount() * type.getSize();
  return true;
}

// Copies objects, with only some of a bag's rows.
class ObjectCopier {
 public:
  // `row_indices` must outlive this object.
  ObjectCopier(size_t row_count, std::span<const int64_t> row_indices)
      : row_count_(row_count), row_indices_(row_indices) {}

  // Copies everything except the elements.
  HighFive::DataSet CreateEmptyCopy(const HighFive::DataSet& source, const std::string& name,
                                    HighFive::Group& destination) const {
    std::vector<size_t> shape = source.getDimensions();
    const bool is_sampled = IsSampled(shape);
    if (is_sampled) shape[GetRowAxis(shape)] = row_indices_.size();
    HighFive::DataSet copy = destination.createDataSet(
        name, shape.empty() ? source.getSpace() : HighFive::DataSpace(shape), CopyDataType(source),
        CreateTimelessProperties<HighFive::DataSetCreateProps>());
    CopyAttributes(source, copy);
    return copy;
  }

  // ReserveObject must have accepted the object.
  void CopyObject(const HighFive::Group& source, const std::string& name,
                  HighFive::Group& destination) const {
    if (source.getObjectType(name) == HighFive::ObjectType::Group) {
      const HighFive::Group group = source.getGroup(name);
      HighFive::Group copy =
          destination.createGroup(name, CreateTimelessProperties<HighFive::GroupCreateProps>());
      CopyAttributes(group, copy);
      for (const std::string& child_name : group.listObjectNames())
        CopyObject(group, child_name, copy);
      return;
    }
    const HighFive::DataSet dataset = OpenDatasetWithChunkCache(source, name);
    HighFive::DataSet copy = CreateEmptyCopy(dataset, name, destination);
    VisitElements(dataset, [&](std::string_view elements) {
      std::string sampled_elements;
      if (IsSampled(dataset.getDimensions())) {
        const size_t row_bytes = elements.size() / row_count_;
        for (const int64_t index : row_indices_)
          sampled_elements += elements.substr(index * row_bytes, row_bytes);
        elements = sampled_elements;
      }
      copy.write_raw(std::span(elements).data(), CopyDataType(dataset));
    });
  }

 private:
  bool IsSampled(const std::vector<size_t>& shape) const {
    return row_indices_.size() < row_count_ && !shape.empty() &&
           shape[GetRowAxis(shape)] == row_count_;
  }

  size_t row_count_;
  std::span<const int64_t> row_indices_;
};

HighFive::File CreateInMemoryFile() {
  static std::atomic<uint64_t> file_count = 0;  // Open files must have distinct names.
  HighFive::FileAccessProps access;
  access.add(InMemoryFile());
  // HDF5 first tries to open the name, which cannot exist under this parent.
  return HighFive::File(absl::StrCat("/dev/null/template-", file_count++), HighFive::File::Truncate,
                        CreateTimelessProperties<HighFive::FileCreateProps>(), access);
}

absl::StatusOr<std::string> SerializeFile(HighFive::File& file) {
  file.flush();
  const ssize_t size_bytes = H5Fget_file_image(file.getId(), nullptr, 0);
  if (std::cmp_greater(size_bytes, kMaxTemplateBytes)) {
    return MakeInvalidArgumentError("the attributes and strings of the bag must have at most ",
                                    kMaxTemplateBytes, " bytes; got ", size_bytes,
                                    "; write .pt or .npy instead");
  }
  std::string bytes(std::max<ssize_t>(size_bytes, 0), '\0');
  if (size_bytes < 0 || H5Fget_file_image(file.getId(), bytes.data(), bytes.size()) < 0)
    return absl::InternalError("cannot serialize an HDF5 file");
  return bytes;
}

}  // namespace

absl::StatusOr<Hdf5Template> CreateHdf5Template(const Bag& bag,
                                                std::span<const int64_t> row_indices) {
  const auto copy_root = [&](const HighFive::Group& source) -> absl::StatusOr<Hdf5Template> {
    ABSL_RETURN_IF_ERROR(bag.source_version.ValidateUnchanged(bag.source_path));
    HighFive::File file = CreateInMemoryFile();
    HighFive::Group root = file.getGroup("/");
    const ObjectCopier copier(bag.row_count(), row_indices);
    CopyAttributes(source, root);
    copier.CreateEmptyCopy(source.getDataSet(bag.source_array_name), bag.source_array_name, root);

    std::vector<std::string> names = source.listObjectNames();
    std::erase(names, bag.source_array_name);
    // No other object may use the space that the coordinates need.
    std::ranges::stable_partition(names, [](const std::string& name) { return name == "coords"; });
    Hdf5Template result;
    size_t available_bytes = kMaxDataBytes;
    for (const std::string& name : names) {
      if (size_t remaining_bytes = available_bytes;
          ReserveObject(source, name, 0, remaining_bytes)) {
        available_bytes = remaining_bytes;
        copier.CopyObject(source, name, root);
      } else {
        result.omitted_objects.push_back(name);
      }
    }
    ABSL_ASSIGN_OR_RETURN(result.bytes, SerializeFile(file));
    return result;
  };
  return ReadRootGroup(bag.source_path, copy_root);
}

absl::Status WriteBagFromTemplate(std::string_view template_bytes, const StoredArray& features,
                                  const Path& path) {
  ABSL_RETURN_IF_ERROR(WriteFile(path, {template_bytes}));
  return ConvertExceptionsToStatus(absl::StatusCode::kDataLoss, [&]() -> absl::Status {
    const HighFive::SilenceHDF5 silence_hdf5;
    HighFive::File file = OpenHdf5File(path, HighFive::File::ReadWrite);
    const HighFive::Group root = file.getGroup("/");
    ABSL_ASSIGN_OR_RETURN(const std::string name, FindFeatureArrayName(root.listObjectNames()));
    const int64_t element_count = features.row_count() * features.width();
    if (!IsSelfContained(root, name) ||
        std::cmp_not_equal(root.getDataSet(name).getElementCount(), element_count)) {
      return absl::DataLossError(absl::StrCat("expected a template that stores ", element_count,
                                              " features in its dataset '", name, "'"));
    }
    HighFive::DataSet dataset = root.getDataSet(name);
    ABSL_RETURN_IF_ERROR(WriteDataset(dataset, features));
    file.flush();
    return absl::OkStatus();
  });
}

}  // namespace slideaug
