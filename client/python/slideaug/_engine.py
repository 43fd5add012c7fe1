"""The Engine class. It loads the native extension, and PyTorch, when the first one is created."""

import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from slideaug._arrays import EncodedImage, Rows, TileBatch
from slideaug._backend import Backend, EmbeddedTiles, WhiteningArrays
from slideaug._channel import logger
from slideaug._errors import Error
from slideaug._event_loop import cancellation_event
from slideaug._extension import get_bundled_directory, load_extension
from slideaug._output_pool import OutputPool
from slideaug._requests import BagOptions, Randomness, TileOptions
from slideaug.v1 import embed_pb2, model_pb2

PathArgument = str | os.PathLike[str]
NativeEngine = Any

PRECISIONS = ("auto", "fp32", "bf16", "fp16", "int8")
MAX_CACHED_REQUEST_COUNT = 256
WEIGHT_FILE_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


def _make_encoder_path_absolute(name: str) -> str:
    """Also handles NAME=PATH and generic:PATH. A directory without weights does not hide a name."""
    match = None if Path(name).exists() else re.match(r"generic:|[^=]*=", name)
    prefix = match[0] if match else ""
    path = Path(name.removeprefix(prefix))
    has_weights = path.is_file() or any(
        file.suffix in WEIGHT_FILE_SUFFIXES for file in path.glob("*")
    )
    return f"{prefix}{path.absolute()}" if has_weights else name


def raise_if_cancelled() -> None:
    """The extension calls this during a long call, after it has run the signal handlers."""
    if (event := cancellation_event.get()) and event.is_set():
        raise Error("the call was cancelled", "CANCELLED")


@lru_cache(MAX_CACHED_REQUEST_COUNT)
def parse_bag_options(options: BagOptions) -> Any:
    return load_extension().parse_bag_header(options.to_header().SerializeToString())


@lru_cache(MAX_CACHED_REQUEST_COUNT)
def parse_hashable_tile_options(options: TileOptions) -> Any:
    return load_extension().parse_tile_header(options.to_header().SerializeToString())


def parse_tile_options(options: TileOptions) -> Any:
    if options.styles or options.reference is not None:
        return parse_hashable_tile_options.__wrapped__(options)
    return parse_hashable_tile_options(options)


def describe_gpu_memory(tensor: Any) -> tuple[int, int, int]:
    return tensor.data_ptr(), tensor.nbytes, tensor.get_device()


def describe_images(images: list[EncodedImage]) -> list[tuple[bytes, memoryview]]:
    return [(image.metadata.SerializeToString(), image.payload) for image in images]


def synchronize_engines(engines: dict[str, NativeEngine], report: Callable[[Error], Any]) -> None:
    for engine in list(engines.values()):
        try:
            engine.synchronize()
        except Error as error:
            report(error)


def log_unreported_error(error: Error) -> None:
    logger.error("slideaug: %s; call Engine.synchronize() to raise such errors", error)


