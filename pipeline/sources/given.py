"""Data that a program hands over: arrays, or finite `tf.data.Dataset`s."""

import io
import itertools
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from pipeline.errors import InputError
from pipeline.images import decode
from pipeline.index.dataset import Dataset, Reading, Split, content_hash
from pipeline.runtime import lazy
from pipeline.sources import arrays, targets
from pipeline.sources.listing import Listing
from pipeline.sources.settings import DataSettings
from pipeline.storage import cache, files
from pipeline.storage.segments import Segments
from pipeline.storage.windows import FileWindow

tf, tifffile = lazy.Module("tensorflow"), lazy.Module("tifffile")

_FORMS = "Pass data=(x, y) or a tf.data.Dataset, and validation_data likewise if there is any."
_RESERVED = 2**24  # Bytes for which the cache is asked at a time, at least.


class Streams:
    """Datasets of images and targets, by split.

    Each is read once, into a file in the cache that has no name, and so goes with this object or
    with the process. The examples are sorted by content, so a shuffle changes nothing in a run.
    """

    def __init__(self, datasets: Mapping[str, Any]) -> None:
        self.names = getattr(datasets["train"], "class_names", ())
        self.datasets = {name: _unbatched(dataset) for name, dataset in datasets.items()}
        self._root = f"/proc/{os.getpid()}/fd"  # Where the loader's workers find the files too.

    def read(self, settings: DataSettings) -> Dataset:
        specs = [dataset.element_spec[0] for dataset in self.datasets.values()]
        are_arrays = all(x.shape.is_fully_defined() and x.dtype != tf.string for x in specs)
        dataset = self._as_arrays(settings) if are_arrays else self._as_files(settings)
        return arrays.with_names(dataset, self.names).described(layout="A tf.data.Dataset.")

    def _as_arrays(self, settings: DataSettings) -> Dataset:
        named: dict[str, Any] = {}
        for split, dataset in self.datasets.items():
            spec, keys, ys = dataset.element_spec[0], [], []
            dtype = np.dtype(np.uint8 if spec.dtype == tf.uint8 else np.float32)
            shape = (*spec.shape, 1) if spec.shape.rank == 2 else tuple(spec.shape)
            with _Spool(settings) as spool:
                for image, y in _examples(dataset):
                    spool.write(data := image.astype(dtype, copy=False).tobytes())
                    keys.append((content_hash(data), repr(y)))
                    ys.append(y)
                order, ordered = sorted(range(len(ys)), key=keys.__getitem__), self._kept(settings)
                for example in order:
                    ordered.write(spool.read(example * len(data), len(data)))
            named[f"x_{split}"] = np.memmap(
                f"{self._root}/{ordered.name()}", dtype, "r", 0, (len(ys), *shape)
            )
            named[f"y_{split}"] = [ys[example] for example in order]
        return arrays.from_arrays(named, settings.task)

    def _as_files(self, settings: DataSettings) -> Dataset:
        listings, ys = {"train": Listing(), "val": Listing()}, {}
        for split, dataset in self.datasets.items():
            spool, spans, own = self._kept(settings), [], []
            for image, y in _examples(dataset):
                spans.append(spool.write(_encoded(image)))
                own.append(y)
            with FileWindow(f"{self._root}/{spool.name()}") as window:
                for number, span in enumerate(spans):
                    listings[split].add(window, spool.name(), number, f"image {number}", span)
            ys[f"y_{split}"] = own
        classes, found = targets.interpret(ys, settings.task)
        train, validation = (
            _sorted(listing.split(self._root, y[list(listing.labels)]))
            for listing, y in zip(listings.values(), (found[0], found[-1]), strict=True)
        )
        skipped = dict(
            zip(("train", "validation"), (list(x.skipped) for x in listings.values()), strict=True)
        )
        fault = listings["train"].fault or listings["val"].fault
        return Dataset(classes, train, validation, skipped, Reading(fault=fault))

    def _kept(self, settings: DataSettings) -> _Spool:
        weakref.finalize(self, (spool := _Spool(settings)).file.close)
        return spool


Given = Mapping[str, ArrayLike] | Streams


def of(data: Any, validation: Any) -> Given | None:
    """From the arguments of `trainer.train`."""
    if data is None and validation is None:
        return None
    if (
        validation is None
        and _is_pair(data)
        and all(isinstance(x, tuple) or _is_dataset(x) for x in data)
    ):
        data, validation = data
    splits = {"train": data} | ({} if validation is None else {"val": validation})
    if isinstance(data, Mapping) and (validation is None or _is_pair(validation)):
        del splits["train"]
    if not all(_is_pair(x) or _is_dataset(x) for x in splits.values()):
        raise InputError(_FORMS)
    if any(map(_is_dataset, splits.values())):
        slices = tf.data.Dataset.from_tensor_slices
        return Streams({k: x if _is_dataset(x) else slices(tuple(x)) for k, x in splits.items()})
    named = {
        f"{kind}_{k}": x for k, pair in splits.items() for kind, x in zip("xy", pair, strict=True)
    }
    return (dict(data) if isinstance(data, Mapping) else {}) | named


