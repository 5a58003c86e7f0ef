"""Tables of every format as rows of text: CSV, lists, workbooks, JSON, Parquet and sidecars."""

import itertools
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.runtime import lazy
from pipeline.sources import spreadsheet
from pipeline.sources.evidence.inventory import Inventory, objects, suffix_of
from pipeline.sources.spreadsheet import Row, as_text
from pipeline.sources.tree import Tree
from pipeline.storage import retry

parquet = lazy.Module("pyarrow.parquet")

MAX_BYTES = 2**31
HEAD = 200  # Rows in which to look for the header and the images.
SIDECARS = "the files beside the images"
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")


@dataclass
class Table:
    """A table whose first rows have been read. `part` names a sheet or a list inside the file.

    A format with named fields has a `header` from the start. For the others, it is among the rows.
    """

    file: str
    rest: Iterator[Row]
    header: list[str] = field(default_factory=list)
    part: str = ""
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        self.head = list(itertools.islice(self.rest, HEAD))

    @property
    def name(self) -> str:
        """What its author called it."""
        return f"{os.path.splitext(os.path.basename(self.file))[0]} {self.part}".strip()

    def __str__(self) -> str:
        return self.file + f" ({self.part})" * bool(self.part)

    def rows(self) -> list[list[str]]:
        """All of them, for a table that is not read by `columns`, or is read twice."""
        rest = list(self.rest)
        self.rest = iter(rest)
        return [row for _, row in self.head + rest]

    def columns(self, first: int, width: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """The numbers of the lines and the cells by column, from row `first` on. Call it once.

        A last column more holds any text that lies beyond `width`.
        """
        lines: list[int] = []
        columns: list[list[str]] = [[] for _ in range(width + 1)]
        rows = itertools.chain(self.head[first:], self.rest)
        while part := list(itertools.islice(rows, 4096)):
            lines += (line for line, _ in part)
            even = (row if len(row) == width else _fitted(row, width) for _, row in part)
            for column, cells in zip(
                columns, itertools.zip_longest(*even, fillvalue=""), strict=False
            ):
                column += map(sys.intern, cells)
            columns[-1] += [""] * (len(lines) - len(columns[-1]))
        return np.array(lines), list(map(objects, columns))


def _fitted(row: list[str], width: int) -> list[str]:
    return [*row[:width], *[""] * (width - len(row)), "".join(row[width:])]


def open_tables(tree: Tree, file: str) -> list[Table]:
    """The tables in a file, or InputError."""
    path, suffix = tree.watch(file), suffix_of(file)
    if suffix == ".parquet":
        return _parquet(tree, file)
    if tree.size(file) > MAX_BYTES:
        raise InputError(f"{path} is larger than 2 GiB, which is the limit for a table.")
    if suffix in _WORKBOOKS:
        sheets = list(spreadsheet.rows_of_workbook(tree.read(file), path))
        return [Table(file, rows, part=name * (len(sheets) > 1)) for name, rows in sheets]
    text, encoding = spreadsheet.decoded(tree.read(file))
    if suffix not in (".json", ".jsonl", ".ndjson"):
        return [Table(file, spreadsheet.rows_of_text(text, path), encoding=encoding)]
    values = _json_values(text, path)
    content = (
        values[0]
        if len(values) == 1 and (suffix == ".json" or isinstance(values[0], list))
        else values
    )
    return [_of_records(file, records, part) for part, records in _lists_in(content)]


def of_sidecars(inventory: Inventory, files: Mapping[int, str]) -> Table:
    """A row for each image's own JSON or text file, with the image's path in the first column."""

    def read(part: list[int]) -> list[dict[str, Any]]:
        found = []
        for image in part:
            path = inventory.tree.watch(files[image])
            text = spreadsheet.decoded(inventory.tree.read(files[image]))[0]
            content: Any = (
                text if suffix_of(path) != ".json" else next(iter(_json_values(text, path)), {})
            )
            fields = content if isinstance(content, dict) else {"label": content}
            found.append({"": inventory.images[image], **fields})
        return found

    images, volume = sorted(files), inventory.tree.volume
    step = volume.FILES_A_TASK
    parts = (images[at : at + step] for at in range(0, len(images), step))
    return _of_records(SIDECARS, itertools.chain.from_iterable(volume.map(read, parts)))


def flatten(record: Mapping[str, Any]) -> dict[str, str]:
    """The innermost fields of a JSON object, by their own names. The outer ones win a clash."""
    found = {name: as_text(value) for name, value in record.items() if not _inner(value)}
    for value in record.values():
        parts = [flatten(part) for part in _inner(value)]
        for name in dict.fromkeys(name for part in parts for name in part):
            found.setdefault(name, "|".join(dict.fromkeys(x[name] for x in parts if name in x)))
    return found


def _inner(value: object) -> list[dict[str, Any]]:
    return [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, dict)]


def _json_values(text: str, path: str) -> list[Any]:
    """One value, or one a line."""
    values, decoder, at, text = [], json.JSONDecoder(), 0, text.strip()
    try:
        while at < len(text):
            value, at = decoder.raw_decode(text, at)
            values.append(value)
            while text[at : at + 1].isspace():
                at += 1
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}.") from None
    return values


def _lists_in(content: object) -> Iterator[tuple[str, Iterable[Any]]]:
    """Lists of rows, by their names. A mapping may be from images to labels, or the reverse."""
    if isinstance(content, list):
        yield "", content
    elif isinstance(content, dict):
        tables = {
            k: x
            for k, x in content.items()
            if isinstance(x, list) and x and isinstance(x[0], dict | list)
        }
        yield from tables.items()
        if tables:
            return
        if all(isinstance(x, list) for x in content.values()):
            yield "", ({"key": k, "value": item} for k, x in content.items() for item in x or [""])
        else:
            yield (
                "",
                (
                    {"key": k, **(x if isinstance(x, dict) else {"value": x})}
                    for k, x in content.items()
                ),
            )


def _of_records(file: str, records: Iterable[Any], part: str = "") -> Table:
    places: dict[str, int] = {}
    rows = []
    for record in records:
        if not isinstance(record, dict):
            record = {
                str(n): x for n, x in enumerate(record if isinstance(record, list) else [record], 1)
            }
        cells = {places.setdefault(name, len(places)): x for name, x in flatten(record).items()}
        rows.append([sys.intern(cells.get(place, "")) for place in range(len(places))])
    return Table(file, enumerate(rows, 1), list(places), part)


def _parquet(tree: Tree, file: str) -> list[Table]:
    """Only one that holds no images: see `sources.parquet` for the others."""
    path = tree.path(file)
    try:
        opened = parquet.ParquetFile(tree.volume.open(path) if tree.volume.ranges else path)
        if "binary" in str(opened.schema_arrow.types):
            return []
        records = (row for batch in opened.iter_batches(4096) for row in batch.to_pylist())
        rows = enumerate((list(map(as_text, record.values())) for record in records), 1)
        return [Table(file, rows, opened.schema_arrow.names)]
    except (ValueError, OSError) as error:
        retry.raise_if_disk_fault(error)
        raise InputError(f"{path} is damaged, or is not Parquet: {error}") from None
