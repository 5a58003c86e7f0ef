"""An image size, as settings hold it: the side of a square, or `HEIGHTxWIDTH`."""

import math
import re

from pipeline.errors import InputError

Size = int | str

LARGEST_SIDE = 4096


def parse(value: object, name: str) -> Size:
    """From a flag's text, a number or a pair."""
    text = "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    found = re.fullmatch(r"(\d{1,9})(?:\.0*)?(?: *[x\u00d7] *(\d{1,9}))?", text.strip().lower())
    if not found:
        raise InputError(f"{name} must be a whole number or HEIGHTxWIDTH, not {value!r}.")
    height, width = int(found[1]), int(found[2] or found[1])
    if not 1 <= min(height, width) <= max(height, width) <= LARGEST_SIDE:
        raise InputError(f"{name} must be at least 1 and at most {LARGEST_SIDE}, not {value}.")
    return of(height, width)


def of(height: int, width: int) -> Size:
    return height if height == width else f"{height}x{width}"


def sides(size: Size) -> tuple[int, int]:
    """The height and the width."""
    height, _, width = str(size).partition("x")
    return int(height), int(width or height)


def area(size: Size) -> int:
    return math.prod(sides(size))
