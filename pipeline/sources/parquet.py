"""Hugging Face's Parquet files. Their pages are compressed, so the images are copied out once."""

import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tqdm import tqdm

from pipeline.errors import InputError
from pipeline.index.dataset import Dataset
from pipeline.runtime import lazy, machine
from pipeline.runtime.threads import in_threads
from pipeline.sources import cached, cells, fields, labels, records, tfrecords
from pipeline.sources.settings import DataSettings
from pipeline.sources.spreadsheet import as_text
from pipeline.sources.tree import Tree, Unlabelled
from pipeline.storage import files, retry
from pipeline.storage.segments import Segments

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

parquet = lazy.Module("pyarrow.parquet")

_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target", *cells.OTHER_LABEL_NAMES)


class Columns(NamedTuple):
    """`classes` are the names that the file declares."""

    image: str
    targets: list[str]
    group: str
    classes: list[str]


def read(tree: Tree, settings: DataSettings) -> Dataset | None:
    tables = tree.find(r"\.parquet$")
    splits = tree.by_split(tables)
    sources = list(dict.fromkeys(splits["train"] + splits["validation"]))
    if not sources:
        return None
    for found in splits.values():
        if len({os.path.dirname(name) for name in found}) > 1:
            raise InputError(f"{tree.root} has several sets of Parquet files. Pass one's folder.")
    tree.volume.require_disk()
    columns = _columns(_open(tree.path(sources[0])), tree.path(sources[0]), settings)
    classes = columns.classes
    shards = {name: name.replace("/", "-") + ".tfrecord" for name in sources}

    def convert(folder: Path) -> None:
        def copy(name: str) -> None:
            if not (folder / shards[name]).exists():
                _copy(tree.path(name), folder / shards[name], classes, settings)

        missing = (name for name in sources if not (folder / shards[name]).exists())
        Segments(settings).require(sum(_unpacked_size(tree.path(name)) for name in missing))
        copies = in_threads(copy, sources, min(machine.cores(), 8))
        list(tqdm(copies, "Converting", len(sources), unit=" files", disable=None))

    part = "-test" if tree.wants_test else ""
    inner = Tree(
        str(cached.converted(tree, settings, tables, convert, part, columns)), tree.wants_test
    )
    named = {split: [shards[name] for name in found] for split, found in splits.items()}
    declared = columns.targets if len(columns.targets) > 1 else classes
    build = functools.partial(tfrecords.read_shards, inner, named, settings, declared)
    layout = f"Parquet files, with labels from the column {', '.join(columns.targets)}."
    return cached.indexed(inner, settings, build).described(layout=layout)


def _open(path: str) -> ParquetFile:
    try:
        return parquet.ParquetFile(path, buffer_size=2**20)
    except (ValueError, OSError) as error:
        retry.raise_if_disk_fault(error)
        raise InputError(f"{path} is damaged, or is not Parquet: {error}") from None


def _unpacked_size(path: str) -> int:
    metadata = _open(path).metadata
    groups = (metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups))
    return sum(groups) + 128 * metadata.num_rows  # A record has its names and checksums too.


def _columns(table: ParquetFile, path: str, settings: DataSettings) -> Columns:
    schema = table.schema_arrow
    holding_bytes = [field.name for field in schema if "binary" in str(field.type)]
    image = next(
        (name for name in (*_IMAGE_COLUMNS, *holding_bytes) if name in holding_bytes), None
    )
    usual = [name for name in _LABEL_COLUMNS if name in schema.names][:1]
    targets = list(settings.target_columns or usual)
    if not image or not targets or not set(targets) <= set(schema.names):
        raise Unlabelled(
            f"{path} needs a column of encoded images and one called label, or those in "
            f"--target_columns, but has: {', '.join(schema.names)}."
        )
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    kind = info.get("features", {}).get(targets[0], {}) if len(targets) == 1 else {}
    kind = kind[0] if isinstance(kind, list) else kind.get("feature", kind)  # A list of labels.
    group = fields.group_field([x for x in schema.names if x not in targets], settings.group_by)
    return Columns(image, targets, group, kind.get("names", []))


def _copy(path: str, shard: Path, classes: list[str], settings: DataSettings) -> None:
    table = _open(path)
    image, targets, group, own = _columns(table, path, settings)
    numbers = {-1: -1} | dict(enumerate(labels.numbers_among(classes, own, path)))
    with files.atomic(shard) as file:
        for number, row in enumerate(_rows(table, path, [image, *targets, *[group] * bool(group)])):
            picture = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
            label = row[targets[0]] if len(targets) == 1 else [row[name] for name in targets]
            items = label if isinstance(label, list) else [label]
            if not all(
                x in numbers if own else isinstance(x, str | bytes | int | float) for x in items
            ):
                raise InputError(
                    f"Row {number} of {path} has the label {label}, which is out of range."
                )
            record = {
                "image": picture.get("bytes") or b"",
                "label": [
                    numbers[x] if own else x.encode() if isinstance(x, str) else x for x in items
                ],
                "file_name": (picture.get("path") or f"row {number}").encode(),
            }
            records.write(file, record | ({group: as_text(row[group]).encode()} if group else {}))


def _rows(table: ParquetFile, path: str, columns: list[str]) -> Iterator[dict[str, Any]]:
    try:
        for batch in table.iter_batches(64, columns=columns, use_threads=False):
            yield from batch.to_pylist()
    except (ValueError, OSError) as error:
        retry.raise_if_disk_fault(error)
        raise InputError(f"{path} is damaged: {error}") from None
