"""Converts the caller's arrays, tensors and images to and from the protocol's bytes.

PyTorch and Pillow are optional: a caller that passes their objects has imported them.
"""

import importlib
import io
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slideaug.v1 import tile_pb2

Array = NDArray[Any]
# Converts a result to the type, dtype, layout and device of the corresponding input.
FormatRestorer = Callable[[Any], Any]
# Contiguous, of shape (N, D): a tensor on a GPU, or else an array, in which int16 holds bfloat16.
Rows = Any
DevicePredicate = Callable[[Any], bool]

ELEMENT_TYPES = {
    name: f"ELEMENT_TYPE_{name.upper()}" for name in ("float16", "bfloat16", "float32", "float64")
}
DLPACK_CUDA_DEVICE = 2
MAX_OUTPUT_SIZE = 2048  # As in TileHeader.


@cache
def is_tensor_type(value_type: type) -> bool:
    """Cached, because the metaclass of Tensor makes isinstance() slow."""
    return "torch" in sys.modules and issubclass(value_type, sys.modules["torch"].Tensor)


def is_tensor(value: object) -> bool:
    return is_tensor_type(type(value))  # type: ignore[arg-type]


def is_pillow_image(value: object) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def import_dlpack(values: Any) -> Any:
    """Returns another library's array as an array, or from a GPU as a tensor, with no copy."""
    if isinstance(values, np.ndarray) or is_tensor(values) or not hasattr(values, "__dlpack__"):
        return values
    if values.__dlpack_device__()[0] == DLPACK_CUDA_DEVICE:
        return importlib.import_module("torch").from_dlpack(values)
    return np.asarray(values) if hasattr(values, "__array__") else np.from_dlpack(values)


def convert_to_numpy(values: Any) -> Array:
    """Copies `values` only if they are on another device or, like bfloat16, not a NumPy type."""
    if not is_tensor(values):
        return np.asarray(values)
    values = values.detach().cpu()
    is_bfloat16 = values.dtype == sys.modules["torch"].bfloat16
    return np.asarray((values.float() if is_bfloat16 else values).numpy())


def copy_array(array: Any) -> Any:
    """Returns a writable copy of an array or a tensor, without a gradient."""
    return array.detach().clone() if is_tensor(array) else np.array(array)


def is_on_accepted_device(values: Any, accepts_device: DevicePredicate | None) -> bool:
    return bool(values.is_cuda and accepts_device and accepts_device(values.device))


@cache
def get_dtype_name(dtype: Any) -> str:
    """Accepts a dtype of NumPy or PyTorch."""
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def view_as_array(tensor: Any) -> Array:
    """Copies `tensor` only if it is on a GPU. NumPy has no bfloat16, so int16 holds its bits."""
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.detach().view(torch.int16)
    # `force` costs several operator calls even if it has nothing to do.
    must_force = tensor.requires_grad or not tensor.is_cpu or tensor.is_neg()
    return tensor.numpy(force=must_force)  # type: ignore[no-any-return]


def view_as_tensor(array: Array, like: Any) -> Any:
    """The inverse of `view_as_array`, for the dtype and the device of the tensor `like`."""
    tensor = sys.modules["torch"].from_numpy(array)
    tensor = tensor if tensor.dtype == like.dtype else tensor.view(like.dtype)
    return tensor if like.is_cpu else tensor.to(like.device)


def is_contiguous(values: Any) -> bool:
    return bool(values.is_contiguous() if is_tensor(values) else values.flags.c_contiguous)


def make_contiguous(array: Array) -> Array:
    """Unlike np.ascontiguousarray, this also copies an array whose elements are misaligned."""
    flags = array.flags
    return np.asarray(array) if flags.c_contiguous and flags.aligned else np.array(array, order="C")


def convert_to_dense(
    values: Any, shape: tuple[int, ...], accepts_device: DevicePredicate | None
) -> tuple[Any, FormatRestorer]:
    """Returns an array or a tensor as contiguous values of `shape`, and the inverse conversion.

    The values are an array in native byte order, or a tensor on a GPU that `accepts_device`. The
    inverse keeps the shape of its argument.
    """
    if not is_tensor(values):
        dtype = values.dtype
        if dtype.isnative:
            return make_contiguous(values).reshape(shape), lambda result: result
        native_values = values.astype(dtype.newbyteorder("="), "C")
        return native_values.reshape(shape), lambda result: result.astype(dtype)
    if is_on_accepted_device(values, accepts_device):
        tensor = (values.detach() if values.requires_grad else values).contiguous()
        return tensor if tensor.shape == shape else tensor.view(shape), lambda result: result
    array = make_contiguous(view_as_array(values))
    return array.reshape(shape), lambda result: view_as_tensor(result, values)


