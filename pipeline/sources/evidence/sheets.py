"""Sheets: the tables that are about the images, with each row's image and split."""

import collections
import itertools
import os
import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pipeline.errors import InputError
from pipeline.sources import words
from pipeline.sources.cells import BLANKS
from pipeline.sources.evidence import columns
from pipeline.sources.evidence.finder import MISSING, Context, Finder, as_path, plain
from pipeline.sources.evidence.inventory import Folder, Inventory, stem_of, texts
from pipeline.sources.evidence.table import SIDECARS, Table

_IMAGE_WORDS = frozenset("id image img file filename name path photo".split())
_TOTALS = re.compile(r"\W*(total|sum|average|grand\W*total)\W*", re.IGNORECASE).fullmatch


@dataclass(frozen=True)
class Sheet:
    """The rows of one table, or of several with the same columns. Each array has a value a row.

    `names` are the cells that name the images, and `images` what `Finder.find` made of them.
    `places` numbers each row's table, and `lines` its line there. `cells` has the other columns.
    """

    tables: tuple[Table, ...]
    has_header: bool
    names: np.ndarray
    images: np.ndarray
    splits: np.ndarray
    places: np.ndarray
    lines: np.ndarray
    cells: dict[str, np.ndarray]
    folders: np.ndarray | None = None  # Where rows name folders of images, each image's folder.

    def __len__(self) -> int:
        return len(self.images)

    @property
    def found(self) -> np.ndarray:
        return self.images[self.images >= 0]

    @property
    def family(self) -> str:
        return words.without_split(str(self.tables[0]))

    def where(self, row: int) -> str:
        table = self.tables[self.places[row]]
        return self.names[row] if table.file == SIDECARS else f"{table}, line {self.lines[row]}"

    def take(self, rows: np.ndarray) -> Self:
        arrays = {k: x[rows] for k, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **arrays, cells={k: x[rows] for k, x in self.cells.items()})


def together(sheets: list[Sheet], images: int) -> list[Sheet]:
    """Joins sheets with the same columns: first those named alike, then any of different images."""
    families = collections.defaultdict(list)
    for sheet in sheets:
        families[sheet.family, _form(sheet)].append(sheet)
    heaps: dict[tuple, list[tuple[np.ndarray, list[Sheet]]]] = collections.defaultdict(list)
    for (_, form), family in families.items():
        own = np.concatenate([sheet.found for sheet in family])
        heap = next((x for x in heaps[form] if not x[0][own].any()), None)
        if not heap:
            heaps[form].append(heap := (np.zeros(images, bool), []))
        heap[0][own] = True
        heap[1].extend(family)
    return [_concatenate(heap) for of_form in heaps.values() for _, heap in of_form]


def _form(sheet: Sheet) -> tuple:
    return sheet.folders is None, *sorted(map(words.key, sheet.cells))


def _concatenate(sheets: list[Sheet]) -> Sheet:
    first = sheets[0]
    names = [k for k, x in vars(first).items() if isinstance(x, np.ndarray)]
    arrays: dict = {name: np.concatenate([getattr(x, name) for x in sheets]) for name in names}
    arrays["places"] = np.repeat(np.arange(len(sheets)), list(map(len, sheets)))
    by_key = [{words.key(name): column for name, column in x.cells.items()} for x in sheets]
    cells = {name: np.concatenate([x[words.key(name)] for x in by_key]) for name in first.cells}
    return replace(first, tables=tuple(x.tables[0] for x in sheets), cells=cells, **arrays)


