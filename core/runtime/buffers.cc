#include "core/runtime/buffers.h"

#include <ATen/Context.h>

namespace slideaug {

Buffer AllocateHostBuffer(size_t byte_count, c10::Device device) {
  if (device.is_cpu()) return Buffer::Allocate(byte_count);
  const auto owner = std::make_shared<c10::DataPtr>(
      at::globalContext().getPinnedMemoryAllocator(device.type())->allocate(byte_count));
  return {{static_cast<std::byte*>(owner->get()), byte_count}, MemoryKind::kPinned, owner};
}

}  // namespace slideaug
