"""The keywords that wrappers forward to a Backend, and their validation at construction."""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict


class BagKeywords(TypedDict, total=False):
    """The keywords of `Backend.augment_bag` that stay constant during a training run."""

    model: str
    strength: float | None
    steps: int | None
    views: str | Sequence[str]
    view_per_row: bool
    encoder: str
    skip_distribution_check: bool


class KeyedBagKeywords(BagKeywords, total=False):
    key: object


class TileKeywords(TypedDict, total=False):
    """The keywords of `Backend.stylize_tiles` that a transform does not generate."""

    model: str
    epoch: int
    view: str
    alpha: float | None
    content_size: int | None
    styles: Any
    reference: Any
    output_size: int | None


def validate_keywords(
    options: Mapping[str, object], keywords_type: type, wrapper: Callable[..., Any]
) -> None:
    """Reports an invalid keyword of `wrapper` at once, instead of at the first call in a worker."""
    if invalid_names := sorted(options.keys() - keywords_type.__annotations__):
        own_names = inspect.signature(wrapper).parameters.keys() - {"options", "augmenter"}
        names = sorted(own_names | keywords_type.__annotations__.keys())
        message = f"the keywords of {wrapper.__name__} are {names}; got {invalid_names}"
        if similar_names := difflib.get_close_matches(invalid_names[0], names, 1):
            message += f"; did you mean {similar_names[0]!r}?"
        raise TypeError(message)