def convert_to_rows(
    bag: Any, accepts_device: DevicePredicate | None = None
) -> tuple[Rows, str, FormatRestorer]:
    """Returns `bag` as Rows, its ElementType name, and the inverse conversion."""
    if not is_tensor(bag):
        bag = np.asarray(bag)
    dtype_name, shape = get_dtype_name(bag.dtype), tuple(bag.shape)
    if dtype_name not in ELEMENT_TYPES:
        raise TypeError(
            f"bag dtype must be float16, bfloat16, float32 or float64; got {dtype_name}"
        )
    if len(shape) == 2:
        rows, restore_type = convert_to_dense(bag, shape, accepts_device)
        return rows, ELEMENT_TYPES[dtype_name], restore_type
    if not shape or shape[:-2] not in ((), (1,)):
        raise ValueError(f"bag shape must be (N, D), (1, N, D) or (D,); got {shape}")
    row_count = shape[-2] if len(shape) > 1 else min(1, shape[0])
    rows, restore_type = convert_to_dense(bag, (row_count, shape[-1]), accepts_device)
    return rows, ELEMENT_TYPES[dtype_name], lambda result: restore_type(result.reshape(shape))


def get_address(values: Any) -> int:
    return int(values.data_ptr() if is_tensor(values) else values.ctypes.data)


def get_output_rows(out: Any, bag: Any, rows: Rows) -> Rows | None:
    """Returns a view of the memory of `out` that is like `rows`, the rows of `bag`.

    Returns None if `out` is on a GPU and `rows` are not.
    """
    if (out.dtype, out.shape) != (bag.dtype, bag.shape):
        raise ValueError(
            f"out must have the bag's dtype and shape, {bag.dtype} {tuple(bag.shape)}; "
            f"got {out.dtype} {tuple(out.shape)}"
        )
    if is_tensor(out) and out.device != bag.device:
        raise ValueError(f"out must be on the bag's device, {bag.device}; got {out.device}")
    if not (out.is_contiguous() if is_tensor(out) else out.flags.carray and out.dtype.isnative):
        raise ValueError("out must be contiguous, writable and in native byte order")
    if is_tensor(out) and not out.is_cpu and not is_tensor(rows):
        return None
    return convert_to_dense(out, rows.shape, lambda device: True)[0]


def separate_from_output(rows: Rows, output_rows: Rows | None) -> Rows:
    """Copies `rows` if a result could overwrite a row that has not been read."""
    if output_rows is None:
        return rows
    distance = abs(get_address(rows) - get_address(output_rows))
    return copy_array(rows) if 0 < distance < rows.nbytes else rows


