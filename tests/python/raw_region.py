"""The client's side of the same-host transport, with every step open to invalid input."""

import ctypes
import fcntl
import mmap
import os
import socket
from pathlib import Path

import numpy as np
from raw_client import load_message_classes, start_call

REGION_BYTES = 2 << 20
# Python defines these only if it was built with a recent C library.
MFD_ALLOW_SEALING, F_ADD_SEALS, F_SEAL_SHRINK = 2, 1033, 2


def get_caller_metadata(caller):
    return [("x-slideaug-caller", caller)]


def reserve_region(channel, caller="a", **fields):
    classes = load_message_classes()
    request_class = classes["slideaug.v1.ReserveRegionRequest"]
    reserve = channel.unary_unary(
        "/slideaug.v1.Augmentation/ReserveRegion",
        request_class.SerializeToString,
        classes["slideaug.v1.ReserveRegionResponse"].FromString,
    )
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    host_id = boot_id + str(Path("/proc/self/ns/net").readlink())
    request = request_class(**{"host_id": host_id, "byte_count": REGION_BYTES, **fields})
    return reserve(request, metadata=get_caller_metadata(caller), timeout=60)


def create_memfd(byte_count=REGION_BYTES, seals=F_SEAL_SHRINK):
    file = os.fdopen(ctypes.CDLL(None).memfd_create(b"test", MFD_ALLOW_SEALING), "r+b")
    file.truncate(byte_count)
    fcntl.fcntl(file, F_ADD_SEALS, seals)
    return file


def connect_to_server(reservation):
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(60)
    connection.connect("\0" + reservation.socket_name)
    return connection


class Region:
    """Offers `file`, by default a valid memfd. `reply` is the server's AttachedRegion."""

    def __init__(self, channel, caller="a", file=None):
        self.channel, self.caller, self.file = channel, caller, file or create_memfd()
        reservation = reserve_region(channel, caller)
        self.socket = connect_to_server(reservation)
        socket.send_fds(self.socket, [reservation.ticket], [self.file.fileno()])
        reply_class = load_message_classes()["slideaug.v1.AttachedRegion"]
        self.reply = reply_class.FromString(self.socket.recv(4096))
        assert self.reply.proof == reservation.proof

    def map_array(self, shape, dtype=np.float32, offset=0):
        return np.ndarray(shape, dtype, mmap.mmap(self.file.fileno(), 0), offset)

    def start_call(self, method, header, requests, caller=None, **options):
        header = {"region_id": self.reply.region_id, "randomness": {"seed": 0}, **header}
        metadata = get_caller_metadata(caller or self.caller)
        return start_call(self.channel, method, header, requests, metadata=metadata, **options)

    def start_bag_call(self, ranges, row_count, width, header=(), **options):
        """`ranges` has (offset, length) pairs, which hold float32 rows."""
        shape = {"element_type": "ELEMENT_TYPE_FLOAT32", "rows": row_count, "width": width}
        requests = ({"shared_rows": {"offset": start, "length": size}} for start, size in ranges)
        return self.start_call("AugmentBag", shape | dict(header), requests, **options)

    def start_repeated_bag_call(self, chunk, chunk_count, header=(), **options):
        """Sends the same range `chunk_count` times, without waiting for its responses."""
        self.map_array(chunk.shape)[:] = chunk
        ranges = [(0, chunk.nbytes)] * chunk_count
        row_count, width = chunk_count * len(chunk), chunk.shape[1]
        return self.start_bag_call(ranges, row_count, width, header, **options)

    def augment_chunk(self, chunk):
        _, response = self.start_repeated_bag_call(chunk, 1)
        assert response.chunk.shared_row_count == len(chunk)
        return self.map_array(chunk.shape).copy()

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.socket.close()
        self.file.close()
