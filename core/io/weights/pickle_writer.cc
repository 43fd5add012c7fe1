#include <stdexcept>
#include <utility>

#include "core/base/status.h"
#include "core/io/weights/latin1.h"
#include "core/io/weights/pickle.h"

namespace slideaug {
namespace {

using Kind = PickleNode::Kind;

constexpr int kMaxDepth = 100;

class PickleWriter {
 public:
  explicit PickleWriter(const Pickle& pickle)
      : pickle_(pickle), is_memoized_(pickle.nodes.size()) {}

  RandomAccessReader Serialize() && {
    WriteNode(pickle_.root_index, 0);
    parts_.emplace_back(std::move(buffer_) + '.');
    return RandomAccessReader::Concatenate(std::move(parts_));
  }

 private:
  void WriteOpcode(char opcode, int64_t argument, int argument_bytes) {
    buffer_ += opcode;
    buffer_.append(reinterpret_cast<const char*>(&argument), argument_bytes);
  }

  void WriteLengthPrefixed(char opcode, int argument_bytes, std::string_view text) {
    WriteOpcode(opcode, std::ssize(text), argument_bytes);
    buffer_ += text;
  }

  void WriteText(const RandomAccessReader& text) {
    if (text.size() >> 32 != 0)
      throw std::runtime_error(absl::StrCat("a pickled array must be smaller than 4 GiB; got ",
                                            text.size(), " bytes; write .h5 or .npy instead"));
    WriteOpcode('X', text.size(), 4);
    parts_.emplace_back(std::exchange(buffer_, {}));
    parts_.push_back(text);
  }

  // Protocol 2 has no bytes type, so Python writes the call _codecs.encode(text, "latin1").
  void WriteBytes(const RandomAccessReader& bytes) {
    buffer_ += "c_codecs\nencode\n";
    WriteText(ConvertLatin1ToUtf8(bytes).value());
    WriteLengthPrefixed('X', 4, "latin1");
    buffer_ += "\x86R";
  }

  void WriteNodes(std::string_view prefix, const std::vector<int>& node_indices,
                  char closing_opcode, int depth) {
    buffer_ += prefix;
    for (const int node_index : node_indices) WriteNode(node_index, depth + 1);
    buffer_ += closing_opcode;
  }

  void WriteNodeConstructor(const PickleNode& node, int depth) {
    switch (node.kind) {
      case Kind::kNone: buffer_ += 'N'; break;
      case Kind::kBool: buffer_ += node.integer != 0 ? '\x88' : '\x89'; break;
      case Kind::kInt:
        WriteLengthPrefixed('\x8a', 1, {reinterpret_cast<const char*>(&node.integer), 8});
        break;
      case Kind::kBigInt: WriteLengthPrefixed('\x8a', 1, node.text); break;
      case Kind::kFloat: buffer_ += 'G' + node.text; break;
      case Kind::kText:
        node.text.empty() ? WriteText(node.blob) : WriteLengthPrefixed('X', 4, node.text);
        break;
      case Kind::kBytes: WriteBytes(node.GetPayload()); break;
      case Kind::kTuple: WriteNodes("(", node.items, 't', depth); break;
      case Kind::kList: buffer_ += ']'; break;
      case Kind::kDict: buffer_ += '}'; break;
      case Kind::kGlobal: buffer_ += 'c' + node.text + '\n'; break;
      case Kind::kCall: WriteNodes("", node.items, 'R', depth); break;
      case Kind::kNew: WriteNodes("", node.items, '\x81', depth); break;
      case Kind::kPersistent: WriteNodes("", node.items, 'Q', depth); break;
    }
  }

  void WriteNode(int node_index, int depth) {
    if (is_memoized_[node_index]) {
      WriteOpcode('j', node_index, 4);
      return;
    }
    if (depth > kMaxDepth)
      throw std::runtime_error(
          absl::StrCat("Python objects are nested more than ", kMaxDepth, " levels deep"));
    const PickleNode& node = pickle_.nodes[node_index];
    WriteNodeConstructor(node, depth);
    // Memoizes the node before writing its contents, which may refer back to it.
    WriteOpcode('r', node_index, 4);
    is_memoized_[node_index] = true;
    if (node.kind == Kind::kList) WriteNodes("(", node.items, 'e', depth);
    if (!node.entries.empty()) WriteNodes("(", node.entries, 'u', depth);
    if (node.state_index >= 0) WriteNodes("", {node.state_index}, 'b', depth);
  }

  const Pickle& pickle_;
  std::vector<bool> is_memoized_;
  std::vector<RandomAccessReader> parts_;  // The output that precedes `buffer_`.
  std::string buffer_ = "\x80\x02";
};

}  // namespace

absl::StatusOr<RandomAccessReader> SerializePickle(const Pickle& pickle) {
  return ConvertExceptionsToStatus(
      absl::StatusCode::kInvalidArgument,
      [&]() -> absl::StatusOr<RandomAccessReader> { return PickleWriter(pickle).Serialize(); });
}

}  // namespace slideaug