class Engine(Backend):
    """Runs the models in this process. It is thread-safe and picklable.

    A call on a CUDA tensor is enqueued on the current stream, and does not wait for the GPU. An
    error that depends on the values, such as a NaN, is raised by a later call or by `synchronize`.

    Args:
        models_directory: The directory of .safetensors models. The bundled style model, and the
            views that need no model, are always available.
        device: "cpu", "cuda:N", "cuda", or "auto" for "cuda" if there is a GPU. With "cuda", a
            tensor on a GPU is processed there, and other input on the GPU that is current now.
        encoders: The tile encoders for `embed_slide`: values of the `--encoder` flag.
        styles: A style bank, an image or a directory of images, in place of the bundled styles.
        precision: "fp32", "bf16", "fp16", "int8", or "auto" for the fastest accurate one.
        threads: The number of CPU threads of a call. Defaults to `torch.get_num_threads()`.
        data_root: The directory of the slides that `embed_slide` may read.
    """

    def __init__(
        self,
        models_directory: PathArgument | None = None,
        device: Any = "auto",
        *,
        encoders: PathArgument | Sequence[PathArgument] = (),
        styles: PathArgument | None = None,
        precision: str = "auto",
        threads: int | None = None,
        data_root: PathArgument | None = None,
    ) -> None:
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 1024):
            raise ValueError(f"threads must be an integer in [1, 1024]; got {threads!r}")
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {PRECISIONS}; got {precision!r}")
        extension = load_extension()
        # Absolute, because a model may be loaded later or in another process.
        paths = {"models_directory": models_directory, "styles": styles, "data_root": data_root}
        encoders = [encoders] if isinstance(encoders, str | os.PathLike) else encoders
        options = {
            **{name: path and Path(path).absolute() for name, path in paths.items()},
            "encoders": [_make_encoder_path_absolute(os.fspath(name)) for name in encoders],
            "precision": precision,
            "threads": threads or 0,
        }
        device_name = str(device)
        gpu_index = extension.resolve_gpu_index(device_name)
        follows_tensors = gpu_index is not None and device_name in ("auto", "cuda")
        if follows_tensors and (cuda := sys.modules["torch"].cuda).is_initialized():
            gpu_index = cuda.current_device()
        self.__setstate__((options, gpu_index, follows_tensors))
        for message in self._get_engine(self.device).list_skipped_styles():
            logger.warning("skipped style %s", message)

    def __getstate__(self) -> tuple[Any, ...]:
        return self._options, self._gpu_index, self._follows_tensors

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """A copy loads its models when it first needs them."""
        self._options, self._gpu_index, self._follows_tensors = state
        self._engines: dict[str, NativeEngine] = {}  # By device.
        self._view_engine: NativeEngine = None
        self._models: dict[int, model_pb2.ModelInfo] = {}  # By CallInfo.model_id.
        self._thread_state = threading.local()
        self._output_pool = OutputPool()
        self._loading_locks: dict[int, threading.Lock] = {}  # By process, because of forks.
        weakref.finalize(self, synchronize_engines, self._engines, log_unreported_error)

    @property
    def device(self) -> str:
        """The device that processes input in host memory: "cpu" or "cuda:N"."""
        return "cpu" if self._gpu_index is None else f"cuda:{self._gpu_index}"

    def _create_engine(self, **options: Any) -> NativeEngine:
        return load_extension().Engine(
            **self._options | options, bundled_directory=get_bundled_directory()
        )

    def _get_engine(self, device: str) -> NativeEngine:
        if device not in self._engines:
            with self._loading_locks.setdefault(os.getpid(), threading.Lock()):
                if device not in self._engines:
                    self._engines[device] = self._create_engine(device=device)
        return self._engines[device]

    def _get_tile_engine(self, request: Any) -> NativeEngine:
        """For host tiles. Views get an engine with no models and no GPU, which suits any worker."""
        if request.needs_model:
            return self._get_engine(self.device)
        if self._view_engine is None:
            self._view_engine = self._create_engine(
                device="cpu", models_directory=None, encoders=[], styles=None, data_root=None
            )
        return self._view_engine

    def _get_tensor_engine(self, tensor: Any) -> NativeEngine:
        if sys.modules["torch"].cuda.is_current_stream_capturing():
            raise Error(
                "an Engine cannot be called during the capture of a CUDA graph, whose replays "
                "would repeat one augmentation",
                "FAILED_PRECONDITION",
            )
        return self._get_engine(f"cuda:{tensor.get_device()}")

    def synchronize(self) -> None:
        errors: list[Error] = []
        synchronize_engines(self._engines, errors.append)
        for error in errors[1:]:
            log_unreported_error(error)
        if errors:
            raise errors[0]

    @property
    def accepted(self) -> model_pb2.Accepted | None:
        call = getattr(self._thread_state, "call", None)
        if call is None or isinstance(call, model_pb2.Accepted):
            return call
        return model_pb2.Accepted.FromString(call.serialize())

    def _get_latest_model(self) -> model_pb2.ModelInfo:
        """A faster `accepted.model`, after `augment_bag` or `stylize_tiles`."""
        call = self._thread_state.call
        if (model_id := call.model_id) not in self._models:
            self._models[model_id] = model_pb2.Accepted.FromString(call.serialize()).model
        return self._models[model_id]

    def list_models(self) -> list[model_pb2.ModelInfo]:
        messages = self._get_engine(self.device).list_models()
        return list(map(model_pb2.ModelInfo.FromString, messages))

    def get_whitening(self, model: str = "") -> WhiteningArrays:
        message, *buffers = self._get_engine(self.device).get_whitening(model)
        mean, scale, axes, gains = (np.frombuffer(buffer, np.float32) for buffer in buffers)
        info = model_pb2.ModelInfo.FromString(message)
        return WhiteningArrays(mean, scale, axes.reshape(len(gains), len(mean)), gains, info)

    def _accepts_device(self, device: Any) -> bool:
        return bool(self._follows_tensors or device.index == self._gpu_index)

    def _augment_rows(
        self, options: BagOptions, randomness: Randomness, rows: Rows, output_rows: Rows | None
    ) -> Rows:
        buffers: tuple[Any, Any]
        if isinstance(rows, np.ndarray):
            if output_rows is None:
                output_rows = self._output_pool.allocate_array(rows.shape, rows.dtype)
            engine, buffers = self._get_engine(self.device), (rows, output_rows)
        else:
            if output_rows is None:
                output_rows = rows.new_empty(rows.shape)
            engine = self._get_tensor_engine(rows)
            buffers = (describe_gpu_memory(rows), describe_gpu_memory(output_rows))
        self._thread_state.call = engine.augment_rows(
            parse_bag_options(options), randomness, rows.shape[0], *buffers
        )
        return output_rows

    def _stylize_batch(self, options: TileOptions, randomness: Randomness, batch: TileBatch) -> Any:
        request, pixels = parse_tile_options(options), batch.pixels
        output_shape = batch.compute_output_shape(options.output_size)
        buffers: tuple[Any, Any]
        if isinstance(pixels, np.ndarray):
            output = self._output_pool.allocate_array(output_shape, pixels.dtype)
            engine, buffers = self._get_tile_engine(request), (pixels, output)
        else:
            output = pixels.new_empty(output_shape)
            engine = self._get_tensor_engine(pixels)
            buffers = (describe_gpu_memory(pixels), describe_gpu_memory(output))
        self._thread_state.call = engine.stylize_pixels(
            request, randomness, pixels.shape, batch.dtype_name, batch.is_channels_first, *buffers
        )
        return output

    def _stylize_images(
        self, options: TileOptions, randomness: Randomness, images: list[EncodedImage]
    ) -> list[Any]:
        request = parse_tile_options(options)
        self._thread_state.call, results = self._get_tile_engine(request).stylize_images(
            request, randomness, describe_images(images)
        )
        return [
            image.restore_format(np.frombuffer(pixels, np.uint8).reshape(height, width, 3))
            for image, (height, width, pixels) in zip(images, results, strict=True)
        ]

    def _embed_images(
        self, header: embed_pb2.EmbedHeader, images: list[EncodedImage]
    ) -> EmbeddedTiles:
        message, tile_count, features, parameters = self._get_engine(self.device).embed_images(
            header.SerializeToString(), describe_images(images)
        )
        accepted = self._thread_state.call = model_pb2.Accepted.FromString(message)
        values = np.frombuffer(parameters, np.float32)
        rows = values.reshape(tile_count, len(values) // max(1, tile_count))
        return EmbeddedTiles(accepted, np.frombuffer(features, np.float32), list(rows))