class TileBatch(NamedTuple):
    """Tiles of one size, in the caller's dtype and layout."""

    pixels: Any  # Like Rows, but (N, H, W, 3) or (N, 3, H, W), with N above 0.
    dtype_name: str  # "uint8", or a key of ELEMENT_TYPES.
    is_channels_first: bool
    restore_format: FormatRestorer  # For pixels of any height and width.

    def compute_output_shape(self, output_size: int) -> tuple[int, ...]:
        """The shape of `pixels` with a short side of `output_size`, unless that is invalid or 0."""
        shape = tuple(self.pixels.shape)
        if not 0 < output_size <= MAX_OUTPUT_SIZE:
            return shape
        sides = shape[2:] if self.is_channels_first else shape[1:3]
        height, width = (output_size * side // min(sides) for side in sides)
        if height * width > MAX_OUTPUT_SIZE**2:
            return shape
        return (shape[0], *((3, height, width) if self.is_channels_first else (height, width, 3)))


def has_channels_first(tiles: Any) -> bool:
    """An array with 3 elements on both candidate axes has its channels last, a tensor first."""
    return bool(tiles.shape[-3] == 3 and (tiles.shape[-1] != 3 or is_tensor(tiles)))


def convert_to_tile_batch(tiles: Any, accepts_device: DevicePredicate | None) -> TileBatch | None:
    """Returns None unless `tiles` is a non-empty array or tensor of one or several RGB tiles."""
    if not (isinstance(tiles, np.ndarray) or (is_tensor(tiles) and tiles.is_cpu)) and not (
        is_tensor(tiles) and is_on_accepted_device(tiles, accepts_device)
    ):
        return None
    dtype_name, shape = get_dtype_name(tiles.dtype), tuple(tiles.shape)
    if len(shape) not in (3, 4) or 0 in shape or 3 not in (shape[-3], shape[-1]):
        return None
    if dtype_name != "uint8" and dtype_name not in ELEMENT_TYPES:
        return None
    is_single, is_channels_first = len(shape) == 3, has_channels_first(tiles)
    if is_channels_first and not is_contiguous(tiles):
        # A permuted (H, W, 3) tile or a channels_last batch is used as it is stored.
        move_axis = sys.modules["torch"].movedim if is_tensor(tiles) else np.moveaxis
        if is_contiguous(stored_tiles := move_axis(tiles, -3, -1)):
            shape = (1,) * is_single + tuple(stored_tiles.shape)
            pixels, restore_type = convert_to_dense(stored_tiles, shape, accepts_device)
            return TileBatch(
                pixels,
                dtype_name,
                False,
                lambda result: move_axis(restore_type(result[0] if is_single else result), -1, -3),
            )
    pixels, restore = convert_to_dense(tiles, (1, *shape) if is_single else shape, accepts_device)
    restore_format = (lambda result: restore(result[0])) if is_single else restore
    return TileBatch(pixels, dtype_name, is_channels_first, restore_format)


def convert_to_pixels(tile: Any) -> tuple[Array, FormatRestorer]:
    """Returns an array or tensor as uint8 (H, W, 3), and the inverse conversion."""
    if from_tensor := is_tensor(tile):
        values = tile.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    else:
        values = tile = np.asarray(tile)
    if values.ndim != 3 or 3 not in (values.shape[0], values.shape[2]):
        raise ValueError(f"tile must be RGB with shape (H, W, 3) or (3, H, W); got {values.shape}")
    is_planar = has_channels_first(tile)
    if is_float := values.dtype.kind == "f":
        values = values.astype(np.float32, copy=False)  # As in the engine.
        # Resampling overshoots [0, 1] slightly; normalized or [0, 255] values exceed it by far.
        if values.size and not (values.min() >= -0.25 and values.max() <= 1.25):
            raise ValueError(
                f"floating-point tile values must be in [0, 1]; got [{values.min():g}, "
                f"{values.max():g}]; stylize before normalizing"
            )
        values = np.rint(values.clip(0, 1) * 255).astype(np.uint8)
    if values.dtype != np.uint8:
        raise TypeError(f"tile dtype must be uint8 or floating-point; got {values.dtype}")

    def restore_format(pixels: Array) -> Any:
        array = np.array(pixels.transpose(2, 0, 1) if is_planar else pixels, order="C")
        if not from_tensor:
            return array.astype(tile.dtype) / 255 if is_float else array
        tensor = sys.modules["torch"].from_numpy(array).to(tile.device)
        return tensor.to(tile.dtype) / 255 if is_float else tensor

    return values.transpose(1, 2, 0) if is_planar else values, restore_format


def view_as_bytes(array: Array) -> memoryview:
    """Copies `array` only if it is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


@dataclass
class EncodedImage:
    """An image in the protocol's format, with its payload kept outside the message."""

    metadata: tile_pb2.Image  # All fields except `data`.
    payload: memoryview
    restore_format: FormatRestorer

    def to_proto(self) -> tile_pb2.Image:
        image = tile_pb2.Image(data=bytes(self.payload))
        image.MergeFrom(self.metadata)
        return image


def encode_image(tile: Any) -> EncodedImage:
    """Accepts an array, a tensor, a Pillow image, or the path or bytes of a PNG or JPEG file."""
    restore_format: FormatRestorer = np.array
    if is_pillow_image(tile):
        restore_format = sys.modules["PIL.Image"].fromarray  # Copies RGB data.
        if tile.mode in ("RGB", "CMYK", "YCbCr"):
            tile = tile if tile.mode == "RGB" else tile.convert("RGB")
            metadata = tile_pb2.Image(width=tile.width, height=tile.height)
            return EncodedImage(metadata, memoryview(tile.tobytes()), restore_format)
        # The server's PNG decoder handles transparency, palettes and 16-bit samples.
        tile.save(png_buffer := io.BytesIO(), "PNG", compress_level=0)
        tile = png_buffer.getvalue()
    if isinstance(tile, str | os.PathLike):
        tile = Path(tile).read_bytes()
    if isinstance(tile, bytes):
        encoding = "ENCODING_PNG" if tile.startswith(b"\x89PNG") else "ENCODING_JPEG"
        return EncodedImage(tile_pb2.Image(encoding=encoding), memoryview(tile), restore_format)
    pixels, restore_format = convert_to_pixels(tile)
    height, width, _ = pixels.shape
    metadata = tile_pb2.Image(width=width, height=height)
    return EncodedImage(metadata, view_as_bytes(pixels), restore_format)


def unbatch_tiles(tiles: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Returns a list, a batch or a single tile as a list of tiles, and the inverse conversion."""
    dimension_count = getattr(tiles, "ndim", None)
    if dimension_count == 4:
        stack = sys.modules["torch"].stack if is_tensor(tiles) else np.stack
        return list(tiles), lambda results: stack(results) if results else tiles
    if (
        dimension_count is not None
        or is_pillow_image(tiles)
        or isinstance(tiles, str | bytes | os.PathLike)
    ):
        return [tiles], lambda results: results[0]
    return list(tiles), list
