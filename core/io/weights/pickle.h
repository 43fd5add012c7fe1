#pragma once

// Python's pickle format, represented as plain data. Calls are recorded but never executed, so
// parsing an untrusted file runs no code.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "core/base/random_access_reader.h"

namespace slideaug {

struct PickleNode {
  // Each comment names the fields that the kind uses.
  enum class Kind : uint8_t {
    kNone,
    kBool,        // integer
    kInt,         // integer
    kBigInt,      // text: two's complement, little-endian
    kFloat,       // text: eight big-endian bytes
    kText,        // text
    kBytes,       // text
    kTuple,       // items
    kList,        // items
    kDict,        // entries
    kGlobal,      // text: "module\nname"
    kCall,        // items: callable and argument tuple; optionally entries and state_index
    kNew,         // as kCall, with a class as the callable
    kPersistent,  // items: the id of data that is stored outside the pickle
  };

  Kind kind = Kind::kNone;
  int64_t integer = 0;
  std::string text;
  std::vector<int> items;    // Node indices.
  std::vector<int> entries;  // Node indices of alternating keys and values.
  int state_index = -1;
  RandomAccessReader blob;  // Replaces `text` for a long payload, such as a NumPy array's data.

  RandomAccessReader GetPayload() const { return text.empty() ? blob : RandomAccessReader(text); }
};

// An object graph. Nodes refer to each other by index and may form cycles.
struct Pickle {
  std::vector<PickleNode> nodes;
  int root_index = -1;

  // Returns the index of the new node.
  int AddNode(PickleNode node) {
    nodes.push_back(std::move(node));
    return static_cast<int>(nodes.size()) - 1;
  }
};

// Parses the pickle (protocol 2 to 5) that starts at `offset`, and advances `offset` past its end.
absl::StatusOr<Pickle> ParsePickle(const RandomAccessReader& input, int64_t& offset);

// Writes protocol 2, which torch.load expects.
absl::StatusOr<RandomAccessReader> SerializePickle(const Pickle& pickle);

}  // namespace slideaug
