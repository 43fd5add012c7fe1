#include "core/io/weights/pickled_array.h"

#include <stdexcept>
#include <utility>

#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "core/io/weights/latin1.h"

namespace slideaug {
namespace {

using Kind = PickleNode::Kind;

// A checked view of one node. Accessors throw std::runtime_error if the node has another structure.
class NodeView {
 public:
  NodeView(const Pickle& pickle, int node_index) : pickle_(&pickle), node_index_(node_index) {
    CheckWellFormed(node_index >= 0);
  }

  int node_index() const { return node_index_; }
  const PickleNode& node() const { return pickle_->nodes[node_index_]; }
  NodeView GetState() const { return {*pickle_, node().state_index}; }

  NodeView operator[](size_t index) const {
    CheckWellFormed(index < node().items.size());
    return {*pickle_, node().items[index]};
  }

  // Returns true if the node is a call to a function whose "module\nname" ends with `suffix`.
  bool IsCallTo(std::string_view suffix) const {
    return node().kind == Kind::kCall && (*this)[0].node().text.ends_with(suffix);
  }
  NodeView GetArgument(size_t index) const { return (*this)[1][index]; }

  int64_t ToInt() const {
    CheckWellFormed(node().kind == Kind::kInt || node().kind == Kind::kBool);
    return node().integer;
  }

  std::vector<int64_t> ToInts() const {
    std::vector<int64_t> values(node().items.size());
    for (size_t i = 0; i < values.size(); ++i) values[i] = (*this)[i].ToInt();
    return values;
  }

  absl::StatusOr<RandomAccessReader> GetBytes() const {
    return IsCallTo("_codecs\nencode") ? ConvertUtf8ToLatin1(GetArgument(0).node().GetPayload())
                                       : node().GetPayload();
  }

 private:
  static void CheckWellFormed(bool condition) {
    if (!condition) throw std::runtime_error("an array's metadata is corrupt");
  }

  const Pickle* pickle_;
  int node_index_;
};

bool IsTensor(const NodeView& view) {
  return view.IsCallTo("\n_rebuild_tensor_v2") || view.IsCallTo("\n_rebuild_tensor");
}
bool IsParameter(const NodeView& view) { return view.IsCallTo("\n_rebuild_parameter"); }
bool IsNumpyArray(const NodeView& view) { return view.IsCallTo("multiarray\n_reconstruct"); }

absl::StatusOr<PickledArray> ParseNumpyArray(const NodeView& array) {
  const NodeView state = array.GetState();  // (version, shape, dtype, fortran, bytes)
  if (state[2].GetState()[1].node().text == ">")
    return MakeInvalidArgumentError("big-endian arrays are not supported");
  ABSL_ASSIGN_OR_RETURN(const DType dtype,
                        FindDType(&DTypeInfo::numpy, state[2].GetArgument(0).node().text));
  ABSL_ASSIGN_OR_RETURN(RandomAccessReader bytes, state[4].GetBytes());
  return PickledArray{.layout = MakeDenseLayout(dtype, state[1].ToInts(), state[3].ToInt() != 0),
                      .bytes = std::move(bytes)};
}

class NodeBuilder {
 public:
  explicit NodeBuilder(Pickle& pickle) : pickle_(pickle) {}

  int AddInt(int64_t value) { return pickle_.AddNode({.kind = Kind::kInt, .integer = value}); }
  int AddFalse() { return pickle_.AddNode({.kind = Kind::kBool}); }
  int AddTextNode(Kind kind, std::string text) {
    return pickle_.AddNode({.kind = kind, .text = std::move(text)});
  }
  int AddParentNode(Kind kind, std::vector<int> items) {
    return pickle_.AddNode({.kind = kind, .items = std::move(items)});
  }

  int AddInts(const std::vector<int64_t>& values) {
    std::vector<int> items(values.size());
    for (size_t i = 0; i < values.size(); ++i) items[i] = AddInt(values[i]);
    return AddParentNode(Kind::kTuple, std::move(items));
  }

  int AddCall(std::string function, std::vector<int> arguments) {
    return AddParentNode(Kind::kCall, {AddTextNode(Kind::kGlobal, std::move(function)),
                                       AddParentNode(Kind::kTuple, std::move(arguments))});
  }

