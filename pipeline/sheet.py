"""Lays a batch of images out as one picture."""

import math

import numpy as np
from PIL import Image


def contact_sheet(images: np.ndarray) -> Image.Image:
    """A square grid of [n, size, size, channels]. Floats are stretched to fill 0 to 255."""
    if images.dtype != np.uint8:
        images = ((images - images.min()) * (255 / (np.ptp(images) or 1))).astype(np.uint8)
    count, size, _, channels = images.shape
    columns, cell = math.ceil(math.sqrt(count)), size + 2
    sheet = Image.new("RGB", (columns * cell, math.ceil(count / columns) * cell), "white")
    for number, pixels in enumerate(images):
        row, column = divmod(number, columns)
        tile = Image.fromarray(pixels[..., :3] if channels >= 3 else pixels[..., 0])
        sheet.paste(tile, (column * cell + 1, row * cell + 1))
    return sheet
