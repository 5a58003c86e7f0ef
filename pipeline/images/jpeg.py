"""A short cut through the decoding rule for plain JPEGs: only the rows needed, at a small scale."""

from typing import NamedTuple

import numpy as np
import simplejpeg

from pipeline.images import decode
from pipeline.images.crops import Box

_BASELINE, _EXTENDED, _PROGRESSIVE, _SCAN, _EXIF = 0xC0, 0xC1, 0xC2, 0xDA, 0xE1  # Markers.


class Frame(NamedTuple):
    """`at` is where the file gives its height."""

    height: int
    width: int
    at: int


def plain_frame(data: bytes) -> Frame | None:
    """Of a whole, upright, 8-bit grey or colour JPEG. It is None for anything else."""
    if not (data.startswith(decode.JPEG_START) and data.endswith(decode.JPEG_END)):
        return None
    segments = decode.jpeg_segments(data)
    at = segments.get(_BASELINE) or segments.get(_EXTENDED) or segments.get(_PROGRESSIVE)
    if not at or _SCAN not in segments or data[at + 4] != 8 or data[at + 9] not in (1, 3):
        return None
    if _EXIF in segments and _may_be_turned(data[segments[_EXIF] : segments[_SCAN]]):
        return None
    height, width = data[at + 5] << 8 | data[at + 6], data[at + 7] << 8 | data[at + 8]
    return Frame(height, width, at + 5) if 0 < height * width <= decode.MAX_PIXELS else None


def decode_crop(data: bytes, frame: Frame, box: Box, shape: tuple[int, ...]) -> np.ndarray | None:
    """The box, at no less than `shape` if it is larger. None for an odd or damaged file."""
    top, left, height, width = box
    times, channels = min(height // shape[0], width // shape[1]), shape[2]
    ratio = 8 if times >= 8 else 4 if times >= 4 else 2 if times >= 2 else 1
    # Told that the image ends with the box, the decoder leaves out all rows below it.
    rows = min(-(-(top + height) // 16) * 16, frame.height)
    if rows < frame.height:
        data = b"".join((data[: frame.at], rows.to_bytes(2), memoryview(data)[frame.at + 2 :]))
    scaled = -(-rows // ratio), -(-frame.width // ratio)
    try:
        colours = "RGB" if channels == 3 else "GRAY"
        pixels = simplejpeg.decode_jpeg(data, colours, True, True, *scaled, strict=False)
    except ValueError:
        return None
    top, left = top // ratio, left // ratio
    crop = pixels[top : top + height // ratio, left : left + width // ratio]
    return crop if pixels.shape[:2] == scaled else None


def _may_be_turned(metadata: bytes) -> bool:
    """Looks for any orientation but "upright". A false alarm only costs the slower path."""
    for tag, upright in (
        (b"\x01\x12\0\x03\0\0\0\x01", b"\0\x01"),  # EXIF tag 0x112, one short, big-endian,
        (b"\x12\x01\x03\0\x01\0\0\0", b"\x01\0"),  # and little-endian.
        (b"\x01\x12\0\x04\0\0\0\x01", b"\0\0\0\x01"),  # Some cameras write a long.
        (b"\x12\x01\x04\0\x01\0\0\0", b"\x01\0\0\0"),
        (b"tiff:Orientation=", b'"1'),  # XMP, as an attribute or an element.
        (b"<tiff:Orientation>", b"1"),
    ):
        at = metadata.find(tag)
        if at >= 0 and not metadata.startswith(upright, at + len(tag)):
            return True
    return False
