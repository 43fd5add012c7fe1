#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "core/base/status.h"
#include "core/io/weights/pickle.h"

namespace slideaug {
namespace {

using Kind = PickleNode::Kind;

constexpr size_t kMaxNodeCount = 4'000'000;
constexpr int64_t kWindowBytes = 16 << 10;
constexpr size_t kMaxGlobalNameBytes = 1024;

// The pickle stack machine. Throws std::runtime_error on malformed input. The Handle methods return
// false for an opcode outside their group; the methods that they delegate to always return true.
class PickleParser {
 public:
  PickleParser(const RandomAccessReader& input, int64_t& offset) : input_(input), offset_(offset) {}

  Pickle Parse() && {
    for (char opcode = ReadBytes(1)[0]; opcode != '.'; opcode = ReadBytes(1)[0]) {
      if (!HandleScalarOpcode(opcode) && !HandleContainerOpcode(opcode) &&
          !HandleObjectOpcode(opcode) && !HandleControlOpcode(opcode)) {
        throw std::runtime_error("not a PyTorch file, or the file is corrupt");
      }
    }
    pickle_.root_index = PopNodes(1)[0];
    return std::move(pickle_);
  }

 private:
  static void CheckWellFormed(bool condition) {
    if (!condition) throw std::runtime_error("the pickle is corrupt");
  }

  template <typename T>
  static T GetValueOrThrow(absl::StatusOr<T> result) {
    if (!result.ok()) throw std::runtime_error(std::string(result.status().message()));
    return *std::move(result);
  }

  // The result is valid until the next call.
  std::string_view ReadBytes(int64_t count) {
    if (offset_ + count > window_offset_ + std::ssize(window_)) {
      window_offset_ = offset_;
      window_ = GetValueOrThrow(
          input_.Read(offset_, std::max(count, std::min(kWindowBytes, input_.size() - offset_))));
    }
    return std::string_view(window_).substr(
        std::exchange(offset_, offset_ + count) - window_offset_, count);
  }

  int64_t ReadUnsigned(int byte_count) {
    int64_t value = 0;
    std::memcpy(&value, ReadBytes(byte_count).data(), byte_count);
    return value;
  }

  int64_t ReadSigned(int byte_count) {
    if (byte_count == 0) return 0;
    const int unused_bit_count = 64 - 8 * byte_count;
    return ReadUnsigned(byte_count) << unused_bit_count >> unused_bit_count;
  }

  bool PushLengthPrefixed(Kind kind, int prefix_bytes) {
    const int64_t count = ReadUnsigned(prefix_bytes);
    if (count >= 0 && count <= kWindowBytes)
      return PushNode({.kind = kind, .text = std::string(ReadBytes(count))});
    RandomAccessReader blob = GetValueOrThrow(input_.Slice(offset_, count));
    offset_ += count;
    return PushNode({.kind = kind, .blob = std::move(blob)});
  }

  std::string ReadLine() {
    std::string line;
    for (char c = ReadBytes(1)[0]; c != '\n'; c = ReadBytes(1)[0]) {
      line += c;
      CheckWellFormed(line.size() < kMaxGlobalNameBytes);
    }
    return line;
  }

  bool PushNode(PickleNode node) {
    if (pickle_.nodes.size() >= kMaxNodeCount) {
      throw std::runtime_error(absl::StrCat("contains more than ", kMaxNodeCount,
                                            " Python objects; save a single tensor instead"));
    }
    stack_.push_back(pickle_.AddNode(std::move(node)));
    return true;
  }

