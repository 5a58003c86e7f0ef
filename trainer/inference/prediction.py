"""A trained model's answers for image files."""

import itertools
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import InputError
from pipeline.images import crops, decode
from pipeline.runtime import machine, streams, text
from pipeline.runtime.schema import setting
from pipeline.runtime.threads import in_threads
from pipeline.sources import pixels
from pipeline.sources.tree import Tree
from pipeline.storage import bucket, store
from pipeline.storage.bucket import Bucket
from pipeline.storage.volume import Disk
from trainer.inference.settings import InferenceSettings, batch_size
from trainer.weights.opening import open_weights
from trainer.weights.trained import TrainedModel

log = logging.getLogger(__name__)

Prediction = dict[str, Any]  # `file`, and what `Task.prediction` gives.


class File(NamedTuple):
    """`name` is as the user knows it, and `path` as its `volume` does."""

    name: str
    path: str
    volume: Disk

    def read(self) -> bytes:
        if self.volume.size(self.path) > decode.MAX_BYTES:
            raise decode.Unreadable("it is larger than 2 GiB")
        with self.volume.open(self.path) as file:
            return file.read()


@dataclass(frozen=True, kw_only=True)
class PredictSettings(InferenceSettings):
    """The model, and what to print for each file."""

    top: int = setting(5, "Classes to print for each file.", at_least=1)
    csv: bool = setting(False, "Print CSV, with a row for each file.")


class Predictor:
    """Answers for images of the model's own size and scale."""

    def __init__(self, trained: TrainedModel, settings: InferenceSettings) -> None:
        machine.import_tensorflow()
        import tensorflow as tf

        from trainer.inference import folding

        self.task = trained.task
        forward = folding.forward(trained, settings.flip_average, settings.precision)
        self._forward = tf.function(forward, autograph=False)

    def __call__(
        self, images: Iterator[tuple[str | None, np.ndarray]], size: int, top: int
    ) -> Iterator[Prediction]:
        """`size` at a time. An image that has no name gets no `file`."""
        while batch := list(itertools.islice(images, size)):
            padded = np.stack([image for _, image in batch + batch[:1] * (size - len(batch))])
            for (name, _), outputs in zip(batch, self._forward(padded).numpy(), strict=False):
                yield ({"file": name} if name else {}) | self.task.prediction(outputs, top)


def predict(paths: list[str], settings: PredictSettings, quiet: bool) -> Iterator[Prediction]:
    """For each readable file in or below `paths`, in order. `quiet` hides the progress bar."""
    if not (found := [file for path in paths for file in files_in(path, settings)]):
        raise InputError("Found no image to classify.")
    trained = suited_to(found, open_weights(settings))
    predictor = Predictor(trained, settings)
    size = batch_size(settings, trained.preprocessing.image_size, len(found), machine.has_gpu())
    images = filter(None, in_threads(lambda file: _read(file, trained), found, threads_for(found)))
    has_answered = False
    with streams.counting(len(found), "images", hidden=quiet) as bar:
        for prediction in predictor(images, size, settings.top):
            has_answered = True
            bar.update()
            yield prediction
    if not has_answered:
        raise InputError("None of the images can be read.")


def threads_for(found: list[File]) -> int:
    return max(machine.cores(), 16 * any(file.volume.ranges is not None for file in found))


def suited_to(found: list[File], trained: TrainedModel) -> TrainedModel:
    some = in_threads(_content, found[:: len(found) // pixels.FILES + 1], threads_for(found))
    return trained.for_pixels(255.0).for_files(filter(None, some))


def _read(file: File, trained: TrainedModel) -> tuple[str, np.ndarray] | None:
    """It is decoded in full, so that any client of an export can get the same pixels."""
    own = trained.preprocessing
    try:
        image = decode.decode(file.read(), pixel_range=own.pixel_range)
    except (decode.Unreadable, OSError) as error:
        _skip(file.name, getattr(error, "strerror", error))
        return None
    return file.name, crops.fit(image, own, own.image_size)


def _content(file: File) -> bytes:
    """Nothing for a file that `_read` will report."""
    with suppress(OSError, decode.Unreadable):
        return file.read()
    return b""


def files_in(path: str, settings: InferenceSettings) -> Iterator[File]:
    """A file, whatever its name, or the images below a folder."""
    whole, is_remote = store.locate(path), store.is_remote(path)
    volume = Bucket(*bucket.find(whole, False), settings) if is_remote else Disk()
    if volume.is_folder(whole):
        tree = Tree(whole, volume=volume)
        names = (os.path.join(at, name) for at, found in tree.walk() for name in found.files)
        if not (images := list(filter(tree.is_image, names))):
            _skip(path, "it holds no images")
        yield from (File(os.path.join(path, name), tree.path(name), volume) for name in images)
    elif volume.stamp(whole):
        yield File(path, whole, volume)
    else:
        _skip(path, "it does not exist")


def _skip(name: str, reason: object) -> None:
    log.warning("Skipping %s: %s.", text.printable(name), reason)
