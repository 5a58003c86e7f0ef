"""The cache folder, and the indexes in it, which are rebuilt when their data changes."""

import hashlib
import json
import logging
import os
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pipeline import files
from pipeline.errors import Failure
from pipeline.index import Dataset, FileSplit, Names
from pipeline.settings import DataSettings
from pipeline.sources.tree import Tree, stamp

log = logging.getLogger(__name__)

FORMAT = 1
# An index of fewer files than this is built anew each time, which sees every change. A larger
# one watches its folders, and so misses only a file that is rewritten in place.
MANY_FILES = 20_000


def place(settings: DataSettings, kind: str, *key: object) -> Path:
    """The path in the cache that belongs to `key`."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = Path(settings.cache_dir or f"{home}/resnet-trainer").expanduser().absolute()
    return root / kind / hashlib.sha256(ascii(key).encode()).hexdigest()[:24]


def indexed(tree: Tree, settings: DataSettings, build: Callable[[], Dataset]) -> Dataset:
    """The stored index of `tree` if it still holds, or else a new one."""
    path = place(settings, "indexes", FORMAT, tree.root, tree.only, settings.task)
    if stored := _load(path, tree):
        return stored
    dataset = build()
    if isinstance(dataset.train, FileSplit) and _worth_storing(dataset.train, tree):
        try:
            with files.writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with files.locked(path.with_suffix(".lock")):
                    _store(path, dataset, tree)
        except Failure as failure:
            log.warning("%s Set --cache_dir to keep the index for the next start.", failure)
    return dataset


def _worth_storing(split: FileSplit, tree: Tree) -> bool:
    numbers = np.unique(split.rows["file"])
    return len(numbers) >= MANY_FILES or all(split.names[n] in tree.stamps for n in numbers)


def _store(path: Path, dataset: Dataset, tree: Tree) -> None:
    arrays: dict = {}
    for name, split in (("train", dataset.train), ("validation", dataset.validation)):
        assert isinstance(split, FileSplit)
        parts = (split.names.text, split.names.bounds, split.rows, split.targets)
        arrays |= {f"{name}{number}": part for number, part in enumerate(parts)}
        root = split.root
    facts = [root, dataset.classes, dataset.skipped, tree.stamps]
    with files.atomic(path) as file:
        np.savez(file, facts=np.bytes_(json.dumps(facts)), **arrays)


def _load(path: Path, tree: Tree) -> Dataset | None:
    try:
        with path.open("rb") as raw, np.lib.npyio.NpzFile(raw) as file:
            root, classes, skipped, stamps = json.loads(file["facts"].item())
            if any(stamp(tree.path(name)) != then for name, then in stamps.items()):
                return None
            splits = []
            for name in ("train", "validation"):
                text, bounds, rows, targets = (file[f"{name}{number}"] for number in range(4))
                splits.append(FileSplit(root, Names(text, bounds), rows, targets))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None  # Absent or damaged: it is only a cache.
    return Dataset(tuple(classes), splits[0], splits[1], skipped)
