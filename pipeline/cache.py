"""The cache folder, with indexes and conversions that are made anew when their data changes."""

import contextlib
import hashlib
import itertools
import json
import logging
import os
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from pipeline import files
from pipeline.errors import Failure
from pipeline.index import Dataset, FileSplit, Names, Split
from pipeline.listing import in_threads
from pipeline.settings import CacheSettings, DataSettings
from pipeline.sources.tree import Tree, stamp

log = logging.getLogger(__name__)

FORMAT = 2  # Of an index.
CONVERSION_FORMAT = 1
MANY_FILES = 20_000  # An index of fewer loose files is quick to build, and is not stored.
_PARTS = ("text", "bounds", "rows", "targets")


class StoredIndex(NamedTuple):
    """`stamps` is whatever tells the reader that the index still holds."""

    dataset: Dataset
    stamps: dict[str, Any]
    format: int


def place(settings: CacheSettings, kind: str, *key: object) -> Path:
    """The path in the cache that belongs to `key`."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = Path(settings.cache_dir or f"{home}/resnet-trainer").expanduser().absolute()
    return root / kind / _digest(key)


def indexed(tree: Tree, settings: DataSettings, build: Callable[[], Dataset]) -> Dataset:
    """The stored index of `tree` if it still holds, or else a new one."""
    key = FORMAT, tree.root, tree.only, tree.wants_test, settings.task, settings.target_columns
    path = place(settings, "indexes", *key)
    if (stored := load_index(path, tree.root)) and _still_holds(stored, tree):
        return stored.dataset
    dataset = build()
    if _worth_storing(dataset.train, tree) and (loose := _stamp_loose_files(dataset, tree)):
        stamps = {"watched": tree.stamps, "unopened": tree.unopened, "loose": loose}
        try:
            with held(path), files.atomic(path) as file:
                store_index(file, dataset, stamps)
        except Failure as failure:
            log.warning("%s Set --cache_dir to keep the index for the next start.", failure)
    return dataset


def _still_holds(stored: StoredIndex, tree: Tree) -> bool:
    stamps = stored.stamps
    return (
        all(stamp(tree.path(name)) == then for name, then in stamps["watched"].items())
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
        stamps = [stamp(f"{part.root}/{part.names[n]}") for n in part.rows["file"].tolist()]
        lengths = [found and found[0] for found in stamps]
        return _digest(stamps) if lengths == part.rows["length"].tolist() else None

    parts = (
        split.take(loose[at : at + 4096])
        for split in dataset.splits.values()
        if isinstance(split, FileSplit)
        for loose in [np.flatnonzero(split.rows["member"] == split.rows["file"])]
        for at in range(0, len(loose), 4096)
    )
    digests = list(in_threads(of_part, parts))
    skipped = [stamp(tree.path(name)) for name in itertools.chain(*dataset.skipped.values())]
    return None if None in digests else _digest([digests, skipped])


@contextlib.contextmanager
def held(path: Path) -> Iterator[None]:
    """Waits until no other process works on `path`: workers on one node share the cache."""
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.locked(path.with_suffix(".lock")):
            yield


def converted(
    tree: Tree,
    settings: DataSettings,
    sources: list[str],
    convert: Callable[[Path], None],
    part: str = "",
) -> Path:
    """A folder that `convert` has filled from the files `sources`, as they are now.

    It is called once for each `part` that is asked for, and all parts share the folder.
    """
    home = place(
        settings, "converted", CONVERSION_FORMAT, tree.root, sources, settings.target_columns
    )
    stamps = [stamp(tree.watch(name)) for name in sources]
    folder = home / _digest(stamps)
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


def store_index(file: BinaryIO, dataset: Dataset, stamps: Mapping[str, Any]) -> None:
    arrays: dict = {}
    for name, split in dataset.splits.items():
        assert isinstance(split, FileSplit)
        parts = (split.names.text, split.names.bounds, split.rows, split.targets)
        arrays |= {f"{name}_{part}": array for part, array in zip(_PARTS, parts, strict=True)}
    facts = {"format": FORMAT, "classes": dataset.classes, "skipped": dataset.skipped}
    np.savez(file, facts=np.bytes_(json.dumps(facts | {"stamps": stamps})), **arrays)


def load_index(path: Path, root: str) -> StoredIndex | None:
    """None if it is absent, damaged or of a newer format. Rows of format 1 lack `content`."""
    try:
        with path.open("rb") as raw, np.lib.npyio.NpzFile(raw) as file:
            facts, splits = json.loads(file["facts"].item()), []
            if facts["format"] > FORMAT:
                return None
            for name in ("train", "validation"):
                text, bounds, rows, targets = (file[f"{name}_{part}"] for part in _PARTS)
                splits.append(FileSplit(root, Names(text, bounds), rows, targets))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None
    dataset = Dataset(tuple(facts["classes"]), splits[0], splits[1], facts["skipped"])
    return StoredIndex(dataset, facts["stamps"], facts["format"])


def _digest(key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:24]
