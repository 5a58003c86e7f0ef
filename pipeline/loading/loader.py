"""The batches of a split, rendered ahead of time by workers and handed on through tf.data."""

import collections
import concurrent.futures
import contextlib
import functools
import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf
from PIL import Image

from pipeline.errors import Failure
from pipeline.images import mixing
from pipeline.images.settings import RESIZING_CROPS
from pipeline.images.sheet import contact_sheet
from pipeline.index.dataset import FileSplit, Split
from pipeline.loading import batches, order, shared
from pipeline.loading.batches import Batch, Form
from pipeline.loading.render import Renderer
from pipeline.loading.settings import InputSettings
from pipeline.loading.stream import Round, Stream
from pipeline.loading.workers import Workers
from pipeline.runtime import machine

FEWEST_FOR_WORKERS = 2000  # Fewer images are rendered in less time than workers take to start.
TASK_BYTES = 2**24  # Of files and pixels. Each task costs the trainer some tens of microseconds.
TASK_IMAGES = 256
_ERRORS_IN_FLIGHT = 4096  # More than all prefetch buffers hold.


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

    @property
    def own(self) -> int:
        """Those of them that are this worker's."""
        return self.size * self.local_replicas

    def samples(self, first: int) -> np.ndarray:
        """This worker's part of the round that begins with sample `first`."""
        return first + self.worker * self.own + np.arange(self.own)