 private:
  Pickle& pickle_;
};

}  // namespace

std::map<std::string, int> FindArrayNodes(const Pickle& pickle) {
  constexpr size_t kMaxNameLength = 512;
  std::map<std::string, int> arrays;
  std::vector<bool> is_visited(pickle.nodes.size());
  std::vector<std::pair<std::string, int>> pending = {{"", pickle.root_index}};
  while (!pending.empty()) {
    const auto [name, node_index] = std::move(pending.back());
    pending.pop_back();
    const NodeView view(pickle, node_index);
    if (IsTensor(view) || IsParameter(view) || IsNumpyArray(view)) {
      arrays[name] = node_index;
      continue;
    }
    if (is_visited[node_index] || name.size() > kMaxNameLength) continue;
    is_visited[node_index] = true;
    const std::string prefix = name.empty() ? "" : name + '.';
    const PickleNode& node = view.node();
    for (size_t i = 0; i < node.entries.size(); i += 2) {
      const PickleNode& key = pickle.nodes[node.entries[i]];
      pending.emplace_back(prefix + (key.kind == Kind::kInt ? absl::StrCat(key.integer)
                                                            : key.text.substr(0, kMaxNameLength)),
                           node.entries[i + 1]);
    }
    if (node.kind != Kind::kList && node.kind != Kind::kTuple) continue;
    for (size_t i = 0; i < node.items.size(); ++i)
      pending.emplace_back(absl::StrCat(prefix, i), node.items[i]);
  }
  return arrays;
}

absl::StatusOr<StorageRef> ParseStorageRef(const Pickle& pickle, int node_index) {
  return ConvertExceptionsToStatus(
      absl::StatusCode::kInvalidArgument, [&]() -> absl::StatusOr<StorageRef> {
        // The id is the tuple ("storage", class, key, device, element count).
        const NodeView id = NodeView(pickle, node_index)[0];
        if (id[0].node().text != "storage")
          return MakeInvalidArgumentError(
              "contains a pickled module; save its state_dict() instead");
        ABSL_ASSIGN_OR_RETURN(
            const DType dtype,
            FindDType(&DTypeInfo::torch_storage,
                      absl::StripPrefix(absl::StripPrefix(id[1].node().text, "torch\n"),
                                        "torch.cuda\n")));
        return StorageRef{.key = id[2].node().text, .dtype = dtype};
      });
}

absl::StatusOr<PickledArray> ParsePickledArray(const Pickle& pickle, int node_index) {
  return ConvertExceptionsToStatus(
      absl::StatusCode::kInvalidArgument, [&]() -> absl::StatusOr<PickledArray> {
        NodeView view(pickle, node_index);
        if (IsNumpyArray(view)) return ParseNumpyArray(view);
        if (IsParameter(view)) view = view.GetArgument(0);
        ABSL_ASSIGN_OR_RETURN(const StorageRef storage,
                              ParseStorageRef(pickle, view.GetArgument(0).node_index()));
        return PickledArray{.layout = {.dtype = storage.dtype,
                                       .shape = view.GetArgument(2).ToInts(),
                                       .strides = view.GetArgument(3).ToInts(),
                                       .offset = view.GetArgument(1).ToInt()},
                            .storage_key = storage.key};
      });
}

absl::Status ReplacePickledArray(Pickle& pickle, int node_index, const StoredArray& array,
                                 const std::string& storage_key) {
  NodeBuilder builder(pickle);
  const DTypeInfo& dtype_info = Info(array.dtype);
  if (const NodeView old_node(pickle, node_index); IsNumpyArray(old_node)) {
    if (old_node.GetState()[2].GetArgument(0).node().text != dtype_info.numpy)
      return MakeInvalidArgumentError("cannot change the dtype of a pickled NumPy array to ",
                                      dtype_info.name);
    const int state = builder.AddParentNode(
        Kind::kTuple,
        {builder.AddInt(1), builder.AddInts(array.shape), old_node.GetState()[2].node_index(),
         builder.AddFalse(), pickle.AddNode({.kind = Kind::kBytes, .blob = array.bytes})});
    pickle.nodes[node_index].state_index = state;
    return absl::OkStatus();
  }
  const int storage = builder.AddParentNode(
      Kind::kTuple,
      {builder.AddTextNode(Kind::kText, "storage"),
       builder.AddTextNode(Kind::kGlobal, absl::StrCat("torch\n", dtype_info.torch_storage)),
       builder.AddTextNode(Kind::kText, storage_key), builder.AddTextNode(Kind::kText, "cpu"),
       builder.AddInt(array.bytes.size() / dtype_info.size)});
  const int tensor =
      builder.AddCall("torch._utils\n_rebuild_tensor_v2",
                      {builder.AddParentNode(Kind::kPersistent, {storage}), builder.AddInt(0),
                       builder.AddInts(array.shape),
                       builder.AddInts(MakeDenseLayout(array.dtype, array.shape).strides),
                       builder.AddFalse(), builder.AddCall("collections\nOrderedDict", {})});
  pickle.nodes[node_index] = pickle.nodes[tensor];
  return absl::OkStatus();
}

}  // namespace slideaug
