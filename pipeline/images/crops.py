"""Geometry: the random crops of training, and the resize that scoring uses."""

import math

import cv2
import numpy as np
from PIL import Image

from pipeline.errors import InputError
from pipeline.images import sizes
from pipeline.images.settings import Preprocessing
from pipeline.images.sizes import Size

Box = tuple[int, int, int, int]  # top, left, height, width

PHOTO_SIDE = 80  # An image whose short side is below this is too small to crop and resize.
TRIES = 10
DRAWS = 2 * TRIES + 2
MAX_ASPECT = 4 / 3

cv2.setNumThreads(0)  # The loader's threads already fill the cores.


def random_box(
    height: int, width: int, min_area: float, draws: list[float], usual_aspect: float = 1.0
) -> Box:
    """The random resized crop of Szegedy et al. (2015), from DRAWS numbers in [0, 1).

    The box's width over its height is within a factor of MAX_ASPECT of `usual_aspect`.
    """
    for attempt in range(TRIES):
        area = height * width * (min_area + (1 - min_area) * draws[2 * attempt])
        aspect = usual_aspect * MAX_ASPECT ** (2 * draws[2 * attempt + 1] - 1)
        h, w = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < h <= height and 0 < w <= width:
            return int(draws[-2] * (height - h + 1)), int(draws[-1] * (width - w + 1)), h, w
    h = min(height, round(width / usual_aspect * MAX_ASPECT))
    w = min(width, round(height * usual_aspect * MAX_ASPECT))
    return (height - h) // 2, (width - w) // 2, h, w


def short_side_for(size: Size, min_area: float) -> int:
    """At which the smallest crop of an image of the same shape still has the pixels of `size`."""
    return math.ceil(min(sizes.sides(size)) / math.sqrt(min_area))


def resize_into(crop: np.ndarray, out: np.ndarray, mirror: bool) -> None:
    """The quick resize of training: bilinear, or by area where that would skip pixels."""
    height, width, channels = out.shape
    is_large = crop.shape[0] >= 2 * height and crop.shape[1] >= 2 * width
    by_area = is_large and channels <= 4  # OpenCV's limit for it.
    method = cv2.INTER_AREA if by_area else cv2.INTER_LINEAR
    cv2.resize(crop, (width, height), dst=out, interpolation=method)
    if mirror:
        cv2.flip(out, 1, dst=out)


def shift(images: np.ndarray, padding: int, draws: np.ndarray) -> np.ndarray:
    """Pads a batch of images with zeros, and crops back at the places in `draws` [n, 2]."""
    margin = (padding, padding)
    padded = np.pad(images, ((0, 0), margin, margin, (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, images.shape[1:], axis=(1, 2, 3))
    top, left = (draws * (2 * padding + 1)).astype(int).T
    return windows[np.arange(len(images)), top, left, 0]


def fit(pixels: np.ndarray, preprocessing: Preprocessing, size: Size) -> np.ndarray:
    """A decoded image as a trained model sees it, with antialiasing.

    With `center_crop` above 0, it is resized until it just covers `size / center_crop`, and the
    middle is cut out, as torchvision and timm do. With 0, the whole image is stretched.
    """
    pixels, center_crop = with_channels(pixels, preprocessing.channels), preprocessing.center_crop
    (height, width, channels), (rows, columns) = pixels.shape, sizes.sides(size)
    h, w = rows, columns
    if center_crop:
        h, w = int(rows / center_crop), int(columns / center_crop)
        h, w = max(h, height * w // width), max(w, width * h // height)
    top, left = round((h - rows) / 2), round((w - columns) / 2)
    if (h, w) == (height, width):
        return pixels[top : top + rows, left : left + columns]
    box = (
        left * width / w,
        top * height / h,
        (left + columns) * width / w,
        (top + rows) * height / h,
    )
    is_rgb = channels == 3 and pixels.dtype == np.uint8
    planes = [pixels] if is_rgb else [pixels[..., channel] for channel in range(channels)]
    method = Image.Resampling[preprocessing.interpolation.upper()]
    resized = (Image.fromarray(plane).resize((columns, rows), method, box) for plane in planes)
    return np.dstack([np.asarray(image) for image in resized])


def check_channels(wanted: int, native: int) -> None:
    """Grey and colour can be turned into each other. Four bands are colour and one more."""
    if wanted != native and not (wanted in (1, 3) and native in (1, 3, 4)):
        raise InputError(f"channels is {wanted}, but the images have {native}.")


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """[height, width, channels], from an image with any number that `check_channels` allows."""
    check_channels(channels, pixels.shape[2])
    if pixels.shape[2] == channels:
        return pixels
    if channels == 1:
        return cv2.cvtColor(pixels[..., :3], cv2.COLOR_RGB2GRAY)[..., None]
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB if pixels.shape[2] == 1 else cv2.COLOR_RGBA2RGB)