def read(given: Given, settings: DataSettings, wants_test: bool = False) -> Dataset:
    if isinstance(given, Streams):
        return given.read(settings)
    return arrays.from_arrays(given, settings.task, wants_test)


class _Spool:
    def __init__(self, settings: DataSettings) -> None:
        with files.writing(root := cache.root(settings)):
            root.mkdir(parents=True, exist_ok=True)
            self.file: IO[bytes] = tempfile.TemporaryFile(dir=root)  # noqa: SIM115
        self._segments, self._root, self._size, self._allowed = Segments(settings), root, 0, 0

    def __enter__(self) -> _Spool:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def write(self, data: bytes) -> tuple[int, int]:
        """Returns the offset and the length."""
        self._size += len(data)
        if self._size > self._allowed:
            self._allowed = max(
                min(self._size * 9 // 8 + _RESERVED, self._segments.room), self._size
            )
            self._segments.require(self._allowed)
        with files.writing(self._root):
            self.file.write(data)
        return self._size - len(data), len(data)

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(int(self.name()), length, offset)

    def name(self) -> str:
        """That of the descriptor, through which all that was written can now be read."""
        with files.writing(self._root):
            self.file.flush()
        return str(self.file.fileno())


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _is_dataset(value: object) -> bool:
    return "tensorflow" in sys.modules and isinstance(value, tf.data.Dataset)


def _unbatched(dataset: Any) -> Any:
    """Of (image, target)."""
    spec = dataset.element_spec
    if isinstance(spec, Mapping) and spec.keys() >= {"image", "label"}:  # As TFDS has them.
        return _unbatched(dataset.map(lambda example: (example["image"], example["label"])))
    if not (_is_pair(spec) and all(isinstance(x, tf.TensorSpec) for x in spec)):
        raise InputError(f"The elements of the dataset must be (image, target), not {spec}.")
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise InputError(
            "The dataset never ends. Leave out repeat(): the trainer makes the epochs."
        )
    image, target = spec if None not in (x.shape.rank for x in spec) else next(iter(dataset), spec)
    if image.dtype == tf.string:
        return dataset.unbatch() if image.shape.rank else dataset
    # Three axes are a batch of grey images if the last is too long to be of channels.
    has_channels = image.shape.rank == 3 and (not target.shape.rank or (image.shape[2] or 0) <= 4)
    is_batched = image.shape.rank == 4 or (
        image.shape.rank == 3 and not has_channels and image.shape[0] == target.shape[0]
    )
    return dataset.unbatch() if is_batched else dataset


def _examples(dataset: Any) -> Iterator[tuple[Any, Any]]:
    """Each target as plain Python values."""
    is_regular = all(x.shape.is_fully_defined() for x in dataset.element_spec)
    parts = (dataset.batch(64) if is_regular else dataset).prefetch(2).as_numpy_iterator()
    pairs = (
        itertools.chain.from_iterable(zip(*x, strict=True) for x in parts) if is_regular else parts
    )
    count = 0
    try:
        for image, y in tqdm(pairs, "Reading", unit=" images", delay=2, disable=None, leave=False):
            own = np.asarray(y)
            yield (
                image,
                (np.char.decode(own.astype(bytes)) if own.dtype.kind in "OS" else own).tolist(),
            )
            count += 1
    except tf.errors.OpError as error:
        raise InputError(
            f"The dataset failed after {count:,} images: {error.message[:400]}"
        ) from error
    if not count:
        raise InputError("The dataset is empty.")


def _encoded(image: bytes | np.ndarray) -> bytes:
    """Without loss."""
    if isinstance(image, bytes):
        return image
    if image.ndim not in (2, 3) or not image.size:
        raise InputError(f"An image must be [height, width, channels], not {list(image.shape)}.")
    file, pixels = io.BytesIO(), np.atleast_3d(image)
    if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
        decode.to_pillow(pixels).save(file, "PNG", compress_level=1)
    else:
        kind = "rgb" if pixels.shape[2] == 3 else "minisblack"
        tifffile.imwrite(
            file,
            image if pixels.shape[2] > 1 else pixels[..., 0],
            photometric=kind,
            planarconfig="contig",
        )
    return file.getvalue()


def _sorted(split: Split) -> Split:
    columns = split.targets.reshape(len(split), -1).T if len(split) else ()
    return split.take(np.lexsort([*columns, split.hashes()]))
