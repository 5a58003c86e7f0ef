"""Opens `--data`: finds its layout, indexes it, and makes sure that it can be trained on."""

import collections
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from pipeline.errors import InputError
from pipeline.index import holdout
from pipeline.index.dataset import Dataset, Unused, refuse_if_many
from pipeline.index.holdout import History
from pipeline.runtime.text import counted, printable, some
from pipeline.sources import (
    additions,
    archives,
    arrays,
    cached,
    cifar,
    loose,
    parquet,
    pixel_rows,
    summary,
    tars,
    tfds,
    tfrecords,
)
from pipeline.sources.evidence.inventory import suffix_of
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
    "image files": loose.read,
    "NumPy files": arrays.read_numpy,
    "CIFAR's binary batches": cifar.read,
    "rows of pixels": pixel_rows.read,
    "TFRecords": tfrecords.read,
    "tar files": tars.read,
    "Parquet files": parquet.read,
    "compressed archives": archives.unpack,
}


def locate(data: str) -> str:
    """`--data` in a form that means the same from any working folder."""
    return data if data == SAMPLE or data.startswith(tfds.SCHEME) else store.locate(data)


def locate_labels(labels: str, data: str) -> str:
    """The same for `--labels`, which may also start from the located `data`."""
    is_here = (
        store.is_remote(labels) or os.path.isabs(labels) or os.path.exists(store.locate(labels))
    )
    return store.locate(labels if is_here else f"{data}/{labels}")


def require(settings: DataSettings) -> str:
    """`locate`, with the checks that cost nothing."""
    if not settings.data:
        raise InputError("No data was given. Pass --data=PATH.")
    if os.path.isabs(path := locate(settings.data)) and not os.path.exists(path):
        raise InputError(f"The data {path} does not exist.")
    return path


def read(settings: DataSettings, wants_test: bool = False) -> Dataset:
    """The data as it lies, without a hold-out and without judging it. See `Tree` for the flag."""
    return _with_additions(_read_data(settings, wants_test), settings, wants_test)


def announce(dataset: Dataset) -> None:
    log.info("%s", "\n".join(summary.lines(dataset)))


def open_dataset(settings: DataSettings, given: Mapping[str, ArrayLike] | None = None) -> Dataset:
    """The data of `settings`, or else the `given` arrays, ready to train a new model on."""
    return with_validation(open_whole(settings, given), settings.holdout)


def open_whole(settings: DataSettings, given: Mapping[str, ArrayLike] | None = None) -> Dataset:
    """The same, checked, but before any hold-out."""
    found = (
        _read_data(settings, False) if given is None else arrays.from_arrays(given, settings.task)
    )
    announce(dataset := _with_additions(found, settings, False))
    check(dataset, settings)
    if skipped := dataset.skipped["train"] + dataset.skipped["validation"]:
        log.warning("Skipping %d unreadable images, such as %s.", len(skipped), skipped[0])
    train, validation = map(dataset.counts, dataset.splits.values())
    if len(unseen := np.flatnonzero((validation > 0) & (train == 0))):
        first = dataset.classes[unseen[0]]
        log.warning(
            "%d validation classes have no training images, such as %s.", len(unseen), first
        )
    _warn_of_copies(dataset)
    return dataset


def _warn_of_copies(dataset: Dataset) -> None:
    train, validation = dataset.train, dataset.validation
    if len(leaked := np.flatnonzero(np.isin(validation.hashes(), train.hashes()))):
        log.warning(
            "%s of the %s validation images have a copy in training, such as %s, so the scores "
            "will be too high. python -m pipeline.inspect lists them.",
            f"{len(leaked):,}",
            f"{len(validation):,}",
            printable(validation.name(leaked[0])),
        )


