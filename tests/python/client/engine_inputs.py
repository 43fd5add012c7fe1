"""The inputs and calls that the tests of slideaug.Engine share."""

import numpy as np
import torch

ROWS = 4 * np.random.default_rng(0).random((700, 24), np.float32)
TILES = np.random.default_rng(0).integers(0, 256, (5, 40, 48, 3), np.uint8)
STYLE_OPTIONS = {"model": "tiles", "styles": TILES[0], "content_size": 64}


def call_every_method(backend, device="cpu"):
    bag, tiles = torch.from_numpy(ROWS).to(device), torch.from_numpy(TILES).to(device)
    planar_tiles = tiles.permute(0, 3, 1, 2).float() / 255
    key = "a" if device == "cuda" else ""  # Without a key, a Client sends GPU tiles to the host.
    return [
        backend.augment_bag(bag, "site", seed=1),
        backend.augment_bag(bag, "bags", seed=1, key="a", strength=0.2),
        backend.stylize_tiles(tiles, view="composed", seed=1, key=key),
        backend.stylize_tiles(planar_tiles, view="stain", output_size=20, seed=1, key="a"),
        backend.stylize_tiles(tiles, seed=1, key="a", **STYLE_OPTIONS),
        backend.embed_slide(TILES, views="2xcomposed", seed=1).features,
    ]


def create_items(device):
    """Full, padded and sparse bags, with their lengths and masks."""
    bags = torch.from_numpy(ROWS[:120]).reshape(3, 40, 24).clone()
    bags[1, 25:], bags[2, 7] = 0, 0
    items = [bags[:1], bags[1], bags]
    return [
        (item.to(device), item.any(-1).to(device), item.any(-1).sum(-1).to(device))
        for item in items
    ]
