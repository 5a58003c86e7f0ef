"""RandAugment, colour jitter and random erasing, on the host, keyed by the sample's number.

Each operation maps uint8 [height, width, channels] and a strength in [-1, 1] to a new image, as the
one of the same name in Pillow does, but through OpenCV, which frees the interpreter's lock.
"""

import math
from collections.abc import Callable

import cv2
import numpy as np

from pipeline.images.settings import Augmentation, Preprocessing
from pipeline.runtime import randomness
from pipeline.runtime.randomness import Purpose

_LEVELS = np.arange(256, dtype=np.float32)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
_FILL = (128, 128, 128)
_MAGNITUDE_SPREAD = 0.5


def _table(image: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return cv2.LUT(image, levels.clip(0, 255).astype(np.uint8))


def _by_plane(image: np.ndarray, change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    return cv2.merge([change(plane) for plane in cv2.split(image)])


def _warp(image: np.ndarray, matrix: list[list[float]]) -> np.ndarray:
    return cv2.warpAffine(image, np.array(matrix, float), image.shape[1::-1], borderValue=_FILL)


def brightness(image: np.ndarray, strength: float) -> np.ndarray:
    return cv2.convertScaleAbs(image, alpha=1 + strength)


def contrast(image: np.ndarray, strength: float) -> np.ndarray:
    means = cv2.mean(image)
    grey = float(_LUMA @ means[:3]) if image.shape[2] == 3 else means[0]
    return cv2.addWeighted(image, 1 + strength, image, 0, -strength * grey)


def saturation(image: np.ndarray, strength: float) -> np.ndarray:
    if image.shape[2] == 1:
        return image
    return cv2.transform(image, (1 + strength) * np.eye(3, dtype=np.float32) - strength * _LUMA)


def sharpness(image: np.ndarray, strength: float) -> np.ndarray:
    kernel = -strength * _SMOOTH
    kernel[1, 1] += 1 + strength
    return cv2.filter2D(image, -1, kernel)


def auto_contrast(image: np.ndarray, strength: float) -> np.ndarray:
    def stretch(plane: np.ndarray) -> np.ndarray:
        low, high, *_ = cv2.minMaxLoc(plane)
        return _table(plane, (_LEVELS - low) * (255 / (high - low))) if high > low else plane

    return _by_plane(image, stretch)


def posterize(image: np.ndarray, strength: float) -> np.ndarray:
    step = 2 ** min(4 + int(4 * abs(strength)), 7)
    return _table(image, _LEVELS // step * step)


def solarize(image: np.ndarray, strength: float) -> np.ndarray:
    return _table(image, np.where(256 * (1 - abs(strength)) > _LEVELS, _LEVELS, 255 - _LEVELS))


def rotate(image: np.ndarray, strength: float) -> np.ndarray:
    middle = (image.shape[1] - 1) / 2, (len(image) - 1) / 2
    return _warp(image, cv2.getRotationMatrix2D(middle, 30 * strength, 1))


# The set and the ranges of timm's `rand-inc1`, which "ResNet strikes back" trains with.
OPERATIONS: dict[str, Callable[[np.ndarray, float], np.ndarray]] = {
    "auto_contrast": auto_contrast,
    "equalize": lambda image, s: _by_plane(image, cv2.equalizeHist),
    "invert": lambda image, s: cv2.bitwise_not(image),
    "posterize": posterize,
    "solarize": solarize,
    "solarize_add": lambda image, s: _table(image, _LEVELS + (_LEVELS < 128) * int(110 * abs(s))),
    "saturation": lambda image, s: saturation(image, 0.9 * s),
    "contrast": lambda image, s: contrast(image, 0.9 * s),
    "brightness": lambda image, s: brightness(image, 0.9 * s),
    "sharpness": lambda image, s: sharpness(image, 0.9 * s),
    "rotate": rotate,
    "shear_x": lambda image, s: _warp(image, [[1, 0.3 * s, 0], [0, 1, 0]]),
    "shear_y": lambda image, s: _warp(image, [[1, 0, 0], [0.3 * s, 1, 0]]),
    "translate_x": lambda image, s: _warp(image, [[1, 0, 0.45 * s * image.shape[1]], [0, 1, 0]]),
    "translate_y": lambda image, s: _warp(image, [[1, 0, 0], [0, 1, 0.45 * s * len(image)]]),
}
_CHOICES = list(OPERATIONS.values())


def apply(
    images: np.ndarray,
    samples: np.ndarray,
    seed: int,
    settings: Augmentation,
    preprocessing: Preprocessing,
) -> None:
    """Augments [n, height, width, channels] in place, as far as `settings` ask."""

    def draws(purpose: Purpose, count: int) -> zip:
        return zip(images, randomness.uniform(seed, purpose, samples, count).tolist(), strict=True)

    if settings.randaugment:
        for image, row in draws(Purpose.RANDAUGMENT, 5 * settings.randaugment_ops):
            for at in range(0, len(row), 5):
                _randaugment(image, settings.randaugment, *row[at : at + 5])
    if settings.color_jitter:
        for image, row in draws(Purpose.COLOR, 3):
            for change, draw in zip((brightness, contrast, saturation), row, strict=True):
                image[:] = np.atleast_3d(change(image, settings.color_jitter * (2 * draw - 1)))
    if settings.random_erasing:
        for image, (chance, *row) in draws(Purpose.ERASING, 6):
            if chance < settings.random_erasing:
                _erase(image, preprocessing, *row)


def _randaugment(
    image: np.ndarray,
    magnitude: float,
    chance: float,
    choice: float,
    sign: float,
    u: float,
    v: float,
) -> None:
    if chance < 0.5:
        normal = math.sqrt(-2 * math.log1p(-u)) * math.cos(2 * math.pi * v)
        strength = min(max(magnitude + _MAGNITUDE_SPREAD * normal, 0), 10) / 10
        operation = _CHOICES[int(choice * len(_CHOICES))]
        image[:] = np.atleast_3d(operation(image, math.copysign(strength, sign - 0.5)))


def _erase(
    image: np.ndarray,
    pixels: Preprocessing,
    area: float,
    aspect: float,
    y: float,
    x: float,
    key: float,
) -> None:
    """Fills 2 to 33 % of the image with noise: any byte, or floats spread as the data is."""
    (rows, columns, _), area, aspect = (
        image.shape,
        0.02 + (1 / 3 - 0.02) * area,
        3 ** (2 * aspect - 1),
    )
    height = max(int(rows * math.sqrt(area * aspect)), 1)
    width = max(int(columns * math.sqrt(area * (1 / aspect))), 1)
    top, left = int(y * (rows - height + 1)), int(x * (columns - width + 1))
    box = image[top : top + height, left : left + width]
    noise = randomness.hashes(0, Purpose.ERASING, np.array([int(key * 2**53)]), box.size // 8 + 1)
    noise = noise.view(np.uint8)[0, : box.size].reshape(box.shape)
    if image.dtype != np.uint8:
        noise = (noise / 255 - 0.5) * math.sqrt(12) * np.array(pixels.std) + pixels.mean
    box[:] = noise
