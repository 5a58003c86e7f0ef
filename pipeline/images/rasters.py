"""What Pillow would cut down or refuse: more than 8 bits a band, and bands beyond colour."""

import io
import logging
import re
import struct

import numpy as np
from PIL import Image

from pipeline.images.levels import Raster
from pipeline.runtime import lazy

imagecodecs, tifffile = lazy.Module("imagecodecs"), lazy.Module("tifffile")

MAX_BANDS = 64
TIFF = rb"II[*+]\0|MM\0[*+]"
JPEG_2000 = rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51"
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2  # TIFF's "photometric interpretation".
_ORIENTATION = 0x112

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # Odd metadata does not concern training.


def read(data: bytes, max_pixels: int) -> Raster | None:
    """None for an ordinary image. Raises what the decoders raise."""
    if data.startswith(b"\x89PNG"):
        return _png(data, max_pixels) if data[24:25] == b"\x10" else None
    if re.match(TIFF, data):
        return _tiff(data, max_pixels)
    return _jpeg_2000(data, max_pixels) if re.match(JPEG_2000, data) else None


def _png(data: bytes, max_pixels: int) -> Raster:
    with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
        _check_size(image.width * image.height, 1, max_pixels)
        orientation = image.getexif().get(_ORIENTATION, 1)
    values = _upright(np.atleast_3d(imagecodecs.png_decode(data)), orientation)
    return _last_band_as_opacity(values) if values.shape[2] in (2, 4) else Raster(values)


def _tiff(data: bytes, max_pixels: int) -> Raster | None:
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        page = file.pages[0]
        is_plain = (
            page.bitspersample <= 8 and page.sampleformat == 1 and page.samplesperpixel in (1, 3)
        )
        if is_plain or page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB):
            return None
        _check_size(page.imagelength * page.imagewidth, page.samplesperpixel, max_pixels)
        values = page.asarray(maxworkers=1)
        orientation = page.tags.valueof(_ORIENTATION, 1)
    values = np.atleast_3d(np.moveaxis(values, 0, -1) if page.axes[0] == "S" else values)
    if page.photometric == _WHITE_IS_ZERO and values.dtype.kind == "u":
        values = (1 << page.bitspersample) - 1 - values
    values = _upright(values, orientation)
    return _with_any_opacity(values) if any(page.extrasamples) else Raster(values)


def _jpeg_2000(data: bytes, max_pixels: int) -> Raster | None:
    at = data.index(b"\xff\x4f\xff\x51")  # The code stream starts with its sizes.
    width, height, bands, depth = struct.unpack_from(">8xII24xHB", data, at)
    if depth < 8 and bands in (1, 3):  # It holds the bits less one, plus 128 if they are signed.
        return None
    _check_size(width * height, bands, max_pixels)
    return _with_any_opacity(np.atleast_3d(imagecodecs.jpeg2k_decode(data, planar=False)))


def _check_size(pixels: int, bands: int, max_pixels: int) -> None:
    if bands > MAX_BANDS:
        raise ValueError(f"it has {bands} bands, and at most {MAX_BANDS} can be read")
    if pixels * max(bands / 4, 1) > max_pixels:
        raise Image.DecompressionBombError


def _with_any_opacity(values: np.ndarray) -> Raster:
    """Mapping tools call a fourth band alpha, also if it is infrared. Alpha is mostly opaque."""
    last = values[..., -1]
    is_alpha = values.shape[2] in (2, 4) and (
        2 * np.count_nonzero(last == _opaque(values)) >= np.count_nonzero(last)
    )
    return _last_band_as_opacity(values) if is_alpha else Raster(values)


def _last_band_as_opacity(values: np.ndarray) -> Raster:
    return Raster(values[..., :-1], values[..., -1:] / np.float32(_opaque(values)))


def _opaque(values: np.ndarray) -> int:
    return 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """By the values 1 to 8 of the orientation tag that TIFF and EXIF share."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    values = values[:, ::-1] if orientation in (2, 3, 6, 7) else values
    return np.ascontiguousarray(values[::-1] if orientation in (3, 4, 7, 8) else values)
