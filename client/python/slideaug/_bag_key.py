"""The default key of a bag. It equals DeriveBagKey in core/api/bag_key.h."""

import numpy as np
import xxhash

from slideaug._arrays import Rows, is_tensor, view_as_array, view_as_bytes

MIN_COLUMN_COUNT, TARGET_VALUE_COUNT = 16, 1 << 18


def derive_bag_key(rows: Rows) -> bytes:
    """Hashes the leading values of every row as float32. For a tensor, it waits for the GPU."""
    columns = rows[:, : max(MIN_COLUMN_COUNT, TARGET_VALUE_COUNT // max(len(rows), 1))]
    columns = view_as_array(columns.float()) if is_tensor(columns) else columns
    if columns.dtype == np.int16:
        values = columns.astype("<i4") << 16
    else:
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(columns, "<f4")
    return xxhash.xxh3_64_hexdigest(view_as_bytes(values), seed=len(rows)).encode()
