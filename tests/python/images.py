"""Creates test images and reads the tiles that commands write."""

import re

import numpy as np
from PIL import Image


def create_image(width, height, seed=0):
    """Returns a smooth random RGB image."""
    coarse_pixels = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse_pixels).resize((width, height), Image.Resampling.BICUBIC)


def write_images(directory, image_count, image_size):
    """Creates `directory` with distinct square images 00.png, 01.png and so on, and returns it."""
    directory.mkdir(parents=True)
    for index in range(image_count):
        image = create_image(image_size, image_size, seed=image_size + index)
        image.save(directory / f"{index:02}.png")
    return directory


def read_tiles(directory):
    """Maps the (x, y) coordinates in the name of each PNG file to its pixels."""
    tiles = {}
    for path in directory.glob("*.png"):
        x, y = re.search(r"x(\d+)_y(\d+)", path.name).groups()
        tiles[int(x), int(y)] = np.asarray(Image.open(path))
    return tiles
