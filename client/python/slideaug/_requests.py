"""The options of a call, and their header messages. proto/slideaug/v1 documents each field."""

import numbers
import os
import secrets
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import xxhash

from slideaug._arrays import encode_image, unbatch_tiles
from slideaug._errors import Error
from slideaug.v1 import bag_pb2, model_pb2, tile_pb2

SEED_BITS = 53


class Randomness(NamedTuple):
    seed: int
    key: bytes
    epoch: int

    def to_proto(self) -> model_pb2.Randomness:
        return model_pb2.Randomness(seed=self.seed, key=self.key, epoch=self.epoch)


class BagOptions(NamedTuple):
    """The fields of a BagHeader that stay the same between the calls of a training run."""

    model: str
    encoder: str
    element_type: str
    width: int
    strength: float | None
    steps: int | None
    views: tuple[str, ...]
    view_per_row: bool
    skip_distribution_check: bool

    def to_header(self, randomness: Randomness | None = None) -> bag_pb2.BagHeader:
        return bag_pb2.BagHeader(**self._asdict(), randomness=randomness and randomness.to_proto())


class TileOptions(NamedTuple):
    """Like BagOptions, for a TileHeader."""

    model: str = ""
    view: str = "style"
    alpha: float | None = None
    content_size: int | None = None
    output_size: int = 0
    styles: tuple[tile_pb2.Image, ...] = ()
    reference: tile_pb2.Image | None = None

    def to_header(self, randomness: Randomness | None = None) -> tile_pb2.TileHeader:
        return tile_pb2.TileHeader(
            **self._asdict(), randomness=randomness and randomness.to_proto()
        )


def generate_seed() -> int:
    return secrets.randbits(SEED_BITS)


def parse_uint64(name: str, value: Any) -> int:
    """Unlike int(), this rejects a fraction instead of discarding it."""
    if int(value) != value or not 0 <= int(value) < 1 << 64:
        raise ValueError(f"{name} must be a non-negative integer below 2**64; got {value!r}")
    return int(value)


def create_randomness(seed: int | None, key: object, epoch: int) -> Randomness:
    """Generates a missing seed here, so that all streams of a call use the same seed."""
    return Randomness(
        generate_seed() if seed is None else parse_uint64("seed", seed),
        key if isinstance(key, bytes) else os.fsencode("" if key is None else str(key)),
        parse_uint64("epoch", epoch),
    )


def parse_probability(p: Any) -> float:
    if not (isinstance(p, float | int | numbers.Real) and 0 <= float(p) <= 1):
        raise ValueError(f"p must be a number in [0, 1]; got {p!r}")
    return float(p)


def is_selected(probability: float, randomness: Randomness) -> bool:
    """Whether a call with `randomness` augments its input. Part of the seed contract."""
    if probability == 1:
        return True
    message = struct.pack("<QQ", randomness.seed, randomness.epoch) + randomness.key
    return xxhash.xxh3_64_intdigest(message) < probability * (1 << 64)


def reject_unused_style_options(
    views: Sequence[str], alpha: float | None, content_size: int | None
) -> None:
    """The server rejects only a value that differs from the default."""
    if alpha is None and content_size is None:
        return
    if not any(view in ("", "all") or "style" in view.lower() for view in views):
        options = {"alpha": alpha, "content_size": content_size}
        names = [name for name, value in options.items() if value is not None]
        raise Error(
            f'{" and ".join(names)} can be used only with the view "style"; got {",".join(views)}',
            "INVALID_ARGUMENT",
        )


def encode_styles(styles: Any) -> tuple[tile_pb2.Image, ...]:
    if isinstance(styles, tuple) and not styles:
        return ()
    return tuple(encode_image(style).to_proto() for style in unbatch_tiles(styles)[0])


def encode_reference(reference: Any) -> tile_pb2.Image | None:
    return None if reference is None else encode_image(reference).to_proto()
