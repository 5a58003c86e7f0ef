"""Hugging Face's Parquet files. Their pages are compressed, so the images are copied out once."""

import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from pipeline.errors import InputError
from pipeline.index.dataset import Dataset
from pipeline.runtime import lazy, machine
from pipeline.runtime.threads import in_threads
from pipeline.sources import cached, labels, records, tfrecords
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Tree
from pipeline.storage import files, retry

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

parquet = lazy.Module("pyarrow.parquet")

_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")


def read(tree: Tree, settings: DataSettings) -> Dataset | None:
    tables = tree.find(r"\.parquet$")
    splits = tree.by_split(tables)
    sources = list(dict.fromkeys(splits["train"] + splits["validation"]))
    if not sources:
        return None
    for found in splits.values():
        if len({os.path.dirname(name) for name in found}) > 1:
            raise InputError(f"{tree.root} has several sets of Parquet files. Pass one's folder.")
    classes = _columns(_open(tree.path(sources[0])), tree.path(sources[0]), settings)[2]
    shards = {name: name.replace("/", "-") + ".tfrecord" for name in sources}

    def convert(folder: Path) -> None:
        def copy(name: str) -> None:
            if not (folder / shards[name]).exists():
                _copy(tree.path(name), folder / shards[name], classes, settings)

        copies = in_threads(copy, sources, min(machine.cores(), 8))
        list(tqdm(copies, "Converting", len(sources), unit=" files", disable=None))

    part = "-test" if tree.wants_test else ""
    inner = Tree(str(cached.converted(tree, settings, tables, convert, part)), tree.wants_test)
    named = {split: [shards[name] for name in found] for split, found in splits.items()}
    build = functools.partial(tfrecords.read_shards, inner, named, settings.task, classes)
    return cached.indexed(inner, settings, build)


def _open(path: str) -> "ParquetFile":
    try:
        return parquet.ParquetFile(path, buffer_size=2**20)
    except (ValueError, OSError) as error:
        retry.raise_if_disk_fault(error)
        raise InputError(f"{path} is damaged, or is not Parquet: {error}") from None


def _columns(
    table: "ParquetFile", path: str, settings: DataSettings
) -> tuple[str, list[str], list[str]]:
    """The image's column, the targets' columns, and the class names that the file declares."""
    schema = table.schema_arrow
    image = next((name for name in _IMAGE_COLUMNS if name in schema.names), None)
    usual = [name for name in _LABEL_COLUMNS if name in schema.names][:1]
    targets = list(settings.target_columns or usual)
    if not image or not targets or not set(targets) <= set(schema.names):
        raise InputError(
            f"{path} needs the columns image and label, or those in --target_columns, but has: "
            f"{', '.join(schema.names)}."
        )
    for kind in (schema.field(name).type for name in targets):
        # Lists of floats may be values. Any others are labels, unless the user says otherwise.
        item = str(getattr(kind, "value_type", "")) if "list" in str(kind) else None
        is_number = item and re.match(r"u?int|bool", item) and settings.task == "regression"
        if item and not (is_number or re.match(r"(half)?float|double", item)):
            raise labels.several_labels(path)
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    return image, targets, info.get("features", {}).get(targets[0], {}).get("names", [])


def _copy(path: str, shard: Path, classes: list[str], settings: DataSettings) -> None:
    table = _open(path)
    image, targets, own = _columns(table, path, settings)
    if unknown := sorted(set(own) - set(classes)):
        raise InputError(f"{path} has the class {unknown[0]!r}, which the training split lacks.")
    numbers = {name: number for number, name in enumerate(classes)}
    with files.atomic(shard) as file:
        for number, row in enumerate(_rows(table, path, [image, *targets])):
            picture, values = row[image], [row[name] for name in targets]
            picture = picture if isinstance(picture, dict) else {"bytes": picture}
            label: Any = values if len(values) > 1 or isinstance(values[0], float) else values[0]
            if None in values or (own and label not in range(-1, len(own))):
                raise InputError(
                    f"Row {number} of {path} has the label {label}, which is out of range."
                )
            if own and label >= 0:
                label = numbers[own[label]]
            record = {
                "image": picture.get("bytes") or b"",
                "label": label.encode() if isinstance(label, str) else label,
                "file_name": (picture.get("path") or f"row {number}").encode(),
            }
            records.write(file, record)


def _rows(table: "ParquetFile", path: str, columns: list[str]) -> Iterator[dict[str, Any]]:
    try:
        for batch in table.iter_batches(64, columns=columns, use_threads=False):
            yield from batch.to_pylist()
    except (ValueError, OSError) as error:
        retry.raise_if_disk_fault(error)
        raise InputError(f"{path} is damaged: {error}") from None
