#include "core/io/weights/torch_file.h"

#include <cstring>
#include <memory>
#include <ranges>
#include <utility>

#include "core/base/status.h"
#include "core/io/weights/pickled_array.h"
#include "core/io/weights/zip.h"

namespace slideaug {
namespace {

using Kind = PickleNode::Kind;

// Returns the key and dtype of each storage that is reachable from the root.
absl::StatusOr<std::map<std::string, DType>> FindStorages(const Pickle& pickle) {
  std::map<std::string, DType> storages;
  std::vector<bool> is_visited(pickle.nodes.size());
  for (std::vector<int> pending = {pickle.root_index}; !pending.empty();) {
    const int node_index = pending.back();
    pending.pop_back();
    if (node_index < 0 || is_visited[node_index]) continue;
    is_visited[node_index] = true;
    const PickleNode& node = pickle.nodes[node_index];
    if (node.kind == Kind::kPersistent) {
      ABSL_ASSIGN_OR_RETURN(const StorageRef storage, ParseStorageRef(pickle, node_index));
      storages[storage.key] = storage.dtype;
    }
    pending.insert(pending.end(), node.items.begin(), node.items.end());
    pending.insert(pending.end(), node.entries.begin(), node.entries.end());
    pending.push_back(node.state_index);
  }
  return storages;
}

}  // namespace

absl::StatusOr<TorchFile> TorchFile::Open(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(const std::string magic, ReadFile(path, 0, 2));
  TorchFile file;
  ABSL_RETURN_IF_ERROR(magic == "PK" ? file.ParseZipFormat(path) : file.ParseLegacyFormat(path));
  file.array_node_indices_ = FindArrayNodes(file.pickle_);
  return file;
}

absl::Status TorchFile::ParseZipFormat(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(const ZipReader zip, ZipReader::Open(path));
  if (zip.OpenEntry("byteorder").value_or(RandomAccessReader()).Read(0, 3).value_or("") == "big")
    return MakeInvalidArgumentError("big-endian files are not supported");
  ABSL_ASSIGN_OR_RETURN(const RandomAccessReader bytes, zip.OpenEntry("data.pkl"));
  int64_t offset = 0;
  ABSL_ASSIGN_OR_RETURN(pickle_, ParsePickle(bytes, offset));
  open_storage_ = [zip](const std::string& key) { return zip.OpenEntry("data/" + key); };
  return absl::OkStatus();
}

// A legacy file is five pickles (magic number, protocol version, system information, the saved
// object, storage keys) followed by the storages.
absl::Status TorchFile::ParseLegacyFormat(const Path& path) {
  ABSL_ASSIGN_OR_RETURN(const RandomAccessReader bytes, RandomAccessReader::FromFile(path));
  int64_t offset = 0;
  ABSL_ASSIGN_OR_RETURN(const Pickle magic, ParsePickle(bytes, offset));
  if (magic.nodes[magic.root_index].kind != Kind::kBigInt)
    return MakeInvalidArgumentError("is a plain pickle, not written by torch.save");
  for (int i = 0; i < 3; ++i) {
    ABSL_ASSIGN_OR_RETURN(pickle_, ParsePickle(bytes, offset));
  }
  ABSL_ASSIGN_OR_RETURN(const Pickle keys, ParsePickle(bytes, offset));
  ABSL_ASSIGN_OR_RETURN(const auto storage_dtypes, FindStorages(pickle_));

  std::map<std::string, RandomAccessReader> storage_readers;
  for (const int key_index : keys.nodes[keys.root_index].items) {
    const auto storage_dtype = storage_dtypes.find(keys.nodes[key_index].text);
    if (storage_dtype == storage_dtypes.end())
      return MakeInvalidArgumentError(
          "the file is corrupt: it lists a storage that no tensor references");
    int64_t element_count = 0;
    ABSL_RETURN_IF_ERROR(
        bytes.ReadInto(offset, {reinterpret_cast<char*>(&element_count), sizeof(element_count)}));
    offset += sizeof(element_count);
    ABSL_ASSIGN_OR_RETURN(const int64_t size_bytes,
                          ByteSize(storage_dtype->second, {&element_count, 1}));
    ABSL_ASSIGN_OR_RETURN(storage_readers[storage_dtype->first], bytes.Slice(offset, size_bytes));
    offset += size_bytes;
  }
  // Drops the sixth field of legacy storage ids, since files are always saved in the zip format.
  for (const PickleNode& node : pickle_.nodes) {
    if (node.kind != Kind::kPersistent) continue;
    PickleNode& id = pickle_.nodes[node.items[0]];
    if (id.kind != Kind::kTuple || id.items.size() != 6) continue;
    if (pickle_.nodes[id.items[5]].kind != Kind::kNone)
      return MakeInvalidArgumentError("storage views are not supported");
    id.items.pop_back();
  }
  open_storage_ = [storage_readers](const std::string& key) -> absl::StatusOr<RandomAccessReader> {
    const auto entry = storage_readers.find(key);
    if (entry == storage_readers.end())
      return MakeInvalidArgumentError("the file is corrupt: a tensor's storage is missing");
    return entry->second;
  };
  return absl::OkStatus();
}

std::vector<std::string> TorchFile::ListArrayNames() const {
  return array_node_indices_ | std::views::keys | std::ranges::to<std::vector>();
}

absl::StatusOr<int> TorchFile::FindArrayNode(const std::string& name) const {
  const auto entry = array_node_indices_.find(name);
  if (entry == array_node_indices_.end())
    return MakeInvalidArgumentError("has no array named '", name, "'");
  return entry->second;
}

absl::StatusOr<StoredArray> TorchFile::OpenArray(const std::string& name) const {
  ABSL_ASSIGN_OR_RETURN(const int node_index, FindArrayNode(name));
  ABSL_ASSIGN_OR_RETURN(PickledArray array, ParsePickledArray(pickle_, node_index));
  if (!array.storage_key.empty()) {
    ABSL_ASSIGN_OR_RETURN(array.bytes, open_storage_(array.storage_key));
  }
  return GatherArray(array.layout, array.bytes);
}

absl::StatusOr<Array> TorchFile::ReadArray(const std::string& name) const {
  ABSL_ASSIGN_OR_RETURN(const StoredArray array, OpenArray(name));
  return array.Load();
}

absl::Status TorchFile::SaveWithReplacedArray(const std::string& name, const StoredArray& array,
                                              const Path& path) const {
  ABSL_ASSIGN_OR_RETURN(const int node_index, FindArrayNode(name));
  ABSL_ASSIGN_OR_RETURN(auto storages, FindStorages(pickle_));
  std::string new_key = "0";
  for (int i = 1; storages.contains(new_key); ++i) new_key = absl::StrCat(i);

  Pickle pickle = pickle_;
  ABSL_RETURN_IF_ERROR(ReplacePickledArray(pickle, node_index, array, new_key));
  ABSL_ASSIGN_OR_RETURN(const RandomAccessReader serialized, SerializePickle(pickle));
  ABSL_ASSIGN_OR_RETURN(storages, FindStorages(pickle));
  std::map<std::string, RandomAccessReader> entries = {{"byteorder", RandomAccessReader("little")},
                                                       {"data.pkl", serialized},
                                                       {"version", RandomAccessReader("3\n")}};
  for (const auto& [key, dtype] : storages) {
    ABSL_ASSIGN_OR_RETURN(entries["data/" + key],
                          key == new_key ? array.bytes : open_storage_(key));
  }
  return WriteZip(path, entries);
}

absl::Status TorchFile::SaveTensor(const StoredArray& array, const Path& path) {
  TorchFile file;
  file.pickle_.root_index = file.pickle_.AddNode({});
  file.array_node_indices_[""] = file.pickle_.root_index;
  return file.SaveWithReplacedArray("", array, path);
}

}  // namespace slideaug
