"""Tells whether images show the same picture, although they were resized or saved again."""

import numpy as np
from PIL import Image

from pipeline.images import decode
from pipeline.runtime import randomness

SIDE = 16
_TOLERANCE = 0.06  # The root mean square difference of near-copies, as a share of their contrast.
_SORTS, _BITS, _NEIGHBOURS = 12, 24, 6


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    """uint8 [SIDE * SIDE], grey, from a decoded image."""
    small = decode.to_pillow(pixels).convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    return np.asarray(small).ravel()


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Of two thumbnails, from -1 to 1. It is 0 if either is of one colour."""
    return float(np.corrcoef(first, second)[0, 1]) if first.std() and second.std() else 0.0


def near_copies(thumbnails: np.ndarray) -> list[tuple[int, int]]:
    """Pairs of rows that show the same picture.

    Rows are sorted by the signs of random projections, which copies mostly share, and only
    neighbours are compared (Charikar, 2002). So the time grows as that of sorting does.
    """
    draws = randomness.uniform(0, randomness.Purpose.ORDER, np.arange(SIDE**2), _SORTS * _BITS)
    planes = (draws - draws.mean(0)).astype(np.float32)  # Blind to the overall brightness.
    parts = np.array_split(thumbnails, len(thumbnails) // 8192 + 1)
    signs = np.concatenate([part @ planes > 0 for part in parts]).reshape(-1, _SORTS, _BITS)
    contrast = np.concatenate([part.std(1, dtype=np.float32) for part in parts])
    pairs: set[tuple[int, int]] = set()
    for sort in range(_SORTS):
        order = np.lexsort((contrast, signs[:, sort] @ (1 << np.arange(_BITS))))
        for gap in range(1, _NEIGHBOURS + 1):
            a, b = order[:-gap], order[gap:]
            limit = _TOLERANCE * np.minimum(contrast[a], contrast[b])
            may_be = np.flatnonzero(np.abs(contrast[a] - contrast[b]) < limit)
            for part in np.array_split(may_be, len(may_be) // 8192 + 1):
                difference = thumbnails[a[part]].astype(np.float32) - thumbnails[b[part]]
                close = part[np.sqrt(np.square(difference).mean(1)) < limit[part]]
                pairs.update(map(tuple, np.sort([a[close], b[close]], 0).T.tolist()))
    return sorted(pairs)
