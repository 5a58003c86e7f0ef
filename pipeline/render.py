"""Turns examples into pixels: read, decode, crop and augment, a few images at a time."""

import contextlib
import logging
import threading
from collections.abc import Iterator

import cv2
import numpy as np

from pipeline import augment, crops, decode, jpeg, machine, order
from pipeline.index import ArraySplit, FileSplit, Split
from pipeline.listing import refuse_if_many
from pipeline.order import Purpose
from pipeline.settings import InputSettings
from pipeline.survey import Preprocessing

log = logging.getLogger(__name__)

_REPLACEMENTS = 32


class Renderer:
    """Fills arrays [n, size, size, channels] with the images of one split. Thread-safe."""

    def __init__(self, split: Split, settings: InputSettings, skipped: list[str]) -> None:
        self.split, self.settings, self.view = split, settings, Preprocessing.of(settings)
        self.dtype = split.images.dtype if isinstance(split, ArraySplit) else np.dtype(np.uint8)
        self.skipped = dict.fromkeys(skipped)
        self._listed = len(split) + len(skipped)
        # Many threads wait for the disk, but only one for each core computes.
        self._cores = threading.Semaphore(machine.cores())

    def training(self, samples: np.ndarray, examples: np.ndarray, out: np.ndarray) -> None:
        """Augmented images. An unreadable entry of `examples` is replaced, in place."""
        settings, seed = self.settings, self.settings.seed
        draws = order.uniform(seed, Purpose.CROP, samples, crops.DRAWS)
        for slot in self._render(examples, out, draws if settings.crop == "resized" else None):
            self._replace(*(array[slot : slot + 1] for array in (samples, examples, out, draws)))
        if settings.crop == "pad" and settings.crop_padding:
            out[:] = crops.shift(out, settings.crop_padding, draws[:, :2])
        if settings.flip:
            crops.mirror(out, order.uniform(seed, Purpose.FLIP, samples)[:, 0] < 0.5)
        augment.apply(out, samples, settings)

    def scoring(self, examples: np.ndarray, out: np.ndarray, weights: np.ndarray) -> None:
        """Images as a trained model sees them. An unreadable one gets the weight 0."""
        failed = self._render(examples, out, None)
        out[failed], weights[failed] = 0, 0

    def _replace(
        self, sample: np.ndarray, example: np.ndarray, out: np.ndarray, draws: np.ndarray
    ) -> None:
        choices = order.hashes(self.settings.seed, Purpose.REPLACEMENT, sample, _REPLACEMENTS)
        for choice in choices[0] % len(self.split):
            example[0] = choice
            if not self._render(example, out, draws if self.settings.crop == "resized" else None):
                return
        refuse_if_many(list(self.skipped), 0)

    def _render(self, examples: np.ndarray, out: np.ndarray, draws: np.ndarray | None) -> list[int]:
        """Random resized crops, or `crops.fit` without `draws`. Returns the slots that failed."""
        split, rows = self.split, [None] * len(out) if draws is None else draws.tolist()
        if isinstance(split, FileSplit):
            return self._render_files(split, examples.tolist(), out, rows)
        images = split.images[split.rows[examples]]
        if images.shape == out.shape and draws is None and self.view.center_crop in (0, 1):
            out[:] = images
        else:
            for image, target, row in zip(images, out, rows, strict=True):
                self._place(image, target, row)
        return []

    def _render_files(
        self, split: FileSplit, examples: list[int], out: np.ndarray, draws: list
    ) -> list[int]:
        size, area = self.view.image_size, self.settings.min_crop_area
        failed: list[int] = []
        encoded, jobs = {}, {}
        for slot, example in enumerate(examples):
            with self._skipping(example, slot, failed):
                encoded[slot] = data = split.read(example)
                if draws[slot] and (shape := jpeg.plain_shape(data)):
                    jobs[slot] = data, crops.random_box(*shape, area, draws[slot])
        with self._cores:
            quick = jpeg.decode_crops(jobs, size, self.view.channels)
            for slot, data in encoded.items():
                if slot in quick:
                    crops.resize_into(quick[slot], out[slot])
                    continue
                if (raw := decode.bitmap_view(data)) is not None and draws[slot]:
                    self._place_bitmap(raw, out[slot], draws[slot])
                    continue
                # Enough pixels for the smallest crop, or for a well antialiased resize.
                needed = (
                    size / area**0.5 if draws[slot] else 2 * size / (self.view.center_crop or 1)
                )
                with self._skipping(examples[slot], slot, failed):
                    self._place(
                        np.asarray(decode.decode(data, int(needed))), out[slot], draws[slot]
                    )
        return failed

    def _place(self, pixels: np.ndarray, out: np.ndarray, draws: list[float] | None) -> None:
        pixels = crops.with_channels(pixels, self.view.channels)
        if draws is None:
            out[:] = crops.fit(pixels, self.view.image_size, self.view.center_crop)
        else:
            height, width, _ = pixels.shape
            top, left, h, w = crops.random_box(height, width, self.settings.min_crop_area, draws)
            crops.resize_into(pixels[top : top + h, left : left + w], out)

    def _place_bitmap(self, raw: np.ndarray, out: np.ndarray, draws: list[float]) -> None:
        """Turns the small crop upright and to RGB, rather than the whole bottom-up BGR image."""
        height, width, _ = raw.shape
        top, left, h, w = crops.random_box(height, width, self.settings.min_crop_area, draws)
        crop = cv2.flip(raw[height - top - h : height - top, left : left + w], 0)
        crop = cv2.cvtColor(
            crop, cv2.COLOR_BGR2RGB if self.view.channels == 3 else cv2.COLOR_BGR2GRAY
        )
        crops.resize_into(crop, out)

    @contextlib.contextmanager
    def _skipping(self, example: int, slot: int, failed: list[int]) -> Iterator[None]:
        try:
            yield
        except decode.Unreadable as error:
            failed.append(slot)
            if (name := self.split.name(example)) not in self.skipped:
                self.skipped[name] = None
                log.warning("Skipping %s: %s.", name, error)
            refuse_if_many(list(self.skipped), self._listed)
