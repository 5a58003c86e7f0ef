"""The table of sources, and the choice of the one that reads a folder or a file."""

import collections
import os
from collections.abc import Callable
from pathlib import Path

from pipeline.errors import InputError
from pipeline.index.dataset import Dataset, Unused
from pipeline.runtime.text import counted, some
from pipeline.sources import (
    archives,
    arrays,
    cached,
    cifar,
    loose,
    parquet,
    pixel_rows,
    scans,
    tars,
    tfds,
    tfrecords,
)
from pipeline.sources.crew import Crew
from pipeline.sources.evidence.inventory import suffix_of
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Tree, Unlabelled
from pipeline.storage.bucket import Bucket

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


def read_path(path: str, settings: DataSettings, wants_test: bool) -> Dataset:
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


def read_bucket(
    url: str, bucket: Bucket, settings: DataSettings, wants_test: bool, crew: Crew
) -> Dataset:
    """Raises NeedsCopy for data that cannot be read by range."""
    tree = Tree(url, wants_test, bucket, crew)
    return scans.indexed(tree, bucket, settings, lambda: _detect(tree, settings))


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
            return read_path(str(found), settings, tree.wants_test)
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
    holds = some([counted(count, f"{ending} file") for ending, count in endings.most_common()])
    raise nearest or InputError(
        f"Found no labelled images in {tree.path(tree.only)}, which holds {holds or 'no files'}. "
        f"Known layouts: {', '.join(SOURCES)}."
    )


def _may_be_illustrations(found: Dataset, tree: Tree) -> bool:
    """Whether loose images are of one class, or only a few beside shards."""
    shards = r"\.(tar|tfrec\w*|parquet)$|-\d+-of-\d+$"
    is_few = len(found.train) < 5 * min(len(found.classes), 10) and not len(found.validation)
    return len(found.classes) == 1 or (is_few and bool(tree.find(shards)))
