"""Lays a batch of images out as one picture."""

import math

import numpy as np
from PIL import Image

from pipeline.images import decode


def as_bytes(images: np.ndarray) -> np.ndarray:
    """Floats are stretched to fill 0 to 255."""
    if images.dtype == np.uint8:
        return images
    return ((images - images.min()) * (255 / (np.ptp(images) or 1))).astype(np.uint8)


def tiles(images: np.ndarray) -> list[Image.Image]:
    """A picture for each of [n, size, size, channels]."""
    return list(map(decode.to_pillow, as_bytes(images)))


def contact_sheet(images: np.ndarray) -> Image.Image:
    """A square grid of `tiles`."""
    columns, cell = math.ceil(math.sqrt(len(images))), images.shape[1] + 2
    sheet = Image.new("RGB", (columns * cell, math.ceil(len(images) / columns) * cell), "white")
    for number, tile in enumerate(tiles(images)):
        row, column = divmod(number, columns)
        sheet.paste(tile, (column * cell + 1, row * cell + 1))
    return sheet
