#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace slideaug {

enum class MemoryKind : uint8_t {
  kHost,
  kPinned,  // Page-locked host memory, which a GPU reads and writes by DMA.
  kDevice,  // GPU memory, which the host must not dereference.
};

// A range of bytes and a reference to their owner. Copies share the storage, which is freed with
// the last copy.
class Buffer {
 public:
  Buffer() = default;
  // With a null `owner`, the caller keeps `bytes` alive while any copy exists.
  Buffer(std::span<std::byte> bytes, MemoryKind kind, std::shared_ptr<void> owner,
         int device_index = 0)
      : bytes_(bytes), kind_(kind), device_index_(device_index), owner_(std::move(owner)) {}

  // Uninitialised host memory.
  static Buffer Allocate(size_t byte_count) {
    // NOLINTNEXTLINE(modernize-avoid-c-arrays): the size is not a constant
    std::shared_ptr<std::byte[]> owner(new std::byte[byte_count]);
    return {{owner.get(), byte_count}, MemoryKind::kHost, owner};
  }

  // Takes over the string's storage without copying it.
  static Buffer FromString(std::string bytes) {
    const auto owner = std::make_shared<std::string>(std::move(bytes));
    return {std::as_writable_bytes(std::span(*owner)), MemoryKind::kHost, owner};
  }

  std::span<std::byte> GetBytes() const { return bytes_; }
  MemoryKind GetMemoryKind() const { return kind_; }
  int64_t byte_count() const { return std::ssize(bytes_); }
  bool is_on_device() const { return kind_ == MemoryKind::kDevice; }
  int device_index() const { return device_index_; }  // Of the GPU, for MemoryKind::kDevice.

  // Shares the storage. The range must lie within this buffer.
  Buffer Slice(int64_t offset, int64_t byte_count) const {
    return {bytes_.subspan(offset, byte_count), kind_, owner_, device_index_};
  }

  std::string_view ToStringView() const {
    return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()};
  }

 private:
  std::span<std::byte> bytes_;
  MemoryKind kind_ = MemoryKind::kHost;
  int device_index_ = 0;
  std::shared_ptr<void> owner_;
};

}  // namespace slideaug
