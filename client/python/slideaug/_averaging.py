"""Prediction averaged over the views of a bag, which are either stored or generated."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, cast

from slideaug._arrays import Array, convert_to_rows
from slideaug._backend import Backend
from slideaug._bag_key import derive_bag_key
from slideaug._engine import Engine
from slideaug._keywords import KeyedBagKeywords, validate_keywords
from slideaug._model_pin import ModelPin
from slideaug._padding import is_on_gpu

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
Prediction = TypeVar("Prediction")

BAG_FORMAT_VERSION = 1


def read_views(path: str | os.PathLike[str]) -> list[Array]:
    """Returns the features of an .h5 bag from `slideaug extract --views`, then those of each view.

    `path` is the bag's file. Each array has the shape (N, D). Requires h5py.
    """
    import h5py

    with h5py.File(path) as file:
        if (version := file.attrs.get("slideaug_format", 0)) > BAG_FORMAT_VERSION:
            raise ValueError(
                f"{path}: format version must be at most {BAG_FORMAT_VERSION}; got {version}; "
                "upgrade slideaug"
            )
        if not version or not file.get("views"):
            raise ValueError(
                f"{path}: the bag stores no views; add them with `slideaug extract --views`"
            )
        features = file["features" if "features" in file else "feats"]  # STAMP's name.
        return [features[()], *(group["features"][()] for group in file["views"].values())]


def generate_views(
    bag: T, client: Backend, count: int = 8, *, seed: int = 0, **options: "Unpack[KeyedBagKeywords]"
) -> Iterator[T]:
    """Yields a bag, then augmented versions of it.

    Args:
        bag: As for `augment_bag`.
        client: An Engine, or the Client of a server.
        count: The number of augmented versions.
        seed: Selects the random draws. Its default is constant, so a prediction is reproducible.
        options: Passed to `augment_bag`.
    """
    validate_keywords(options, KeyedBagKeywords, generate_views)
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"count must be a positive integer; got {count!r}")

    def generate_all_views() -> Iterator[T]:
        yield bag
        model_pin = ModelPin()
        if is_on_gpu(bag) and options.get("key") in (None, "", b""):
            # Each call would wait for the GPU to derive the same key.
            options["key"] = derive_bag_key(convert_to_rows(bag, lambda device: True)[0])
        for index in range(count):
            view = client.augment_bag(bag, seed=seed, epoch=index, **options)
            model_pin.check_latest_call(client)
            yield view
        if isinstance(client, Engine):
            client.synchronize()

    return generate_all_views()


def average_predictions(predict: Callable[[T], Prediction], bags: Iterable[T]) -> Prediction:
    """Returns the mean of `predict(bag)`, which is a number, an array or a tensor, over `bags`.

    `bags` is the result of `read_views` or `generate_views`, or any other iterable of bags.
    """
    if hasattr(bags, "ndim"):
        raise TypeError(
            "bags must be a list or an iterator; got an array, whose axis of views is "
            "ambiguous; for shape (tiles, views, width), pass list(array.swapaxes(0, 1))"
        )
    total: Any = None
    count = 0
    for count, prediction in enumerate(map(predict, bags), 1):
        total = prediction if count == 1 else total + prediction
    if count == 0:
        raise ValueError("bags must contain at least one bag; got none")
    return cast(Prediction, total / count)
