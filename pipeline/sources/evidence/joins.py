"""Tables that name no images, but join a sheet on a key or give names to numbered classes."""

import collections
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.sources import words
from pipeline.sources.evidence import columns
from pipeline.sources.evidence.inventory import objects
from pipeline.sources.evidence.sheets import Sheet
from pipeline.sources.evidence.table import HEAD, Table
from pipeline.sources.words import key

_IMAGE_KEYS = ("imageid", "imgid", "photoid", "fileid")
_NAMING_WORDS = frozenset("class classes label labels names categories synsets".split())


def join(sheet: Sheet, table: Table) -> Sheet | None:
    """The sheet with the table's columns, if they share a key. It then reads the table."""
    if named := _with_names(sheet, table):
        return named
    if not (table.head and (keys := _shared_key(sheet, table))):
        return None
    (own, column), first_row = keys, table.head[0][1]
    header = table.header or (first_row if sheet.has_header else [])
    width = len(header) or len(first_row)
    lines, (*found, _) = table.columns(int(bool(header) and not table.header), width)
    rows = collections.defaultdict(list)
    for row, cell in enumerate(found[column].tolist()):
        rows[cell].append(row)
    matches = [rows.get(cell, [-1]) for cell in sheet.cells[own].tolist()]
    sheet = sheet.take(np.repeat(np.arange(len(sheet)), list(map(len, matches))))
    chosen = np.fromiter(itertools.chain.from_iterable(matches), int)
    added = columns.by_name(table, header, found, column)
    splits = columns.take_splits(added, lambda row: f"{table}, line {lines[row]}")
    taken = set(map(key, sheet.cells))
    cells = {
        name
        if key(name) not in taken and not name.isdecimal()
        else f"{table.name} {name}": np.append(x, "")[chosen]
        for name, x in added.items()
        if not (key(name) in taken and key(name) == "id")
    }
    if splits is not None:
        sheet = replace(sheet, splits=np.where(chosen >= 0, splits[chosen], sheet.splits))
    return replace(sheet, cells=sheet.cells | cells, tables=(*sheet.tables, table))


def _with_names(sheet: Sheet, table: Table) -> Sheet | None:
    """Puts names in the place of `category_id`, from a list of `categories` in the same file."""
    if table.file != sheet.tables[0].file or not {"id", "name"} <= set(table.header):
        return None
    ids = [x for x in sheet.cells if columns.is_label_name(x) and key(x)[:5] == key(table.part)[:5]]
    if not ids:
        return None
    _, found = table.columns(0, len(table.header))
    names = dict(zip(*(found[table.header.index(x)] for x in ("id", "name")), strict=True))
    cells = {k: x for k, x in sheet.cells.items() if k != ids[0]}
    return replace(
        sheet, cells=cells | {"category": objects([names.get(x, x) for x in sheet.cells[ids[0]]])}
    )


def _shared_key(sheet: Sheet, table: Table) -> tuple[str, int] | None:
    """The sheet's column and the table's. Without headers, keys come first in both."""
    titles = [key(name) for name in table.header or table.head[0][1]]
    if sheet.has_header:
        names = [
            x
            for x in sheet.cells
            if (key(x).endswith("id") or words.is_group_name(x)) and not columns.is_label_name(x)
        ]
        options = [
            (x, titles.index(t))
            for x in names
            for t in (*_IMAGE_KEYS * (key(x) == "id"), key(x))
            if t in titles
        ]
    else:
        options = [("1", 0)] if "1" in sheet.cells and not table.header else []
    for name, column in options:
        own = set(sheet.cells[name])
        cells = [row[column] for _, row in table.head if column < len(row)]
        is_whole = len(table.head) < HEAD
        # A short list of classes has ids too, and only named keys may have several rows.
        is_enough = not is_whole or len(own & set(cells)) >= len(own) / 2
        may_repeat = titles[column] in _IMAGE_KEYS or len(set(cells)) == len(cells)
        is_of_classes = set(words.words(table.name)) & {"classes", "categories", "licenses"}
        if is_enough and may_repeat and not is_of_classes and not own.isdisjoint(cells):
            return name, column
    return None


def names_of(
    numbers: Sequence[str], tables: Sequence[Table]
) -> tuple[dict[str, str], Table] | None:
    """The names of numbered classes from a list such as `classes.txt`, and that list."""
    for table in tables:
        if not _NAMING_WORDS & set(words.words(table.name)):
            continue
        names = _by_number(table.rows(), min(map(int, numbers)))
        found = {number: names[number] for number in numbers if names.get(number)}
        if len(set(found.values())) == len(numbers):
            return found, table
    return None


def _by_number(rows: list[list[str]], lowest: int) -> dict[str, str]:
    if all(len(row) > 1 and row[0].isdecimal() for row in rows):
        return {row[0]: " ".join(row[1:]) for row in rows}
    if all(len(row) == 2 and row[1].isdecimal() for row in rows):
        return {row[1]: row[0] for row in rows}
    # A line for each class. Where 0 does not occur, they may count from 0 or from 1.
    return {str(number): " ".join(row) for number, row in enumerate(rows)} if lowest == 0 else {}
