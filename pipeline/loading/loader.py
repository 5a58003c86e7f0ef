"""The batches of a split, rendered ahead of time by workers and handed on through tf.data."""

import collections
import concurrent.futures
import contextlib
import functools
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf
from PIL import Image

from pipeline.errors import Failure, Stopped
from pipeline.images import mixing
from pipeline.images.settings import RESIZING_CROPS
from pipeline.images.sheet import contact_sheet
from pipeline.images.sizes import Size
from pipeline.index.dataset import FileSplit, Split
from pipeline.loading import batches, shared, supply
from pipeline.loading.batches import Batch, Form
from pipeline.loading.fetchers import Fetchers
from pipeline.loading.order import Order
from pipeline.loading.render import Renderer
from pipeline.loading.settings import InputSettings
from pipeline.loading.stream import Round, Stream
from pipeline.loading.workers import Workers
from pipeline.runtime import machine
from pipeline.storage.segments import NOWHERE

FEWEST_FOR_WORKERS = 2000  # Fewer images are rendered in less time than workers take to start.
TASK_BYTES = 2**24  # Of files and pixels. Each task costs the trainer some tens of microseconds.
TASK_IMAGES = 256
SCORING_BYTES = 2**28  # In a wave of validation images.
_PATIENCE_SECONDS = 0.5  # How often a wait for images looks whether it should end.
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

    def samples(self, first: int | np.ndarray) -> np.ndarray:
        """This worker's part of the round that begins with sample `first`, or of a column's."""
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
        self._copies_in = supply.folder_for(split)
        self.renderer = Renderer(split, settings, list(skipped), self._copies_in)
        self.on_scoring_failure: Callable[[Failure], None] | None = None  # In place of raising it.
        self.is_stopping: Callable[[], bool] = lambda: False  # Then it waits for no more images.
        self._stack = contextlib.ExitStack()
        self.workers = workers or self._stack.enter_context(Workers())
        self._threads = ThreadPoolExecutor(machine.cores(), "loader")
        # A thread may be stuck in a read, and must not hold up the last checkpoint's upload.
        self._stack.callback(self._threads.shutdown, wait=False, cancel_futures=True)
        self._fetchers = self._stack.enter_context(Fetchers(self.workers))
        self._closed: Future[None] = Future()
        self._stack.callback(self._closed.set_result, None)
        self._size = settings.preprocessing.image_size
        self._failure: Exception | None = None
        self._iterator: Iterator[object] = iter(())
        self._reading: Stream | None = None  # That of the iterator.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failure = self._failure
        with self._stack:
            self._drain()
        if isinstance(error, tf.errors.OpError) and failure:
            raise failure from None  # tf.data passes on only its text.

    def iterate(self, stream: Stream, dataset: Iterable | None = None) -> Iterator[Any]:
        """An iterator that may be left early. `dataset` is the stream's, in any other form."""
        is_another = self._reading not in (None, stream)
        self._drain()
        if is_another and self.workers.processes:
            self.workers.memory.release()
        self._iterator = iterator = iter(stream.dataset() if dataset is None else dataset)
        self._reading = stream
        return iterator

    def training(self, start: int, stop: int, size: Size | None = None, draws: int = 0) -> Stream:
        """This worker's part of every round that begins among the samples [start, stop)."""
        form = Form.of(self.renderer, self.share.own, size or self._size, draws)
        firsts = range(start, stop, self.share.round)
        return self._stream(form, firsts, self._order.examples, self._order.end_of_span)

    def scoring(self) -> Stream:
        """The same for every example once, in order, padded to a whole number of rounds."""
        form = Form.of(self.renderer, self.share.own, self._size, scoring=True)
        count, span = len(self.split), int(SCORING_BYTES / (self._file_bytes or 1))
        return self._stream(
            form,
            range(0, count, self.share.round),
            lambda places: np.minimum(places, count - 1),
            lambda place: place + 1 + span * self.share.workers,
        )

    def batch(self, samples: np.ndarray) -> Batch:
        """The training batch of the given sample numbers."""
        form = Form.of(self.renderer, len(samples), self._size)
        self._finish(found := self._begin(form, None, samples, self._order.examples(samples)))
        return {name: x for name, x in found.batch.items() if name not in batches.INPUTS}

    def sheet(self, count: int) -> Image.Image:
        """The first training images as one picture, mixed as the device would mix them."""
        batch = self.batch(np.arange(count))
        images = batch["images"]
        if "mix" in batch:
            images = mixing.apply(images, batch["mix"])[0].numpy().astype(images.dtype)
        return contact_sheet(images)

    def _stream(
        self,
        form: Form,
        firsts: range,
        examples_of: Callable[[np.ndarray], np.ndarray],
        end_of_span: Callable[[int], int],
    ) -> Stream:
        job, hands, share = None, machine.cores(), self.share
        if wants_workers(self.workers, self.split, self.settings, len(firsts) * share.own):
            self.workers.start()
            job, hands = pickle.dumps((self._parcel, form)), self.workers.count
        own = None
        if self._copies_in:
            own = supply.Supply(
                lambda: self._holdings,
                len(firsts),
                lambda rounds: examples_of(share.samples(np.array(firsts[rounds])[:, None])),
                lambda number: -((firsts.start - end_of_span(firsts[number])) // share.round),
            )

        def begin(number: int) -> Round:
            samples = share.samples(firsts[number])
            supplied = own.copies(number) if own else ()
            return self._begin(form, job, samples, examples_of(samples), *supplied)

        ahead = math.ceil(2 * hands * self._task_rows(form) / share.own)
        return Stream(form, len(firsts), share.local_replicas, ahead, begin, self._finish, own)

    @functools.cached_property
    def _order(self) -> Order:
        return Order(self.split, self.settings.sampling)

    @functools.cached_property
    def _holdings(self) -> supply.Holdings:
        assert isinstance(self.split, FileSplit)
        return supply.Holdings(self.split, 1 / self.share.workers, self._fetchers.submit)

    @functools.cached_property
    def _parcel(self) -> shared.Parcel:
        return self.workers.memory.parcel((self.split, self.settings, self._copies_in))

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
        self,
        form: Form,
        job: bytes | None,
        samples: np.ndarray,
        examples: np.ndarray,
        copies: np.ndarray | int = NOWHERE,
        fetches: Sequence[Future[None]] = (),
    ) -> Round:
        """Without a `job` for the workers, the threads of this process render."""
        place, block = (
            self.workers.memory.take(form.bytes)
            if job
            else (None, batches.private_block(form.bytes))
        )
        batch, step = form.views(block), self._task_rows(form)
        batch["samples"][:], batch["examples"][:], batch["copies"][:] = samples, examples, copies

        def fill(rows: slice) -> None:
            """It holds the block, which must not be handed out while a worker writes to it."""
            for fetch in fetches:
                concurrent.futures.wait([fetch, self._closed], None, FIRST_COMPLETED)
                fetch.result(0)
            if not place:
                batches.fill(self.renderer, form, block, rows)
                return
            task = self.workers.memory.descriptor, job, place.offset, rows
            for name, reason in self.workers.call(batches.fill_shared, *task) or ():
                self.renderer.skip(name, reason)

        submit = self.workers.submit if job else self._threads.submit
        return Round(batch, [submit(fill, slice(x, x + step)) for x in range(0, form.rows, step)])

    def _finish(self, found: Round, may_stop: bool = False) -> None:
        try:
            for task in found.tasks:
                self._await(task, may_stop or bool(self.on_scoring_failure))
        except Exception as error:
            if not (isinstance(error, Failure) and self.on_scoring_failure):
                self._failure = error
                raise
            self.on_scoring_failure(error)
            concurrent.futures.wait(found.tasks, _PATIENCE_SECONDS)
            for name in ("images", "targets", "weights"):
                found.batch[name][:] = 0

    def _await(self, task: Future[None], may_stop: bool) -> None:
        while True:
            if task.done() or concurrent.futures.wait([task], _PATIENCE_SECONDS).done:
                return task.result()
            if (may_stop and self.is_stopping()) or (self._reading and self._reading.is_closed):
                raise Stopped("The stop came while images were awaited.")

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
        or split.images.shape[1:3] != settings.preprocessing.shape[:2]
    )
    return bool(is_costly and (images >= FEWEST_FOR_WORKERS or workers.processes))
