"""Runs a streaming call, split across several connections if it is large."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from slideaug._channel import Channel, logger
from slideaug._errors import Error
from slideaug._event_loop import Task, run_tasks
from slideaug._http2 import Requests, Response
from slideaug._region import Region, RegionRejectedError
from slideaug._ring import Ring, RingTransfer
from slideaug._zero_copy import FieldPath, find_trailing_payload, split_payload
from slideaug.v1 import model_pb2

# A smaller partition does not amortize its stream. The C++ client uses this value too.
MIN_PARTITION_BYTES = 2 << 20

thread_state = threading.local()


def get_latest_acceptance() -> model_pb2.Accepted | None:
    """Returns the Accepted message of this thread's latest successful call."""
    return getattr(thread_state, "accepted", None)


@dataclass
class Partition:
    """The rows or tiles in [next_index, end_index) that one stream has yet to return."""

    next_index: int
    end_index: int

    def record_results(self, first_index: int, result_count: int) -> None:
        """Checks that the results are the next expected ones, and advances `next_index`."""
        if first_index != self.next_index or first_index + result_count > self.end_index:
            raise Error(
                f"the server returned results out of order: expected the start of "
                f"[{self.next_index}, {self.end_index}); "
                f"got [{first_index}, {first_index + result_count})",
                "DATA_LOSS",
            )
        self.next_index += result_count

    def check_complete(self) -> None:
        if self.next_index != self.end_index:
            missing_range = f"[{self.next_index}, {self.end_index})"
            raise Error(f"the server returned no results for {missing_range}", "DATA_LOSS")


def create_partitions(item_count: int, byte_count: int, connection_count: int) -> list[Partition]:
    """Splits `item_count` items, of `byte_count` bytes in total, into consecutive ranges."""
    partition_count = max(1, min(byte_count // MIN_PARTITION_BYTES, item_count, connection_count))
    return [
        Partition(
            item_count * index // partition_count, item_count * (index + 1) // partition_count
        )
        for index in range(partition_count)
    ]


def describe_model(model: model_pb2.ModelInfo) -> str:
    """Returns text that is equal for two models only if they give the same results."""
    styles = f" with {model.styles} styles {model.styles_digest[:16]}" if model.styles else ""
    return f"digest {model.digest}{styles}".rstrip()


def check_model_consistency(expected: model_pb2.ModelInfo, actual: model_pb2.ModelInfo) -> None:
    if describe_model(expected) != describe_model(actual):
        raise Error(
            f"replicas serve different models named {expected.name}: "
            f"expected {describe_model(expected)}; got {describe_model(actual)}; "
            "their results cannot be combined",
            "FAILED_PRECONDITION",
        )


def check_replica_consistency(expected: model_pb2.Accepted, actual: model_pb2.Accepted) -> None:
    """Raises unless both messages describe the same models, styles and file contents."""
    check_model_consistency(expected.model, actual.model)
    check_model_consistency(expected.style_model, actual.style_model)
    if expected.contents != actual.contents:
        raise Error(
            "replicas have different files at the requested path; their results cannot be combined",
            "FAILED_PRECONDITION",
        )


class Stream(ABC):
    """The Call for one partition."""

    method: str
    has_header = True
    response_type: Any
    payload_path: FieldPath  # In a response.

    def __init__(self, partition: Partition, transfer: RingTransfer | None = None) -> None:
        """With `transfer`, the stream asks for a region."""
        self.partition, self._transfer = partition, transfer
        item_count = partition.end_index - partition.next_index
        self.region_spec = transfer.get_region_spec(item_count) if transfer else None
        self._ring: Ring | None = None  # Of the current attempt.
        self._is_accepted = False

    @abstractmethod
    def _create_requests(self, region_id: bytes) -> Requests:
        """Returns a header and the data of the partition's missing results."""

    @abstractmethod
    def _handle_result(self, response: Any, payload: memoryview) -> None:
        """Receives each response after Accepted, with its payload split off."""

    def _get_payload_destination(self, byte_count: int) -> memoryview | None:
        """Returns the memory into which the next result's payload should be received, if any."""
        return None

    def create_requests(self, region: Region | None) -> Requests:
        self._is_accepted = False
        self._ring = Ring(self._transfer, region) if region and self._transfer else None
        return self._create_requests(region.region_id if region else b"")

    def locate_payload(self, head: memoryview, message_bytes: int) -> memoryview | None:
        offset = find_trailing_payload(head, message_bytes, self.payload_path)
        return None if offset is None else self._get_payload_destination(message_bytes - offset)

    def handle_response(self, response: Response) -> bool:
        if self._ring:
            other_fields, payload = bytes(response.data), response.data[:0]
        else:
            other_fields, payload = split_payload(response.data, self.payload_path)
        message = self.response_type.FromString(other_fields)
        if message.HasField("accepted"):
            if self._ring and not message.accepted.uses_region:
                raise RegionRejectedError("the stream reached another replica than its region")
            # Appending first is correct for concurrent streams without a lock.
            self._acceptances.append(message.accepted)
            if len(self._acceptances) > 1:
                check_replica_consistency(self._acceptances[0], message.accepted)
            self._is_accepted = True
            return False
        if not self._is_accepted:
            raise Error("the server sent a result before its Accepted message", "DATA_LOSS")
        self._handle_result(message, response.payload or payload)
        return True

    def run(self, channel: Channel, acceptances: list[model_pb2.Accepted]) -> Task:
        self._acceptances = acceptances
        yield from channel.run_with_retry(self)
        if not self._is_accepted:
            raise Error("the server ended the stream without an Accepted message", "DATA_LOSS")
        self.partition.check_complete()


def run_streams(
    channel: Channel,
    streams: Sequence[Stream],
    acceptances: list[model_pb2.Accepted] | None = None,
) -> model_pb2.Accepted:
    """Runs the streams of one call concurrently. The first exception cancels the other streams.

    `acceptances` collects their Accepted messages, which must agree with those that it holds.
    """
    acceptances = [] if acceptances is None else acceptances
    run_tasks([stream.run(channel, acceptances) for stream in streams])
    accepted = thread_state.accepted = acceptances[0]
    logger.debug("%s: model %s, seed %d", streams[0].method, accepted.model.name, accepted.seed)
    return accepted
