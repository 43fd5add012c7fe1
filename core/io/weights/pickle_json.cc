#include "core/io/weights/pickle_json.h"

#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>

#include "core/base/status.h"

namespace slideaug {
namespace {

using Kind = PickleNode::Kind;

// A pickle's graph can have cycles, and shared nodes that expand exponentially.
constexpr int kMaxDepth = 64;
constexpr int64_t kMaxByteCount = 16 << 20;
constexpr int64_t kBytesPerValue = 64;

std::optional<int> FindEntry(const Pickle& pickle, int node_index, std::string_view key) {
  const std::vector<int>& entries = pickle.nodes[node_index].entries;
  for (size_t i = 0; i < entries.size(); i += 2) {
    if (pickle.nodes[entries[i]].text == key) return entries[i + 1];
  }
  return std::nullopt;
}

// Throws std::runtime_error at either limit.
class JsonConverter {
 public:
  explicit JsonConverter(const Pickle& pickle) : pickle_(pickle) {}

  nlohmann::json ConvertNode(int node_index, int depth) {
    const PickleNode& node = pickle_.nodes[node_index];
    const int64_t state_size =
        node.state_index < 0 ? 0 : std::ssize(pickle_.nodes[node.state_index].entries);
    byte_count_ += kBytesPerValue * (1 + state_size) + std::ssize(node.text);
    if (depth > kMaxDepth || byte_count_ > kMaxByteCount) {
      throw std::runtime_error(
          absl::StrCat("must have at most ", kMaxDepth, " levels and ", kMaxByteCount, " bytes"));
    }
    switch (node.kind) {
      case Kind::kBool: return node.integer != 0;
      case Kind::kInt: return node.integer;
      case Kind::kText: return node.text;
      case Kind::kFloat: {
        uint64_t bits = 0;
        std::memcpy(&bits, node.text.data(), sizeof(bits));
        return std::bit_cast<double>(std::byteswap(bits));
      }
      case Kind::kTuple:
      case Kind::kList: {
        nlohmann::json array = nlohmann::json::array();
        for (const int item_index : node.items) array.push_back(ConvertNode(item_index, depth + 1));
        return array;
      }
      default: return ConvertObject(node, depth);
    }
  }

 private:
  nlohmann::json ConvertObject(const PickleNode& node, int depth) {
    if (node.state_index >= 0) {
      // The attributes in which OmegaConf's containers and scalars keep their values.
      for (const char* name : {"_content", "_val"}) {
        if (const std::optional<int> value_index = FindEntry(pickle_, node.state_index, name))
          return ConvertNode(*value_index, depth + 1);
      }
    }
    nlohmann::json object;
    for (size_t i = 0; i < node.entries.size(); i += 2) {
      const nlohmann::json key = ConvertNode(node.entries[i], depth + 1);
      if (key.is_string())
        object[key.get<std::string>()] = ConvertNode(node.entries[i + 1], depth + 1);
    }
    return object;
  }

  const Pickle& pickle_;
  int64_t byte_count_ = 0;
};

}  // namespace

absl::StatusOr<nlohmann::json> ConvertPickleEntryToJson(const Pickle& pickle,
                                                        std::string_view key) {
  const std::optional<int> node_index = FindEntry(pickle, pickle.root_index, key);
  if (!node_index) return nlohmann::json();
  return AnnotateStatus(key, ConvertExceptionsToStatus(absl::StatusCode::kInvalidArgument, [&] {
                          return absl::StatusOr<nlohmann::json>(
                              std::in_place, JsonConverter(pickle).ConvertNode(*node_index, 0));
                        }));
}

}  // namespace slideaug
