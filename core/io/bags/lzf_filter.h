#pragma once

namespace slideaug {

// Registers h5py's `compression="lzf"` with HDF5, which has all of h5py's other filters built in.
void RegisterLzfFilter();

}  // namespace slideaug
