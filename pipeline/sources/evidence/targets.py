"""Turns the text of the label columns into labels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pipeline.errors import InputError
from pipeline.sources import cells, labels, spreadsheet
from pipeline.sources.evidence import columns, joins, names
from pipeline.sources.evidence.inventory import objects, suffix_of, texts
from pipeline.sources.evidence.table import Table
from pipeline.sources.evidence.votes import Vote


@dataclass(frozen=True)
class Rows:
    """Examples in their order: for each an image's number and a `Label`.

    Rows from a table also have its split and its name for the image, which may be missing.
    """

    images: np.ndarray
    labels: np.ndarray
    splits: np.ndarray
    names: np.ndarray

    @classmethod
    def of(cls, images: np.ndarray, labels: np.ndarray) -> Self:
        return cls(images, labels, texts(len(images)), texts(len(images)))

    def __len__(self) -> int:
        return len(self.images)

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(*(x[rows] for x in vars(self).values()))

    def covers(self, images: int) -> np.ndarray:
        """A mask of the images that have a row."""
        mask = np.zeros(images, bool)
        mask[self.images[self.images >= 0]] = True
        return mask

    @classmethod
    def together(cls, parts: Sequence[Self]) -> Self:
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*map(np.concatenate, fields))


def of_text(images: np.ndarray, text: np.ndarray, where: str, task: str) -> Rows:
    """For labels from paths, in which nothing stands for "missing"."""
    meaning = cells.interpret(list(set(text)), "", where, task)
    return Rows.of(images, objects([meaning.get(cell, cell) for cell in text]))


def of_votes(
    votes: list[Vote], in_test_folder: np.ndarray, task: str, root: str
) -> tuple[Rows, tuple[str, ...]]:
    """The rows, and the classes if the columns declare them."""
    votes = [_without_open_tests(vote, in_test_folder) for vote in votes]
    sheets, first = [vote.sheet for vote in votes], votes[0]
    rows = Rows.together(
        [Rows(x.sheet.images, x.labels, x.sheet.splits, x.sheet.names) for x in votes]
    )
    where = f"{os.path.join(root, first.file)}, column {', '.join(first.targets[:3])}"

    def line(row: int) -> str:
        ends = np.cumsum(list(map(len, sheets)))
        place = int(np.searchsorted(ends, row, "right"))
        return os.path.join(root, sheets[place].where(row - ends[place] + len(sheets[place])))

    distinct = list(dict.fromkeys(rows.labels.tolist()))
    classes: tuple[str, ...] = ()
    repeats = _repeated(rows)
    if len(first.targets) > 1:
        meaning, classes = _of_columns(distinct, first.targets, where, task)
    else:
        meaning = cells.interpret(distinct, first.targets[0], where, task, are_whole=bool(repeats))
    if (blank := np.flatnonzero(rows.names == "")).size:
        raise InputError(f"{line(blank[0])}: the path is missing.")
    if len(meaning) < len(distinct):
        row = next(n for n, cell in enumerate(rows.labels) if cell not in meaning)
        raise InputError(f"{line(row)}: the target is missing. Give it one, or remove the line.")
    rows = replace(rows, labels=objects([meaning[cell] for cell in rows.labels.tolist()]))
    keep = np.ones(len(rows), bool)
    for row, earlier in repeats:
        own, other = rows.labels[row], rows.labels[earlier]
        if task == "multilabel":
            rows.labels[earlier], keep[row] = tuple(sorted({*own, *other})), False
        elif own != other:
            raise InputError(
                f"{line(row)}: {rows.names[row]} is listed as both {other!r} and {own!r}. If an "
                "image may have several labels, set --task=multilabel."
            )
    return rows.take(keep), classes


def with_names(
    rows: Rows,
    votes: list[Vote],
    paths: list[str],
    tables: list[Table],
    as_folders: dict[str, str] | None,
) -> tuple[Rows, str]:
    """Lists number their classes. Also returns where their names were found, if anywhere."""
    numbers = list({name for label in set(rows.labels) for name in labels.names_in(label)})
    is_spreadsheet = suffix_of(votes[0].file) in (".csv", ".tsv")
    if is_spreadsheet or not numbers or not all(map(str.isdecimal, numbers)):
        return rows, ""
    found, source = as_folders, "the folders"
    if not (found and found.keys() >= set(numbers)):
        listed = joins.names_of(numbers, tables)
        found, source = (listed[0], str(listed[1])) if listed else (None, "the files")
    if not found:
        present = rows.take(rows.images >= 0)
        prefixes = names.before_the_number([paths[x] for x in present.images.tolist()])
        found = (
            columns.one_to_one(present.labels, prefixes) if names.may_be_classes(prefixes) else None
        )
    if not (found and found.keys() >= set(numbers)):
        return rows, ""
    new = {
        x: found[x] if isinstance(x, str) else tuple(map(found.get, x)) for x in set(rows.labels)
    }
    return replace(rows, labels=objects([new[x] for x in rows.labels])), source


def _without_open_tests(vote: Vote, in_test_folder: np.ndarray) -> Vote:
    """A test split may well lack its labels, or its images."""
    images = vote.sheet.images
    is_test = (vote.sheet.splits == "test") | ((images >= 0) & in_test_folder[images])
    lacks = {
        x for x in set(vote.labels[is_test]) if x.strip("\t").lower() in (*cells.BLANKS, "-1", "?")
    }
    is_open = objects([x in lacks for x in vote.labels]).astype(bool) if lacks else False
    has_images = (is_test & (images >= 0)).any()
    return vote.take(~(is_test & (is_open | (not has_images))))


def _repeated(rows: Rows) -> list[tuple[int, int]]:
    """Each row whose image an earlier one has, with the first of those."""
    _, first, image_of = np.unique(rows.images, return_index=True, return_inverse=True)
    later = np.flatnonzero((first[image_of] != np.arange(len(rows))) & (rows.images >= 0))
    return list(zip(later.tolist(), first[image_of[later]].tolist(), strict=True))


def _of_columns(
    distinct: list[str], names: list[str], where: str, task: str
) -> tuple[dict, tuple[str, ...]]:
    """Several columns hold 0 and 1 for each class, or values to regress."""
    table = dict(
        zip(names, map(objects, zip(*(x.split("\t") for x in distinct), strict=True)), strict=True)
    )
    odd = [name for name in names if cells.marks(table[name]) is None]
    if task != "regression" and not odd:
        cells.check_names(names, where)
        found = cells.of_marks(columns.mark_rows(table, names), names, where, task)
        return dict(zip(distinct, found, strict=True)), tuple(names)
    if task not in ("", "regression"):
        values = ", ".join(map(repr, sorted(set(table[odd[0]]))[:5]))
        raise InputError(
            f"{where}: several columns must each hold only 0 and 1, but {odd[0]} has {values}."
        )
    complete = [x for x in distinct if not any(y.lower() in cells.BLANKS for y in x.split("\t"))]
    numbers = spreadsheet.read_numbers({y for x in complete for y in x.split("\t")}, where)
    if not task and set(numbers.values()) <= {-1, 0, 1}:
        raise InputError(
            f"{where}: {odd[0]} has -1 or empty cells beside 0. For labels, make them 0 or 1. For "
            "amounts, set --task=regression."
        )
    return {x: tuple(numbers[y] for y in x.split("\t")) for x in complete}, ()
