#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "core/base/buffer.h"

// Python 3.10 exports the buffer protocol with the layout that 3.11 added to the stable ABI, but
// the limited API declares it only for 3.11 and later.
#if Py_LIMITED_API < 0x030b0000
#pragma push_macro("Py_LIMITED_API")
#undef Py_LIMITED_API
#undef Py_BUFFER_H
#include <pybuffer.h>
#pragma pop_macro("Py_LIMITED_API")
#endif

namespace slideaug {

// The memory of a Python object, without a copy. Create and destroy it with the GIL.
class PythonBuffer {
 public:
  enum class Access : uint8_t { kRead, kWrite };

  // `source` is a contiguous object with the buffer protocol, or a tuple (address, byte count,
  // device index) for GPU memory.
  PythonBuffer(nanobind::handle source, Access access) {
    namespace nb = nanobind;
    if (nb::isinstance<nb::tuple>(source)) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives the address as an integer
      auto* address = reinterpret_cast<std::byte*>(nb::cast<uintptr_t>(source[0]));
      buffer_ = {{address, nb::cast<size_t>(source[1])},
                 MemoryKind::kDevice,
                 nullptr,
                 nb::cast<int>(source[2])};
      return;
    }
    const int flags = access == Access::kWrite ? PyBUF_WRITABLE : PyBUF_SIMPLE;
    if (PyObject_GetBuffer(source.ptr(), &view_, flags) != 0) throw nb::python_error();
    buffer_ = {{static_cast<std::byte*>(view_.buf), static_cast<size_t>(view_.len)},
               MemoryKind::kHost,
               nullptr};
  }
  ~PythonBuffer() { PyBuffer_Release(&view_); }
  PythonBuffer(const PythonBuffer&) = delete;
  PythonBuffer& operator=(const PythonBuffer&) = delete;

  const Buffer& buffer() const { return buffer_; }

 private:
  Py_buffer view_{};  // Releasing it does nothing while its `obj` is null.
  Buffer buffer_;
};

}  // namespace slideaug
