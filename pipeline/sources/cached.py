"""Indexes and conversions in the cache, which are made anew when their data changes."""

import contextlib
import io
import itertools
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pipeline.errors import Failure
from pipeline.index.dataset import Dataset, FileSplit, Split
from pipeline.index.stored import FORMAT, StoredIndex, load_index, store_index
from pipeline.runtime.threads import in_threads_if_slow
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Tree
from pipeline.storage import files
from pipeline.storage.cache import digest, held, place
from pipeline.storage.segments import Segments

log = logging.getLogger(__name__)

CONVERSION_FORMAT = 2
# Raise it when data is read in a new way, so that no old reading is taken from the cache.
RULES = 3
MANY_FILES = 20_000  # An index of fewer loose files is quick to build, and is not stored.


def indexed(tree: Tree, settings: DataSettings, build: Callable[[], Dataset]) -> Dataset:
    """The stored index of `tree` if it still holds, or else a new one."""
    path = place(
        settings, "indexes", FORMAT, RULES, tree.root, tree.only, tree.wants_test, settings.hints
    )
    if (stored := load_index(lambda: path.open("rb"), tree.root)) and _still_holds(stored, tree):
        return stored.dataset
    dataset = build()
    if _worth_storing(dataset.train, tree) and (loose := _stamp_loose_files(dataset, tree)):
        stamps = {"watched": tree.stamps, "unopened": tree.unopened, "loose": loose}
        store_index(file := io.BytesIO(), dataset, stamps)
        keep(path, file.getvalue(), settings)
    return dataset


def keep(path: Path, index: bytes, settings: DataSettings) -> None:
    """Unless it would take more than half of the cache's room."""
    try:
        with held(path):
            path.unlink(missing_ok=True)
            if 2 * len(index) <= (segments := Segments(settings)).room:
                segments.require(len(index))
                with files.atomic(path) as file:
                    file.write(index)
    except Failure as failure:
        log.warning("%s Set --cache_dir to keep the index for the next start.", failure)


def _still_holds(stored: StoredIndex, tree: Tree) -> bool:
    stamps = stored.stamps
    return (
        all(tree.volume.stamp(tree.path(name)) == then for name, then in stamps["watched"].items())
        and not any(_opens(tree.path(name)) for name in stamps["unopened"])
        and _stamp_loose_files(stored.dataset, tree) == stamps["loose"]
    )


def _opens(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb"):
        return True
    return False


def _stamp_loose_files(dataset: Dataset, tree: Tree) -> str | None:
    """A digest that changes when an image file is rewritten, which its folder does not show.

    None if a file no longer has the length that the index gives it.
    """

    def of_part(part: FileSplit) -> str | None:
        stamps = [
            tree.volume.stamp(f"{part.root}/{part.names[n]}") for n in part.rows["file"].tolist()
        ]
        lengths = [found and found[0] for found in stamps]
        return digest(stamps) if lengths == part.rows["length"].tolist() else None

    parts = (
        split.take(loose[at : at + 4096])
        for split in dataset.splits.values()
        if isinstance(split, FileSplit)
        for loose in [np.flatnonzero(split.rows["member"] == split.rows["file"])]
        for at in range(0, len(loose), 4096)
    )
    digests = list(in_threads_if_slow(of_part, parts))
    skipped = [
        tree.volume.stamp(tree.path(name)) for name in itertools.chain(*dataset.skipped.values())
    ]
    return None if None in digests else digest([digests, skipped])


def converted(
    tree: Tree,
    settings: DataSettings,
    sources: list[str],
    convert: Callable[[Path], None],
    part: str = "",
    key: object = None,
) -> Path:
    """A folder that `convert` has filled from the files `sources`, as they are now.

    It is called once for each `part` that is asked for, and all parts share the folder. `key` holds
    the settings that it depends on.
    """
    tree.volume.require_disk()
    home = place(settings, "converted", CONVERSION_FORMAT, tree.root, sources, key)
    stamps = [tree.volume.stamp(tree.watch(name)) for name in sources]
    folder = home / digest(stamps)
    whole = folder / f".whole{part}"
    with held(home):
        if not whole.exists():
            log.info("Converting %s once, into %s.", tree.path(tree.only), folder)
            for stale in set(home.glob("*")) - {folder}:
                shutil.rmtree(stale)
            folder.mkdir(parents=True, exist_ok=True)
            convert(folder)
            whole.touch()
    return folder


def _worth_storing(split: Split, tree: Tree) -> bool:
    if not isinstance(split, FileSplit) or split.root != tree.root:
        return False
    numbers = np.unique(split.rows["file"])
    return len(numbers) >= MANY_FILES or all(split.names[n] in tree.stamps for n in numbers)