  std::vector<int> PopNodes(size_t count) {
    CheckWellFormed(count <= stack_.size());
    std::vector<int> popped(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }

  std::vector<int> PopToMark() {
    CheckWellFormed(!marks_.empty());
    const size_t mark = marks_.back();
    marks_.pop_back();
    return PopNodes(stack_.size() - mark);
  }

  int PeekNode() {
    CheckWellFormed(!stack_.empty());
    return stack_.back();
  }

  bool AppendItems(const std::vector<int>& items) {
    PickleNode& list = pickle_.nodes[PeekNode()];
    CheckWellFormed(list.kind == Kind::kList);
    list.items.insert(list.items.end(), items.begin(), items.end());
    return true;
  }

  bool InsertEntries(const std::vector<int>& entries) {
    CheckWellFormed(entries.size() % 2 == 0);
    std::vector<int>& target = pickle_.nodes[PeekNode()].entries;
    target.insert(target.end(), entries.begin(), entries.end());
    return true;
  }

  bool PushFromMemo(int64_t memo_index) {
    CheckWellFormed(memo_.contains(memo_index));
    stack_.push_back(memo_[memo_index]);
    return true;
  }

  bool StoreInMemo(int64_t memo_index) {
    memo_[memo_index] = PeekNode();
    return true;
  }

  bool HandleScalarOpcode(char opcode) {
    switch (opcode) {
      case 'N': return PushNode({});
      case '\x88': return PushNode({.kind = Kind::kBool, .integer = 1});
      case '\x89': return PushNode({.kind = Kind::kBool});
      case 'K': return PushNode({.kind = Kind::kInt, .integer = ReadUnsigned(1)});
      case 'M': return PushNode({.kind = Kind::kInt, .integer = ReadUnsigned(2)});
      case 'J': return PushNode({.kind = Kind::kInt, .integer = ReadSigned(4)});
      case '\x8a': {
        const auto byte_count = static_cast<int>(ReadUnsigned(1));
        if (byte_count <= 8)
          return PushNode({.kind = Kind::kInt, .integer = ReadSigned(byte_count)});
        return PushNode({.kind = Kind::kBigInt, .text = std::string(ReadBytes(byte_count))});
      }
      case 'G': return PushNode({.kind = Kind::kFloat, .text = std::string(ReadBytes(8))});
      case 'U':
      case '\x8c': return PushLengthPrefixed(Kind::kText, 1);
      case 'T':
      case 'X': return PushLengthPrefixed(Kind::kText, 4);
      case 'C': return PushLengthPrefixed(Kind::kBytes, 1);
      case 'B': return PushLengthPrefixed(Kind::kBytes, 4);
      case '\x8e':
      case '\x96': return PushLengthPrefixed(Kind::kBytes, 8);
      default: return false;
    }
  }

  bool HandleContainerOpcode(char opcode) {
    switch (opcode) {
      case ')': return PushNode({.kind = Kind::kTuple});
      case '\x85': return PushNode({.kind = Kind::kTuple, .items = PopNodes(1)});
      case '\x86': return PushNode({.kind = Kind::kTuple, .items = PopNodes(2)});
      case '\x87': return PushNode({.kind = Kind::kTuple, .items = PopNodes(3)});
      case 't': return PushNode({.kind = Kind::kTuple, .items = PopToMark()});
      case ']': return PushNode({.kind = Kind::kList});
      case '}': return PushNode({.kind = Kind::kDict});
      case 'a': return AppendItems(PopNodes(1));
      case 'e': return AppendItems(PopToMark());
      case 's': return InsertEntries(PopNodes(2));
      case 'u': return InsertEntries(PopToMark());
      default: return false;
    }
  }

  bool HandleObjectOpcode(char opcode) {
    switch (opcode) {
      case 'c': {
        const std::string module_name = ReadLine();
        return PushNode({.kind = Kind::kGlobal, .text = module_name + '\n' + ReadLine()});
      }
      case '\x93': {
        const std::vector<int> names = PopNodes(2);
        std::string text = pickle_.nodes[names[0]].text + '\n' + pickle_.nodes[names[1]].text;
        CheckWellFormed(text.size() < kMaxGlobalNameBytes);
        return PushNode({.kind = Kind::kGlobal, .text = std::move(text)});
      }
      case 'R': return PushNode({.kind = Kind::kCall, .items = PopNodes(2)});
      case '\x81': return PushNode({.kind = Kind::kNew, .items = PopNodes(2)});
      case 'Q': return PushNode({.kind = Kind::kPersistent, .items = PopNodes(1)});
      case 'b': {
        const int state_index = PopNodes(1)[0];
        pickle_.nodes[PeekNode()].state_index = state_index;
        return true;
      }
      default: return false;
    }
  }

  bool HandleControlOpcode(char opcode) {
    switch (opcode) {
      case '\x80': return !ReadBytes(1).empty();  // Protocol number.
      case '\x95': return !ReadBytes(8).empty();  // Frame length.
      case '(': marks_.push_back(stack_.size()); return true;
      case 'q': return StoreInMemo(ReadUnsigned(1));
      case 'r': return StoreInMemo(ReadUnsigned(4));
      case '\x94': return StoreInMemo(std::ssize(memo_));
      case 'h': return PushFromMemo(ReadUnsigned(1));
      case 'j': return PushFromMemo(ReadUnsigned(4));
      default: return false;
    }
  }

  const RandomAccessReader& input_;
  int64_t& offset_;
  std::string window_;
  int64_t window_offset_ = 0;
  Pickle pickle_;
  std::vector<int> stack_;
  std::vector<size_t> marks_;
  absl::flat_hash_map<int64_t, int> memo_;
};

}  // namespace

absl::StatusOr<Pickle> ParsePickle(const RandomAccessReader& input, int64_t& offset) {
  return ConvertExceptionsToStatus(
      absl::StatusCode::kInvalidArgument,
      [&]() -> absl::StatusOr<Pickle> { return PickleParser(input, offset).Parse(); });
}

}  // namespace slideaug
