"""Online augmentation for computational pathology, in this process or on a server."""

from typing import TYPE_CHECKING, Any

from slideaug._averaging import average_predictions, generate_views, read_views
from slideaug._backend import Backend, Embedding, WhiteningArrays
from slideaug._channel import Tls
from slideaug._client import Client
from slideaug._datasets import AugmentedBags
from slideaug._engine import Engine
from slideaug._errors import Error
from slideaug._prefetcher import Prefetcher
from slideaug._stylize import Stylize
from slideaug._views import compose_view, format_step

if TYPE_CHECKING:
    from slideaug._whitening import Whitening as Whitening
else:

    def __getattr__(name: str) -> Any:
        """Imports Whitening at its first use, because it requires PyTorch."""
        if name != "Whitening":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from slideaug._whitening import Whitening

        return Whitening


# Whitening is omitted, so that `from slideaug import *` does not require PyTorch.
__all__ = [
    "AugmentedBags",
    "Backend",
    "Client",
    "Embedding",
    "Engine",
    "Error",
    "Prefetcher",
    "Stylize",
    "Tls",
    "WhiteningArrays",
    "average_predictions",
    "compose_view",
    "format_step",
    "generate_views",
    "read_views",
]
