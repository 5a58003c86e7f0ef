"""Turns examples into pixels: read, decode, crop and augment, a few images at a time."""

import logging
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.images import augment, crops, decode, jpeg, sizes
from pipeline.images.settings import RESIZING_CROPS
from pipeline.index.dataset import ArraySplit, FileSplit, Split, refuse_if_many
from pipeline.loading.settings import InputSettings
from pipeline.runtime import randomness
from pipeline.runtime.randomness import Purpose
from pipeline.runtime.text import printable
from pipeline.storage import segments

log = logging.getLogger(__name__)

_REPLACEMENTS = 32
_SLOW_READ = 3e-4  # Seconds. A read from the page cache takes a tenth of this.
_READERS = ThreadPoolExecutor(16, "read")  # Reads in flight, for cold and remote disks.


class Crop(NamedTuple):
    """The random numbers of one resized crop."""

    draws: list[float]
    mirror: bool


Copies = np.ndarray | None
Plans = Sequence[Crop | None]  # None stands for `crops.fit`.


class Renderer:
    """Fills arrays [n, height, width, channels] with the images of one split. Thread-safe.

    `copies` says where the segments in the folder `copies_in` hold each example: see `supply`.
    """

    def __init__(
        self,
        split: Split,
        settings: InputSettings,
        skipped: list[str],
        copies_in: Path | None = None,
    ) -> None:
        self.split, self.seed, self.copies_in = split, settings.sampling.seed, copies_in
        self.preprocessing, self.augmentation = settings.preprocessing, settings.augmentation
        self.dtype = split.images.dtype if isinstance(split, ArraySplit) else np.dtype(np.uint8)
        self.skipped = dict.fromkeys(skipped)
        self.on_skip: Callable[[str], None] = lambda name: None
        self._listed = len(split) + len(skipped)
        self._reads_are_slow = False
        self._aspect = self.preprocessing.shape[1] / self.preprocessing.shape[0]

    def skip(self, name: str, reason: str) -> None:
        """Notes an unreadable image, and refuses the data if there are many."""
        if name not in self.skipped:
            self.skipped[name] = None
            self.on_skip(name)
            log.warning("Skipping %s: %s.", printable(name), reason)
        refuse_if_many(list(self.skipped), self._listed)

    def training(
        self, samples: np.ndarray, examples: np.ndarray, out: np.ndarray, copies: Copies = None
    ) -> None:
        """Augmented images. An unreadable entry of `examples` is replaced, in place."""
        settings, seed = self.augmentation, self.seed
        draws = randomness.uniform(seed, Purpose.CROP, samples, crops.DRAWS)
        flips = randomness.uniform(seed, Purpose.FLIP, samples)[:, 0] < 0.5 * settings.flip
        resized = settings.crop in RESIZING_CROPS
        plans = (
            [*map(Crop, draws.tolist(), flips.tolist(), strict=True)]
            if resized
            else [None] * len(out)
        )
        for slot in self._render(examples, out, plans, copies):
            one = slice(slot, slot + 1)
            self._replace(samples[one], examples[one], out[one], plans[one])
        padding = settings.crop_padding * out.shape[1] // self.preprocessing.shape[0]
        if settings.crop == "pad" and padding:
            out[:] = crops.shift(out, padding, draws[:, :2])
        if not resized:
            out[flips] = out[flips, :, ::-1]
        augment.apply(out, samples, seed, settings, self.preprocessing)

    def scoring(
        self, examples: np.ndarray, out: np.ndarray, weights: np.ndarray, copies: Copies = None
    ) -> None:
        """Images as a trained model sees them. An unreadable one gets the weight 0."""
        failed = self._render(examples, out, [None] * len(out), copies, in_full=True)
        out[failed], weights[failed] = 0, 0

    def scored_images(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`scoring` into new arrays: the images, and a mask of those that could be read."""
        images = np.empty((len(examples), *self.preprocessing.shape), self.dtype)
        readable = np.ones(len(examples), bool)
        if len(examples):
            self.scoring(examples, images, readable)
        return images, readable

    def _replace(
        self, sample: np.ndarray, example: np.ndarray, out: np.ndarray, plan: Plans
    ) -> None:
        choices = randomness.hashes(self.seed, Purpose.REPLACEMENT, sample, _REPLACEMENTS)
        for choice in choices[0] % len(self.split):
            example[0] = choice
            if not self._render(example, out, plan):
                return
        refuse_if_many([self.split.name(example[0])], 0)

    def _render(
        self,
        examples: np.ndarray,
        out: np.ndarray,
        plans: Plans,
        copies: Copies = None,
        in_full: bool = False,
    ) -> list[int]:
        """Returns the slots that failed."""
        split = self.split
        if isinstance(split, FileSplit):
            files = self._read(split, examples.tolist(), copies)
            return self._render_files(files, examples, out, plans, in_full)
        images = split.images[split.rows[examples]]
        if images.shape == out.shape and not plans[0] and self.preprocessing.center_crop in (0, 1):
            out[:] = images
        else:
            for image, target, plan in zip(images, out, plans, strict=True):
                self._place(image, target, plan)
        return []

    def _render_files(
        self,
        files: Iterable[bytes],
        examples: np.ndarray,
        out: np.ndarray,
        plans: Plans,
        in_full: bool,
    ) -> list[int]:
        failed, shape, channels = [], out.shape[1:], self.preprocessing.channels
        for slot, (data, plan) in enumerate(zip(files, plans, strict=True)):
            if plan and channels in (1, 3) and (frame := jpeg.plain_frame(data)):
                crop = jpeg.decode_crop(data, frame, self._box(frame, plan), shape)
                if crop is not None:
                    crops.resize_into(crop, out[slot], plan.mirror)
                    continue
            try:
                self._decode(data, out[slot], plan, in_full)
            except decode.Unreadable as error:
                failed.append(slot)
                self.skip(self.split.name(examples[slot]), str(error))
        return failed

    def _read(self, split: FileSplit, examples: list[int], copies: Copies) -> Iterable[bytes]:
        """On threads only while the disk is slow: otherwise they cost more than they save."""
        seconds, places = [], [[segments.NOWHERE, 0]] * len(examples)
        if split.ranges and copies is not None:
            places = copies.tolist()

        def read(example: int, place: list[int]) -> bytes:
            began = time.perf_counter()
            data = (place[0] and self._copy(split, example, *place)) or split.read(example)
            seconds.append(time.perf_counter() - began)
            return data

        is_slow = self._reads_are_slow or (split.ranges and not all(x for x, _ in places))
        yield from (_READERS.map if is_slow else map)(read, examples, places)
        self._reads_are_slow = bool(seconds) and statistics.median(seconds) > _SLOW_READ

    def _copy(self, split: FileSplit, example: int, segment: int, offset: int) -> bytes:
        """Empty if it is gone or wrong. A segment that is wrong is removed, and so fetched anew."""
        assert self.copies_in
        path = segments.path_of(self.copies_in, segment)
        data = segments.read(path, offset, int(split.rows["length"][example]))
        if split.is_intact(example, data):
            return data
        segments.discard(path)
        return b""

    def _decode(
        self, data: bytes, out: np.ndarray, plan: Crop | None, in_full: bool = False
    ) -> None:
        # Enough pixels for the smallest crop, or for a well antialiased resize.
        scale = (
            self.augmentation.min_crop_area**-0.5
            if plan
            else 2 / (self.preprocessing.center_crop or 1)
        )
        min_side = None if in_full else int(scale * max(out.shape[:2]))
        self._place(decode.decode(data, min_side, self.preprocessing.pixel_range), out, plan)

    def _place(self, pixels: np.ndarray, out: np.ndarray, plan: Crop | None) -> None:
        if plan:
            pixels = crops.with_channels(pixels, self.preprocessing.channels)
            top, left, h, w = self._box(pixels.shape, plan)
            crops.resize_into(pixels[top : top + h, left : left + w], out, plan.mirror)
        else:
            out[:] = crops.fit(pixels, self.preprocessing, sizes.of(*out.shape[:2]))

    def _box(self, shape: tuple[int, ...], plan: Crop) -> crops.Box:
        usual_aspect = (
            shape[1] / shape[0] if self.augmentation.crop == "stretched" else self._aspect
        )
        return crops.random_box(
            shape[0], shape[1], self.augmentation.min_crop_area, plan.draws, usual_aspect
        )