class Loader:
    """As a context, it stops its work and raises its errors. Without `workers`, it has its own."""

    def __init__(
        self,
        split: Split,
        settings: InputSettings,
        share: Share,
        skipped: Iterable[str] = (),
        workers: Workers | None = None,
    ) -> None:
        self.split, self.settings, self.share = split, settings, share
        self.renderer = Renderer(split, settings, list(skipped))
        self.on_scoring_failure: Callable[[Failure], None] | None = None  # In place of raising it.
        self._stack = contextlib.ExitStack()
        self.workers = workers or self._stack.enter_context(Workers())
        self._threads = ThreadPoolExecutor(machine.cores(), "loader")
        self._stack.callback(self._threads.shutdown, cancel_futures=True)
        self._size = settings.preprocessing.image_size
        self._failure: Exception | None = None
        self._iterator: Iterator[object] = iter(())
        self._reading: Stream | None = None  # That of the iterator.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._stack:
            self._drain()
        if isinstance(error, tf.errors.OpError) and self._failure:
            raise self._failure from None  # tf.data passes on only its text.

    def iterate(self, stream: Stream, dataset: Iterable | None = None) -> Iterator[Any]:
        """An iterator that may be left early. `dataset` is the stream's, in any other form."""
        is_another = self._reading not in (None, stream)
        self._drain()
        if is_another and self.workers.processes:
            self.workers.memory.release()
        self._iterator = iterator = iter(stream.dataset() if dataset is None else dataset)
        self._reading = stream
        return iterator

    def training(self, start: int, stop: int, size: int | None = None, draws: int = 0) -> Stream:
        """This worker's part of every round that begins among the samples [start, stop)."""
        form = Form.of(self.renderer, self.share.own, size or self._size, draws)
        return self._stream(form, range(start, stop, self.share.round), self._shown)

    def scoring(self) -> Stream:
        """The same for every example once, in order, padded to a whole number of rounds."""
        form = Form.of(self.renderer, self.share.own, self._size, scoring=True)
        count = len(self.split)
        return self._stream(form, range(0, count, self.share.round), lambda places: places % count)

    def batch(self, samples: np.ndarray) -> Batch:
        """The training batch of the given sample numbers."""
        form = Form.of(self.renderer, len(samples), self._size)
        self._finish(found := self._begin(form, None, samples, self._shown(samples)))
        return {name: x for name, x in found.batch.items() if name not in batches.INPUTS}

    def sheet(self, count: int) -> Image.Image:
        """The first training images as one picture, mixed as the device would mix them."""
        batch = self.batch(np.arange(count))
        images = batch["images"]
        if "mix" in batch:
            images = mixing.apply(images, batch["mix"])[0].numpy().astype(images.dtype)
        return contact_sheet(images)

    def _shown(self, samples: np.ndarray) -> np.ndarray:
        settings = self.settings.sampling
        shown = order.repeated(samples, settings.batch_size, settings.repeats)
        return order.examples(settings.seed, shown, len(self.split))

    def _stream(
        self, form: Form, firsts: range, examples_of: Callable[[np.ndarray], np.ndarray]
    ) -> Stream:
        job, hands = None, machine.cores()
        if wants_workers(self.workers, self.split, self.settings, len(firsts) * self.share.own):
            self.workers.start()
            job, hands = pickle.dumps((self._parcel, form)), self.workers.count

        def begin(number: int) -> Round:
            samples = self.share.samples(firsts[number])
            return self._begin(form, job, samples, examples_of(samples))

        ahead = math.ceil(2 * hands * self._task_rows(form) / self.share.own)
        return Stream(form, len(firsts), self.share.local_replicas, ahead, begin, self._finish)

    @functools.cached_property
    def _parcel(self) -> shared.Parcel:
        return self.workers.memory.parcel((self.split, self.settings))

    @functools.cached_property
    def _file_bytes(self) -> float:
        is_files = isinstance(self.split, FileSplit) and len(self.split)
        return float(self.split.rows["length"].mean()) if is_files else 0.0

    def _task_rows(self, form: Form) -> int:
        """Tasks of a batch are of one size, which is even so as to keep pairs together."""
        rows = form.rows
        most = min(TASK_BYTES / (self._file_bytes + form.bytes / rows), TASK_IMAGES)
        return 2 * math.ceil(rows / math.ceil(rows / max(most, 2)) / 2)

    def _begin(
        self, form: Form, job: bytes | None, samples: np.ndarray, examples: np.ndarray
    ) -> Round:
        """Without a `job` for the workers, the threads of this process render."""
        place, block = (
            self.workers.memory.take(form.bytes)
            if job
            else (None, batches.private_block(form.bytes))
        )
        batch, step = form.views(block), self._task_rows(form)
        batch["samples"][:], batch["examples"][:] = samples, examples
        parts = (slice(at, at + step) for at in range(0, len(samples), step))
        if not (job and place):
            fill = functools.partial(batches.fill, self.renderer, form, block)
            return Round(batch, [self._threads.submit(fill, rows) for rows in parts])
        return Round(
            batch, [self.workers.submit(self.renderer, job, place, block, rows) for rows in parts]
        )

    def _finish(self, found: Round) -> None:
        try:
            for task in found.tasks:
                task.result()
        except Exception as error:
            if not (isinstance(error, Failure) and self.on_scoring_failure):
                self._failure = error
                raise
            self.on_scoring_failure(error)
            concurrent.futures.wait(found.tasks)
            for name in ("images", "targets", "weights"):
                found.batch[name][:] = 0

    def _drain(self) -> None:
        # TensorFlow holds the interpreter's lock while it destroys an iterator, and would wait
        # for good for a prefetch thread that is still in Python. So let that thread finish.
        if stream := self._reading:
            stream.is_closed = True
            for _ in range(_ERRORS_IN_FLIGHT):
                with contextlib.suppress(tf.errors.OpError):
                    collections.deque(self._iterator, maxlen=0)
                    break
            stream.is_closed, self._reading = False, None
            stream.rewind()


def wants_workers(workers: Workers, split: Split, settings: InputSettings, images: int) -> bool:
    """Whether rendering so many images is worth the workers, unless the user has decided."""
    if workers.is_chosen:
        return workers.count > 0
    own = settings.augmentation
    one_by_one = (
        own.crop in RESIZING_CROPS or own.randaugment or own.color_jitter or own.random_erasing
    )
    # Arrays that are only shifted and mirrored are rendered a batch at a time.
    is_costly = (
        isinstance(split, FileSplit)
        or one_by_one
        or split.images.shape[1:3] != (settings.preprocessing.image_size,) * 2
    )
    return bool(is_costly and (images >= FEWEST_FOR_WORKERS or workers.processes))
