"""An index as a file, in the cache or beside prepared data."""

import json
import zipfile
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from pipeline.index.dataset import ROW, Dataset, FileSplit, Names, Reading, Unused

FORMAT = 3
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
    metadata |= {"reading": vars(dataset.reading), "pixel_range": dataset.pixel_range}
    np.savez(file, facts=np.bytes_(json.dumps(metadata | {"stamps": stamps})), **arrays)


def load_index(opened: Callable[[], BinaryIO], root: str) -> StoredIndex | None:
    """None if it is absent, damaged or of a newer format. Rows have 0 for what older ones lack."""
    try:
        with opened() as raw, np.lib.npyio.NpzFile(raw) as file:
            metadata, splits = json.loads(file["facts"].item()), []
            if metadata["format"] > FORMAT:
                return None
            for name in ("train", "validation"):
                text, bounds, rows, targets = (file[f"{name}_{part}"] for part in _PARTS)
                splits.append(FileSplit(root, Names(text, bounds), _in_full(rows), targets))
            groups = file.get("groups")
    except OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile:
        return None
    told = metadata.get("reading", {})
    reading = Reading(**told | {"unused": tuple(Unused(*x) for x in told.get("unused", ()))})
    classes = tuple(metadata["classes"])
    levels = tuple(metadata.get("pixel_range", ()))
    dataset = Dataset(classes, splits[0], splits[1], metadata["skipped"], reading, groups, levels)
    return StoredIndex(dataset, metadata["stamps"], metadata["format"])


def _in_full(rows: np.ndarray) -> np.ndarray:
    if rows.dtype == ROW:
        return rows
    full = np.zeros(len(rows), ROW)
    for name in rows.dtype.names or ():
        full[name] = rows[name]
    return full
