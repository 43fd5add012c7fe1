"""Detects that the model behind a name changes during a run, or differs between ranks."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing.context import get_spawning_popen
from typing import Any

import xxhash

from slideaug._backend import Backend
from slideaug._engine import Engine
from slideaug._errors import Error
from slideaug._rank_store import RankStore, find_rank_store
from slideaug._shared_array import SharedArray
from slideaug._streaming_call import describe_model

MAX_DESCRIPTION_BYTES = 128

# Ranks run the same program, so their nth pins of one name correspond.
pin_indices: dict[str, Iterator[int]] = defaultdict(itertools.count)


class ModelPin:
    """Records the first model that serves a wrapper, in any of its workers, and rejects others.

    With a `name`, it also rejects a model other than that of the corresponding pin on other ranks.
    """

    def __init__(self, name: str | None = None) -> None:
        # A single word decides, so that no process can read a partially written pin.
        self._fingerprint = SharedArray(1)
        self._description = SharedArray(MAX_DESCRIPTION_BYTES // 8)
        self._matches_other_ranks = SharedArray(1)
        self._store_key = name and f"slideaug/{name}/{next(pin_indices[name])}"
        self._parent_store: RankStore | None = None  # A spawned worker has no process group.
        self._checked_description = ""

    def get_description(self) -> str:
        """Returns an empty string if no model is pinned."""
        return self._description.values.tobytes().rstrip(b"\0").decode(errors="replace")

    def check_latest_call(self, client: Backend) -> None:
        """Checks the model of this thread's latest call."""
        if isinstance(client, Engine):
            model = client._get_latest_model()
        elif accepted := client.accepted:
            model = accepted.model
        else:
            return
        if model.digest:
            # A pin never changes, so one check of a description suffices.
            if (description := describe_model(model)) != self._checked_description:
                self.check_description(description)
                self._checked_description = description
            self._compare_with_other_ranks(description)

    def check_description(self, description: str) -> None:
        encoded = description.encode()[:MAX_DESCRIPTION_BYTES].ljust(MAX_DESCRIPTION_BYTES, b"\0")
        fingerprint = xxhash.xxh3_64_intdigest(encoded) >> 1 | 1
        if not self._fingerprint.values[0]:
            self._description.values[:] = memoryview(encoded).cast("q")
            self._fingerprint.values[0] = fingerprint
        if self._fingerprint.values[0] != fingerprint:
            raise Error(
                f"the model changed during the run: expected {self.get_description()}; got "
                f"{description}; their results cannot be combined; serve the original model on "
                "every replica, or start a new run",
                "FAILED_PRECONDITION",
            )

    def _compare_with_other_ranks(self, description: str) -> None:
        if not self._store_key or self._matches_other_ranks.values[0]:
            return
        if (store := find_rank_store() or self._parent_store) is None:
            return
        if (expected := store.set_default(self._store_key, description)) != description:
            raise Error(
                f"the ranks reach different models: another rank has {expected}; this rank has "
                f"{description}; their results cannot be combined; serve the same model to every "
                "rank",
                "FAILED_PRECONDITION",
            )
        self._matches_other_ranks.values[0] = 1

    def __getstate__(self) -> dict[str, Any]:
        if not get_spawning_popen():
            return vars(self)
        return vars(self) | {"_parent_store": find_rank_store() or self._parent_store}
