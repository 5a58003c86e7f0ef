"""Images that are not of 8 bits: the range of their values, and their scaling to 0 to 255.

A `pixel_range` is the value that becomes black and the one that becomes white, or such a pair for
each band. Cameras and scanners seldom fill their type, so the type is no guide to it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.errors import InputError

_OUTLIERS = 0.0005  # The share of the values at each end that may be hot pixels or glints.
_VALUES = 16_384  # Of each image, for `measure`.


class Raster(NamedTuple):
    """`values` is [height, width, bands]. `opacity`, if any, is [height, width, 1] from 0 to 1."""

    values: np.ndarray
    opacity: np.ndarray | None = None

    @property
    def is_deep(self) -> bool:
        return self.values.dtype != np.uint8

    def sample(self) -> np.ndarray:
        """[n, bands]: some of the pixels, evenly spread."""
        pixels = self.values.reshape(-1, self.values.shape[2])
        return pixels[np.linspace(0, len(pixels) - 1, min(len(pixels), _VALUES)).astype(int)]


def to_eight_bits(raster: Raster, pixel_range: Sequence[float]) -> np.ndarray:
    """Without a `pixel_range`, it goes by the type. NaN becomes black."""
    pixels = raster.values
    if raster.is_deep:
        pairs = np.array(pixel_range or (0, white_by_type(pixels)), np.float32).reshape(-1, 2)
        if len(pairs) not in (1, pixels.shape[2]):
            raise InputError(
                f"pixel_range is for {len(pairs)} bands, but an image has {pixels.shape[2]}."
            )
        low, high = pairs.T
        within = np.nan_to_num(pixels.astype(np.float32).clip(low, high) - low)
        pixels = (within * (255 / (high - low))).round().astype(np.uint8)
    if raster.opacity is not None:
        pixels = (255 - (255 - pixels) * raster.opacity).round().astype(np.uint8)
    return pixels


def white_by_type(values: np.ndarray) -> int:
    return 65535 if values.dtype.kind != "f" else 1 if np.nan_to_num(values).max() <= 2 else 255


def measure(samples: Sequence[np.ndarray]) -> tuple[float, ...]:
    """The `pixel_range` of images, from a `Raster.sample` of each.

    Grey and colour get one pair, which keeps their hues. Other bands may each have their own unit.
    """
    bands = {sample.shape[1] for sample in samples}
    if len(bands) > 1 or bands <= {1, 3, 4}:
        return _limits(np.concatenate([sample.ravel() for sample in samples])) if samples else ()
    return tuple(limit for band in np.concatenate(samples).T for limit in _limits(band))


def _limits(values: np.ndarray) -> tuple[float, float]:
    values = values[np.isfinite(values)].astype(np.float64)
    distinct = np.unique(values)
    if len(distinct) < 2:
        return (0.0, 1.0) if not distinct.any() else (min(distinct[0], 0.0), max(distinct[0], 0.0))
    if len(distinct) > 16:  # One value far from all others, such as -9999, stands for "no data".
        first, last = distinct[[1, -2]]
        margin = (last - first) / 2
        values = values[(values >= first - margin) & (values <= last + margin)]
    least, low, high, most = np.quantile(values, [0, _OUTLIERS, 1 - _OUTLIERS, 1])
    near = (high - low) / 4 or np.inf
    limits = least if low - least <= near else low, most if most - high <= near else high
    return float(f"{limits[0]:.7g}"), float(f"{limits[1]:.7g}")
