"""The Whitening layer. This is the only module that imports PyTorch when it is loaded."""

from typing import Any

import torch

from slideaug._backend import Backend

BUFFER_NAMES = ("mean", "scale", "axes", "gains")


class Whitening(torch.nn.Module):
    """Attenuates the directions in which features vary between sites or views.

    Make it the first layer of a classifier. Its buffers are part of the classifier's state_dict, so
    a checkpoint cannot be loaded into a classifier without the layer, nor the reverse.

    `Whitening.fetch` creates the layer for training. `Whitening()` needs no server, and is unusable
    until `load_state_dict` fills it.
    """

    mean: torch.Tensor  # (width,)
    scale: torch.Tensor  # (width,)
    axes: torch.Tensor  # (rank, width), with orthonormal rows.
    gains: torch.Tensor  # (rank,)

    def __init__(self) -> None:
        super().__init__()
        for name in BUFFER_NAMES:
            self.register_buffer(name, torch.empty(0))

    @classmethod
    def fetch(cls, client: Backend, model: str = "") -> "Whitening":
        """Returns the whitening of the denoiser `model` of `client`. Raises Error without one."""
        arrays, layer = client.get_whitening(model), cls()
        layer.load_state_dict({name: torch.tensor(getattr(arrays, name)) for name in BUFFER_NAMES})
        return layer

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """Whitens `rows`, of shape (..., width). Padding, a row that is entirely zero, is kept."""
        width = self.mean.size(0)
        if width == 0:
            raise RuntimeError(
                "the Whitening is empty; create it with Whitening.fetch, or load a checkpoint"
            )
        if rows.size(-1) != width:
            raise ValueError(f"rows must have {width} features; got {rows.size(-1)}")
        rows = rows.to(self.mean.dtype)
        coefficients = ((rows - self.mean) / self.scale) @ self.axes.T * (self.gains - 1)
        is_data = rows.ne(0).any(-1, keepdim=True)
        return rows + (coefficients * is_data) @ self.axes * self.scale

    def extra_repr(self) -> str:
        return f"width={len(self.mean)}, rank={len(self.gains)}"

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """Adopts the stored shapes. Missing buffers are an error even with strict=False."""
        if missing_keys := [
            key for name in BUFFER_NAMES if (key := prefix + name) not in state_dict
        ]:
            raise RuntimeError(
                f"the checkpoint has no whitening: missing keys {missing_keys}; its classifier was "
                "trained without slideaug.Whitening, so remove that layer"
            )
        for name in BUFFER_NAMES:
            buffer, shape = getattr(self, name), state_dict[prefix + name].shape
            if buffer.shape != shape:
                setattr(self, name, buffer.new_empty(shape))
        super()._load_from_state_dict(state_dict, prefix, *arguments)