class Reader:
    """Finds the column of a table that names images, or folders of them, and reads the table."""

    def __init__(self, inventory: Inventory, splits: np.ndarray, is_aside: np.ndarray) -> None:
        self.inventory = inventory
        self.finder = Finder(inventory.images, splits, is_aside, inventory.size)

    def image_column(self, table: Table) -> tuple[int, bool] | None:
        """The column, and whether it is unmistakable, as mere numbers are not."""
        context, best = self._context(table), None
        for place, cells in enumerate(_head_columns(table)):
            named = [cell for cell in cells if _has_picture_ending(cell)]
            found = {self.finder.find(cell, context, tuple) for cell in cells} - {MISSING}
            hits = sum(map(self.finder.knows, cells))
            if 2 * len(named) >= len(cells) > 0 or (2 * hits >= len(cells) and found):
                is_plain = any(self.finder.knows(x) and not x.isdecimal() for x in cells) or bool(
                    named
                )
                examples = sum(image < 0 or not self.finder.is_aside[image] for image in found)
                best = max(best or (), (bool(named and found), examples, is_plain, -place))
        return (-best[3], bool(best[2])) if best else None

    def read(self, table: Table, column: int, is_plain: bool) -> Sheet | None:
        """None if the table turns out not to be about the images."""
        sheet = _read_rows(table, column, self.finder, self._context(table))
        found = np.unique(sheet.found)
        if is_plain or sheet.splits.any():
            return sheet if (sheet.images != MISSING).any() else None
        # The numbers may be those of epochs or classes, unless they fit the images well.
        title = words.words(_title(table, column, self.finder))
        folders = {self.inventory.images[x].rpartition("/")[0] for x in found.tolist()}
        beside = sum(path.rpartition("/")[0] in folders for path in self.inventory.images)
        fits = 2 * len(found) > max(beside, len(set(sheet.names))) and not title
        return sheet if fits or set(title) & _IMAGE_WORDS else None

    def read_by_folder(self, table: Table, top: Folder, folders_are_classes: bool) -> Sheet | None:
        """For a table with a row for each patient or study, which has a folder of images."""
        if {"classes", "categories"} & set(words.words(table.name)):
            return None
        folders = list(top.folders())[1:]
        none = np.zeros(len(folders), bool)
        finder = Finder([x.path for x in folders], texts(len(folders)), none, lambda n: n)
        for column, cells in enumerate(_head_columns(table)):
            if sum(map(finder.knows, cells)) < max(len(table.head) / 2, 2):
                continue
            title = set(words.words(_title(table, column, finder)))
            is_of_cases = title & (words.GROUPS | {"id"}) and not title & {"class", "label"}
            is_of_cases = is_of_cases or all("/" in cell for cell in cells)
            if is_of_cases or not folders_are_classes or _names_labels(table, column):
                sheet = _read_rows(table, column, finder, self._context(table))
                below = [folders[n].below() if n >= 0 else [n] for n in sheet.images.tolist()]
                sheet = sheet.take(np.repeat(np.arange(len(sheet)), list(map(len, below))))
                images = np.fromiter(itertools.chain.from_iterable(below), int)
                return replace(sheet, images=images, folders=sheet.names)
        return None

    def _context(self, table: Table) -> Context:
        folder, paths = os.path.dirname(table.file), self.inventory.images
        split, above = words.split_of(table.name), folder
        # A folder that holds all the images tells no split from another.
        while (
            not split and above and not (paths[0].startswith(above) and paths[-1].startswith(above))
        ):
            above, _, name = above.rpartition("/")
            split = words.split_of(name) * (not words.other_words(name))
        return Context(folder, table.name, split)


def _names_labels(table: Table, column: int) -> bool:
    """Whether some column but this one is named for labels."""
    is_label = list(map(columns.is_label_name, table.header or table.head[0][1]))
    return any(is_label) and not any(is_label[column : column + 1])


def _has_picture_ending(cell: str) -> bool:
    path = as_path(cell)
    return stem_of(path) != path.rpartition("/")[2]


def _head_columns(table: Table) -> list[set[str]]:
    """The distinct cells of each column, without a likely header."""
    rows = [row for _, row in table.head]
    rows = rows if table.header or len(rows) < 2 else rows[1:]
    return [set(filter(None, cells)) for cells in itertools.zip_longest(*rows, fillvalue="")]


def _first_row(table: Table, column: int, finder: Finder) -> int:
    def names_image(row: list[str]) -> bool:
        cell = row[column] if column < len(row) else ""
        return finder.knows(cell) or _has_picture_ending(cell)

    rows = [row for _, row in table.head]
    first = next((n for n, row in enumerate(rows) if names_image(row)), 0)
    is_count = len(rows[first]) == 1 < len(rows[-1]) and rows[first][0].isdecimal()
    return (
        0 if table.header else first + 1 + (not names_image(rows[first + 1])) if is_count else first
    )


