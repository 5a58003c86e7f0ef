"""An index as a file, in the cache or beside prepared data."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from pipeline.index.dataset import Dataset, FileSplit, Names, Reading, Unused

FORMAT = 2
_PARTS = ("text", "bounds", "rows", "targets")


class StoredIndex(NamedTuple):
    """`stamps` is whatever tells the reader that the index still holds."""

    dataset: Dataset
    stamps: dict[str, Any]
    format: int


def store_index(file: BinaryIO, dataset: Dataset, stamps: Mapping[str, Any]) -> None:
    arrays: dict = {}
    for name, split in dataset.splits.items():
        assert isinstance(split, FileSplit)
        parts = (split.names.text, split.names.bounds, split.rows, split.targets)
        arrays |= {f"{name}_{part}": array for part, array in zip(_PARTS, parts, strict=True)}
    arrays |= {} if dataset.groups is None else {"groups": dataset.groups}
    metadata = {"format": FORMAT, "classes": dataset.classes, "skipped": dataset.skipped}
    metadata["reading"] = vars(dataset.reading)
    np.savez(file, facts=np.bytes_(json.dumps(metadata | {"stamps": stamps})), **arrays)


def load_index(path: Path, root: str) -> StoredIndex | None:
    """None if it is absent, damaged or of a newer format. Rows of format 1 lack `content`."""
    try:
        with path.open("rb") as raw, np.lib.npyio.NpzFile(raw) as file:
            metadata, splits = json.loads(file["facts"].item()), []
            if metadata["format"] > FORMAT:
                return None
            for name in ("train", "validation"):
                text, bounds, rows, targets = (file[f"{name}_{part}"] for part in _PARTS)
                splits.append(FileSplit(root, Names(text, bounds), rows, targets))
            groups = file.get("groups")
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None
    told = metadata.get("reading", {})
    reading = Reading(**told | {"unused": tuple(Unused(*x) for x in told.get("unused", ()))})
    classes = tuple(metadata["classes"])
    dataset = Dataset(classes, splits[0], splits[1], metadata["skipped"], reading, groups)
    return StoredIndex(dataset, metadata["stamps"], metadata["format"])