def check(dataset: Dataset, settings: DataSettings) -> None:
    """Refuses data that no model could learn from."""
    for name, split in dataset.splits.items():
        refuse_if_many(
            dataset.skipped[name], len(split) + len(dataset.skipped[name]), dataset.reading.fault
        )
    if settings.task not in ("", dataset.task):
        raise InputError(f"The task is {settings.task}, but {settings.data} is for {dataset.task}.")
    if dataset.task == "multilabel" and not dataset.classes:
        raise InputError(f"No training image of {settings.data} has a label.")
    if len(dataset.classes) == 1 and dataset.task == "classification":
        raise InputError(
            f"The data has only the class {dataset.classes[0]!r}, but needs two or more. Give each "
            "class a folder, name a table of labels with --labels, or pass --label_pattern."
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
    if dataset.groups is None:
        held = holdout.choose(hashes, dataset.strata, share, history)
    else:
        held = holdout.choose_groups(hashes, dataset.strata, dataset.groups, share, history)
        log.info(
            "Images are grouped by %s, and the hold-out parts no group.",
            printable(dataset.reading.grouped_by),
        )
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
        log.warning(
            "The data has no validation split, and too few %s a class to hold any out.",
            "images" if dataset.groups is None else "groups",
        )
    return held


def _read_data(settings: DataSettings, wants_test: bool) -> Dataset:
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
    local = str(staging.on_disk(path, settings))
    # A place inside data that is in a bucket has come to the disk with it.
    inner = {
        "validation_data": locate(settings.validation_data) if settings.validation_data else ""
    }
    inner["labels"] = locate_labels(settings.labels, path) if settings.labels else ""
    inner = {k: local + x[len(path) :] if x.startswith(f"{path}/") else x for k, x in inner.items()}
    if inner["labels"]:
        inner["labels"] = str(staging.on_disk(inner["labels"], settings, with_folder=False))
        if not os.path.isfile(inner["labels"]):
            raise InputError(f"The labels {inner['labels']} do not exist, or are not a file.")
    return Retry()(
        _read_path,
        local,
        replace(settings, labels=inner["labels"], validation_data=inner["validation_data"]),
        wants_test,
    )


def _with_additions(dataset: Dataset, settings: DataSettings, wants_test: bool) -> Dataset:
    if settings.validation_data and not wants_test:
        own = replace(
            settings, data=settings.validation_data, validation_data="", task=dataset.task
        )
        try:
            other = _read_data(replace(own, labels=""), False)
        except Unlabelled:
            if not settings.labels:
                raise
            other = _read_data(
                replace(own, labels=locate_labels(settings.labels, locate(settings.data))), False
            )
        dataset = additions.with_validation_of(dataset, other, locate(settings.validation_data))
    return additions.with_groups(dataset, settings.group_by)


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
    nearest, pictures = None, None
    for name, source in SOURCES.items():
        tree.unused = []
        try:
            found = source(tree, settings)
        except Unlabelled as error:
            nearest = nearest or error
            continue
        if isinstance(found, Path):
            return _read_path(str(found), settings, tree.wants_test)
        if not (found and (len(found.train) or found.skipped["train"])):
            continue
        if source not in (loose.read, tars.read) and (settings.labels or settings.label_pattern):
            raise nearest or InputError(
                f"--labels and --label_pattern are for image files and tars, and not for {name}."
            )
        if tree.unlabelled:
            tree.unused.append(Unused(".", tree.unlabelled, "those loose pictures have no labels"))
        found = found.described(unused=(*found.reading.unused, *tree.unused))
        if source is not loose.read or not _may_be_illustrations(found, tree):
            return found
        pictures, tree.unlabelled = found, len(found.train)  # Shards beside it would be the data.
    if pictures:
        return pictures
    endings = collections.Counter(filter(None, map(suffix_of, tree.find("."))))
    holds = (
        f" It holds {some([counted(n, f'{x} file') for x, n in endings.most_common()])}."
        * bool(endings)
    )
    raise nearest or InputError(
        f"Found no labelled images in {tree.path(tree.only)}.{holds} Known layouts: {', '.join(SOURCES)}."
    )


def _may_be_illustrations(found: Dataset, tree: Tree) -> bool:
    """Whether loose images are of one class, or only a few beside shards."""
    shards = r"\.(tar|tfrec\w*|parquet)$|-\d+-of-\d+$"
    is_few = len(found.train) < 5 * min(len(found.classes), 10) and not len(found.validation)
    return len(found.classes) == 1 or (is_few and bool(tree.find(shards)))
