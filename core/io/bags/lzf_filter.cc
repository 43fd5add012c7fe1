#include "core/io/bags/lzf_filter.h"

#include <hdf5.h>
#include <lzf.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstddef>

namespace slideaug {
namespace {

constexpr H5Z_filter_t kLzfFilterId = 32000;

// An H5Z_func_t. Replaces `*buffer` and returns the size of its contents, or returns 0 on failure.
// HDF5 stores a chunk uncompressed if compression fails.
size_t ApplyLzfFilter(unsigned flags, size_t parameter_count, const unsigned* parameters,
                      size_t input_bytes, size_t* buffer_bytes, void** buffer) {
  const bool is_decompression = (flags & H5Z_FLAG_REVERSE) != 0;
  // h5py's third parameter is the size of a chunk. Other filters can make the output larger.
  size_t capacity_bytes =
      std::max<size_t>(input_bytes, is_decompression && parameter_count > 2 ? parameters[2] : 0);
  for (; capacity_bytes > 0 && capacity_bytes <= UINT_MAX; capacity_bytes *= 2) {
    void* output = H5allocate_memory(capacity_bytes, /*clear=*/false);
    if (output == nullptr) return 0;
    errno = 0;
    const size_t output_bytes = is_decompression
                                    ? lzf_decompress(*buffer, input_bytes, output, capacity_bytes)
                                    : lzf_compress(*buffer, input_bytes, output, capacity_bytes);
    if (output_bytes > 0) {
      H5free_memory(*buffer);
      *buffer = output;
      *buffer_bytes = capacity_bytes;
      return output_bytes;
    }
    const bool needs_larger_output = is_decompression && errno == E2BIG;
    H5free_memory(output);
    if (!needs_larger_output) break;
  }
  return 0;
}

}  // namespace

void RegisterLzfFilter() {
  const H5Z_class2_t filter = {.version = H5Z_CLASS_T_VERS,
                               .id = kLzfFilterId,
                               .encoder_present = 1,
                               .decoder_present = 1,
                               .name = "lzf",
                               .filter = ApplyLzfFilter};
  H5Zregister(&filter);  // After a failure, the filter is reported as unavailable.
}

}  // namespace slideaug
