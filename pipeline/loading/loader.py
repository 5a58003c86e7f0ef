"""Batches, rendered ahead of time by a pool of threads and handed on through tf.data."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
import tensorflow as tf
from PIL import Image

from pipeline.images import jpeg, mixing
from pipeline.images.sheet import contact_sheet
from pipeline.index.dataset import FileSplit, Split
from pipeline.loading import order
from pipeline.loading.render import Renderer
from pipeline.loading.settings import InputSettings
from pipeline.runtime import machine, randomness

T = TypeVar("T")

# "images": uint8 or float32 [n, size, size, channels]; "targets" as the split has them; for
# scoring, also "weights": float32 [n], which is 0 for padding and for unreadable images; with
# mixup or CutMix, also "mix" from `mixing.draw`; if asked for, "draws": float32 [n, count] in
# [0, 1), which are the model's own random numbers.
Batch = dict[str, np.ndarray]
_Pending = tuple[list[Future[None]], Callable[[], Batch]]


@dataclass(frozen=True)
class Share:
    """One worker's part of the stream of samples, which is cut into equal slices.

    Slices go round all replicas in turn, and a worker's replicas are neighbours.
    """

    size: int
    local_replicas: int = 1
    worker: int = 0
    workers: int = 1

    @property
    def round(self) -> int:
        """The samples that all replicas take together in one pass through the model."""
        return self.size * self.local_replicas * self.workers

    def slices(self, start: int, stop: int) -> Iterator[np.ndarray]:
        """This worker's slices of every round that begins in [start, stop)."""
        for first in range(start, stop, self.round):
            for replica in range(self.local_replicas):
                place = self.worker * self.local_replicas + replica
                yield first + place * self.size + np.arange(self.size)


