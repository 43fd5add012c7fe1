"""Builds the text of composed views. Only the server knows the steps and their ranges."""

import re
from collections.abc import Sequence

import numpy as np

Setting = float | tuple[float, float]


def format_setting(name: str, value: Setting) -> str:
    bounds = np.asarray(value)
    if bounds.dtype.kind not in "iuf" or bounds.shape not in ((), (2,)):
        raise TypeError(f"{name} must be a number or a pair (low, high); got {value!r}")
    # An exponent could contain "+", which separates steps.
    texts = (np.format_float_positional(bound, trim="-") for bound in bounds.reshape(-1))
    return f"{name}={'..'.join(texts)}"


def format_step(name: str, /, **settings: Setting) -> str:
    """Returns the text of one step of a view, such as "stain@p=0.8@scale=0.9..1.1".

    `name` is the step's name. Among `settings`, `p` is the probability that a tile undergoes the
    step. Any other is a range (low, high), or one number to fix the value. `slideaug stylize
    --help` lists them, and the engine validates them.
    """
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError(f"name must be the name of one step; got {name!r}")
    return "@".join([name, *(format_setting(*setting) for setting in settings.items())])


def compose_view(*parts: str) -> str:
    """Returns the view that applies `parts` in order. A part is a step, a preset or a view."""
    if not parts or not all(isinstance(part, str) and part for part in parts):
        raise ValueError(f"parts must be one or more non-empty strings; got {parts!r}")
    return "+".join(parts)


def validate_view(view: object) -> None:
    if not isinstance(view, str):
        raise TypeError(f"view must be one string; got {view!r}; join steps with compose_view")


def parse_view_names(views: str | Sequence[str]) -> Sequence[str]:
    return views.split(",") if isinstance(views, str) else views
