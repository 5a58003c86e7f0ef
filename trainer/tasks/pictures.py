"""Draws a report's pictures with Pillow, since importing matplotlib would slow every run."""

import functools
import importlib.metadata
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from pipeline.images.sheet import tiles
from pipeline.runtime.text import printable

_FONT = "matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"  # Pillow's own lacks Greek and Cyrillic.
_LINE, _LABEL, _TILE, _COLUMNS = 15, 150, 160, 6
_BLUE = np.array([8, 81, 156])


def matrix(counts: np.ndarray, rows: Sequence[str], columns: Sequence[str]) -> Image.Image:
    """A confusion matrix, with each cell shaded by its share of the row."""
    cell = max(round(_font().getlength(str(counts.max()))) + 8, 28)
    picture = Image.new("RGB", (_LABEL + cell * len(columns), _LABEL + cell * len(rows)), "white")
    picture.paste(_labels(rows, cell, right=True), (0, _LABEL))
    picture.paste(_labels(columns, cell, right=False).rotate(90, expand=True), (_LABEL, 0))
    draw = ImageDraw.Draw(picture)
    draw.text((6, _LABEL - 3 * _LINE), "rows: true class\ncolumns: guess", "grey", _font())
    for (row, column), count in np.ndenumerate(counts):
        share, left, top = count / counts[row].sum(), _LABEL + column * cell, _LABEL + row * cell
        shade = (255 + (_BLUE - 255) * share**0.5).astype(int).tolist()
        draw.rectangle((left, top, left + cell, top + cell), tuple(shade), "#e8e8e8")
        if count:
            ink = "white" if share > 0.4 else "black"
            draw.text((left + cell / 2, top + cell / 2), str(count), ink, _font(), "mm")
    return picture


def gallery(images: np.ndarray, captions: Sequence[Sequence[str]]) -> Image.Image:
    """Images [n, height, width, channels], each above its three lines."""
    width, height = _TILE + 8, _TILE + 3 * _LINE + 12
    rows = max(-(-len(images) // _COLUMNS), 1)
    picture = Image.new("RGB", (width * _COLUMNS, height * rows), "white")
    draw = ImageDraw.Draw(picture)
    if not len(images):
        draw.text((8, 8), "No mistakes.", "black", _font())
        return picture.crop((0, 0, width, 2 * _LINE))
    for number, (tile, lines) in enumerate(zip(tiles(images), captions, strict=True)):
        left, top = number % _COLUMNS * width + 4, number // _COLUMNS * height + 4
        picture.paste(ImageOps.pad(tile, (_TILE, _TILE), color="white"), (left, top))
        for place, (line, ink) in enumerate(zip(lines, ("black", "#b00020", "grey"), strict=True)):
            draw.text((left, top + _TILE + 2 + place * _LINE), _cut(line, _TILE), ink, _font())
    return picture


def _labels(names: Sequence[str], cell: int, right: bool) -> Image.Image:
    strip = Image.new("RGB", (_LABEL, cell * len(names)), "white")
    x, anchor = (_LABEL - 5, "rm") if right else (5, "lm")
    for place, name in enumerate(names):
        text = _cut(name, _LABEL - 10)
        ImageDraw.Draw(strip).text((x, (place + 0.5) * cell), text, "black", _font(), anchor)
    return strip


def _cut(text: str, width: int) -> str:
    """Shortened in the middle, since names tend to differ at their ends."""
    short = text = printable(text)
    keep = min(len(text) // 2, 24)
    while _font().getlength(short) > width and keep:
        short, keep = f"{text[:keep]}…{text[-keep:]}", keep - 1
    return short


@functools.cache
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(
        str(importlib.metadata.distribution("matplotlib").locate_file(_FONT)), 12
    )
