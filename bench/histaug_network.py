"""The architecture of HistAug (Boutaj et al. 2025) in plain PyTorch, with seeded weights.

Parameter names are those of a published checkpoint. tests/python/test_histaug.py checks the network
against the authors' class.
"""

import importlib.util
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

# The number of values of each discrete transformation.
VALUE_COUNTS = {"crop": 6, "rotation": 4} | dict.fromkeys(
    ("dilation", "erosion", "gaussian_blur", "h_flip", "v_flip"), 2
)
CONTINUOUS_NAMES = ("brightness", "contrast", "gamma", "hed", "hue", "saturation")
TRANSFORM_NAMES = tuple(sorted([*VALUE_COUNTS, *CONTINUOUS_NAMES]))


@dataclass(frozen=True)
class HistAugShape:
    """The fields have the names of the authors' configuration."""

    input_dim: int
    chunk_size: int
    depth: int = 12
    num_heads: int = 8
    mlp_ratio: float = 4

    def create_config(self, names: Sequence[str] = TRANSFORM_NAMES) -> dict[str, Any]:
        """Returns the arguments of the authors' class, with the published ranges."""
        parameters = {name: 0.75 if name in VALUE_COUNTS else [-0.5, 0.5] for name in names}
        return asdict(self) | {"transforms": {"parameters": parameters}}


PUBLISHED_SHAPES = {
    "CONCH": HistAugShape(512, 4, depth=16),
    "CONCH v1.5": HistAugShape(768, 6),
    "UNI": HistAugShape(1024, 8),
    "H-optimus-1": HistAugShape(1536, 12),
    "Virchow2": HistAugShape(2560, 20),
}


class _Block(nn.Module):
    def __init__(self, width: int, shape: HistAugShape) -> None:
        super().__init__()
        self.head_count = shape.num_heads
        head_width, hidden_width = width // shape.num_heads, int(width * shape.mlp_ratio)
        self.x_norm, self.z_norm, self.norm2 = (nn.LayerNorm(width) for _ in range(3))
        self.attn = nn.ModuleDict(
            {
                "q": nn.Linear(width, width),
                "kv": nn.Linear(width, 2 * width),
                "proj": nn.Linear(width, width),
                "q_norm": nn.LayerNorm(head_width),
                "k_norm": nn.LayerNorm(head_width),
            }
        )
        self.mlp = nn.ModuleDict(
            {"fc1": nn.Linear(width, hidden_width), "fc2": nn.Linear(hidden_width, width)}
        )

    def forward(self, tokens: Tensor, transform_tokens: Tensor) -> Tensor:
        projected = (
            self.attn["q"](self.x_norm(tokens)),
            *self.attn["kv"](self.z_norm(transform_tokens)).chunk(2, -1),
        )
        queries, keys, values = (
            part.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for part in projected
        )
        heads = functional.scaled_dot_product_attention(
            self.attn["q_norm"](queries), self.attn["k_norm"](keys), values
        )
        tokens = tokens + self.attn["proj"](heads.transpose(1, 2).flatten(2))
        output: Tensor = tokens + self.mlp["fc2"](
            functional.gelu(self.mlp["fc1"](self.norm2(tokens)))
        )
        return output


class HistAugNetwork(nn.Module):
    """Splits each row into tokens, which attend to one token for each transformation."""

    def __init__(self, shape: HistAugShape, names: Sequence[str] = TRANSFORM_NAMES) -> None:
        super().__init__()
        self.config = shape.create_config(names)
        width = shape.input_dim // shape.chunk_size
        angles = torch.arange(shape.chunk_size)[:, None] / 1e4 ** (
            torch.arange(0, width, 2) / width
        )
        sinusoids = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
        self.chunk_pos_embeddings_buffer = nn.Buffer(sinusoids)
        self.sequence_pos_embedding = nn.Embedding(len(names), width)
        self.transform_embeddings = nn.ModuleDict()
        for name in names:
            self.transform_embeddings[name] = (
                nn.Embedding(VALUE_COUNTS[name], width)
                if name in VALUE_COUNTS
                else nn.Sequential(nn.Linear(1, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))
            )
        self.blocks = nn.ModuleList(_Block(width, shape) for _ in range(shape.depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Sequential(nn.Linear(shape.input_dim, shape.input_dim))
        self.eval().requires_grad_(False)

    def forward(self, rows: Tensor, values: Tensor, positions: Tensor) -> Tensor:
        """`values` and `positions` are (draws, transformations), with one draw or one per row."""
        embedded = [
            embedding(values[:, index].long() if name in VALUE_COUNTS else values[:, index, None])
            for index, (name, embedding) in enumerate(self.transform_embeddings.items())
        ]
        transform_tokens = torch.stack(embedded, 1) + self.sequence_pos_embedding(positions)
        offsets = self.chunk_pos_embeddings_buffer
        # The tokens of all rows that share a draw form one sequence.
        tokens = (rows + offsets.flatten()).view(len(values), -1, offsets.shape[1])
        for block in self.blocks:
            tokens = block(tokens, transform_tokens)
        augmented: Tensor = self.head(self.norm(tokens).view(rows.shape))
        return augmented

    def create_identity_draws(self, draw_count: int) -> tuple[Tensor, Tensor]:
        """Returns the `values` and `positions` that select no transformation."""
        weight = self.sequence_pos_embedding.weight
        positions = torch.arange(len(weight), device=weight.device).repeat(draw_count, 1)
        return torch.zeros_like(positions, dtype=weight.dtype), positions

    def save_pretrained(self, output_directory: Path) -> Path:
        """Writes the layout of a published Hugging Face model, and returns `output_directory`."""
        output_directory.mkdir(parents=True, exist_ok=True)
        tensors = {f"histaug.{name}": tensor for name, tensor in self.state_dict().items()}
        save_file(tensors, output_directory / "model.safetensors")
        config = {"model_type": "histaug", **self.config}
        (output_directory / "config.json").write_text(json.dumps(config))
        return output_directory


def import_authors_class(source_directory: Path) -> Any:
    """Returns HistaugModel from a checkout of HistAug, without importing its training code."""
    path = source_directory / "src/histaug/models/histaug_model.py"
    spec = importlib.util.spec_from_file_location("histaug_model", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.HistaugModel
