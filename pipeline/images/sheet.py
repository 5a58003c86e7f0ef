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
    """A picture for each of [n, height, width, channels]."""
    return list(map(decode.to_pillow, as_bytes(images)))


def contact_sheet(images: np.ndarray) -> Image.Image:
    """A square grid of `tiles`."""
    columns, height, width = (
        math.ceil(math.sqrt(len(images))),
        images.shape[1] + 2,
        images.shape[2] + 2,
    )
    sheet = Image.new("RGB", (columns * width, math.ceil(len(images) / columns) * height), "white")
    for number, tile in enumerate(tiles(images)):
        row, column = divmod(number, columns)
        sheet.paste(tile, (column * width + 1, row * height + 1))
    return sheet