def _header(table: Table, column: int, finder: Finder) -> tuple[list[str], int]:
    """The header, if there is one, and the row at which the data begins."""
    rows, first = [row for _, row in table.head], _first_row(table, column, finder)
    width = max(n + 1 for row in rows[first:] for n, cell in enumerate(row) if cell)
    data = [set(cells) for cells in itertools.zip_longest(*rows[first:], fillvalue="")]

    def titles(n: int) -> int:
        """The cells of a row that look like names of columns."""
        cells = zip(rows[n], data, strict=False)
        return sum(cell not in below and cell.lower() not in BLANKS for cell, below in cells)

    # A title has one cell. Units, and rows whose images are missing, may follow the header.
    above = [n for n in range(first) if sum(map(bool, rows[n])) >= min(width, 2)]
    headers = [n for n in above if not _is_like(rows[n], rows[first], column)]
    if table.header or not headers:
        return table.header, min(above, default=first)
    at = max(reversed(headers), key=titles)
    is_short = column == 0 and len(rows[at]) == len(rows[first]) - 1 and len(rows[at]) > 2
    named = (
        n
        for n in range(at + 1, first)
        if "".join(rows[n][column : column + 1]).lower() not in BLANKS
    )
    return [""] * is_short + rows[at], next(named, first)


def _is_like(row: list[str], data: list[str], column: int) -> bool:
    """Whether a row is one of data too: the names of images have digits, and headers seldom."""
    own, other = (any(map(str.isdigit, "".join(x[column : column + 1]))) for x in (row, data))
    return own and other and len(row) == len(data)


def _title(table: Table, column: int, finder: Finder) -> str:
    return "".join(_header(table, column, finder)[0][column : column + 1])


def _read_rows(table: Table, column: int, finder: Finder, context: Context) -> Sheet:
    header, first = _header(table, column, finder)
    width = len(header) or max(
        n + 1 for _, row in table.head[first:] for n, x in enumerate(row) if x
    )
    lines, (*cells, beyond) = table.columns(first, max(width, column + 1))
    keep = _rows_of_data(cells, column, header, finder)
    if (long := np.flatnonzero(keep & (beyond != ""))).size:
        raise InputError(
            f"{table}, line {lines[long[0]]}: more cells than columns. Quote a cell that holds "
            "a comma."
        )
    lines, cells = lines[keep], [x[keep] for x in cells]
    names, others = cells[column], columns.by_name(table, header, cells, column)
    splits = columns.take_splits(others, lambda row: f"{table}, line {lines[row]}")
    splits = texts(len(names), context.split) if splits is None else splits
    contexts = {split: context._replace(split=split) for split in set(splits)}
    hinting = list(others.values())[:8]
    images = [
        finder.find(name, contexts[split], lambda row=row: [x[row] for x in hinting])  # type: ignore[misc]
        for row, (name, split) in enumerate(zip(names.tolist(), splits.tolist(), strict=True))
    ]
    found = _without_false_matches(np.array(images, int), names, finder)
    return Sheet(
        (table,), bool(header), names, found, splits, np.zeros(len(names), int), lines, others
    )


def _rows_of_data(
    cells: list[np.ndarray], column: int, header: list[str], finder: Finder
) -> np.ndarray:
    """A mask without repeated headers, notes and rows of totals."""
    is_alone = np.logical_and.reduce([x == "" for x in cells[1:]]) if len(cells) > 1 else False
    suspects = is_alone | np.array([bool(_TOTALS(x)) for x in cells[0]], bool)
    keep = (
        cells[column] != header[column]
        if header[column : column + 1] not in ([], [""])
        else np.ones(len(suspects), bool)
    )
    for row in np.flatnonzero(suspects).tolist():
        keep[row] &= _has_picture_ending(name := cells[column][row]) or finder.knows(name)
    return keep


def _without_false_matches(images: np.ndarray, names: np.ndarray, finder: Finder) -> np.ndarray:
    """Where a table's paths have the right folders, `cat/1.jpg` does not stand for `dog/1.jpg`."""
    rows = [row for row, name in enumerate(names.tolist()) if "/" in name or "\\" in name]

    def folder(path: str) -> str:
        return plain(path.rpartition("/")[0].rpartition("/")[2])

    rows = [row for row in rows if images[row] >= 0]
    others = [
        row
        for row in rows
        if not (path := finder.paths[images[row]]).endswith(names[row])
        and folder(path) != folder(as_path(names[row]))
    ]
    if 2 * len(others) < len(rows):
        images[others] = MISSING
    return images
