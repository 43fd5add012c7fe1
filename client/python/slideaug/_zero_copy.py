"""Serializes and parses a message's one large bytes field, its payload, without protobuf.

Protobuf would copy the payload twice in each direction.
"""

from contextlib import suppress

from google.protobuf.message import Message

from slideaug._http2 import MessageBuffers

# The field numbers that lead from a message to its payload. Each is below 16, so its tag is a byte.
FieldPath = tuple[int, ...]

# Protobuf wire types.
VARINT, FIXED64, LENGTH_DELIMITED = 0, 1, 2


def encode_field_header(field_number: int, length: int) -> bytes:
    """Returns the tag and the varint length of a length-delimited field."""
    header = bytearray([field_number << 3 | LENGTH_DELIMITED])
    while length > 127:
        header.append(length & 127 | 128)
        length >>= 7
    return bytes(header) + bytes([length])


def serialize_with_payload(
    message: Message, field_path: FieldPath, payload: memoryview
) -> MessageBuffers:
    """Appends `payload` as a second message; protobuf merges concatenated messages."""
    field_headers = b""
    for field_number in reversed(field_path):
        length = len(field_headers) + len(payload)
        field_headers = encode_field_header(field_number, length) + field_headers
    return message.SerializeToString() + field_headers, payload


def read_varint(data: memoryview, offset: int) -> tuple[int, int]:
    """Returns the value at `offset` and the offset of the next byte."""
    value = shift = 0
    while (byte := data[offset]) > 127:
        value, shift, offset = value | (byte & 127) << shift, shift + 7, offset + 1
    return value | byte << shift, offset + 1


def find_trailing_payload(
    head: memoryview, message_bytes: int, field_path: FieldPath
) -> int | None:
    """Returns the offset of the payload, if it starts in `head` and ends with the message."""
    offset = 0
    with suppress(IndexError):
        for field_number in field_path:
            tag, offset = read_varint(head, offset)
            value, offset = read_varint(head, offset)
            while tag & 7 == VARINT:
                tag, offset = read_varint(head, offset)
                value, offset = read_varint(head, offset)
            if tag != field_number << 3 | LENGTH_DELIMITED or offset + value != message_bytes:
                return None
        return offset
    return None


def split_payload(data: memoryview, field_path: FieldPath) -> tuple[bytes, memoryview]:
    """Returns the serialized message `data` without its payload, and a view of the payload.

    `data` may end where a trailing payload starts.
    """
    field_end = 0
    while (field_start := field_end) < len(data):
        tag, offset = read_varint(data, field_start)
        wire_type = tag & 7
        if wire_type in (VARINT, LENGTH_DELIMITED):
            length, offset = read_varint(data, offset)
            field_end = offset + length if wire_type == LENGTH_DELIMITED else offset
        else:
            field_end = offset + (8 if wire_type == FIXED64 else 4)
        if tag == field_path[0] << 3 | LENGTH_DELIMITED:
            submessage, payload = b"", data[offset:field_end]
            if field_path[1:]:
                submessage, payload = split_payload(payload, field_path[1:])
                submessage = encode_field_header(field_path[0], len(submessage)) + submessage
            return b"".join((data[:field_start], submessage, data[field_end:])), payload
    return bytes(data), data[:0]
