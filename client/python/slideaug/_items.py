"""Finds the bags in an item of a dataset or a loader.

An item is a bag, a record or a batch. A record is a tuple, list, mapping or dataclass that has the
bag, or a batch, in one field. A batch is a list or tuple whose elements all contain bags of one
width, which distinguishes [bag, bag] from [bag, label] and [bag, coords].
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from slideaug._arrays import copy_array, get_dtype_name, is_tensor

Field = int | str
# Receives an array of bags, its mask and its lengths, and returns a function that gives the array
# that replaces it.
BagTransform = Callable[[Any, Any, Any], Callable[[], Any]]

SEQUENCE_TYPES = (tuple, list)

# The layout of None and of the shape (0,), which are compatible with bags of any width.
EMPTY_LAYOUT = ()


class Fields(NamedTuple):
    """The fields of a record that the caller has named."""

    bag: Field | None = None
    mask: Field | None = None
    lengths: Field | None = None


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__")


@cache
def is_named_record_type(value_type: type) -> bool:
    return issubclass(value_type, Mapping) or dataclasses.is_dataclass(value_type)


def is_named_record(value: Any) -> bool:
    return is_named_record_type(type(value))  # type: ignore[arg-type]


def list_fields(value: Any) -> list[Field] | None:
    """Returns None unless `value` is a record or a batch."""
    if not is_named_record(value):
        return list(range(len(value))) if isinstance(value, SEQUENCE_TYPES) else None
    if isinstance(value, Mapping):
        return list(value)
    return [field.name for field in dataclasses.fields(value)]


def get_field(record: Any, field: Field) -> Any:
    is_indexed = isinstance(record, (*SEQUENCE_TYPES, Mapping))
    return record[field] if is_indexed else getattr(record, str(field))


def replace_fields(record: Any, values: dict[Field, Any]) -> Any:
    """Returns a shallow copy of `record`, of the same type."""
    if isinstance(record, SEQUENCE_TYPES):
        elements = [values.get(index, element) for index, element in enumerate(record)]
        return getattr(record, "_make", type(record))(elements)
    if isinstance(record, Mapping) and not isinstance(record, MutableMapping):
        mapping_type: Any = type(record)
        return mapping_type({**record, **values})
    result = copy.copy(record)
    for field, value in values.items():
        if isinstance(result, MutableMapping):
            result[field] = value
        else:
            object.__setattr__(result, str(field), value)  # The dataclass may be frozen.
    return result


def resolve_field(record: Any, field: Field | None) -> Field:
    """Converts a default, a negative index or a namedtuple's name to an entry of `list_fields`."""
    if is_named_record(record):
        return "features" if field is None else field
    if isinstance(field, str):
        return record._fields.index(field) if field in getattr(record, "_fields", ()) else field
    return (field or 0) + (len(record) if field and field < 0 else 0)


def get_named_value(record: Any, field: Field | None, argument_name: str) -> Any:
    resolved_field, fields = resolve_field(record, field), list_fields(record) or []
    if resolved_field not in fields:
        raise KeyError(
            f"{argument_name} must be one of the item's keys {fields}; got {resolved_field!r}"
        )
    return get_field(record, resolved_field)


def get_bag_layout(item: Any, field: Field | None) -> tuple[int, ...] | None:
    """Returns the dimension count and the width of the bags in `item`, or None if it has none."""
    if item is None:
        return EMPTY_LAYOUT
    if is_array(item):
        is_float = "float" in get_dtype_name(getattr(item, "dtype", ""))
        if field is not None or not is_float or not (shape := tuple(item.shape)):
            return None
        return EMPTY_LAYOUT if shape == (0,) else (len(shape), shape[-1])
    if (fields := list_fields(item)) is None:
        return None
    if (layout := get_batch_layout(item, field)) is not None:
        return layout
    field = resolve_field(item, field)
    return get_bag_layout(get_field(item, field), None) if field in fields else None


def get_batch_layout(item: Any, field: Field | None) -> tuple[int, ...] | None:
    """Like `get_bag_layout`, but returns None unless `item` is a batch."""
    if not isinstance(item, SEQUENCE_TYPES) or hasattr(item, "_fields"):
        return None
    layouts = {get_bag_layout(element, field) for element in item} - {EMPTY_LAYOUT}
    return None if len(layouts) > 1 else next(iter(layouts), EMPTY_LAYOUT)


def map_bags(item: Any, fields: Fields, transform: BagTransform) -> Callable[[], Any]:
    """Calls `transform` on each array of bags now, and returns a function that finishes the work.

    That function returns a copy of `item` with the arrays replaced. Other values are shared.
    """
    if item is None:
        return lambda: None
    if list_fields(item) is None:
        if not is_array(item):
            raise TypeError(
                f"a bag must be an array or a tensor; got {type(item).__name__}; pass field= to "
                "select the bag in a tuple, list, mapping or dataclass"
            )
        if fields != Fields():
            raise ValueError(
                "field, mask and lengths require items that are tuples, lists, mappings or "
                f"dataclasses; got {type(item).__name__}"
            )
        return transform(item, None, None)

    if get_batch_layout(item, fields.bag) is not None:
        if isinstance(fields.bag, int) and item and all(map(has_several_bags, item)):
            raise ValueError(
                f"field={fields.bag} is ambiguous in a list of lists of bags; use mappings as items"
            )
        elements = [map_bags(element, fields, transform) for element in item]
        return defer_replacement(item, dict(enumerate(elements)))

    if isinstance(fields.bag, str) and not (is_named_record(item) or hasattr(item, "_fields")):
        return defer_replacement(item, {0: map_bags(item[0], fields, transform)})
    bags = get_named_value(item, fields.bag, "field")
    if is_array(bags):
        mask = None if fields.mask is None else get_named_value(item, fields.mask, "mask")
        lengths = (
            None if fields.lengths is None else get_named_value(item, fields.lengths, "lengths")
        )
        bags = transform(bags, mask, lengths)
    else:
        bags = map_bags(bags, fields._replace(bag=None), transform)
    return defer_replacement(item, {resolve_field(item, fields.bag): bags})


def defer_replacement(record: Any, getters: dict[Field, Callable[[], Any]]) -> Callable[[], Any]:
    return lambda: replace_fields(record, {field: get() for field, get in getters.items()})


def has_several_bags(item: Any) -> bool:
    return bool(get_batch_layout(item, None)) and sum(map(is_array, item)) > 1


def copy_item(item: Any) -> Any:
    """Copies all containers, arrays and tensors. Unlike deepcopy, it copies only a view's part."""
    if is_tensor(item):
        return item.clone()
    if isinstance(item, np.ndarray):
        return copy_array(item)
    if (fields := list_fields(item)) is None:
        return item
    return replace_fields(item, {field: copy_item(get_field(item, field)) for field in fields})
