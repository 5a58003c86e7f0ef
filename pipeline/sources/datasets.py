"""Opens `--data`: finds its layout, indexes it, and makes sure that it can be trained on."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from pipeline.errors import InputError
from pipeline.index import holdout
from pipeline.index.dataset import Dataset, refuse_if_many
from pipeline.index.holdout import History
from pipeline.sources import (
    archives,
    arrays,
    cached,
    folders,
    parquet,
    table,
    tars,
    tfds,
    tfrecords,
)
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Tree, Unlabelled
from pipeline.storage import staging, store
from pipeline.storage.retry import Retry

log = logging.getLogger(__name__)

SAMPLE = "sample"
# A source returns None for a layout that is not its own, and may return a folder that it has
# converted the data into. The first to answer wins, so unpacked data beats the archive beside it.
SOURCES: dict[str, Callable[[Tree, DataSettings], Dataset | Path | None]] = {
    "a TFDS folder": tfds.read,
    "IDX files": arrays.read_idx,
    "an .npz file": arrays.read_npz,
    "train and val folders": folders.read_splits,
    "a CSV file": table.read,
    "class folders": folders.read_classes,
    "TFRecords": tfrecords.read,
    "tar files": tars.read,
    "Parquet files": parquet.read,
    "compressed archives": archives.unpack,
}


def locate(data: str) -> str:
    """`--data` in a form that means the same from any working folder."""
    return data if data == SAMPLE or data.startswith(tfds.SCHEME) else store.locate(data)


def require(settings: DataSettings) -> str:
    """`locate`, with the checks that cost nothing."""
    if not settings.data:
        raise InputError("No data was given. Pass --data=PATH.")
    if os.path.isabs(path := locate(settings.data)) and not os.path.exists(path):
        raise InputError(f"The data {path} does not exist.")
    return path


def read(settings: DataSettings, wants_test: bool = False) -> Dataset:
    """The data as it lies, without a hold-out and without judging it. See `Tree` for the flag."""
    path = require(settings)
    if path == SAMPLE:
        log.info(
            "This is the built-in sample: 6,000 images of Fashion-MNIST (Zalando Research). "
            "For your own images, pass --data=PATH, with a folder for each class."
        )
        with np.load(Path(__file__).parents[1] / "sample" / "fashion_mnist.npz") as file:
            return arrays.from_arrays(file, settings.task, wants_test)
    if path.startswith(tfds.SCHEME):
        path = tfds.fetch(path)
    return Retry()(_read_path, str(staging.on_disk(path, settings)), settings, wants_test)


def open_dataset(settings: DataSettings, given: Mapping[str, ArrayLike] | None = None) -> Dataset:
    """The data of `settings`, or else the `given` arrays, ready to train a new model on."""
    return with_validation(open_whole(settings, given), settings.holdout)


def open_whole(settings: DataSettings, given: Mapping[str, ArrayLike] | None = None) -> Dataset:
    """The same, checked, but before any hold-out."""
    dataset = read(settings) if given is None else arrays.from_arrays(given, settings.task)
    check(dataset, settings)
    if skipped := dataset.skipped["train"] + dataset.skipped["validation"]:
        log.warning("Skipping %d unreadable images, such as %s.", len(skipped), skipped[0])
    if dataset.task == "classification" and len(
        unseen := np.setdiff1d(dataset.validation.targets, dataset.train.targets)
    ):
        first = dataset.classes[unseen[0]]
        log.warning(
            "%d validation classes have no training images, such as %s.", len(unseen), first
        )
    return dataset


def check(dataset: Dataset, settings: DataSettings) -> None:
    """Refuses data that no model could learn from."""
    for name, split in dataset.splits.items():
        refuse_if_many(dataset.skipped[name], len(split) + len(dataset.skipped[name]))
    if settings.task not in ("", dataset.task):
        raise InputError(f"The task is {settings.task}, but {settings.data} is for {dataset.task}.")
    if len(dataset.classes) == 1:
        raise InputError(
            f"The data has only the class {dataset.classes[0]!r}, but needs two or more."
        )


def with_validation(whole: Dataset, share: float, by_name: bool = False) -> Dataset:
    """The data with a new model's hold-out, or with the one that work of format 1 began with."""
    held = holdout.by_name(whole, share) if by_name else held_out(whole, share, History())
    return holdout.divide(whole, held)


def held_out(dataset: Dataset, share: float, history: History) -> np.ndarray:
    """A mask of the training examples to hold out: none if there is a validation split."""
    hashes = dataset.train.hashes()
    if len(dataset.validation) or not share or not len(hashes):
        return np.zeros(len(hashes), bool)
    held = holdout.choose(hashes, dataset.strata, share, history)
    known = np.isin(hashes, history.trained).any()
    if held.any():
        log.info(
            "The data has no validation split, so %s of its images are held out%s.",
            f"{held.sum():,}",
            ": those that the weights held out, and none that they were trained on" * bool(known),
        )
    elif known:
        log.warning("The data has no validation split, and the weights were trained on its images.")
    else:
        log.warning("The data has no validation split, and too few images a class to hold any out.")
    return held


def _read_path(path: str, settings: DataSettings, wants_test: bool) -> Dataset:
    """Raises OSError for a fault that may pass."""
    os.stat(path)
    tree = Tree(path, wants_test)
    try:
        return cached.indexed(tree, settings, lambda: _detect(tree, settings))
    except (PermissionError, FileNotFoundError) as error:
        is_back = isinstance(error, FileNotFoundError) and os.path.exists(error.filename or "")
        if is_back or not os.path.exists(path):
            raise
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _detect(tree: Tree, settings: DataSettings) -> Dataset:
    nearest = None
    for source in SOURCES.values():
        try:
            found = source(tree, settings)
        except Unlabelled as error:
            nearest = nearest or error
            continue
        if isinstance(found, Path):
            return _read_path(str(found), settings, tree.wants_test)
        if found and (len(found.train) or found.skipped["train"]):
            return found
    raise nearest or InputError(
        f"Found no labelled images in {tree.path(tree.only)}. Known layouts: {', '.join(SOURCES)}."
    )