class Loader:
    """The batches of one split. As a context, it stops its threads and raises their errors."""

    def __init__(
        self, split: Split, settings: InputSettings, share: Share, skipped: Iterable[str] = ()
    ) -> None:
        self.split, self.settings, self.share = split, settings, share
        self.renderer = Renderer(split, settings, list(skipped))
        self._size, self._channels = (
            settings.preprocessing.image_size,
            settings.preprocessing.channels,
        )
        self._failure: Exception | None = None
        self._iterator: Iterator[object] = iter(())
        self._closing = False
        threads, self._chunk = machine.cores(), min(share.size, 256)
        if isinstance(split, FileSplit) and len(split):
            threads = min(4 * threads + 16, 160)  # Reads in flight, for cold and remote disks.
            image_bytes = float(split.rows["length"].mean()) + self._size**2 * self._channels
            budget = min(machine.memory() // 16, 2**30)
            self._chunk = int(np.clip(budget / threads / image_bytes, 1, jpeg.GROUP))
        self._ahead = math.ceil(threads / math.ceil(share.size / self._chunk))
        self._pool = ThreadPoolExecutor(threads, "loader")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._drain()
        self._pool.shutdown(cancel_futures=True)
        self.raise_cause(error)

    def raise_cause(self, error: BaseException | None) -> None:
        """Raises what went wrong in this loader, of which tf.data passes on only the text."""
        if isinstance(error, tf.errors.OpError) and self._failure:
            raise self._failure from None

    def iterate(self, dataset: Iterable[T]) -> Iterator[T]:
        """An iterator over a dataset below, or its distributed form, that may be left early."""
        self._drain()
        self._iterator = iterator = iter(dataset)
        return iterator

    def training(
        self, start: int, stop: int, size: int | None = None, draws: int = 0
    ) -> tf.data.Dataset:
        """This worker's slices of the samples [start, stop), one for each replica in turn."""
        size = size or self._size
        widths = {"mix": 5 * self.settings.augmentation.mixes, "draws": draws}
        extra = {name: tf.TensorSpec([self.share.size, n]) for name, n in widths.items() if n}
        begin = functools.partial(self._start_training, size, draws)
        return self._dataset(begin, start, stop, size, extra)

    def scoring(self) -> tf.data.Dataset:
        """The same for every example once, in order, padded to a whole number of rounds."""
        extra = {"weights": tf.TensorSpec([self.share.size], tf.float32)}
        return self._dataset(self._start_scoring, 0, len(self.split), self._size, extra)

    def batch(self, samples: np.ndarray) -> Batch:
        """The training batch of the given sample numbers."""
        return _finish(self._start_training(self._size, 0, samples))

    def sheet(self, count: int) -> Image.Image:
        """The first training images as one picture, mixed as the device would mix them."""
        batch = self.batch(np.arange(count))
        images = batch["images"]
        if "mix" in batch:
            images = mixing.apply(images, batch["mix"])[0].numpy().astype(images.dtype)
        return contact_sheet(images)

    def _drain(self) -> None:
        # TensorFlow holds the interpreter's lock while it destroys an iterator, and would wait
        # for good for a prefetch thread that is still in Python. So let that thread finish.
        self._closing = True
        with contextlib.suppress(tf.errors.OpError):
            collections.deque(self._iterator, maxlen=0)
        self._closing = False

    def _start_training(self, size: int, draws: int, samples: np.ndarray) -> _Pending:
        settings, augmentation = self.settings.sampling, self.settings.augmentation
        shown = order.repeated(samples, settings.batch_size, settings.repeats)
        examples = order.examples(settings.seed, shown, len(self.split))
        images = self._empty(len(samples), size)

        def assemble() -> Batch:  # Only now are unreadable examples replaced.
            batch = {"images": images, "targets": self.split.targets[examples]}
            if augmentation.mixes:
                batch["mix"] = mixing.draw(samples, examples, settings.seed, augmentation, size)
            if draws:
                numbers = randomness.uniform(
                    settings.seed, randomness.Purpose.BRANCHES, samples, draws
                )
                batch["draws"] = numbers.astype(np.float32)
            return batch

        return self._submit(self.renderer.training, samples, examples, images), assemble

    def _start_scoring(self, places: np.ndarray) -> _Pending:
        examples = places[places < len(self.split)]
        images, weights = self._empty(len(places), self._size), np.ones(len(places), np.float32)
        images[len(examples) :], weights[len(examples) :] = 0, 0
        targets = self.split.targets[places % len(self.split)]
        real = slice(len(examples))
        futures = self._submit(self.renderer.scoring, examples, images[real], weights[real])
        return futures, lambda: {"images": images, "targets": targets, "weights": weights}

    def _empty(self, count: int, size: int) -> np.ndarray:
        """Aligned to 64 bytes, which lets TensorFlow take the array without a copy."""
        shape, dtype = (count, size, size, self._channels), self.renderer.dtype
        length = math.prod(shape) * dtype.itemsize
        raw = np.empty(length + 64, np.uint8)
        return raw[-raw.ctypes.data % 64 :][:length].view(dtype).reshape(shape)

    def _submit(self, render: Callable[..., None], *arrays: np.ndarray) -> list[Future[None]]:
        return [
            self._pool.submit(render, *(array[at : at + self._chunk] for array in arrays))
            for at in range(0, len(arrays[0]), self._chunk)
        ]

    def _dataset(
        self, begin: Callable[[np.ndarray], _Pending], start: int, stop: int, size: int, extra: dict
    ) -> tf.data.Dataset:
        def generate() -> Iterator[Batch]:
            pending: collections.deque[_Pending] = collections.deque()
            with self._keeping_failure():
                for numbers in self.share.slices(start, stop):
                    if self._closing:
                        return
                    pending.append(begin(numbers))
                    if len(pending) > self._ahead:
                        yield _finish(pending.popleft())
                while pending:
                    yield _finish(pending.popleft())

        targets, shape = self.split.targets, (self.share.size, size, size, self._channels)
        signature = {
            "images": tf.TensorSpec(shape, self.renderer.dtype),
            "targets": tf.TensorSpec((self.share.size, *targets.shape[1:]), targets.dtype),
        }
        dataset = tf.data.Dataset.from_generator(generate, output_signature=signature | extra)
        return without_autotuning(dataset.prefetch(self.share.local_replicas))

    @contextlib.contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failure = error
            raise


def without_autotuning(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The autotuner would size itself by the host, not by the container."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def _finish(pending: _Pending) -> Batch:
    futures, assemble = pending
    for future in futures:
        future.result()
    return assemble()
