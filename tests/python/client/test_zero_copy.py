"""The zero-copy payload codec agrees with protobuf."""

import random

import pytest
from slideaug._zero_copy import find_trailing_payload, serialize_with_payload, split_payload
from slideaug.v1.bag_pb2 import AugmentBagResponse
from slideaug.v1.tile_pb2 import StylizeTileResponse

IMAGE_DATA_PATH = (2, 3, 4)


@pytest.mark.parametrize("byte_count", [0, 1, 117, 127, 128, 16_383, 16_384, 3_000_000])
def test_payload_round_trip_matches_protobuf(byte_count):
    rng = random.Random(byte_count)
    tile = {"index": rng.getrandbits(64), "style_index": -1, "parameters": [rng.random()]}
    without_payload = StylizeTileResponse(tile={**tile, "image": {"width": rng.getrandbits(20)}})
    with_payload = StylizeTileResponse.FromString(without_payload.SerializeToString())
    with_payload.tile.image.data = expected_payload = rng.randbytes(byte_count)

    buffers = serialize_with_payload(without_payload, IMAGE_DATA_PATH, memoryview(expected_payload))
    assert StylizeTileResponse.FromString(b"".join(buffers)) == with_payload

    serialized = memoryview(with_payload.SerializeToString())
    other_fields, payload = split_payload(serialized, IMAGE_DATA_PATH)
    assert StylizeTileResponse.FromString(other_fields) == without_payload
    assert payload == expected_payload


@pytest.mark.parametrize("first_row", [0, 1, 1 << 40])
def test_payload_is_located_only_at_end_of_message(first_row):
    rows = random.Random(first_row).randbytes(70_000)
    data = AugmentBagResponse(chunk={"first_row": first_row, "rows": rows}).SerializeToString()
    offset = find_trailing_payload(memoryview(data)[:64], len(data), (2, 2))
    assert data[offset:] == rows
    other_fields, _ = split_payload(memoryview(data)[:offset], (2, 2))
    assert AugmentBagResponse.FromString(other_fields).chunk.first_row == first_row
    assert find_trailing_payload(memoryview(data)[: offset - 1], len(data), (2, 2)) is None

    for response in (
        AugmentBagResponse(chunk={"rows": rows, "shared_row_count": 1}),
        AugmentBagResponse(accepted={"view": 70_000 * "a"}),
    ):
        data = response.SerializeToString()
        assert find_trailing_payload(memoryview(data)[:64], len(data), (2, 2)) is None
