"""Observes the Python client's shared memory regions, and makes a call fail at a chosen slot."""

import itertools
from pathlib import Path

from slideaug._ring import Ring


def list_mapped_regions():
    """Returns the inode of every region that this process maps."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "/memfd:slideaug" in line}


def record_slots(monkeypatch, on_slot=lambda slot_index: None):
    """Returns a list that receives the region and the item count of each slot with results.

    `on_slot` is called before the results are copied.
    """
    slots, slot_indices, drain_slot = [], itertools.count(), Ring.drain_slot

    def record_slot(ring, first_index, item_count):
        on_slot(next(slot_indices))
        drain_slot(ring, first_index, item_count)
        slots.append(((type(ring._region).__name__, ring._region.region_id), item_count))

    monkeypatch.setattr(Ring, "drain_slot", record_slot)
    return slots


def count_items(slots, region_type="HostRegion"):
    return sum(item_count for region, item_count in slots if region[0] == region_type)


def count_regions(slots):
    return len({region for region, _ in slots})
