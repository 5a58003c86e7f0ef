"""The one decoding rule: any ordinary image file becomes upright 8-bit pixels."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageOps

from pipeline.images import levels, rasters
from pipeline.runtime import lazy

pillow_heif = lazy.Module("pillow_heif")

MAX_PIXELS = 250_000_000  # The largest phone cameras write 200 million.
MAX_BYTES = 2**31
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .webp .gif .bmp .tif .tiff .ppm .pgm .pbm .avif "
    ".heic .heif .hif .jp2 .j2k .j2c .jpf .jpx".split()
)
JPEG_START, JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_HEIF = rb"....ftyp(he[iv][cxms]|mif1|msf1)"
_MAGIC = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|....ftypavif|"
    + b"|".join((_HEIF, rasters.TIFF, rasters.JPEG_2000)),
    re.DOTALL,
)
_GREY = ("1", "L", "LA", "La")

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", module=r"PIL\.")  # Odd metadata does not concern training.


class Unreadable(Exception):
    """An image that is empty, cut short, too large or of no known format."""


def has_image_name(path: str) -> bool:
    return path[path.rfind(".") :].lower() in SUFFIXES


def is_image(head: bytes) -> bool:
    """Whether a file's first 16 bytes are those of an image, whatever its name."""
    return _MAGIC.match(head) is not None


def looks_whole(head: bytes, tail: bytes, length: int) -> bool:
    """Whether the two ends of a file vouch for it. If they do not, only `decode` can tell."""
    if head.startswith(JPEG_START):
        return tail.endswith(JPEG_END)
    if head.startswith(b"\x89PNG"):
        return tail.endswith(b"IEND\xaeB`\x82")
    if head.startswith(b"RIFF"):
        return is_image(head) and int.from_bytes(head[4:8], "little") + 8 == length
    if head.startswith(b"BM"):
        return int.from_bytes(head[2:6], "little") == length
    return False


def jpeg_segments(data: bytes) -> dict[int, int]:
    """Where the first segment of each kind starts, by marker, up to the first scan (0xDA)."""
    segments: dict[int, int] = {}
    at, end = 2, len(data) - 4
    while at < end and data[at] == 0xFF and 0xDA not in segments:
        segments.setdefault(data[at + 1], at)
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    return segments


def decode(
    data: bytes, min_side: int | None = None, pixel_range: Sequence[float] = ()
) -> np.ndarray:
    """The first frame as uint8 [height, width, channels]: upright, with white behind transparency.

    With `min_side`, a large JPEG may come at a half, a quarter or an eighth of its size.
    `pixel_range` is for images that are not of 8 bits: see `levels.to_eight_bits`.
    """
    return levels.to_eight_bits(values(data, min_side), pixel_range)


def values(data: bytes, min_side: int | None = None) -> levels.Raster:
    """The same image, with the values that its file holds."""
    if not data:
        raise Unreadable("the file is empty")
    # A thumbnail has an end marker too, so only one after the image's own scan counts.
    if data.startswith(JPEG_START) and data.rfind(JPEG_END) < jpeg_segments(data).get(0xDA, 0):
        raise Unreadable("the file is cut short")
    with _refusing_damage():
        if raster := rasters.read(data, MAX_PIXELS):
            return raster
        if is_heif := re.match(_HEIF, data, re.DOTALL):
            pillow_heif.register_heif_opener()
        image = Image.open(io.BytesIO(data), formats=("AVIF", "HEIF") if is_heif else FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if min_side:
            image.draft(None, (min_side, min_side))
        ImageOps.exif_transpose(image, in_place=True)
        return from_pillow(image)


@contextlib.contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise Unreadable(f"it has more than {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise Unreadable(f"it is none of {', '.join(FORMATS)}, HEIC") from None
    except MemoryError:
        raise
    except Exception as error:  # The parsers raise a dozen kinds on damaged files.
        raise Unreadable(str(error)) from error


def from_pillow(image: Image.Image) -> levels.Raster:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to white.
        return levels.Raster(np.atleast_3d(np.asarray(image)))
    mode = "L" if image.mode in _GREY else "RGB"
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return levels.Raster(
        np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    )


def to_pillow(pixels: np.ndarray) -> Image.Image:
    """A picture of uint8 [height, width, channels]. Of many channels it shows the first three."""
    return Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
